"""The head's loss as an operator, and its gradient.

For a sum, the forward also computes the gradients while it has each chunk's logits, and the
backward only scales them. Otherwise the backward computes the logits again.
"""

from collections.abc import Sequence
from typing import Any, Final

import torch
from torch import Tensor

from .. import _fallback, _native
from .._launch import operation
from .._loss_autograd import new_loss
from .._routing import DTYPES, backward_route, route
from .._settings import LOSS_SCHEMA, LossSettings
from .._sharded.classes import check_is_first_order
from .._sharded.loss_kernels import ShardLoss, new_merged
from .._tensors import per_row
from .operators import (
    HEAD_FIELDS,
    fake_gradients,
    for_every_input,
    head_operator,
    load,
    save,
    spread,
)
from .products import Gradients, Head, late_gradients, new_gradients, sweep

# The reduction is "sum" or "none". Only a sum has a divisor.
_TARGETS: Final = "Tensor target, Tensor? class_weights, Tensor? divisor"
# A quarter of the largest f16.
_F16_SCALE: Final = 2.0**14
# With that quarter, z-loss overflows only past four times this log-sum-exp.
_LARGE_LSE: Final = 128.0


def loss_in_torch(
    head: Head,
    target: Tensor,
    class_weights: Tensor | None,
    divisor: Tensor | None,
    settings: LossSettings,
) -> Tensor:
    logits = head.whole_logits()
    logits = logits if logits.dtype == torch.float64 else logits.float()
    loss = _fallback.cross_entropy(logits, target, class_weights, settings)
    return loss if divisor is None else loss / divisor


def _f16_scale(like: Tensor, class_weights: Tensor | None, z_loss: float) -> Tensor:
    """The forward cannot know the loss scale, without which most of an f16 gradient would
    underflow. So it fills the format with a scale of its own."""
    largest = like.new_ones((), dtype=torch.float32)
    if class_weights is not None:
        largest = class_weights.abs().max().float().clamp(min=2.0**-64)
    return (_F16_SCALE / (largest + 2 * z_loss * _LARGE_LSE)).log2().floor().exp2()


def _early_gradients(head: Head, wanted: Sequence[bool]) -> Gradients:
    # Only f32 can hold sums at the scale that fills f16.
    return new_gradients(head, wanted, wide=head.dtype == torch.float16)


def _forward(
    head: Head,
    wanted: list[bool],
    target: Tensor,
    class_weights: Tensor | None,
    divisor: Tensor | None,
    host_flag: int | None,
    *fields: Any,
) -> tuple[Tensor, list[Tensor]]:
    """The loss. With `wanted` gradients, also those and then a factor that they still lack.
    A shard of the classes ends with what it knows of the whole rows."""
    settings, losses = LossSettings(*fields), per_row(head.input, 1)
    gradients = _early_gradients(head, wanted)
    early = [each for each in gradients if each is not None]
    # The kernel divides by this, and the factor makes up the difference.
    applied = losses.new_ones(()) if divisor is None else divisor.where(divisor != 0, 1.0)
    if early and head.dtype == torch.float16:
        applied = 1 / _f16_scale(losses, class_weights, settings.z_loss)
    if shard := head.shard():
        steps = ShardLoss(shard, len(head.weight), class_weights, settings)
        losses, *merged = _sweep_shard(head, steps, target, gradients, applied)
        loss = losses if settings.reduction == "none" else losses.sum()
        loss = loss if divisor is None else loss / divisor
        return loss, [*early, _share(applied, divisor), *merged] if early else merged
    unreduced = settings._replace(reduction="none")

    def visit(rows: slice, logits: Tensor) -> None:
        outputs = losses[rows], None, logits if early else None
        _native.cross_entropy(
            unreduced, logits, target[rows], class_weights, *outputs, host_flag, applied
        )

    sweep(head, visit, gradients)
    if settings.reduction == "none":
        return losses, []
    loss = losses.sum() * (applied if divisor is None else applied / divisor)
    return loss, [*early, _share(applied, divisor)] if early else []


def _sweep_shard(
    head: Head, steps: ShardLoss, target: Tensor, gradients: Gradients, divisor: Tensor
) -> Sequence[Tensor]:
    """The weight's gradient adds up a chunk's rows, so it needs them whole: an exchange for each
    chunk costs far less than its logits a second time. With no gradient, one serves all chunks."""
    summary, merged = steps.new_summary(target, len(target)), []
    has_gradients = any(each is not None for each in gradients)

    def visit(rows: slice, logits: Tensor) -> None:
        steps.summarise(logits, target[rows], summary[:, rows])
        if has_gradients:
            merged.append(steps.merge(summary[:, rows]))
            whole = merged[-1][1:]
            steps.write_gradient(logits, target[rows], *whole, gradient=logits, divisor=divisor)

    sweep(head, visit, gradients)
    if not merged:
        return steps.merge(summary)
    return [torch.cat(chunks, -1) for chunks in zip(*merged, strict=True)]


