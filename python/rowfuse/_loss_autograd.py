"""Cross-entropy as operators that can be traced, and its gradient by each route.

Here the classes are the last dimension of the logits, and the loss is float32.
"""

from typing import Any

import torch
from torch import Tensor

from . import _fallback, _native
from ._routing import DEVICE_TYPES, Route, backward_route
from ._settings import LossSettings
from ._tensors import dense_like, per_row


def new_loss(logits: Tensor, reduction: str, dtype: torch.dtype = torch.float32) -> Tensor:
    """`dtype` is that of a reduced loss."""
    return per_row(logits, 1) if reduction == "none" else logits.new_empty((), dtype=dtype)


def recompute_gradient(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    lse: Tensor,
    upstream: Tensor,
    settings: LossSettings,
    chosen: Route,
    divisor: Tensor | None = None,
) -> Tensor | None:
    """The gradient, from the logits and in new memory."""
    if chosen != "direct":
        upstream = upstream.float() if divisor is None else upstream.float() / divisor
    if chosen == "torch":
        return _backward_in_torch(logits, target, weight, upstream, settings)
    gradient: Tensor
    if chosen == "operator":
        gradient = cross_entropy_backward(logits, target, weight, lse, upstream, *settings)
    else:
        gradient = dense_like(logits)
        _native.cross_entropy_backward(
            settings, logits, target, weight, lse, upstream, gradient, divisor
        )
    return gradient


def _backward_in_torch(
    logits: Tensor, target: Tensor, weight: Tensor | None, upstream: Tensor, settings: LossSettings
) -> Tensor | None:
    def loss(logits: Tensor) -> Tensor:
        rows = logits.float().reshape(target.numel(), logits.shape[-1])
        flat = _fallback.cross_entropy(rows, target.flatten(), weight, settings)
        return flat.reshape(upstream.shape)

    return _fallback.gradients(loss, [logits], upstream)[0]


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
    batch_invariant: bool = False,
    sm_margin: int = 0,
) -> tuple[Tensor, Tensor]:
    """The loss, and the log-sum-exp of each row."""
    settings = LossSettings(
        reduction, ignore_index, label_smoothing, z_loss, softcap, batch_invariant, sm_margin
    )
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
    ctx.save_for_backward(logits, target, weight, lse)
    ctx.settings = LossSettings(*fields)


def _operator_backward(ctx: Any, upstream: Tensor, _lse: Tensor) -> tuple[Tensor | None, ...]:
    logits, target, weight, lse = saved = ctx.saved_tensors
    chosen = backward_route(upstream, *saved)
    gradient = recompute_gradient(logits, target, weight, lse, upstream, ctx.settings, chosen)
    return (gradient, None, None) + (None,) * len(ctx.settings)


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
    batch_invariant: bool = False,
    sm_margin: int = 0,
) -> Tensor:
    """The gradient of the logits."""
    settings = LossSettings(
        reduction, ignore_index, label_smoothing, z_loss, softcap, batch_invariant, sm_margin
    )
    gradient = dense_like(logits)
    _native.cross_entropy_backward(settings, logits, target, weight, lse, upstream, gradient)
    return gradient


@cross_entropy_backward.register_fake
def _(logits: Tensor, *others: Any) -> Tensor:
    return dense_like(logits)
