"""`rope`: the rotary embedding of queries and keys, with the norm that may come before it."""

from collections.abc import Sequence
from typing import Any, Final, NamedTuple, overload

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from .._core import autograd
from .._core.launch import kernel
from .._core.operator import Operator, Tensors
from .._core.routing import RECORDED, SIMULATE, needs_gradient
from .._core.sharding import Layout, share_a_mesh
from .._core.tensors import F32_MAX, accumulator, check_is_float, companion, converted
from .._native import directness, rope_directness
from .norm.plain import unrounded
from .norm.settings import (
    NormSettings,
    Rounding,
    backward_fields,
    checked_numbers,
    forward_fields,
    usual_settings,
)

# Of [B, heads, S, D], and the order in which the results lie.
_HEAD_AXES: Final = (0, 1, 2, None)
_BY_TOKEN: Final = (0, 2, 1, 3)


class RopeSettings(NamedTuple):
    heads: int  # of q
    interleaved: bool
    eps: float
    weight_offset: float
    llama_rounding: bool
    batch_invariant: bool = False
    sm_margin: int = 0


FORWARD: Final = kernel(
    "Rope",
    "q' k' cos sin q_weight k_weight -> q_out':q k_out':k rstd",
    lambda it: {"heads": it.heads, "interleaved": it.interleaved} | forward_fields(it),
)
BACKWARD: Final = kernel(
    "RopeBackward",
    "dq_out' dk_out' q' k' cos sin q_weight k_weight rstd -> "
    "dq':dq_out dk':dk_out dq_weight:q_weight dk_weight:k_weight",
    lambda it: {"heads": it.heads, "interleaved": it.interleaved} | backward_fields(it),
)


@overload
def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = ...,
    q_weight: Tensor | None = ...,
    k_weight: Tensor | None = ...,
    eps: float | None = ...,
    rounding: Rounding = ...,
    weight_offset: float = ...,
    batch_invariant: bool = ...,
    sm_margin: int = ...,
) -> tuple[Tensor, Tensor]: ...
@overload
def rope(
    q: Tensor,
    k: None,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = ...,
    q_weight: Tensor | None = ...,
    k_weight: None = ...,
    eps: float | None = ...,
    rounding: Rounding = ...,
    weight_offset: float = ...,
    batch_invariant: bool = ...,
    sm_margin: int = ...,
) -> tuple[Tensor, None]: ...
def rope(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float | None = None,
    rounding: Rounding = "single",
    weight_offset: float = 0.0,
    batch_invariant: bool = False,
    sm_margin: int = 0,
) -> tuple[Tensor, Tensor | None]:
    """`q` and `k`, with each pair (a, b) of columns turned to `(a cos - b sin, b cos + a sin)`.

    Each result has its input's shape and dtype, and lies in memory as `[B, S, heads, D]`.

    Args:
        q: `[B, heads, S, D]`, with any strides. So is `k`, which may have other heads or be None.
        cos: `[B or 1, S, R]`, as is `sin`: one entry for each of the first R columns. The other
            columns pass through.
        interleaved: Pairs are neighbours, not columns i and i + R/2.
        q_weight: With it, each head of `q` goes through `rms_norm` first, with `eps`, `rounding`
            and `weight_offset`. `k_weight` does the same for `k`.
    """
    options = eps, weight_offset, rounding, batch_invariant, sm_margin
    inputs = q, k, cos, sin, q_weight, k_weight
    if not is_dynamo_compiling() and (way := rope_directness(inputs, SIMULATE)):
        try:
            norm = usual_settings(False, 1, *options)
        except TypeError:
            norm = None
        if norm is not None:
            q, k = _direct(way, RopeSettings(q.size(1), bool(interleaved), *norm[2:]), inputs)
            return q, k
    check_is_float("q", q)
    numbers = checked_numbers(q.dtype, eps, weight_offset, rounding, sm_margin)
    cos, sin = _checked_tables(cos, sin)
    table = cos.shape
    q_weight = _checked_heads("q", q, q_weight, table)
    if k is not None:
        k_weight = _checked_heads("k", k, k_weight, table)
    elif k_weight is not None:
        raise ValueError("`k_weight` is given, but `k` is None")
    settings = RopeSettings(
        q.size(1), bool(interleaved), *numbers, bool(batch_invariant), sm_margin
    )
    if k is None or _share_a_launch(q, k, q_weight, k_weight):
        q, k = _in_kernel_types(settings, q, k, cos, sin, q_weight, k_weight)
        return q, k
    return _apart(_in_kernel_types, settings, q, k, cos, sin, q_weight, k_weight)


