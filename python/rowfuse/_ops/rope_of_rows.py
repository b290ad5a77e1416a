"""`rope` of a q and a k that are still a linear's `[B, S, heads * D]`, with no views."""

from typing import Any, Final, NamedTuple

import torch
from torch import Tensor

from .._core.autograd import node, save
from .._core.routing import backward_route, needs_gradient
from .rope import BACKWARD, FORWARD, ROPE, RopeSettings


class _Settings(NamedTuple):
    heads: int
    interleaved: bool
    eps: float
    weight_offset: float
    llama_rounding: bool
    batch_invariant: bool
    sm_margin: int
    head_size: int


def apply(fields: tuple[Any, ...], sizes: tuple[int, int, int], inputs: tuple[Any, ...]) -> Any:
    """For `inputs` that can go straight to the kernel. `sizes` are B, S and the heads of k."""
    settings = tuple.__new__(_Settings, fields)
    if needs_gradient(*inputs):
        return _record(*inputs, settings, sizes)
    return FORWARD(settings, *inputs, True, True)[:2]


def _forward(ctx: Any, *arguments: Any) -> Any:
    q, k, cos, sin, q_weight, k_weight, settings, (batches, tokens, k_heads) = arguments
    ctx.settings, ctx.materialize_grads, rstd = settings, False, None
    if q_weight is not None:
        rstd = q.new_empty((batches, tokens, settings.heads + k_heads), dtype=torch.float32)
    outputs = FORWARD(settings, q, k, cos, sin, q_weight, k_weight, True, True, rstd)
    save(ctx, *ROPE.kept(arguments[:6], outputs))
    if constants := ROPE.constants(ctx.needs_input_grad, outputs):
        ctx.mark_non_differentiable(*constants)
    return outputs[:2]


def _backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
    (dq, dk), settings, needed = upstream, ctx.settings, ctx.needs_input_grad
    if dq is None and dk is None:
        return (None,) * 8
    saved = ROPE.unpacked(ctx, upstream)
    if dq is not None and dk is not None and backward_route(dq, dk, *saved) == "direct":
        batches, k_heads, tokens, size = dk.shape
        rows = [dq.new_empty(batches, tokens, it * size) for it in (settings.heads, k_heads)]
        weights = needed[4] or needed[5]
        found = BACKWARD(settings, dq, dk, *saved, *rows, weights, weights)
        return *rows, None, None, *found[2:], None, None
    size = settings.head_size
    heads = [it if it is None else it.unflatten(2, (-1, size)).transpose(1, 2) for it in saved[:2]]
    found = ROPE.gradients(RopeSettings(*settings[:7]), needed[:6], [*heads, *saved[2:]], upstream)
    rows = [it if it is None else it.transpose(1, 2).flatten(2) for it in found[:2]]
    return *rows, *found[2:], None, None


_record: Final = node("Rope", _forward, _backward)
