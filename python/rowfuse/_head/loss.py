"""`linear_cross_entropy`."""

from torch import Tensor

from .._loss import _check_settings, in_pytorchs_dtype
from .._routing import needs_gradient
from .._settings import LossSettings
from .._sharded.layout import share_a_mesh
from .._sharded.logits import total_weight
from .._tensors import check_is_tensor, check_shape, companion
from . import loss_autograd
from .call import (
    check_beside,
    check_indices,
    checked_head,
    flattened,
    head_route,
    may_wait,
    with_ignored,
    without_ignored,
)
from .products import Head
from .sharded import local_head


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
    else:
        check_indices(target, input)
    if weight is not None:
        weight = companion("weight", weight, (classes,), head.dtype).contiguous()
        check_beside("weight", weight, input)
    loss = wide_head_loss(head, target, weight, settings, skip_ignored=skip_ignored)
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
    is_covered = not target.is_floating_point() and settings.label_smoothing >= 0
    is_covered = is_covered and not needs_gradient(class_weights, divisor)
    if is_covered and share_a_mesh(*head.tensors(), constants=[target, class_weights, divisor]):
        local, targets, layout = local_head(head, target)
        weights, indices = layout.local(class_weights), targets.local.reshape(-1).contiguous()

        def loss_of(settings: LossSettings, divisor: Tensor | None) -> Tensor:
            return _of_rows(local, indices, weights, settings, divisor, None, skip_ignored)

        return targets.loss(loss_of, weights, settings, layout.local(divisor))
    shape, head = head.input.shape[:-1], flattened(head)
    target = target.reshape(len(head.input), *target.shape[len(shape) :]).contiguous()
    loss = _of_rows(
        head, target, class_weights, settings, divisor, host_flag, skip_ignored, is_covered
    )
    return loss.reshape(shape) if settings.reduction == "none" else loss


def _of_rows(
    head: Head,
    target: Tensor,
    class_weights: Tensor | None,
    settings: LossSettings,
    divisor: Tensor | None,
    host_flag: int | None,
    skip_ignored: bool,
    is_covered: bool = True,
) -> Tensor:
    chosen = head_route(head, target, class_weights) if is_covered else "torch"
    if chosen == "torch":
        return loss_autograd.loss_in_torch(head, target, class_weights, divisor, settings)
    if skip_ignored and may_wait(target, chosen):
        fewer, targets, kept = without_ignored(head, target, settings.ignore_index)
        loss = _of_rows(fewer, targets, class_weights, settings, divisor, host_flag, False)
        return with_ignored(loss, kept, len(target)) if settings.reduction == "none" else loss

    if settings.reduction == "mean":
        divisor = total_weight(target, class_weights, settings.ignore_index)
        settings = settings._replace(reduction="sum")
    wanted = [settings.reduction == "sum" and needs_gradient(each) for each in head.tensors()]
    results: tuple[Tensor, list[Tensor]] = loss_autograd.linear_cross_entropy(
        *head, wanted, target, class_weights, divisor, host_flag, *settings
    )
    return results[0]
