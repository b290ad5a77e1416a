"""`linear_cross_entropy`."""

import torch
from torch import Tensor

from .._loss import _check_settings, in_pytorchs_dtype
from .._routing import needs_gradient
from .._settings import LossSettings
from .._tensors import check_is_tensor, check_shape, companion
from . import loss_autograd
from .call import (
    check_beside,
    checked_head,
    checked_indices,
    head_route,
    may_wait,
    with_ignored,
    without_ignored,
)
from .products import Head


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    chunk_rows: int | None = None,
    skip_ignored: bool = False,
) -> Tensor:
    """The `cross_entropy` of `linear(input, linear_weight, linear_bias) * logit_scale`, holding the
    logits of only one chunk of tokens at a time.

    Args:
        input: `[..., width]`.
        linear_weight: `[classes, width]`.
        target: Class indices, with the shape of `input` but for its last dimension.
        weight: One for each class.
        ignore_index: None also means -100.
        chunk_rows: The number of tokens in a chunk. It changes only rounding, time and memory.
        skip_ignored: Leaves ignored rows out of the matrix products. That waits for the GPU, so it
            has no effect in compiled code or a CUDA graph.
    """
    head = checked_head(input, linear_weight, linear_bias, logit_scale, chunk_rows)
    ignored = -100 if ignore_index is None else ignore_index
    settings = LossSettings(reduction, ignored, label_smoothing, z_loss, softcap)
    _check_settings(settings)
    check_is_tensor("target", target)
    classes = linear_weight.shape[0]
    if target.is_floating_point():
        check_shape("target", target, (*input.shape[:-1], classes))
        targets = target.reshape(len(head.input), classes)
    else:
        targets = checked_indices(target, input)
    if weight is not None:
        weight = companion("weight", weight, (classes,), head.dtype).contiguous()
        check_beside("weight", weight, input)
    loss = wide_head_loss(head, targets, weight, settings, skip_ignored=skip_ignored)
    if reduction == "none":
        loss = loss.reshape(input.shape[:-1])
    return in_pytorchs_dtype(loss, input, target)


def wide_head_loss(
    head: Head,
    target: Tensor,
    class_weights: Tensor | None,
    settings: LossSettings,
    divisor: Tensor | None = None,
    host_flag: int | None = None,
    skip_ignored: bool = False,
) -> Tensor:
    """The loss in f32, of checked arguments. A sum may have a `divisor`, one f32 with no dimension.

    `host_flag` is the address of an int32 in pinned memory, which a bad target sets.
    """
    chosen = head_route(head, target, class_weights)
    is_covered = not target.is_floating_point() and settings.label_smoothing >= 0
    if chosen == "torch" or not is_covered or needs_gradient(class_weights, divisor):
        return loss_autograd.loss_in_torch(head, target, class_weights, divisor, settings)
    if skip_ignored and may_wait(target, chosen):
        fewer, targets, kept = without_ignored(head, target, settings.ignore_index)
        loss = wide_head_loss(fewer, targets, class_weights, settings, divisor, host_flag)
        return with_ignored(loss, kept, len(target)) if settings.reduction == "none" else loss

    if settings.reduction == "mean":
        divisor = _total_weight(target, class_weights, settings.ignore_index)
        settings = settings._replace(reduction="sum")
    wanted = [settings.reduction == "sum" and needs_gradient(each) for each in head.tensors()]
    results: tuple[Tensor, list[Tensor]] = loss_autograd.linear_cross_entropy(
        *head, wanted, target, class_weights, divisor, host_flag, *settings
    )
    return results[0]


def _total_weight(target: Tensor, class_weights: Tensor | None, ignore_index: int) -> Tensor:
    counts = target.long() != ignore_index
    if class_weights is None:
        return counts.sum().float()
    # A bad target makes the loss NaN, whichever weight it gets here.
    weights = class_weights[target.clamp(0, len(class_weights) - 1)]
    return weights.where(counts, 0.0).sum(dtype=torch.float32)
