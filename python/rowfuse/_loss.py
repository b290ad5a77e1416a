"""`cross_entropy`."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn import _reduction

from . import _fallback, _loss_autograd, _loss_eager, _native
from ._loss_eager import GradientPlan
from ._routing import needs_gradient, route
from ._settings import LossSettings, check_number, check_sm_margin
from ._sharded import logits as sharded
from ._sharded.layout import is_dtensor, share_a_mesh
from ._tensors import check_is_tensor, check_scalar, check_shape, companion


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
    of range makes its row's loss and gradient NaN.

    Args:
        z_loss: Adds `z_loss * logsumexp(row) ** 2` to the loss of each row that is not ignored.
        softcap: Replaces each logit by `softcap * tanh(logit / softcap)` first.
        divisor: Divides a sum or unreduced losses, in the same pass: for example by the count of
            tokens over all accumulated batches. A number, or a tensor of one.
        inplace: Lets the backward write the gradient over `input`.
        bad_target: One int32 that is set to 1 if a target is out of range, and never cleared.
        batch_invariant: Makes the bits of a row's result independent of the other rows.
        sm_margin: The number of multiprocessors to leave free for other kernels.
    """
    if size_average is not None or reduce is not None:
        reduction = _reduction.legacy_get_string(size_average, reduce)
    settings = LossSettings(
        reduction, ignore_index, label_smoothing, z_loss, softcap, batch_invariant, sm_margin
    )
    plan: GradientPlan = "inplace" if inplace else "early"
    loss = wide_loss(
        input, target, weight, settings, plan, bad_target, divisor=divisor, may_round=True
    )
    return in_pytorchs_dtype(loss, input, target)


def _is_autocast(input: Tensor) -> bool:
    return torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(input.device.type)


def in_pytorchs_dtype(loss: Tensor, input: Tensor, target: Tensor) -> Tensor:
    if _is_autocast(input):
        return loss
    if target.is_floating_point():
        return loss.to(torch.promote_types(input.dtype, target.dtype))
    return loss.to(input.dtype)


def wide_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    settings: LossSettings,
    plan: GradientPlan,
    bad_target: Tensor | None = None,
    host_flag: int | None = None,
    divisor: Tensor | float | None = None,
    may_round: bool = False,
) -> Tensor:
    """The loss before it is rounded to the input's dtype: the kernels give float32.

    `host_flag` is the address of an int32 in pinned memory. A direct call sets it as `bad_target`.
    With `may_round`, the kernels may give a reduced loss the input's dtype themselves.
    """
    _check_settings(settings)
    class_dim = _check_tensors(input, target)
    if weight is not None:
        weight = companion("weight", weight, (input.shape[class_dim],), input.dtype)
    if bad_target is not None:
        check_scalar("bad_target", bad_target, torch.int32)

    chosen = route(input, target, weight)
    has_indices = target.dtype in (torch.int64, torch.int32)
    is_covered = has_indices and input.shape[class_dim] != 0 and not needs_gradient(weight)
    # Whether a negative smoothing is an error or none is PyTorch's to say.
    if not (is_covered := is_covered and settings.label_smoothing >= 0):
        chosen = "torch"
    if chosen != "direct" and has_indices and bad_target is not None:
        targets = target if is_dtensor(bad_target) else sharded.whole(target)
        outside = (targets < 0) | (targets >= input.shape[class_dim])
        bad_target.masked_fill_((outside & (targets != settings.ignore_index)).any(), 1)
    if divisor is not None:
        _check_divisor(divisor, settings)
        if chosen != "direct" or (isinstance(divisor, Tensor) and not _is_plain(divisor)):
            whole = wide_loss(input, target, weight, settings, plan, bad_target, host_flag)
            return whole / (divisor.reshape(()) if isinstance(divisor, Tensor) else divisor)
    if chosen == "torch":
        if (
            is_covered
            and target.dim() < input.dim()
            and share_a_mesh(input, constants=[target, weight])
        ):
            # Autograd would not see that a `DTensor`'s local tensor was overwritten.
            unsharded = partial(wide_loss, plan="late" if plan == "inplace" else plan)
            return sharded.cross_entropy(input, target, weight, settings, unsharded)
        return _fallback.cross_entropy(input, target, weight, settings)

    count = None if divisor is None else _on_device(divisor, input)
    dtype = input.dtype if may_round and not _is_autocast(input) else torch.float32
    logits = input.movedim(1, -1) if input.dim() > 2 else input
    loss: Tensor
    flag = host_flag if bad_target is None else bad_target
    if chosen == "operator":
        if plan == "independent" and needs_gradient(logits) and not torch.compiler.is_compiling():
            logits = logits.clone()
        loss, _ = _loss_autograd.cross_entropy(logits, target, weight, *settings)
    elif needs_gradient(logits):
        loss = _loss_eager.record(logits, target, weight, flag, settings, plan, count, dtype)
    else:
        loss = _loss_autograd.new_loss(logits, settings.reduction, dtype)
        _native.cross_entropy(settings, logits, target, weight, loss, None, None, flag, count)
    if chosen == "direct" and bad_target is not None:
        torch.autograd.graph.increment_version(bad_target)
    return loss


def _check_divisor(divisor: Tensor | float, settings: LossSettings) -> None:
    check_number("divisor", divisor)
    if isinstance(divisor, Tensor) and divisor.numel() != 1:
        raise ValueError(f"`divisor` has shape {list(divisor.shape)}, but must have one element")
    if settings.reduction == "mean":
        raise ValueError("a mean has its own `divisor`: set `reduction` to 'sum'")


def _is_plain(divisor: Tensor) -> bool:
    return type(divisor) is Tensor and not needs_gradient(divisor) and not divisor.is_neg()


def _on_device(divisor: Tensor | float, input: Tensor) -> Tensor:
    if not isinstance(divisor, Tensor) or (divisor.is_cpu and input.is_cuda):
        return input.new_full((), float(divisor), dtype=torch.float32)
    is_taken = divisor.dtype in (torch.float32, torch.int64, torch.int32)
    return divisor.reshape(()).to(input.device, divisor.dtype if is_taken else torch.float32)


def _check_settings(settings: LossSettings) -> None:
    reduction, ignore_index, label_smoothing, z_loss, softcap, _, sm_margin = settings
    check_number("ignore_index", ignore_index, whole=True)
    check_number("label_smoothing", label_smoothing)
    check_number("z_loss", z_loss)
    check_number("softcap", 1 if softcap is None else softcap)
    check_sm_margin(sm_margin)
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"`reduction` is {reduction!r}, but must be 'mean', 'sum' or 'none'")
    if label_smoothing > 1:
        raise ValueError(f"`label_smoothing` is {label_smoothing}, but must be from 0 to 1")
    if not -(2**63) <= ignore_index < 2**63:
        raise ValueError(f"`ignore_index` is {ignore_index}, but must fit in 64 bits")
    if not 0 <= z_loss < math.inf:
        raise ValueError(f"`z_loss` is {z_loss}, but must be finite and not negative")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"`softcap` is {softcap}, but must be finite and positive")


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
