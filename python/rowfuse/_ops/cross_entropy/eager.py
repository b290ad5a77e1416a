"""The loss in eager mode, where we choose when and where the gradient is written."""

from typing import Any, Final, Literal, NamedTuple

import torch
from torch import Tensor

from ..._core.autograd import keeps_graph, node, refuse_modified, save, saved, saved_tensor_hooks
from ..._core.routing import backward_route, needs_gradient
from ..._core.tensors import check_has_memory
from ..rescale import rescaled
from ..targets import settle_after_backward
from .operator import CROSS_ENTROPY, Call, launch_forward, new_loss
from .settings import BACKWARD, Launch, LossSettings
from .upstream import expectation

# When and where the gradient is written:
#   early        by the forward, in the same pass as the loss, on the bet that the upstream gradient
#                will be the last one. The backward tests that on the device, and else recomputes.
#   late         by the backward.
#   inplace      by the backward, over the logits.
#   independent  by the forward, for an upstream gradient of 1. The backward only scales it, so
#                as with PyTorch's loss the logits may change before then.
#   spare        by the backward, over logits that are our own copy.
GradientPlan = Literal["early", "late", "inplace", "independent", "spare"]


class Eager(NamedTuple):
    plan: GradientPlan
    dtype: torch.dtype = torch.float32  # of a reduced loss
    bad_target: Tensor | None = None
    stops: bool = True  # at a bad target, if there is no `bad_target` to write to


def eager_loss(settings: LossSettings, eager: Eager, logits: Tensor, *others: Any) -> Any:
    """The `others` are the target, the class weights and the divisor."""
    if not needs_gradient(logits):
        operands = logits, *others, None, new_loss(logits, settings.reduction, eager.dtype)
        return launch_forward(Launch(settings), operands, eager.bad_target, eager.stops)[0]
    plan, is_reduced = eager.plan, settings.reduction != "none"
    if plan == "independent":
        # f16 comes with a loss scale, without which its gradient would underflow.
        if logits.dtype is torch.float16 or not is_reduced:
            check_has_memory("input", logits)
            logits, plan = logits.clone(memory_format=torch.contiguous_format), "spare"
        else:
            logits = _with_own_version(logits)
    elif (plan == "early" and not is_reduced) or (plan == "inplace" and not _may_overwrite(logits)):
        plan = "late"
    return _record(logits, *others, settings, eager, plan)


def _may_overwrite(logits: Tensor) -> bool:
    """Whether autograd would tell just those who still need them. Under saved-tensor hooks it tells
    nobody, and it takes a write to a part of a tensor for a write to all."""
    base = logits._base
    return saved_tensor_hooks() is None and (base is None or base.numel() == logits.numel())


def _forward(ctx: Any, logits: Tensor, *arguments: Any) -> Any:
    target, weight, divisor, settings, eager, plan = arguments
    ctx.bet = None, None
    if plan in ("early", "independent"):
        ctx.bet = expectation(logits, settings.reduction) if plan == "early" else (1.0, None)
    expected, is_mean = ctx.bet[0], settings.reduction == "mean"
    outputs = new_loss(logits, settings.reduction, eager.dtype), True, expected is not None, is_mean
    operands = logits, target, weight, divisor, None, *outputs
    found = launch_forward(Launch(settings, expected), operands, eager.bad_target, eager.stops)
    loss, lse, gradient, count = found[:4]
    if is_mean:
        # The backward then need not count again.
        settings, divisor = settings._replace(reduction="sum"), count
    save(ctx, logits, target, weight, divisor, lse, gradient)
    ctx.settings, ctx.plan = settings, plan
    return loss


def _backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    return _gradient(ctx, *settle_after_backward([upstream])), *(None,) * 6


def _gradient(ctx: Any, upstream: Tensor) -> Any:
    logits, target, weight, divisor, lse, early = tensors = saved(ctx)
    settings, plan, operands = ctx.settings, ctx.plan, (logits, target, weight, divisor)
    if plan == "independent":
        if not torch.is_grad_enabled():
            return rescaled(early, upstream, early.dtype)
        # A second derivative does need the logits, and a write through `data` counts no version.
        loss = new_loss(logits, "sum")
        again = launch_forward(
            Launch(settings, 1.0), (*operands, None, loss, None, True), None, False
        )
        if not torch.allclose(again[2], early, 0, 0, equal_nan=True):
            refuse_modified(logits)
    if backward_route(upstream, *tensors) != "direct":
        upstream = upstream.float() if divisor is None else upstream.float() / divisor
        kept, needed = (logits, target, weight, lse), (True, False, False)
        return CROSS_ENTROPY.gradients(Call(settings, False), needed, kept, [upstream])[0]
    if plan == "late" or (plan == "spare" and keeps_graph()):
        return BACKWARD(Launch(settings), *operands, upstream, lse, gradient=True)[0]
    (expected, seen), gradient = ctx.bet, (logits if early is None else early).data
    if plan == "early":
        # Autograd may keep this buffer as `.grad` and add to it, so it is handed over only once.
        ctx.plan = "late"
    launch = Launch(settings, expected)
    BACKWARD(launch, *operands, upstream, lse, gradient=gradient, upstream_seen=seen)
    if plan == "inplace":
        torch.autograd.graph.increment_version(logits)
    return gradient


_record: Final = node("CrossEntropy", _forward, _backward)
# The same memory and history, with a version counter of its own.
_with_own_version: Final = node("Alias", lambda _, it: it.data, lambda _, gradient: gradient)
