"""Shows that a function of `(q, k, cos, sin)` is a rotary embedding, and finds which."""

from collections.abc import Callable
from contextlib import suppress
from itertools import product
from typing import Any, Final, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from ..._core.routing import DTYPES
from ..norms.observing import Recorder, autocast_flags, has_custom_backward
from ..part import Unproven

# How the tables become one entry for each column that turns:
#   whole   they are that already.
#   twice   they serve each half of the columns.
#   spread  each entry of their first half serves two neighbours.
Tables = Literal["whole", "twice", "spread"]

_REARRANGING: Final = {
    *("getitem", "unsqueeze", "cat", "concat", "stack", "chunk", "split", "unbind", "neg"),
    *("flatten", "view", "reshape", "repeat_interleave"),
}
# Batches, those of the tables, heads of q and of k, tokens, and the size of a head.
_SHAPES: Final = ((2, 2, 4, 2, 3, 16), (3, 1, 3, 3, 5, 24), (1, 1, 2, 1, 1, 8))
_NO_MATCH: Final = "it is none of our rotations"


class Rotation(NamedTuple):
    interleaved: bool
    tables: Tables
    may_be_partial: bool = False
    is_contiguous: bool = False  # whether the results are, for inputs that are not
    # For those of q and k and of the tables: the results' dtype.
    dtypes: tuple[tuple[tuple[torch.dtype, torch.dtype], torch.dtype], ...] = ()


def widened(table: Tensor, tables: Tables) -> Tensor:
    if tables == "twice":
        return torch.cat((table, table), -1)
    if tables == "spread":
        return table[..., : table.size(-1) // 2].repeat_interleave(2, -1)
    return table


def prove(helper: Callable[..., Any]) -> Rotation:
    refusals = []
    for interleaved, tables in product((False, True), get_args(Tables)):
        rotation = Rotation(interleaved, tables)
        try:
            steps = [_check(helper, rotation, shape)[1] for shape in _SHAPES]
        except Unproven as refusal:
            refusals.append(refusal)
        else:
            return _with_its_limits(helper, rotation, steps)
    raise refusals[0]


def _with_its_limits(helper: Callable[..., Any], rotation: Rotation, steps: list[Any]) -> Rotation:
    with torch.no_grad():
        steps.append(_check(helper, rotation, _SHAPES[0])[1])
    with autocast_flags():
        steps.append(_check(helper, rotation, _SHAPES[0])[1])
    many = _inputs(rotation, (2**6, 2**6, 2**7, 2**3, 2**20, 2**8), device="meta")
    steps.append(_observe(helper, many)[1])
    if any(each != steps[0] for each in steps):
        raise Unproven("it depends on the sizes, on autocast or on whether there is a gradient")
    dtypes, may_be_partial = [], False
    for pair in product(DTYPES, DTYPES):
        with suppress(Unproven):
            dtypes.append((pair, _check(helper, rotation, _SHAPES[0], *pair)[0].dtype))
    with suppress(Unproven):
        for shape, share in zip(_SHAPES, (4, 2, 2), strict=True):
            _check(helper, rotation, shape, share=share)
        may_be_partial = True
    is_contiguous = _check(helper, rotation, _SHAPES[0])[0].is_contiguous()
    return Rotation(*rotation[:2], may_be_partial, is_contiguous, tuple(dtypes))


def _inputs(
    rotation: Rotation,
    shape: tuple[int, ...],
    dtype: torch.dtype = torch.float32,
    table_dtype: torch.dtype = torch.float32,
    share: int = 1,
    device: str = "cpu",
) -> list[Tensor]:
    batches, table_batches, q_heads, k_heads, tokens, size = shape
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        if device == "meta":
            return torch.empty(shape, dtype=torch.float32, device=device)
        return torch.randn(shape, generator=generator, dtype=torch.float32)

    width = size // share // (2 if rotation.tables == "twice" else 1)
    heads = [normal(batches, tokens, count, size) * 300 for count in (q_heads, k_heads)]
    # Tables that are no cosines and sines show which entry each column uses.
    tables = [normal(table_batches, tokens, width).to(table_dtype) for _ in range(2)]
    return [each.to(dtype).requires_grad_().transpose(1, 2) for each in heads] + tables


def _observe(helper: Callable[..., Any], inputs: list[Tensor]) -> tuple[Any, list[str]]:
    recorder = Recorder(_REARRANGING)
    try:
        with recorder:
            results = helper(*inputs)
    except Exception:
        refusal = recorder.refusal.replace("its forward", "it")
        raise Unproven(refusal or "it fails on a probe of `q`, `k`, `cos` and `sin`") from None
    is_pair = type(results) is tuple and [type(each) for each in results] == [Tensor, Tensor]
    if recorder.refusal or not is_pair or any(each._version for each in inputs):
        raise Unproven(_NO_MATCH)
    for each in results:
        if torch.is_grad_enabled() and (not each.requires_grad or has_custom_backward(each)):
            raise Unproven("it has a gradient of its own")
    return results, [name for name, _ in recorder.steps]


def _check(
    helper: Callable[..., Any], rotation: Rotation, shape: tuple[int, ...], *how: Any, **more: Any
) -> tuple[Tensor, list[str]]:
    """The result for q, and the steps. Raises `Unproven` unless both results are `rotation`'s."""
    inputs = _inputs(rotation, shape, *how, **more)
    results, steps = _observe(helper, inputs)
    cos, sin = (widened(each, rotation.tables).double()[:, None] for each in inputs[2:])
    tolerance = 4 * max(torch.finfo(each.dtype).eps for each in inputs)
    for heads, found in zip(inputs, results, strict=False):
        turning, rest = heads.detach().double().tensor_split([cos.size(-1)], -1)
        pair = -1 if rotation.interleaved else -2
        a, b = turning.unflatten(-1, (-1, 2) if rotation.interleaved else (2, -1)).unbind(pair)
        partners = torch.stack((-b, a), pair).flatten(-2)
        expected = torch.cat((turning * cos + partners * sin, rest), -1)
        if found.shape != expected.shape or found.dtype is not results[0].dtype:
            raise Unproven(_NO_MATCH)
        if not (found.double() - expected).abs().max() <= tolerance * expected.abs().max():
            raise Unproven(_NO_MATCH)
    return results[0], steps
