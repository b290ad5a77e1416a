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
from .._routing import backward_route
from .._settings import LossSettings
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
_SETTINGS: Final = (
    "str reduction, int ignore_index, float label_smoothing, float z_loss, float? softcap, "
    "bool batch_invariant, int sm_margin"
)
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
    """The loss. With `wanted` gradients, also those and then a factor that they still lack."""
    settings, losses = LossSettings(*fields), per_row(head.input, 1)
    gradients = _early_gradients(head, wanted)
    early = [each for each in gradients if each is not None]
    # The kernel divides by this, and the factor makes up the difference.
    applied = losses.new_ones(()) if divisor is None else divisor.where(divisor != 0, 1.0)
    if early and head.dtype == torch.float16:
        applied = 1 / _f16_scale(losses, class_weights, settings.z_loss)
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


def _share(upstream: Tensor, divisor: Tensor | None) -> Tensor:
    """A mean over no target has a gradient of zeros."""
    return upstream if divisor is None else (upstream / divisor).where(divisor != 0, 0.0)


def _fake_forward(head: Head, wanted: list[bool], *others: Any) -> tuple[Tensor, list[Tensor]]:
    early = [each for each in _early_gradients(head, wanted) if each is not None]
    factors = [head.input.new_empty((), dtype=torch.float32)] if early else []
    return new_loss(head.input, _settings_among(others).reduction), early + factors


def _settings_among(arguments: Sequence[Any]) -> LossSettings:
    return LossSettings(*arguments[-len(LossSettings._fields) :])


def _recompute(
    head: Head,
    wanted: list[bool],
    target: Tensor,
    class_weights: Tensor | None,
    divisor: Tensor | None,
    upstream: Tensor,
    *fields: Any,
) -> list[Tensor]:
    upstream, losses = _share(upstream, divisor).contiguous(), per_row(head.input, 1)
    options = LossSettings(*fields)._replace(reduction="none")._asdict()
    launch_options = {name: options.pop(name) for name in ("batch_invariant", "sm_margin")}
    launch = operation("CrossEntropy", loss_options=options, options=launch_options)

    def visit(rows: slice, logits: Tensor) -> None:
        launch(
            logits=logits,
            targets=target[rows],
            loss=losses[rows],
            class_weights=class_weights,
            gradient=logits,
            upstream=upstream[rows] if upstream.dim() else upstream,
        )

    return late_gradients(head, wanted, visit)


linear_cross_entropy: Final = head_operator(
    "linear_cross_entropy",
    f"bool[] wanted, {_TARGETS}, int? host_flag, {_SETTINGS}",
    "(Tensor, Tensor[])",
    _forward,
    _fake_forward,
)
linear_cross_entropy_backward: Final = head_operator(
    "linear_cross_entropy_backward",
    f"bool[] wanted, {_TARGETS}, Tensor upstream, {_SETTINGS}",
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
    if chosen == "torch":

        def loss(*tensors: Any) -> Tensor:
            return loss_in_torch(Head(*tensors, *ctx.head_settings), *targets, ctx.settings)

        return for_every_input(ctx, _fallback.gradients(loss, head.tensors(), upstream))
    if ctx.early != wanted:
        found = linear_cross_entropy_backward(*head, wanted, *targets, upstream, *ctx.settings)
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
    return torch.mul(gradient, factor, out=out)


linear_cross_entropy.register_autograd(_backward, setup_context=_set_up)