def is_one_launch(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """Whether the kernel takes these shapes, for tensors of any kind. `sin` has that of `cos`."""
    if (q.ndim, k.ndim, cos.ndim) != (4, 4, 3) or cos.requires_grad or sin.requires_grad:
        return False
    (batches, _, tokens, size), (table_batches, table_tokens, width) = q.shape, cos.shape
    is_alike = _share_a_launch(q, k, None, None) and k.size(2) == table_tokens == tokens
    has_work = batches * tokens > 0 and 0 < width <= size and not width % 2
    return is_alike and has_work and table_batches in (1, batches)


def _checked_tables(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    check_is_float("cos", cos)
    check_is_float("sin", sin)
    shape = cos.shape
    if len(shape) not in (2, 3) or shape[-1] % 2:
        raise ValueError(f"`cos` has shape {list(shape)}, but must be [B or 1, S, R] with R even")
    if sin.shape != shape:
        raise ValueError(f"`sin` has shape {list(sin.shape)}, but `cos` has {list(shape)}")
    return (cos, sin) if len(shape) == 3 else (cos[None], sin[None])


def _checked_heads(
    name: str, heads: Tensor, weight: Tensor | None, table: Sequence[int]
) -> Tensor | None:
    """Their weight, in a type that the kernels take."""
    check_is_float(name, heads)
    shape = heads.shape
    if len(shape) != 4:
        raise ValueError(f"`{name}` has shape {list(shape)}, but must be [B, heads, S, D]")
    if (table[0] != 1 and table[0] != shape[0]) or table[1] != shape[2] or table[2] > shape[3]:
        raise ValueError(
            f"`cos` has shape {list(table)}, but `{name}` of shape {list(shape)} needs "
            f"[{shape[0]} or 1, {shape[2]}, at most {shape[3]}]"
        )
    return None if weight is None else companion(f"{name}_weight", weight, shape[3:], heads.dtype)


def _share_a_launch(q: Tensor, k: Tensor, q_weight: Tensor | None, k_weight: Tensor | None) -> bool:
    if q.dtype is not k.dtype or (q_weight is None) != (k_weight is None):
        return False
    ours, theirs = q.shape, k.shape
    return ours[0] == theirs[0] and ours[3] == theirs[3] and theirs[1] != 0


def _in_kernel_types(settings: RopeSettings, *inputs: Any) -> Any:
    q, k, cos, sin, q_weight, k_weight = inputs
    if cos.dtype is not q.dtype or sin.dtype is not q.dtype:
        wide = accumulator(q.dtype)
        cos, sin = converted("cos", cos, wide), converted("sin", sin, wide)
    if q_weight is not None and k_weight is not None and q_weight.dtype is not k_weight.dtype:
        q_weight = converted("q_weight", q_weight, accumulator(q.dtype))
        k_weight = converted("k_weight", k_weight, q_weight.dtype)
    return apply(settings, q, k, cos, sin, q_weight, k_weight)


def apply(settings: RopeSettings, *inputs: Any) -> Any:
    """`(q, k)` for valid `(q, k, cos, sin, q_weight, k_weight)`, by any route."""
    way = 0 if is_dynamo_compiling() else directness(inputs, SIMULATE)
    if way and 0 <= settings.eps <= F32_MAX and inputs[2].numel():
        return _direct(way, settings, inputs)
    return (
        ROPE(settings, *inputs)
        if _may_share_a_node(*inputs[:2])
        else _apart(ROPE, settings, *inputs)
    )


def together(settings: RopeSettings, *inputs: Any) -> Any:
    """`apply`, for a q and a k that are known to come from one node."""
    return ROPE(settings, *inputs)


def apart(settings: RopeSettings, *inputs: Any) -> Any:
    """`apply`, with a node for each."""
    return ROPE(settings, *inputs) if inputs[1] is None else _apart(ROPE, settings, *inputs)


def _direct(way: int, settings: RopeSettings, inputs: Tensors) -> Any:
    """`way` is their `directness`."""
    if way != RECORDED:
        return FORWARD(settings, *inputs, True, True)[:2]
    q, k, cos, sin, _, _ = inputs
    if cos.requires_grad or sin.requires_grad:
        return ROPE.fall_back(settings, *inputs)
    if k is None or autograd.may_share_a_node(q, k):
        return ROPE.record(*inputs, settings)
    return _apart(ROPE, settings, *inputs)


def _may_share_a_node(q: Tensor, k: Tensor | None) -> bool:
    return (
        k is None or is_compiling() or not needs_gradient(q, k) or autograd.may_share_a_node(q, k)
    )


def _apart(rotate: Any, settings: RopeSettings, *inputs: Any) -> tuple[Tensor, Tensor]:
    q, k, cos, sin, q_weight, k_weight = inputs
    return (
        rotate(settings._replace(heads=q.size(1)), q, None, cos, sin, q_weight, None)[0],
        rotate(settings._replace(heads=k.size(1)), k, None, cos, sin, k_weight, None)[0],
    )


class Rope(Operator):
    name, settings_type = "rope", RopeSettings
    inputs = "q", "k", "cos", "sin", "q_weight", "k_weight"
    results, statistics = ("q_out", "k_out"), ("rstd",)

    def takes(self, settings: RopeSettings, _q: Any, _k: Any, cos: Any, sin: Any, *_: Any) -> bool:
        is_taken = settings.heads != 0 and cos.numel() != 0 and 0 <= settings.eps <= F32_MAX
        return is_taken and not needs_gradient(cos, sin)

    def forward(self, settings: RopeSettings, with_statistics: bool, *inputs: Any) -> Any:
        (q, k, _, _, q_weight, _), rstd = inputs, None
        if with_statistics and q_weight is not None:
            batch, heads, tokens, _ = q.shape
            heads += 0 if k is None else k.size(1)
            rstd = q.new_empty((batch, tokens, heads), dtype=torch.float32)
        return FORWARD(settings, *inputs, True, True, rstd)

    def kept(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        """Only the norm's backward reads q and k."""
        return (None, None, *inputs[2:], None) if inputs[4] is None else (*inputs, outputs[2])

    def constants(self, needed: Sequence[bool], results: Tensors) -> Tensors:
        if not (needed[0] or needed[4]):
            return results[:1]
        return () if needed[1] or needed[5] or results[1] is None else results[1:2]

    def unpacked(self, ctx: Any, upstream: Tensors) -> Tensors:
        """A backward through one result frees what the other's needs, so this keeps it."""
        if (upstream[0] is not None and upstream[1] is not None) or is_compiling():
            return Operator.unpacked(self, ctx, upstream)
        needed, is_last = ctx.needs_input_grad, not autograd.keeps_graph()
        side = int(upstream[0] is None)
        if (rest := getattr(ctx, "rest", None)) and side != ctx.spent:
            ctx.rest = None if is_last else rest
            for each, version in rest:
                if each is not None and each._version != version:
                    autograd.refuse_modified(each)
            return [each for each, _ in rest]
        saved = Operator.unpacked(self, ctx, upstream)
        if is_last and (needed[0] or needed[4]) and (needed[1] or needed[5]):
            # What only this backward reads is let go.
            ctx.spent, mine = side, (side, 4 + side)
            rest = [None if place in mine else each for place, each in enumerate(saved)]
            ctx.rest = [(each, None if each is None else each._version) for each in rest]
        return saved

    def gradients(
        self, settings: Any, needed: Sequence[bool], saved: Tensors, upstream: Tensors
    ) -> Tensors:
        if upstream[0] is not None and upstream[1] is not None:
            return Operator.gradients(self, settings, needed, saved, upstream)
        # As after separate calls, the inputs of a result that is not used get no gradient.
        side, rstd = int(upstream[0] is None), saved[6]
        if rstd is not None:
            rstd = rstd[..., settings.heads :] if side else rstd[..., : settings.heads]
        found = Operator.gradients(
            self,
            settings._replace(heads=upstream[side].size(1)),
            (needed[side], False, False, False, needed[4 + side], False),
            (saved[side], None, *saved[2:4], saved[4 + side], None, rstd),
            (upstream[side], None),
        )
        return (None, found[0], None, None, None, found[4]) if side else found

    def backward(self, settings: RopeSettings, needed: Sequence[bool], *tensors: Any) -> Tensors:
        weights = needed[4] or needed[5]
        found = BACKWARD(settings, *tensors[7:], *tensors[:7], True, True, weights, weights)
        return *found[:2], None, None, *found[2:]

    def gradients_in_torch(
        self, settings: Any, needed: Sequence[bool], kept: Tensors, upstream: Tensors
    ) -> Tensors:
        """The rotation is linear, so zeros serve for a q and k that were not kept."""
        inputs = list(kept)
        for side, like in enumerate(upstream):
            if inputs[side] is None and like is not None:
                inputs[side] = torch.zeros(like.shape, dtype=like.dtype, device=like.device)
        return Operator.gradients_in_torch(self, settings, needed, inputs, upstream)

    def in_torch(self, settings: RopeSettings, *inputs: Any) -> Tensors:
        q, k, cos, sin, q_weight, k_weight = inputs
        q_out = _rotated(q, cos, sin, q_weight, settings)
        return q_out, None if k is None else _rotated(k, cos, sin, k_weight, settings)

    def on_shards(self, settings: RopeSettings, *inputs: Any) -> Tensors | None:
        q, k, cos, sin, q_weight, k_weight = inputs
        if not share_a_mesh(q, k, q_weight, k_weight, constants=[cos, sin]):
            return None
        layout = Layout((q, _HEAD_AXES))
        if k is not None and (Layout((k, _HEAD_AXES)).cuts != layout.cuts or len(k) != len(q)):
            # As where there are fewer heads of keys than ranks.
            return _apart(self, settings, *inputs)
        table_axes = (0 if len(cos) == len(q) else None, 2, None)
        local = [layout.local(it, _HEAD_AXES, is_saved=q_weight is not None) for it in (q, k)]
        local += [layout.local(each, table_axes) for each in (cos, sin)]
        local += [layout.local(each) for each in (q_weight, k_weight)]
        if k is None or (local[0].size(1) and local[1].size(1)):
            outputs = self(settings._replace(heads=local[0].size(1)), *local)
        else:
            # A launch needs heads of both.
            outputs = _apart(self, settings, *local)
        outputs = layout.watched(*outputs[: 1 if k is None else 2])
        k_out = None if k is None else layout.spread(outputs[1], _HEAD_AXES, k.shape, _BY_TOKEN)
        return layout.spread(outputs[0], _HEAD_AXES, q.shape, _BY_TOKEN), k_out


def _rotated(
    heads: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, settings: RopeSettings
) -> Tensor:
    x = heads.transpose(1, 2).to(accumulator(heads.dtype))
    if weight is not None:
        x = unrounded(NormSettings(False, 1, *settings[2:]), x, weight, None, heads.dtype)
    half = cos.size(-1) // 2
    turned, rest = x[..., : 2 * half], x[..., 2 * half :]
    if settings.interleaved:
        partners = torch.stack([-turned[..., 1::2], turned[..., ::2]], -1).flatten(-2)
    else:
        partners = torch.cat([-turned[..., half:], turned[..., :half]], -1)
    turned = turned * cos[:, :, None] + partners * sin[:, :, None]
    return torch.cat([turned, rest], -1).to(heads.dtype).contiguous().transpose(1, 2)


ROPE: Final = Rope()
