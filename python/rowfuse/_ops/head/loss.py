"""`linear_cross_entropy`."""

from typing import Any

import torch
from torch import Tensor

from ..._core.class_shards import WHOLE, ClassShard, total_weight
from ..._core.routing import needs_gradient
from ..._core.sharding import is_dtensor, share_a_mesh
from ..._core.tensors import check_is_tensor, check_scalar, check_shape, companion
from ..cross_entropy.function import check_divisor, in_pytorchs_dtype
from ..cross_entropy.operator import is_covered
from ..cross_entropy.settings import LossSettings, checked
from ..targets import is_bad
from . import epilogue
from .call import (
    check_beside,
    check_indices,
    checked_head,
    flattened,
    local_head,
    may_wait,
    with_ignored,
    without_ignored,
)
from .loss_operator import LINEAR_CROSS_ENTROPY, Call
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
    divisor: Tensor | float | None = None,
    bad_target: Tensor | None = None,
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
        skip_ignored: Our own products always leave out ignored rows. This has PyTorch's do so too.
            That waits for the GPU, so it has no effect in compiled code or a CUDA graph.
        divisor: As in `cross_entropy`.
        bad_target: Likewise.
    """
    head = checked_head(input, linear_weight, linear_bias, logit_scale, chunk_rows)
    ignored = -100 if ignore_index is None else ignore_index
    settings = LossSettings(reduction, ignored, label_smoothing, z_loss, softcap)
    if weight is not None:
        weight = companion("weight", weight, linear_weight.shape[:1], head.settings.dtype)
        check_beside("weight", weight, input)
        weight = weight.contiguous()
    if bad_target is not None:
        head, target = _with_bad_rows_spoilt(head, target, checked(settings), bad_target)
    if divisor is not None:
        check_divisor(divisor, checked(settings))
    of_sum = divisor if reduction == "sum" else None
    loss = head_loss(head, target, settings, of_sum, weight, skip_ignored)
    if divisor is not None and of_sum is None:
        loss = loss / (
            divisor.reshape(()).to(loss.device) if isinstance(divisor, Tensor) else divisor
        )
    return in_pytorchs_dtype(loss, input, target)


def _with_bad_rows_spoilt(
    head: Head, target: Tensor, settings: LossSettings, flag: Tensor
) -> tuple[Head, Tensor]:
    """A row whose target is out of range gets a class, and NaN for its input, on any route."""
    check_scalar("bad_target", flag, torch.int32)
    check_is_tensor("target", target)
    if target.is_floating_point():
        return head, target
    check_indices(target, head.input)
    bad = is_bad(target, len(head.weight), settings.ignore_index)
    is_any: Any = bad.any()
    flag.masked_fill_(
        is_any.full_tensor() if is_dtensor(is_any) and not is_dtensor(flag) else is_any, 1
    )
    factors = torch.ones_like(bad, dtype=head.input.dtype).masked_fill(bad, torch.nan)
    stand_in = int(settings.ignore_index == 0)
    return head.with_rows(lambda it: it * factors[..., None]), target.masked_fill(bad, stand_in)


def head_loss(
    head: Head,
    target: Tensor,
    settings: LossSettings,
    divisor: Tensor | float | None = None,
    class_weights: Tensor | None = None,
    skip_ignored: bool = False,
) -> Tensor:
    """The loss in f32. A sum may have a `divisor`: a number, or a tensor of one."""
    settings, shape = checked(settings), head.input.shape[:-1]
    check_is_tensor("target", target)
    if target.is_floating_point():
        check_shape("target", target, (*shape, head.weight.shape[0]))
    else:
        check_indices(target, head.input)
    if divisor is not None and settings.reduction != "sum":
        raise ValueError("only a sum has a `divisor`")
    if isinstance(divisor, Tensor):
        divisor = divisor.reshape(()).to(head.input.device, torch.float32)
        if needs_gradient(divisor):
            return head_loss(head, target, settings, None, class_weights, skip_ignored) / divisor
    elif divisor is not None:
        divisor = torch.full((), divisor, dtype=torch.float32, device=head.input.device)

    constants = target, class_weights, divisor
    if share_a_mesh(*head.tensors(), constants=constants) and is_covered(settings, *constants[:2]):
        local, targets, layout, shard = local_head(head, target)
        weights, indices = layout.local(class_weights), targets.local.reshape(-1).contiguous()

        def loss_of(reduction: str, divisor: Tensor | None) -> Tensor:
            own = settings._replace(reduction=reduction)
            return _of_rows(local, indices, weights, divisor, own, shard, skip_ignored)

        reduction, ignore_index = settings[:2]
        return targets.loss(loss_of, reduction, ignore_index, weights, layout.local(divisor))
    head = flattened(head)
    target = target.reshape(head.input.shape[0], *target.shape[len(shape) :]).contiguous()
    loss = _of_rows(head, target, class_weights, divisor, settings, WHOLE, skip_ignored)
    return loss.reshape(shape) if settings.reduction == "none" else loss


def _of_rows(
    head: Head,
    target: Tensor,
    class_weights: Tensor | None,
    divisor: Tensor | None,
    settings: LossSettings,
    shard: ClassShard,
    skip_ignored: bool,
) -> Tensor:
    is_in_epilogue = epilogue.takes(head, shard)
    if is_covered(settings, target, class_weights) and (head.weight.shape[0] or shard.groups):
        if skip_ignored and not is_in_epilogue and may_wait(head, target):
            fewer, targets, kept = without_ignored(head, target, settings.ignore_index)
            loss = _of_rows(fewer, targets, class_weights, divisor, settings, shard, False)
            return with_ignored(loss, kept, len(target)) if settings.reduction == "none" else loss
        if settings.reduction == "mean":
            divisor = total_weight(target, class_weights, settings.ignore_index)
            settings = settings._replace(reduction="sum")
    early = 0
    for place, each in enumerate(head.tensors()):
        if settings.reduction == "sum" and needs_gradient(each):
            early += 1 << place
    call = Call(head.settings, settings, shard, early, is_in_epilogue)
    total: Tensor = LINEAR_CROSS_ENTROPY(call, *head.tensors(), target, class_weights, divisor)[0]
    return total