def _share(upstream: Tensor, divisor: Tensor | None) -> Tensor:
    """A mean over no target has a gradient of zeros."""
    return upstream if divisor is None else (upstream / divisor).where(divisor != 0, 0.0)


def _fake_forward(head: Head, wanted: list[bool], *others: Any) -> tuple[Tensor, list[Tensor]]:
    early = [each for each in _early_gradients(head, wanted) if each is not None]
    factors = [head.input.new_empty((), dtype=torch.float32)] if early else []
    merged = list(new_merged(head.input)[1:]) if head.groups else []
    return new_loss(head.input, _settings_among(others).reduction), early + factors + merged


def _settings_among(arguments: Sequence[Any]) -> LossSettings:
    return LossSettings(*arguments[-len(LossSettings._fields) :])


def _recompute(
    head: Head,
    wanted: list[bool],
    target: Tensor,
    class_weights: Tensor | None,
    divisor: Tensor | None,
    upstream: Tensor,
    peak: Tensor,
    sums: Tensor,
    *fields: Any,
) -> list[Tensor]:
    upstream, losses = _share(upstream, divisor).contiguous(), per_row(head.input, 1)
    settings, shard = LossSettings(*fields)._replace(reduction="none"), head.shard()
    steps = shard and ShardLoss(shard, len(head.weight), class_weights, settings)
    launch = operation("CrossEntropy", **settings.native())

    def visit(rows: slice, logits: Tensor) -> None:
        operands = {"gradient": logits, "upstream": upstream[rows] if upstream.dim() else upstream}
        if steps:
            steps.write_gradient(logits, target[rows], peak[rows], sums[:, rows], **operands)
        else:
            operands |= {"logits": logits, "targets": target[rows], "loss": losses[rows]}
            launch(1, class_weights=class_weights, **operands)

    return late_gradients(head, wanted, visit)


linear_cross_entropy: Final = head_operator(
    "linear_cross_entropy",
    f"bool[] wanted, {_TARGETS}, int? host_flag, {LOSS_SCHEMA}",
    "(Tensor, Tensor[])",
    _forward,
    _fake_forward,
)
linear_cross_entropy_backward: Final = head_operator(
    "linear_cross_entropy_backward",
    f"bool[] wanted, {_TARGETS}, Tensor upstream, Tensor? peak, Tensor? sums, {LOSS_SCHEMA}",
    "Tensor[]",
    _recompute,
    fake_gradients,
)


def _set_up(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, list[Tensor]]) -> None:
    ctx.early, target, class_weights, divisor, *others = inputs[HEAD_FIELDS:]
    ctx.settings = _settings_among(others)
    ctx.mark_non_differentiable(*output[1])
    save(ctx, inputs, target, class_weights, divisor, *output[1])


def _backward(ctx: Any, upstream: Tensor | None, _early: object) -> tuple[Tensor | None, ...]:
    if upstream is None:
        return for_every_input(ctx, [])
    head, wanted, (target, class_weights, divisor, *early) = load(ctx)
    targets = target, class_weights, divisor
    chosen = backward_route(upstream, *head.tensors())
    merged = [None, None]
    if head.groups:
        check_is_first_order(chosen)
        early, merged = early[:-2], early[-2:]
    if chosen == "torch":

        def loss(*tensors: Any) -> Tensor:
            return loss_in_torch(Head(*tensors, *ctx.head_settings), *targets, ctx.settings)

        return for_every_input(ctx, _fallback.gradients(loss, head.tensors(), upstream))
    if ctx.early != wanted:
        found = linear_cross_entropy_backward(
            *head, wanted, *targets, upstream, *merged, *ctx.settings
        )
        return for_every_input(ctx, spread(found, wanted))

    factor, gradients = upstream * early.pop(), spread(early, wanted)
    if chosen == "direct":
        # They are scaled where they lie, so a second backward must compute its own.
        ctx.early = None
    scaled = [
        None if each is None or of is None else _scaled(each, factor, of.dtype, chosen == "direct")
        for each, of in zip(gradients, head.tensors(), strict=True)
    ]
    return for_every_input(ctx, scaled)


def _scaled(gradient: Tensor, factor: Tensor, dtype: torch.dtype, is_eager: bool) -> Tensor:
    # With a dimension, the factor makes the product f32. Without, a GPU would first round it.
    factor = factor.reshape([1] * gradient.dim())
    if not is_eager:
        return (gradient * factor).to(dtype)
    # `data` has a version counter of its own, lest a second backward find the saved one changed.
    out = gradient.data if gradient.dtype == dtype else torch.empty_like(gradient, dtype=dtype)
    is_taken = dtype in DTYPES and gradient.dtype in (dtype, torch.float32) and gradient.numel()
    if is_taken and factor.dtype is torch.float32 and route(gradient, factor) == "direct":
        # PyTorch's product of two dtypes has no wide accesses.
        operation("Rescale")(1, x=gradient, factor=factor, y=out)
        return out
    return torch.mul(gradient, factor, out=out)


linear_cross_entropy.register_autograd(_backward, setup_context=_set_up)
