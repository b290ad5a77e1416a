"""What the functions with FP8 results share: the result, its scales, and its lack of a gradient."""

from collections.abc import Sequence
from math import prod
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor

from .._core.operator import Operator, Tensors
from .._core.routing import route
from .._core.tensors import brief

FP8_BLOCK: Final = 128
# Matrix products read each column of block scales from a multiple of 16 bytes.
_SCALE_ROWS: Final = 4
# The least dynamic scale, as in the kernels. It keeps a row of zeros from a division by zero.
_SMALLEST_SCALE_INV = 1e-20
_SMALLEST_BLOCK_MAX = 1e-4
_FRACTION = (1 << 23) - 1
_NO_GRADIENT: Final = (
    "an FP8 result of rowfuse has no gradient: detach it, or use it inside an `autograd.Function`"
)


class Fp8Output(NamedTuple):
    """A result in FP8. Each element of `data` is to be multiplied by its `scale_inv`."""

    data: Tensor
    scale_inv: Tensor
    transposed: Tensor | None
    sum: Tensor | None


class Fp8Operator(Operator):
    """Its first three results are the data, the scales and the transposed data, as far as it has
    them. A backward through those is an error."""

    def kept(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        return ()

    def gradients(
        self, settings: Any, needed: Sequence[bool], saved: Tensors, upstream: Tensors
    ) -> Tensors:
        for each in upstream[:3]:
            if each is not None and route(each.float()) == "operator":
                # A compiled backward is traced before it is wanted, and gets zeros for what is not.
                torch._assert_async(~each.float().any(), _NO_GRADIENT)
            else:
                _refuse(each)
        return [None] * len(needed)

    def fall_back(self, settings: Any, *inputs: Any) -> Tensors:
        results = Operator.fall_back(self, settings, *inputs)
        for each in results[:3]:
            if each is not None and each.requires_grad and not torch.compiler.is_compiling():
                each.register_hook(_refuse)
        return results


def _refuse(gradient: Tensor | None) -> None:
    if gradient is not None:
        raise RuntimeError(_NO_GRADIENT)


def check_format(dtype: torch.dtype) -> None:
    if not isinstance(dtype, torch.dtype) or dtype not in (torch.float8_e4m3fn, torch.float8_e5m2):
        raise TypeError(f"`dtype` is {brief(dtype)}, but must be float8_e4m3fn or float8_e5m2")


def check_block(block: int | None, columns: int) -> None:
    if getattr(block, "ndim", 0) or block != FP8_BLOCK:
        raise ValueError(f"`block` is {brief(block)}, but must be {FP8_BLOCK}")
    if columns == 0 or columns % FP8_BLOCK:
        raise ValueError(f"`block` is {block}, but does not divide a row of {columns} columns")


def matrix_shape(x: Tensor, row_dims: int) -> tuple[int, int]:
    return prod(x.shape[:-row_dims]), prod(x.shape[-row_dims:])


def new_block_scales(x: Tensor, row_dims: int) -> Tensor:
    """Room for the scales as the kernels write them: (blocks, padded rows)."""
    rows, columns = matrix_shape(x, row_dims)
    padded = (rows + _SCALE_ROWS - 1) // _SCALE_ROWS * _SCALE_ROWS
    return x.new_empty((columns // FP8_BLOCK, padded), dtype=torch.float32)


def by_row(block_scales: Tensor, x: Tensor, row_dims: int) -> Tensor:
    """The view of them that the caller gets: (rows, blocks)."""
    return block_scales.t()[: prod(x.shape[:-row_dims])]


def blocks_in_torch(
    y: Tensor, row_dims: int, amax: Tensor | None, dtype: torch.dtype, power_of_two: bool
) -> tuple[Tensor, Tensor]:
    """`y` in FP8 and its scales, laid out as the kernels would."""
    rows, columns = matrix_shape(y, row_dims)
    blocks = y.reshape(rows, columns // FP8_BLOCK, FP8_BLOCK)
    blocks, largest = blocks.float(), torch.finfo(dtype).max
    block_max = _magnitude(blocks, amax).amax(-1, keepdim=True)
    scale_inv = block_max.clamp(min=_SMALLEST_BLOCK_MAX) / largest
    if power_of_two:
        # Any bit of the fraction carries into the exponent.
        scale_inv = ((scale_inv.view(torch.int32) + _FRACTION) & ~_FRACTION).view(torch.float32)
    data = (blocks / scale_inv).clamp(-largest, largest).to(dtype)
    padded = torch.nn.functional.pad(scale_inv[..., 0].t(), (0, -rows % _SCALE_ROWS), value=1.0)
    return data.reshape(y.shape), padded.contiguous()


def rows_in_torch(
    y: Tensor, row_dims: int, scale: Tensor | None, amax: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """`y` in FP8, and the inverse of its scale."""
    y, largest = y.float(), torch.finfo(dtype).max
    magnitude = _magnitude(y, amax)
    if scale is None:
        row_max = magnitude.amax(list(range(-row_dims, 0)), keepdim=True)
        scale_inv = (row_max / largest).clamp(min=_SMALLEST_SCALE_INV)
        y = y / scale_inv
    else:
        scale_inv = scale.reshape(()).reciprocal()
        y = y * scale.reshape(())
    return y.clamp(-largest, largest).to(dtype), scale_inv


def _magnitude(y: Tensor, amax: Tensor | None) -> Tensor:
    """`abs(y)` with 0 for NaN. It also raises `amax`."""
    magnitude = y.abs().masked_fill(y.isnan(), 0.0)
    if amax is not None and y.numel():
        amax.copy_(torch.maximum(amax, magnitude.detach().max()))
    return magnitude
