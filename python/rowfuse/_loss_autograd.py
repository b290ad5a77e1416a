"""Cross-entropy under autograd: a function for eager mode, and operators for tracing.

Here the classes are the last dimension of the logits, and the loss is float32.
"""

from typing import Any, Literal

import torch
from torch import Tensor

from . import _fallback, _native
from ._routing import DEVICE_TYPES, backward_route, direct_apply
from ._settings import LossSettings
from ._tensors import dense_like, per_row

# When and where the gradient is written:
#   early    by the forward, in the same pass as the loss, on the bet that the upstream gradient
#            will be 1. The backward tests that on the device, and recomputes if it is not.
#   late     by the backward.
#   inplace  by the backward, over the logits.
GradientPlan = Literal["early", "late", "inplace"]


def new_loss(logits: Tensor, reduction: str) -> Tensor:
    return per_row(logits, 1) if reduction == "none" else logits.new_empty((), dtype=torch.float32)


def _backward(ctx: Any, upstream: Tensor) -> Tensor | None:
    logits, target, weight, lse, early_gradient = ctx.saved_tensors
    settings: LossSettings = ctx.settings
    chosen = backward_route(upstream)
    if chosen == "torch":
        return _backward_in_torch(logits, target, weight, upstream, settings)
    gradient: Tensor
    if chosen == "operator":
        gradient = cross_entropy_backward(logits, target, weight, lse, upstream, *settings)
        return gradient

    plan: GradientPlan = ctx.plan
    if plan == "early":
        # Autograd may keep this buffer as `.grad` and add to it. So it is handed over only once,
        # and with a version counter of its own, lest a second backward find the saved one changed.
        gradient, ctx.plan = early_gradient.data, "late"
    else:
        gradient = logits.detach() if plan == "inplace" else dense_like(logits)
    _native.cross_entropy_backward(
        settings, logits, target, weight, lse, upstream, gradient, plan == "early"
    )
    if plan == "inplace":
        torch.autograd.graph.increment_version(logits)
    return gradient


def _backward_in_torch(
    logits: Tensor, target: Tensor, weight: Tensor | None, upstream: Tensor, settings: LossSettings
) -> Tensor | None:
    def loss(logits: Tensor) -> Tensor:
        rows = logits.float().reshape(target.numel(), logits.shape[-1])
        flat = _fallback.cross_entropy(rows, target.flatten(), weight, settings)
        return flat.reshape(upstream.shape)

    return _fallback.gradients(loss, [logits], upstream)[0]


class RowfuseCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        target: Tensor,
        weight: Tensor | None,
        bad_target: Tensor | None,
        settings: LossSettings,
        plan: GradientPlan,
    ) -> Tensor:
        # f16 comes with a loss scale, and unreduced losses with weights: the bet would be lost.
        if plan == "early" and (logits.dtype is torch.float16 or settings.reduction == "none"):
            plan = "late"
        loss, lse = new_loss(logits, settings.reduction), per_row(logits, 1)
        gradient = dense_like(logits) if plan == "early" else None
        _native.cross_entropy(settings, logits, target, weight, loss, lse, gradient, bad_target)
        ctx.save_for_backward(logits, target, weight, lse, gradient)
        ctx.settings, ctx.plan = settings, plan
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return _backward(ctx, upstream), None, None, None, None, None


direct = direct_apply(RowfuseCrossEntropy)


@torch.library.custom_op("rowfuse::cross_entropy", mutates_args=(), device_types=DEVICE_TYPES)
def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
    z_loss: float,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:
    """The loss, and the log-sum-exp of each row."""
    settings = LossSettings(reduction, ignore_index, label_smoothing, z_loss, softcap)
    loss, lse = new_loss(logits, reduction), per_row(logits, 1)
    _native.cross_entropy(settings, logits, target, weight, loss, lse, None, None)
    return loss, lse


@cross_entropy.register_fake
def _(
    logits: Tensor, target: Tensor, weight: Tensor | None, reduction: str, *settings: Any
) -> tuple[Tensor, Tensor]:
    return new_loss(logits, reduction), per_row(logits, 1)


def _set_up_operator(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    logits, target, weight, *fields = inputs
    _, lse = output
    ctx.mark_non_differentiable(lse)
    ctx.save_for_backward(logits, target, weight, lse, None)
    ctx.settings, ctx.plan = LossSettings(*fields), "late"


def _operator_backward(ctx: Any, upstream: Tensor, _lse: Tensor) -> tuple[Tensor | None, ...]:
    return (_backward(ctx, upstream), None, None) + (None,) * len(ctx.settings)


cross_entropy.register_autograd(_operator_backward, setup_context=_set_up_operator)


@torch.library.custom_op(
    "rowfuse::cross_entropy_backward", mutates_args=(), device_types=DEVICE_TYPES
)
def cross_entropy_backward(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    lse: Tensor,
    upstream: Tensor,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
    z_loss: float,
    softcap: float | None,
) -> Tensor:
    """The gradient of the logits."""
    settings = LossSettings(reduction, ignore_index, label_smoothing, z_loss, softcap)
    gradient = dense_like(logits)
    _native.cross_entropy_backward(settings, logits, target, weight, lse, upstream, gradient, False)
    return gradient


@cross_entropy_backward.register_fake
def _(logits: Tensor, *others: Any) -> Tensor:
    return dense_like(logits)
