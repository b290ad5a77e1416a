"""`rms_norm_fp8`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _fallback, _native
from ._norm_call import checked, kernels_take
from ._routing import DEVICE_TYPES, needs_gradient, route
from ._settings import NormSettings, Rounding
from ._tensors import check_is_tensor, check_scalar, dense_like, or_empty


class Fp8Output(NamedTuple):
    """What `rms_norm_fp8` returns. The norm is about `data.float() * scale_inv`."""

    data: Tensor
    scale_inv: Tensor
    transposed: Tensor | None
    sum: Tensor | None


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
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    weight_offset: float = 0.0,
    rounding: Rounding = "single",
    batch_invariant: bool = False,
    sm_margin: int = 0,
) -> Fp8Output:
    """`rms_norm`, scaled and rounded to FP8 with saturation. Only `sum` carries a gradient.

    Args:
        scale: One float32 by which the norm is multiplied. Without it each row gets its own.
        amax: One float32 that is raised, in place, to the norm's largest magnitude.
        dtype: `torch.float8_e4m3fn` or `torch.float8_e5m2`.
        transposed: Also returns the bytes as a contiguous (columns, rows) matrix.
    """
    check_is_tensor("input", input)
    weight, bias, residual, settings = checked(
        False,
        input,
        normalized_shape,
        weight,
        bias,
        eps,
        residual,
        weight_offset,
        rounding,
        batch_invariant,
        sm_margin,
    )
    if dtype not in (torch.float8_e4m3fn, torch.float8_e5m2):
        raise TypeError(f"`dtype` is {dtype}, but must be float8_e4m3fn or float8_e5m2")
    for name, scalar in (("scale", scale), ("amax", amax)):
        if scalar is not None:
            check_scalar(name, scalar, torch.float32)
    if scale is None and 0 in normalized_shape:
        raise ValueError("`input` has empty rows, and no scale can be found for them: give `scale`")

    tensors = input, weight, bias, residual, scale, amax
    chosen = route(*tensors) if kernels_take(normalized_shape, settings.eps) else "torch"
    with torch.no_grad():
        if chosen == "operator":
            data, scale_inv, columns, total = norm_fp8(*tensors, dtype, transposed, *settings)
        else:
            run = _launch if chosen == "direct" else _in_torch
            data, scale_inv, columns, total = run(*tensors, dtype, transposed, settings)
    if residual is None:
        total = None
    elif needs_gradient(input, residual):
        total = input + residual
    return Fp8Output(data, scale_inv, columns if transposed else None, total)


def _matrix_shape(x: Tensor, row_dims: int) -> tuple[int, int]:
    return math.prod(x.shape[:-row_dims]), math.prod(x.shape[-row_dims:])


def _new_outputs(
    x: Tensor,
    residual: Tensor | None,
    scale: Tensor | None,
    dtype: torch.dtype,
    transposed: bool,
    row_dims: int,
) -> Fp8Output:
    scales = (*x.shape[:-row_dims], *[1] * row_dims) if scale is None else ()
    return Fp8Output(
        x.new_empty(x.shape, dtype=dtype),
        x.new_empty(scales, dtype=torch.float32),
        x.new_empty(_matrix_shape(x, row_dims)[::-1], dtype=dtype) if transposed else None,
        None if residual is None else dense_like(residual),
    )


def _launch(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    scale: Tensor | None,
    amax: Tensor | None,
    dtype: torch.dtype,
    transposed: bool,
    settings: NormSettings,
) -> Fp8Output:
    out = _new_outputs(x, residual, scale, dtype, transposed, settings.row_dims)
    operands = x, weight, bias, residual, out.data, out.sum
    _native.norm_forward_fp8(settings, operands, scale, out.scale_inv, amax, out.transposed)
    if amax is not None:
        torch.autograd.graph.increment_version(amax)
    return out


def _in_torch(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    scale: Tensor | None,
    amax: Tensor | None,
    dtype: torch.dtype,
    transposed: bool,
    settings: NormSettings,
) -> Fp8Output:
    total = None if residual is None else x + residual
    y = _fallback.unrounded_norm(x if total is None else total, weight, bias, x.dtype, settings)
    data, scale_inv = _fallback.quantise(y, settings.row_dims, scale, amax, dtype)
    matrix = data.reshape(_matrix_shape(x, settings.row_dims))
    return Fp8Output(data, scale_inv, matrix.t().contiguous() if transposed else None, total)


@torch.library.custom_op("rowfuse::norm_fp8", mutates_args=["amax"], device_types=DEVICE_TYPES)
def norm_fp8(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    scale: Tensor | None,
    amax: Tensor | None,
    dtype: torch.dtype,
    transposed: bool,
    centred: bool,
    row_dims: int,
    eps: float,
    weight_offset: float,
    llama_rounding: bool,
    batch_invariant: bool = False,
    sm_margin: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The fields of `Fp8Output`."""
    settings = NormSettings(
        centred, row_dims, eps, weight_offset, llama_rounding, batch_invariant, sm_margin
    )
    out = _launch(x, weight, bias, residual, scale, amax, dtype, transposed, settings)
    return out.data, out.scale_inv, or_empty(out.transposed, x), or_empty(out.sum, x)


@norm_fp8.register_fake
def _(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    scale: Tensor | None,
    amax: Tensor | None,
    dtype: torch.dtype,
    transposed: bool,
    *settings: Any,
) -> tuple[Tensor, ...]:
    out = _new_outputs(x, residual, scale, dtype, transposed, NormSettings(*settings).row_dims)
    return tuple(or_empty(tensor, x) for tensor in out)
