"""Cross-entropy under autograd in eager mode, where we choose when and where the gradient goes.

Here the classes are the last dimension of the logits.
"""

from typing import Any, Literal

import torch
from torch import Tensor
from torch._C._autograd import (
    _get_current_graph_task_keep_graph as keeps_graph,
    _top_saved_tensors_default_hooks as saved_tensor_hooks,
)

from . import _native
from ._loss_autograd import new_loss, recompute_gradient
from ._overwriting import Watch, unwatched
from ._routing import backward_route, direct_apply
from ._settings import LossSettings
from ._tensors import check_has_memory, dense_like, per_row
from ._upstream import expectation

# When and where the gradient is written:
#   early        by the forward, in the same pass as the loss, on the bet that the upstream gradient
#                will be the last one. The backward tests that on the device, and else recomputes.
#   late         by the backward.
#   inplace      by the backward, over the logits.
#   independent  as `early` for an upstream gradient of 1, and as with PyTorch's loss the logits
#                may change before the backward.
#   spare        by the backward, over logits that are our own copy.
GradientPlan = Literal["early", "late", "inplace", "independent", "spare"]


def record(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    bad_target: Tensor | int | None,
    settings: LossSettings,
    plan: GradientPlan,
    divisor: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    # f16 comes with a loss scale, and unreduced losses with weights: a bet on 1 would be lost.
    if logits.dtype is torch.float16 or settings.reduction == "none":
        if plan == "independent":
            check_has_memory("input", logits)
            logits, plan = logits.clone(memory_format=torch.contiguous_format), "spare"
        elif plan == "early" and settings.reduction == "none":
            plan = "late"
    # Autograd does not check the version of a tensor that went through hooks, as checkpointing's
    # do. Another backward that needs the logits would read the gradient, and never know.
    if plan == "inplace" and saved_tensor_hooks(True) is not None:
        plan = "late"
    watch = None
    if plan in ("inplace", "independent"):
        watch, logits = Watch(logits), unwatched(logits)
    loss: Tensor = _apply(logits, target, weight, bad_target, settings, plan, watch, divisor, dtype)
    return loss


class RowfuseCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        target: Tensor,
        weight: Tensor | None,
        bad_target: Tensor | int | None,
        settings: LossSettings,
        plan: GradientPlan,
        watch: Watch | None,
        divisor: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor:
        loss, lse = new_loss(logits, settings.reduction, dtype), per_row(logits, 1)
        gradient = dense_like(logits) if plan in ("early", "independent") else None
        ctx.bet = expectation(logits, settings.reduction) if plan == "early" else (1.0, None)
        count = new_loss(logits, "sum") if settings.reduction == "mean" else None
        outputs = loss, lse, gradient, bad_target
        _native.cross_entropy(
            settings, logits, target, weight, *outputs, divisor, ctx.bet[0], count
        )
        if count is not None:
            # The backward then need not count again.
            settings, divisor = settings._replace(reduction="sum"), count
        ctx.save_for_backward(logits, target, weight, lse, divisor, gradient)
        ctx.settings, ctx.plan, ctx.watch = settings, plan, watch
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return _backward(ctx, upstream), *(None,) * 8


_apply = direct_apply(RowfuseCrossEntropy)


def _backward(ctx: Any, upstream: Tensor) -> Tensor | None:
    saved = ctx.saved_tensors
    logits, target, weight, lse, divisor, early_gradient = saved
    plan: GradientPlan = ctx.plan
    if ctx.watch is not None and ctx.watch.has_changed(logits):
        if plan == "inplace" or torch.is_grad_enabled():
            raise RuntimeError(
                "the logits of `cross_entropy` were modified by an inplace operation, "
                "but this backward needs them"
            )
        scaled: Tensor = early_gradient * upstream
        return scaled

    chosen = backward_route(upstream, *saved)
    # Those two plans have no other copy to serve a second backward.
    if chosen != "direct" or plan == "late" or (plan in ("independent", "spare") and keeps_graph()):
        return recompute_gradient(
            logits, target, weight, lse, upstream, ctx.settings, chosen, divisor
        )

    gradient: Tensor = logits.detach()
    if early_gradient is not None:
        # Autograd may keep this buffer as `.grad` and add to it. So it is handed over only once,
        # and with a version counter of its own, lest a second backward find the saved one changed.
        gradient, ctx.plan = early_gradient.data, "late"
    expected, seen = (None, None) if early_gradient is None else ctx.bet
    _native.cross_entropy_backward(
        ctx.settings, logits, target, weight, lse, upstream, gradient, divisor, expected, seen
    )
    if plan == "inplace":
        ctx.watch.note_overwrite(logits)
    return gradient
