"""`rms_norm_fp8` and `layer_norm_fp8`."""

from collections.abc import Sequence
from math import prod
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor

from ..._core.launch import kernel
from ..._core.operator import Tensors
from ..._core.routing import route
from ..._core.tensors import check_scalar
from .. import fp8
from ..fp8 import Fp8Operator, Fp8Output
from .plain import unrounded
from .settings import NormSettings, Rounding, checked, forward_fields, kernels_take, kind_field


class Fp8Settings(NamedTuple):
    norm: NormSettings
    dtype: torch.dtype
    transposed: bool
    in_blocks: bool
    power_of_two: bool
    # An operator that has a backward may not write to an argument, so it returns a raised copy.
    copies_amax: bool

    @property
    def row_dims(self) -> int:
        return self.norm.row_dims


_FORWARD: Final = kernel(
    "NormForward",
    "x weight bias residual scale -> "
    "y:x transposed sum:residual amax scale_inv row_scale_inv block_scale_inv",
    lambda it: {"power_of_two": it.power_of_two} | kind_field(it.norm) | forward_fields(it.norm),
)


def rms_norm_fp8(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    scale: Tensor | None = None,
    amax: Tensor | None = None,
    dtype: torch.dtype = torch.float8_e4m3fn,
    transposed: bool = False,
    block: int | None = None,
    power_of_two: bool = False,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    weight_offset: float = 0.0,
    rounding: Rounding = "single",
    batch_invariant: bool = False,
    sm_margin: int = 0,
) -> Fp8Output:
    """`rms_norm`, scaled and rounded to FP8 with saturation. Only `sum` has a gradient: a
    backward through the other results raises an error.

    Args:
        scale: One float32 by which the norm is multiplied. Without it or `block`, each row gets
            its own.
        amax: One float32 that is raised, in place, to the norm's largest magnitude.
        dtype: `torch.float8_e4m3fn` or `torch.float8_e5m2`.
        transposed: Also returns the bytes as a contiguous (columns, rows) matrix.
        block: 128, for a scale for each 128 columns. `scale_inv` is then a column-major
            (rows, blocks) matrix, in a buffer whose rows are padded to a multiple of 4 with ones.
        power_of_two: Rounds each block's `scale_inv` up to a power of two.
    """
    options = eps, weight_offset, rounding, batch_invariant, sm_margin
    call = checked(False, input, normalized_shape, weight, bias, residual, *options)
    return _run(input, call, scale, amax, dtype, transposed, block, power_of_two)


def layer_norm_fp8(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    scale: Tensor | None = None,
    amax: Tensor | None = None,
    dtype: torch.dtype = torch.float8_e4m3fn,
    transposed: bool = False,
    block: int | None = None,
    power_of_two: bool = False,
    residual: Tensor | None = None,
    weight_offset: float = 0.0,
    rounding: Rounding = "single",
    batch_invariant: bool = False,
    sm_margin: int = 0,
) -> Fp8Output:
    """`layer_norm`, with the further keywords and the result of `rms_norm_fp8`."""
    options = eps, weight_offset, rounding, batch_invariant, sm_margin
    call = checked(True, input, normalized_shape, weight, bias, residual, *options)
    return _run(input, call, scale, amax, dtype, transposed, block, power_of_two)


def _run(
    input: Tensor,
    call: tuple[NormSettings, Any, Any, Any],
    scale: Tensor | None,
    amax: Tensor | None,
    dtype: torch.dtype,
    transposed: bool,
    block: int | None,
    power_of_two: bool,
) -> Fp8Output:
    norm, inputs = call[0], (input, *call[1:], scale, amax)
    columns = prod(input.shape[-norm.row_dims :])
    fp8.check_format(dtype)
    for name, scalar in (("scale", scale), ("amax", amax)):
        if scalar is not None:
            check_scalar(name, scalar, torch.float32)
    if block is not None:
        fp8.check_block(block, columns)
        if scale is not None or transposed:
            raise ValueError("`block` cannot go with `scale` or `transposed`")
    elif power_of_two:
        raise ValueError("`power_of_two` needs `block`")
    if scale is None and columns == 0:
        raise ValueError("`input` has empty rows, and no scale can be found for them: give `scale`")

    copies_amax = amax is not None and route(*inputs) == "operator"
    form = dtype, bool(transposed), block is not None, bool(power_of_two), copies_amax
    data, scale_inv, by_column, total, raised = _NORM_FP8(Fp8Settings(norm, *form), *inputs)
    if amax is not None and raised is not None:
        amax.detach().copy_(raised)
    if block is not None:
        scale_inv = fp8.by_row(scale_inv, input, norm.row_dims)
    return Fp8Output(data, scale_inv, by_column, total)


class NormFp8(Fp8Operator):
    name, settings_type = "norm_fp8", Fp8Settings
    inputs = "x", "weight", "bias", "residual", "scale", "amax"
    results = "data", "scale_inv", "by_column", "total", "raised"

    def takes(self, settings: Fp8Settings, x: Tensor, *_others: Any) -> bool:
        return kernels_take(settings.norm, x)

    def forward(self, settings: Fp8Settings, _with_statistics: bool, *inputs: Any) -> Tensors:
        x, _, _, _, scale, amax = inputs
        row_dims, dtype, by_column = settings.row_dims, settings.dtype, None
        if settings.in_blocks:
            name, scales = "block_scale_inv", fp8.new_block_scales(x, row_dims)
        elif scale is None:
            shape = *x.shape[:-row_dims], *[1] * row_dims
            name, scales = "row_scale_inv", x.new_empty(shape, dtype=torch.float32)
        else:
            name, scales = "scale_inv", x.new_empty((), dtype=torch.float32)
        if settings.transposed:
            by_column = x.new_empty(fp8.matrix_shape(x, row_dims)[::-1], dtype=dtype)
        amax = amax.clone() if settings.copies_amax else amax
        outputs = _FORWARD(settings, *inputs[:5], dtype, by_column, True, amax, **{name: scales})
        if amax is not None and not settings.copies_amax:
            torch.autograd.graph.increment_version(amax)
        return outputs[0], scales, by_column, outputs[2], amax if settings.copies_amax else None

    def constants(self, needed: Sequence[bool], results: Tensors) -> Tensors:
        _, scale_inv, _, total, raised = results
        is_given = scale_inv.dim() == 0 and not needed[4]
        found = scale_inv if is_given else None, None if needed[0] or needed[3] else total, raised
        return [each for each in found if each is not None]

    def gradients(
        self, settings: Any, needed: Sequence[bool], saved: Tensors, upstream: Tensors
    ) -> Tensors:
        Fp8Operator.gradients(self, settings, needed, saved, upstream)
        return [upstream[3] if it and place in (0, 3) else None for place, it in enumerate(needed)]

    def in_torch(self, settings: Fp8Settings, *inputs: Any) -> Tensors:
        x, weight, bias, residual, scale, amax = inputs
        total, row_dims = None if residual is None else x + residual, settings.row_dims
        y = unrounded(settings.norm, x if total is None else total, weight, bias, x.dtype)
        if settings.in_blocks:
            form = settings.dtype, settings.power_of_two
            data, scale_inv = fp8.blocks_in_torch(y, row_dims, amax, *form)
        else:
            data, scale_inv = fp8.rows_in_torch(y, row_dims, scale, amax, settings.dtype)
        matrix = data.reshape(fp8.matrix_shape(x, row_dims))
        return (
            data,
            scale_inv,
            matrix.t().contiguous() if settings.transposed else None,
            total,
            None,
        )


_NORM_FP8: Final = NormFp8()
