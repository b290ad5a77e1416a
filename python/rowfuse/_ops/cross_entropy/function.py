"""`cross_entropy`, and the same in place of PyTorch's."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import _reduction

from ..._core.class_shards import cut, total_weight
from ..._core.routing import needs_gradient, route
from ..._core.sharding import is_dtensor, share_a_mesh
from ..._core.tensors import check_is_tensor, check_number, check_scalar, check_shape, companion
from ..targets import is_bad
from .eager import Eager, eager_loss
from .independent import independent_loss, lasting_copy
from .operator import CROSS_ENTROPY, Call, is_covered
from .settings import LossSettings, checked
from .shards import SHARDED_CROSS_ENTROPY, ShardCall


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    z_loss: float = 0.0,
    softcap: float | None = None,
    divisor: Tensor | float | None = None,
    inplace: bool = False,
    bad_target: Tensor | None = None,
    batch_invariant: bool = False,
    sm_margin: int = 0,
) -> Tensor:
    """`torch.nn.functional.cross_entropy`, with further keywords.

    As in PyTorch, the loss has the input's dtype, or float32 under autocast. A target that is out
    of range raises an `IndexError`: on a GPU, at the latest when the backward ends.

    Args:
        z_loss: Adds `z_loss * logsumexp(row) ** 2` to the loss of each row that is not ignored.
        softcap: Replaces each logit by `softcap * tanh(logit / softcap)` first.
        divisor: Divides a sum or unreduced losses, in the same pass: for example by the count of
            tokens over all accumulated batches. A number, or a tensor of one.
        inplace: Lets the backward write the gradient over `input`.
        bad_target: One int32 that a target out of range sets to 1, in place of that error. Its
            row's loss and gradient are NaN. Nothing clears it.
        batch_invariant: Makes the bits of a row's result independent of the other rows.
        sm_margin: The number of multiprocessors to leave free for other kernels.
    """
    if size_average is not None or reduce is not None:
        reduction = _reduction.legacy_get_string(size_average, reduce)
    settings = LossSettings(
        reduction, ignore_index, label_smoothing, z_loss, softcap, batch_invariant, sm_margin
    )
    dtype = torch.float32 if not isinstance(input, Tensor) or _is_autocast(input) else input.dtype
    eager = Eager("inplace" if inplace else "early", dtype, bad_target, bad_target is None)
    loss = _checked_loss(settings, eager, input, target, weight, divisor)
    return in_pytorchs_dtype(loss, input, target)


def stand_in_loss(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    settings: LossSettings,
    divisor: Tensor | float | None = None,
) -> Tensor:
    """The loss in f32. As with PyTorch's, the logits may change before the backward."""
    return _checked_loss(settings, Eager("independent"), logits, target, weight, divisor)


def _is_autocast(input: Tensor) -> bool:
    return torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(input.device.type)


def in_pytorchs_dtype(loss: Tensor, input: Tensor, target: Tensor) -> Tensor:
    if _is_autocast(input):
        return loss
    if target.is_floating_point():
        return loss.to(torch.promote_types(input.dtype, target.dtype))
    return loss.to(input.dtype)


def _checked_loss(
    settings: LossSettings, eager: Eager, input: Tensor, target: Tensor, weight: Any, divisor: Any
) -> Tensor:
    settings, class_dim = checked(settings), _check_tensors(input, target)
    classes, bad_target = input.shape[class_dim], eager.bad_target
    if weight is not None:
        weight = companion("weight", weight, (classes,), input.dtype)
    if divisor is not None:
        check_divisor(divisor, settings)
    if bad_target is None:
        return _loss(settings, eager, input, target, weight, divisor)
    check_scalar("bad_target", bad_target, torch.int32)
    if _is_direct(settings, input, target, weight):
        loss = _loss(settings, eager, input, target, weight, divisor)
        torch.autograd.graph.increment_version(bad_target)
        return loss
    if not target.is_floating_point():
        labels: Any = target
        if is_dtensor(target) and not is_dtensor(bad_target):
            labels = labels.full_tensor()
        bad_target.masked_fill_(is_bad(labels, classes, settings.ignore_index).any(), 1)
    return _loss(settings, eager._replace(bad_target=None), input, target, weight, divisor)


def _is_direct(settings: LossSettings, input: Tensor, target: Tensor, weight: Any) -> bool:
    has_classes = input.shape[min(1, input.dim() - 1)] != 0
    is_taken = has_classes and is_covered(settings, target, weight)
    return is_taken and route(input, target, weight) == "direct"


