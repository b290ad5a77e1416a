"""Shows that a function of heads, cosines and sines is a rotary embedding, and finds which."""

from contextlib import suppress
from itertools import product
from typing import Any, Final, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from .._core.autograd import has_custom_backward
from .._core.observing import Recorder, autocast_flags
from .._core.routing import DTYPES
from .._core.sites import Unproven

# Which columns turn together. Regrouped ones are neighbours in the input, and halves in the result.
Pairs = Literal["halves", "neighbours", "regrouped"]
# How the tables become one entry for each column that turns:
#   whole      they are that already.
#   twice      they serve each half of the columns.
#   halved     their first half does.
#   spread     each entry of their first half serves two neighbours.
#   alternate  each even cosine and each odd sine does.
Tables = Literal["whole", "twice", "halved", "spread", "alternate"]

# In a `Call`, the place of a tensor and of a pair of them.
TENSOR: Final = Tensor
PAIR: Final = Tensor, Tensor

_REARRANGING: Final = {
    *("getitem", "setitem", "unsqueeze", "cat", "concat", "stack", "chunk", "split", "unbind"),
    *("neg", "flatten", "unflatten", "view", "reshape", "transpose", "repeat_interleave"),
    *("empty_like", "to", "device"),
}
# Batches, those of the tables, heads of q and of k, tokens, and the size of a head.
_SHAPES: Final = ((2, 2, 4, 2, 3, 16), (3, 1, 3, 3, 5, 24), (1, 1, 2, 1, 1, 8))
_NO_MATCH: Final = "it is none of our rotations"


class Call(NamedTuple):
    """Its tensors are one or two of heads, then the cosines and the sines."""

    arguments: tuple[object, ...]
    keywords: tuple[str, ...]  # of the last arguments
    heads_rank: int
    table_rank: int
    # Tables of rank 4 show where the tokens are, and the function may not care.
    are_tokens_first: bool = True

    def head_count(self) -> int:
        return self.arguments.count(TENSOR) + 2 * self.arguments.count(PAIR) - 2


class Rotation(NamedTuple):
    token_dim: int
    pairs: Pairs
    tables: Tables
    may_be_partial: bool = False
    is_contiguous: bool = False  # whether the results are. If not, they lie as the inputs do
    # For those of the heads and of the tables: the results' dtype.
    dtypes: dict[tuple[torch.dtype, torch.dtype], torch.dtype] = {}  # noqa: RUF012, a constant

    def standard_heads(self, heads: Tensor) -> Tensor:
        """As `[B, heads, S, D]`, with its columns in the order of the result's."""
        if self.pairs == "regrouped":
            heads = heads.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2)
        if self.token_dim == 2:
            return heads
        return (heads if self.token_dim else heads[None]).transpose(1, 2)

    def own_heads(self, heads: Tensor) -> Tensor:
        if self.token_dim == 2:
            return heads
        return heads.transpose(1, 2) if self.token_dim else heads.transpose(1, 2).squeeze(0)

    def is_usual(self, dtype: torch.dtype, cos: Tensor, sin: Tensor, is_whole: bool) -> bool:
        """Whether the kernel's operands and results are the function's, with nothing between."""
        token_dim, pairs, tables, may_be_partial, is_contiguous, dtypes = self
        is_alike = (token_dim, tables, is_contiguous) == (
            2,
            "whole",
            False,
        ) and pairs != "regrouped"
        is_taken = (is_whole or may_be_partial) and not (cos.requires_grad or sin.requires_grad)
        return is_alike and is_taken and dtypes.get((dtype, cos.dtype)) is dtype

    def standard_table(self, table: Tensor, is_sin: bool) -> Tensor:
        """As `[B or 1, S, R]`, unless it has one for each head."""
        if table.dim() != 3:
            table = table[None] if table.dim() == 2 else table.squeeze(3 - self.token_dim)
        if self.tables == "whole":
            return table
        if self.tables != "twice":
            is_alternate, half = self.tables == "alternate", table.size(-1) // 2
            table = table[..., int(is_sin) :: 2] if is_alternate else table[..., :half]
        is_repeated = self.tables in ("twice", "halved")
        return torch.cat((table, table), -1) if is_repeated else table.repeat_interleave(2, -1)


def prove(function: Any, call: Call) -> Rotation:
    if call.heads_rank not in (3, 4) or call.table_rank not in (2, 3, 4):
        raise Unproven(_NO_MATCH)
    if function.__closure__ or {"device", "type"} <= set(function.__code__.co_names):
        raise Unproven("it depends on the device, or on a variable around it")
    refusals = []
    token_dims: tuple[int, ...] = (0,) if call.heads_rank == 3 else (2, 1)
    if call.heads_rank == call.table_rank == 4:
        token_dims = (1 if call.are_tokens_first else 2,)
    for form in product(token_dims, get_args(Pairs), get_args(Tables)):
        probe = _Probe(function, call, Rotation(*form))
        try:
            steps = [probe.check(shape)[1] for shape in _SHAPES]
        except Unproven as refusal:
            refusals.append(str(refusal))
        else:
            return _with_its_limits(probe, steps)
    raise Unproven(_NO_MATCH if _NO_MATCH in refusals else refusals[0])


