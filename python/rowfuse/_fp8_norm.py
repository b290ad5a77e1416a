"""One call of a norm with an FP8 result: its checks, its three routes, and its operator."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _fallback, _native
from ._fp8_forms import (
    Fp8Output,
    blocks_in_torch,
    by_row,
    check_block,
    check_format,
    matrix_shape,
    new_block_scales,
)
from ._launch import launcher
from ._norm_call import checked, kernels_take
from ._operators import define
from ._routing import needs_gradient, route
from ._settings import NORM_SCHEMA, BlockSettings, NormSettings, Rounding
from ._tensors import check_is_tensor, check_scalar, dense_like, or_empty

# eps, residual, weight_offset, rounding, batch_invariant, sm_margin
NormArguments = tuple[float | None, Tensor | None, float, Rounding, bool, int]
# x, weight, bias, residual, scale, amax
Inputs = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None]


class _Form(NamedTuple):
    dtype: torch.dtype
    transposed: bool
    in_blocks: bool
    power_of_two: bool


def run_fp8(
    centred: bool,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    norm: NormArguments,
    scale: Tensor | None,
    amax: Tensor | None,
    dtype: torch.dtype,
    transposed: bool,
    block: int | None,
    power_of_two: bool,
) -> Fp8Output:
    check_is_tensor("input", input)
    weight, bias, residual, settings = checked(
        centred, input, normalized_shape, weight, bias, *norm
    )
    check_format(dtype)
    for name, scalar in (("scale", scale), ("amax", amax)):
        if scalar is not None:
            check_scalar(name, scalar, torch.float32)
    if block is not None:
        check_block(block, prod(normalized_shape))
        if scale is not None or transposed:
            raise ValueError("`block` cannot go with `scale` or `transposed`")
    elif power_of_two:
        raise ValueError("`power_of_two` needs `block`")
    if scale is None and 0 in normalized_shape:
        raise ValueError("`input` has empty rows, and no scale can be found for them: give `scale`")

    inputs = input, weight, bias, residual, scale, amax
    form = _Form(dtype, bool(transposed), block is not None, bool(power_of_two))
    chosen = route(*inputs) if kernels_take(normalized_shape, settings.eps) else "torch"
    with torch.no_grad():
        if chosen == "torch":
            outputs = _in_torch(inputs, form, settings)
        elif chosen == "operator":
            keywords = {"in_blocks": form.in_blocks, "power_of_two": form.power_of_two}
            outputs = _operator(*inputs, dtype, form.transposed, *settings, **keywords)
        else:
            outputs = _launch(inputs, form, settings)
    data, scale_inv, columns, total = outputs
    if form.in_blocks:
        scale_inv = by_row(scale_inv, input, settings.row_dims)
    if residual is None:
        total = None
    elif needs_gradient(input, residual):
        total = input + residual
    return Fp8Output(data, scale_inv, columns if transposed else None, total)


def _new_outputs(inputs: Inputs, form: _Form, settings: NormSettings) -> Fp8Output:
    x, _, _, residual, scale, _ = inputs
    row_dims, dtype = settings.row_dims, form.dtype
    if form.in_blocks:
        scale_inv = new_block_scales(x, row_dims)
    else:
        scales = (*x.shape[:-row_dims], *[1] * row_dims) if scale is None else ()
        scale_inv = x.new_empty(scales, dtype=torch.float32)
    return Fp8Output(
        x.new_empty(x.shape, dtype=dtype),
        scale_inv,
        x.new_empty(matrix_shape(x, row_dims)[::-1], dtype=dtype) if form.transposed else None,
        None if residual is None else dense_like(residual),
    )


def _launch(inputs: Inputs, form: _Form, settings: NormSettings) -> Fp8Output:
    x, weight, bias, residual, scale, amax = inputs
    out = _new_outputs(inputs, form, settings)
    if form.in_blocks:
        launcher("NormForward", BlockSettings(settings, form.power_of_two))(
            settings.row_dims,
            x=x,
            weight=weight,
            bias=bias,
            residual=residual,
            y=out.data,
            sum=out.sum,
            block_scale_inv=out.scale_inv,
            amax=amax,
        )
    else:
        operands = x, weight, bias, residual, out.data, out.sum
        _native.norm_forward_fp8(settings, operands, scale, out.scale_inv, amax, out.transposed)
    if amax is not None:
        torch.autograd.graph.increment_version(amax)
    return out


def _in_torch(inputs: Inputs, form: _Form, settings: NormSettings) -> Fp8Output:
    x, weight, bias, residual, scale, amax = inputs
    total, row_dims = None if residual is None else x + residual, settings.row_dims
    y = _fallback.unrounded_norm(x if total is None else total, weight, bias, x.dtype, settings)
    if form.in_blocks:
        data, scale_inv = blocks_in_torch(y, row_dims, amax, form.dtype, form.power_of_two)
    else:
        data, scale_inv = _fallback.quantise(y, row_dims, scale, amax, form.dtype)
    matrix = data.reshape(matrix_shape(x, row_dims))
    return Fp8Output(data, scale_inv, matrix.t().contiguous() if form.transposed else None, total)


def _as_operator(
    run: Callable[..., Fp8Output],
    *arguments: Any,
    in_blocks: bool = False,
    power_of_two: bool = False,
) -> tuple[Tensor, ...]:
    inputs, (dtype, transposed), fields = arguments[:6], arguments[6:8], arguments[8:]
    outputs = run(inputs, _Form(dtype, transposed, in_blocks, power_of_two), NormSettings(*fields))
    return tuple(or_empty(tensor, inputs[0]) for tensor in outputs)


_operator = define(
    "norm_fp8",
    partial(_as_operator, _launch),
    partial(_as_operator, _new_outputs),
    schema="(Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? scale, "
    f"Tensor(a5!)? amax, ScalarType dtype, bool transposed, {NORM_SCHEMA}, *, "
    "bool in_blocks=False, bool power_of_two=False) -> (Tensor, Tensor, Tensor, Tensor)",
)
