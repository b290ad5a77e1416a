"""What the functions with FP8 results share: the result, its checks, and scales for blocks."""

from math import prod
from typing import Final, NamedTuple

import torch
from torch import Tensor

from . import _fallback
from ._settings import FP8_BLOCK

# Matrix products read each column of block scales from a multiple of 16 bytes.
_SCALE_ROWS: Final = 4


class Fp8Output(NamedTuple):
    """A result in FP8. Each element of `data` is to be multiplied by its `scale_inv`."""

    data: Tensor
    scale_inv: Tensor
    transposed: Tensor | None
    sum: Tensor | None


def check_format(dtype: torch.dtype) -> None:
    if dtype not in (torch.float8_e4m3fn, torch.float8_e5m2):
        raise TypeError(f"`dtype` is {dtype}, but must be float8_e4m3fn or float8_e5m2")


def check_block(block: int | None, columns: int) -> None:
    if block != FP8_BLOCK:
        raise ValueError(f"`block` is {block!r}, but must be {FP8_BLOCK}")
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
    data, scale_inv = _fallback.quantise_blocks(blocks, amax, dtype, power_of_two)
    padded = torch.nn.functional.pad(scale_inv[..., 0].t(), (0, -rows % _SCALE_ROWS), value=1.0)
    return data.reshape(y.shape), padded.contiguous()