def _loss(
    settings: LossSettings, eager: Eager, input: Tensor, target: Tensor, weight: Any, divisor: Any
) -> Tensor:
    loss: Tensor
    is_direct = _is_direct(settings, input, target, weight)
    if divisor is not None and not (is_direct and _is_plain(divisor)):
        loss = _loss(settings, eager._replace(dtype=torch.float32), input, target, weight, None)
        loss = loss / (divisor.reshape(()) if isinstance(divisor, Tensor) else divisor)
        return loss
    if (
        not is_direct
        and share_a_mesh(input, constants=[target, weight])
        and is_covered(settings, target, weight)
        and target.dim() < input.dim()
        and input.shape[min(1, input.dim() - 1)] != 0
    ):
        return _on_shards(settings, eager, input, target, weight)
    logits = input.movedim(1, -1) if input.dim() > 2 else input
    if is_direct:
        count = None if divisor is None else _on_device(divisor, input)
        loss = eager_loss(settings, eager, logits, target, weight, count)
        return cast(Tensor, loss)
    call = Call(settings, eager.stops)
    if _may_change(eager, logits) and route(logits, target, weight) == "operator":
        logits = logits.clone()
        if torch.compiler.is_compiling():
            return cast(Tensor, independent_loss(call, logits, target, weight))
    return cast(Tensor, CROSS_ENTROPY(call, logits, target, weight)[0])


def _may_change(eager: Eager, logits: Tensor) -> bool:
    """Whether the caller is free to write to the logits before a backward."""
    return eager.plan == "independent" and needs_gradient(logits)


def _on_shards(
    settings: LossSettings, eager: Eager, input: Tensor, target: Tensor, weight: Any
) -> Tensor:
    class_dim = min(1, input.dim() - 1)
    input = input.clone() if _may_change(eager, input) else input
    logits, targets, layout, shard = cut(input, target, class_dim)
    if _may_change(eager, input) and torch.compiler.is_compiling():
        logits = lasting_copy(logits)
    weight = layout.local(weight)
    # Autograd would not see that a `DTensor`'s local tensor was overwritten.
    eager = Eager("early" if eager.plan == "early" else "late", stops=eager.stops)

    def loss_of(reduction: str, divisor: Tensor | None) -> Tensor:
        local = settings._replace(reduction=reduction)
        if not shard.groups:
            return _loss(local, eager, logits, targets.local, weight, divisor)
        call, rows = ShardCall(local, shard, eager.stops), logits.movedim(class_dim, -1)
        losses: Tensor = SHARDED_CROSS_ENTROPY(call, rows, targets.local, weight)[0]
        if reduction == "none":
            return losses
        if reduction == "mean":
            divisor = total_weight(targets.local, weight, settings.ignore_index)
        return losses.sum() if divisor is None else losses.sum() / divisor

    return targets.loss(loss_of, settings.reduction, settings.ignore_index, weight)


def check_divisor(divisor: Tensor | float, settings: LossSettings) -> None:
    if not isinstance(divisor, Tensor):
        check_number("divisor", divisor)
    elif divisor.numel() != 1:
        raise ValueError(f"`divisor` has shape {list(divisor.shape)}, but must have one element")
    if settings.reduction == "mean":
        raise ValueError("a mean has its own `divisor`: set `reduction` to 'sum'")


def _is_plain(divisor: Tensor | float) -> bool:
    if not isinstance(divisor, Tensor):
        return True
    return type(divisor) is Tensor and not needs_gradient(divisor) and not divisor.is_neg()


def _on_device(divisor: Tensor | float, input: Tensor) -> Tensor:
    if not isinstance(divisor, Tensor) or (divisor.is_cpu and input.is_cuda):
        return input.new_full((), float(divisor), dtype=torch.float32)
    is_taken = divisor.dtype in (torch.float32, torch.int64, torch.int32)
    return divisor.reshape(()).to(input.device, divisor.dtype if is_taken else torch.float32)


def _check_tensors(input: Tensor, target: Tensor) -> int:
    """Returns the dimension of the classes."""
    check_is_tensor("input", input)
    check_is_tensor("target", target)
    if not input.is_floating_point():
        raise TypeError(f"`input` has dtype {input.dtype}, but must be floating-point")
    if input.dim() == 0:
        raise ValueError("`input` has no dimension of classes")
    if target.is_floating_point():
        check_shape("target", target, input.shape)
    elif target.dtype not in (torch.int64, torch.int32, torch.uint8):
        raise TypeError(f"`target` has dtype {target.dtype}, but indices must be int64 or int32")
    elif input.dim() > 1:
        check_shape("target", target, input.shape[:1] + input.shape[2:])
    elif target.shape != (1,):
        check_shape("target", target, ())
    return min(1, input.dim() - 1)