def _with_its_limits(probe: "_Probe", steps: list[Any]) -> Rotation:
    with torch.no_grad():
        steps.append(probe.check(_SHAPES[0])[1])
    with autocast_flags():
        steps.append(probe.check(_SHAPES[0])[1])
    steps.append(probe.run(probe.inputs((2**6, 2**6, 2**7, 2**3, 2**20, 2**8), device="meta"))[1])
    if any(each != steps[0] for each in steps):
        raise Unproven("it depends on the sizes, on autocast or on whether there is a gradient")
    dtypes, may_be_partial, is_contiguous = {}, False, probe.check(_SHAPES[0])[0].is_contiguous()
    for pair in product(DTYPES, (*DTYPES, torch.float64)):
        with suppress(Unproven):
            dtypes[pair] = probe.check(_SHAPES[0], *pair)[0].dtype
    with suppress(Unproven):
        parts = [probe.check(it, share=n)[0] for it, n in zip(_SHAPES, (4, 2, 2), strict=True)]
        may_be_partial = parts[0].is_contiguous() == is_contiguous
    return Rotation(*probe.rotation[:3], may_be_partial, is_contiguous, dtypes)


class _Probe(NamedTuple):
    function: Any
    call: Call
    rotation: Rotation

    def inputs(
        self,
        shape: tuple[int, ...],
        dtype: torch.dtype = torch.float32,
        table_dtype: torch.dtype = torch.float32,
        share: int = 1,
        device: str = "cpu",
    ) -> list[Tensor]:
        batches, table_batches, *counts, tokens, size = shape
        generator, token_dim = torch.Generator().manual_seed(0), self.rotation.token_dim

        def normal(*shape: int) -> Tensor:
            if device == "meta":
                return torch.empty(shape, dtype=torch.float32, device=device)
            return torch.randn(shape, generator=generator, dtype=torch.float32)

        tensors = []
        for count in counts[: self.call.head_count()]:
            # They lie in another order than the tables, to show which the results follow.
            inner = (tokens, count, size) if token_dim == 2 else (count, tokens, size)
            heads = 300 * normal(*[batches][: self.call.heads_rank - 3], *inner)
            tensors.append(heads.to(dtype).requires_grad_().transpose(-3, -2))
        table = [table_batches if token_dim else 1, tokens]
        if self.call.table_rank == 4:
            table.insert(3 - token_dim, 1)
        width = size // share // (2 if self.rotation.tables == "twice" else 1)
        # Tables that are no cosines and sines show which entry each column uses.
        tables = [normal(width, *table[1 - self.call.table_rank :]) for _ in range(2)]
        return tensors + [each.movedim(0, -1).to(table_dtype) for each in tables]

    def run(self, inputs: list[Tensor]) -> tuple[Any, list[str]]:
        tensors, recorder = iter(inputs), Recorder(_REARRANGING)
        given = [
            next(tensors) if it is TENSOR else (next(tensors), next(tensors)) if it == PAIR else it
            for it in self.call.arguments
        ]
        positions = len(given) - len(self.call.keywords)
        keywords = dict(zip(self.call.keywords, given[positions:], strict=True))
        try:
            with recorder:
                results = self.function(*given[:positions], **keywords)
        except Exception:
            refusal = recorder.refusal.replace("its forward", "it")
            raise Unproven(refusal or "it fails on a probe") from None
        results = (results,) if len(inputs) == 3 else results
        is_whole = type(results) is tuple and [*map(type, results)] == [Tensor] * len(inputs[2:])
        if recorder.refusal or not is_whole or any(each._version for each in inputs):
            raise Unproven(_NO_MATCH)
        for each in results:
            if torch.is_grad_enabled() and (not each.requires_grad or has_custom_backward(each)):
                raise Unproven("it has a gradient of its own")
        return results, [name for name, _ in recorder.steps]

    def check(self, shape: tuple[int, ...], *how: Any, **more: Any) -> tuple[Tensor, list[str]]:
        """The first result and the steps. Raises `Unproven` unless the results are ours."""
        inputs, rotation = self.inputs(shape, *how, **more), self.rotation
        results, steps = self.run(inputs)
        cos, sin = (
            rotation.standard_table(each, is_sin).double()[:, None]
            for each, is_sin in zip(inputs[-2:], (False, True), strict=True)
        )
        tolerance = 4 * max(torch.finfo(each.dtype).eps for each in inputs)
        for heads, found in zip(inputs, results, strict=False):
            x = rotation.standard_heads(heads.detach().double())
            turning, rest = x.tensor_split([cos.size(-1)], -1)
            pair = -1 if rotation.pairs == "neighbours" else -2
            a, b = turning.unflatten(-1, (-1, 2) if pair == -1 else (2, -1)).unbind(pair)
            partners = torch.stack((-b, a), pair).flatten(-2)
            expected = rotation.own_heads(torch.cat((turning * cos + partners * sin, rest), -1))
            if found.shape != expected.shape or found.dtype is not results[0].dtype:
                raise Unproven(_NO_MATCH)
            # All are contiguous, or all lie as their inputs do.
            dense = found if results[0].is_contiguous() else found.transpose(-3, -2)
            is_near = (found.double() - expected).abs().max() <= tolerance * expected.abs().max()
            if not is_near or not dense.is_contiguous():
                raise Unproven(_NO_MATCH)
        return results[0], steps
