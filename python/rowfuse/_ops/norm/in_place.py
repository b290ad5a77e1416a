"""A norm that writes over its input, and its sum over the residual."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._C._autograd import CreationMeta, _get_creation_meta

from ..._core.routing import needs_gradient, route
from ..._core.tensors import check_has_memory
from ..._native import checkpoints_pack, saved_tensor_hooks
from .plain import FORWARD, apply
from .settings import NormSettings, kernels_take


def in_place(
    settings: NormSettings, x: Tensor, weight: Any, bias: Any, residual: Tensor | None
) -> Tensor | tuple[Tensor, Tensor]:
    inputs = x, weight, bias, residual
    written = {"input": x} if residual is None else {"input": x, "residual": residual}
    if not torch.compiler.is_dynamo_compiling():
        # The second tensor must not be refused after the first is written.
        _check_can_overwrite(x, residual)
        is_recorded = needs_gradient(*inputs)
        if torch.is_grad_enabled() and saved_tensor_hooks() is not None:
            for name, tensor in written.items():
                _check_is_not_saved(name, tensor)
        if not is_recorded and route(*inputs) == "direct" and kernels_take(settings, x):
            # Awkward strides are written through `copy_`, which would refuse after the launch.
            has_inference = any(each.is_inference() for each in written.values())
            with torch.inference_mode() if has_inference else nullcontext():
                FORWARD(settings, *inputs, x, residual)
            torch.autograd.graph.increment_version(list(written.values()))
            return x if residual is None else (x, residual)
        check_has_memory("input", x)
        for name, tensor in written.items():
            _check_autograd_can_overwrite(name, tensor, is_recorded)
    # The backward needs what was normalised: the sum if there is one, else the input as it is now.
    y, total = apply(settings, x.clone() if residual is None else x, weight, bias, residual)
    return x.copy_(y) if residual is None else (x.copy_(y), residual.copy_(total))


def _check_is_not_saved(name: str, tensor: Tensor) -> None:
    """Under saved-tensor hooks, a backward that needs the old values would not notice the write.

    Checkpointing keeps an alias of a tensor that needs a gradient, which shows in the count of its
    memory's users when the forward is repeated. Of other hooks we know nothing.
    """
    if checkpoints_pack() and tensor.requires_grad and type(tensor) is Tensor:
        storage = tensor.untyped_storage()
        # These are `storage`, the tensor and its base.
        if torch._C._storage_Use_Count(storage._cdata) <= 2 + tensor._is_view():
            return
    raise RuntimeError(
        f"`{name}` may be needed by a backward, which under checkpointing or offloading would not "
        "notice that an inplace operation has changed it: leave out `inplace=True`"
    )


def _check_can_overwrite(input: Tensor, residual: Tensor | None) -> None:
    for name, tensor in (("input", input), ("residual", residual)):
        if tensor is None or tensor.layout != torch.strided or tensor.is_nested:
            continue
        if tensor._is_zerotensor():
            raise ValueError(f"`{name}` is autograd's zero tensor, which cannot be overwritten")
        strides = tensor.stride()
        if 0 in strides and tensor.numel():
            sizes = zip(tensor.shape, strides, strict=True)
            if any(size > 1 and stride == 0 for size, stride in sizes):
                raise ValueError(f"`{name}` overlaps itself, so it cannot be overwritten")
    if input is residual:
        raise ValueError("`input` overlaps `residual`, so they cannot both be overwritten")


def _check_autograd_can_overwrite(name: str, tensor: Tensor, is_recorded: bool) -> None:
    """Raises what `tensor.copy_` would, if `is_recorded` says that its source needs a gradient."""
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        reason = "was made in inference mode"
    elif not is_recorded:
        return
    elif tensor.requires_grad and (tensor if tensor._base is None else tensor._base).is_leaf:
        reason = "is a leaf Variable that requires grad, or a view of one"
    elif tensor._is_view() and _get_creation_meta(tensor) != CreationMeta.DEFAULT:
        reason = "is a view whose changes autograd cannot follow, such as one of several chunks"
    else:
        return
    raise RuntimeError(f"`{name}` {reason}, so an in-place operation cannot overwrite it")
