"""Checks the arguments that the head's functions share, and lays them out as rows."""

import math

import torch
from torch import Tensor

from ..._core.class_shards import ClassShard, Targets, class_shard
from ..._core.routing import DTYPES, route
from ..._core.sharding import Layout, local_route, row_axes
from ..._core.tensors import (
    check_has_memory,
    check_is_float,
    check_is_tensor,
    check_number,
    check_shape,
    number,
)
from .products import Head, HeadSettings


def product_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which `linear` would read it."""
    if torch._C._is_any_autocast_enabled() and tensor.dtype in DTYPES:
        device = "cuda" if tensor.is_cuda else tensor.device.type
        return (
            torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype
        )
    return tensor.dtype


def checked_head(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    logit_scale: float,
    chunk_rows: int | None,
    low_rank: tuple[Tensor, Tensor] | None = None,
) -> Head:
    """Its input still has its shape, for `flattened` or `local_head`.

    `low_rank` is `[..., rank]` and `[classes, rank]`, of any floats. They are rounded as the input.
    """
    check_is_float("input", input)
    check_is_tensor("linear_weight", weight)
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
    low_input, low_weight = low_rank or (None, None)
    if low_input is not None and low_weight is not None:
        rank = low_weight.shape[-1]
        for tensor, rows in ((low_input, input.shape[:-1]), (low_weight, weight.shape[:1])):
            check_is_float("low_rank", tensor)
            check_shape("low_rank", tensor, (*rows, rank))
            check_beside("low_rank", tensor, input)

    if not -math.inf < (logit_scale := number("logit_scale", logit_scale)) < math.inf:
        raise ValueError(f"`logit_scale` is {logit_scale}, but must be finite")
    if chunk_rows is not None:
        check_number("chunk_rows", chunk_rows, whole=True)
        if chunk_rows < 1:
            raise ValueError(f"`chunk_rows` is {chunk_rows}, but must be positive")
        chunk_rows = int(chunk_rows)
    settings = HeadSettings(dtype, logit_scale, chunk_rows)
    return Head(input, weight, bias, low_input, low_weight, settings)


def flattened(head: Head) -> Head:
    return head.with_rows(lambda it: it.flatten(0, -2) if it.dim() > 1 else it.unsqueeze(0))


def local_head(head: Head, target: Tensor) -> tuple[Head, Targets, Layout, ClassShard]:
    """This rank's part of a head of `DTensor`s, whose tokens or classes may be sharded."""
    input_axes, class_axis = row_axes(head.input), head.input.dim()
    has_kernels = local_route(head.input) != "torch" and head.weight.numel() > 0
    weight_axes = [class_axis if has_kernels else None, None]
    # Where a dimension of the mesh cuts both, as under sequence parallelism, the input is gathered.
    layout = Layout((head.weight, weight_axes), (head.input, input_axes))
    axes = input_axes, weight_axes, weight_axes[:1], input_axes, weight_axes
    local = Head._make([*map(layout.local, head.tensors(), axes), head.settings])
    shard = class_shard(layout, class_axis, len(head.weight), len(local.weight))
    return flattened(local), Targets(layout, target, input_axes[:-1]), layout, shard


def check_beside(name: str, tensor: Tensor, input: Tensor) -> None:
    if tensor.device != input.device:
        raise ValueError(f"`{name}` is on {tensor.device}, but `input` is on {input.device}")
    check_has_memory(name, tensor)


def check_indices(target: Tensor, input: Tensor) -> None:
    check_shape("target", target, input.shape[:-1])
    if target.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"`target` has dtype {target.dtype}, but must have int64 or int32")
    check_beside("target", target, input)


def may_wait(head: Head, target: Tensor) -> bool:
    """Whether the host can read a result of the GPU here, as it cannot in a graph."""
    is_direct = route(*head.tensors(), target) == "direct"
    return is_direct and not (target.is_cuda and torch.cuda.is_current_stream_capturing())


def without_ignored(head: Head, target: Tensor, ignore_index: int) -> tuple[Head, Tensor, Tensor]:
    """Also gives the indices of the rows that are kept. This waits for the GPU."""
    kept = (target.long() != ignore_index).nonzero().squeeze(1)
    return head.with_rows(lambda it: it.index_select(0, kept)), target[kept], kept


def with_ignored(values: Tensor, kept: Tensor, tokens: int) -> Tensor:
    return values.new_zeros(tokens).index_copy(0, kept, values)
