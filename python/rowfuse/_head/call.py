"""Checks the arguments that the head's functions share, and lays them out as rows."""

import math

import torch
from torch import Tensor

from .._routing import DTYPES, Route, route
from .._settings import check_number
from .._tensors import check_has_memory, check_is_tensor, check_shape
from .products import Head


def product_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which `linear` would read it."""
    device = tensor.device.type
    is_cast = torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_cast and tensor.dtype in DTYPES else tensor.dtype


def checked_head(
    input: Tensor, weight: Tensor, bias: Tensor | None, logit_scale: float, chunk_rows: int | None
) -> Head:
    """Its input still has its shape, for `flattened` or `local_head`."""
    check_is_tensor("input", input)
    check_is_tensor("linear_weight", weight)
    if not input.is_floating_point():
        raise TypeError(f"`input` has dtype {input.dtype}, but must be floating-point")
    if input.dim() == 0:
        raise ValueError("`input` has no dimension of features")
    width = input.shape[-1]
    if weight.dim() != 2 or weight.shape[1] != width:
        raise ValueError(
            f"`linear_weight` has shape {list(weight.shape)}, but must have [classes, {width}]"
        )
    if bias is not None:
        check_shape("linear_bias", bias, weight.shape[:1])
    dtype = product_dtype(input)
    for name, tensor in (("input", input), ("linear_weight", weight), ("linear_bias", bias)):
        if tensor is not None:
            check_beside(name, tensor, input)
            if product_dtype(tensor) != dtype:
                raise TypeError(f"`{name}` has dtype {tensor.dtype}, but `input` has {input.dtype}")

    check_number("logit_scale", logit_scale)
    if not -math.inf < logit_scale < math.inf:
        raise ValueError(f"`logit_scale` is {logit_scale}, but must be finite")
    if chunk_rows is not None:
        check_number("chunk_rows", chunk_rows, whole=True)
        if chunk_rows < 1:
            raise ValueError(f"`chunk_rows` is {chunk_rows}, but must be positive")
        chunk_rows = int(chunk_rows)
    return Head(input, weight, bias, dtype, float(logit_scale), chunk_rows)


def flattened(head: Head) -> Head:
    input = head.input
    return head._replace(input=input.flatten(0, -2) if input.dim() > 1 else input.unsqueeze(0))


def check_beside(name: str, tensor: Tensor, input: Tensor) -> None:
    if tensor.device != input.device:
        raise ValueError(f"`{name}` is on {tensor.device}, but `input` is on {input.device}")
    check_has_memory(name, tensor)


def check_indices(target: Tensor, input: Tensor) -> None:
    check_shape("target", target, input.shape[:-1])
    if target.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"`target` has dtype {target.dtype}, but must have int64 or int32")
    check_beside("target", target, input)


def head_route(head: Head, *others: Tensor | None) -> Route:
    # A rank with none of the classes must still join the others.
    return route(*head.tensors(), *others) if head.weight.numel() or head.groups else "torch"


def may_wait(tensor: Tensor, chosen: Route) -> bool:
    """Whether the host can read a result of the GPU here, as it cannot in a graph."""
    return chosen == "direct" and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def without_ignored(head: Head, target: Tensor, ignore_index: int) -> tuple[Head, Tensor, Tensor]:
    """Also gives the indices of the rows that are kept. This waits for the GPU."""
    kept = (target.long() != ignore_index).nonzero().squeeze(1)
    return head._replace(input=head.input.index_select(0, kept)), target[kept], kept


def with_ignored(values: Tensor, kept: Tensor, tokens: int) -> Tensor:
    return values.new_zeros(tokens).index_copy(0, kept, values)
