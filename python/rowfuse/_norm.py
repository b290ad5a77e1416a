"""`rms_norm` and `layer_norm`."""

from collections.abc import Sequence
from typing import Final, get_args, overload

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling

from . import _fallback, _native, _norm_autograd
from ._routing import SIMULATE, needs_gradient, route
from ._settings import NormSettings, Rounding
from ._tensors import check_is_tensor, companion, dense_like

_ROUNDINGS: Final = get_args(Rounding)
_F32_EPS: Final = torch.finfo(torch.float32).eps
_F64_EPS: Final = torch.finfo(torch.float64).eps
_F32_MAX: Final = torch.finfo(torch.float32).max

# Where autocast runs a norm in f32, as (centred, device type). It varies with PyTorch's version.
_AUTOCAST_TO_F32: Final = tuple(
    (centred, device)
    for centred, name in ((False, "aten::rms_norm"), (True, "aten::layer_norm"))
    for device in ("cuda", "cpu")
    if torch._C._dispatch_has_kernel_for_dispatch_key(name, f"Autocast{device.upper()}")
)


@overload
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = ...,
    eps: float | None = ...,
    *,
    bias: Tensor | None = ...,
    residual: None = ...,
    weight_offset: float = ...,
    rounding: Rounding = ...,
    inplace: bool = ...,
) -> Tensor: ...
@overload
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = ...,
    eps: float | None = ...,
    *,
    bias: Tensor | None = ...,
    residual: Tensor,
    weight_offset: float = ...,
    rounding: Rounding = ...,
    inplace: bool = ...,
) -> tuple[Tensor, Tensor]: ...
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    weight_offset: float = 0.0,
    rounding: Rounding = "single",
    inplace: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`torch.nn.functional.rms_norm`, with further keywords.

    Args:
        bias: Added last.
        residual: Added to `input` first. The result is then the pair of the norm and that sum.
        weight_offset: Added to the weight in f32. Gemma's is 1.
        rounding: "llama" also rounds to the input's dtype before the weight is applied.
        inplace: Writes the norm over `input`, and the sum over `residual`.
    """
    return _norm(
        False,
        input,
        normalized_shape,
        weight,
        bias,
        eps,
        residual,
        weight_offset,
        rounding,
        inplace,
    )


@overload
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = ...,
    bias: Tensor | None = ...,
    eps: float = ...,
    *,
    residual: None = ...,
    weight_offset: float = ...,
    rounding: Rounding = ...,
    inplace: bool = ...,
) -> Tensor: ...
@overload
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = ...,
    bias: Tensor | None = ...,
    eps: float = ...,
    *,
    residual: Tensor,
    weight_offset: float = ...,
    rounding: Rounding = ...,
    inplace: bool = ...,
) -> tuple[Tensor, Tensor]: ...
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    weight_offset: float = 0.0,
    rounding: Rounding = "single",
    inplace: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`torch.nn.functional.layer_norm`, with the further keywords of `rms_norm`."""
    return _norm(
        True, input, normalized_shape, weight, bias, eps, residual, weight_offset, rounding, inplace
    )


def checked(
    centred: bool,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    residual: Tensor | None,
    weight_offset: float,
    rounding: Rounding,
) -> tuple[Tensor | None, Tensor | None, Tensor | None, NormSettings]:
    """The weight, bias and residual in types that the kernels take, and the settings."""
    try:
        shape = tuple(normalized_shape)
    except TypeError:
        raise TypeError("`normalized_shape` must be a sequence of sizes") from None
    dtype, row_dims = input.dtype, len(shape)
    if not input.is_nested and (not shape or input.shape[-row_dims:] != shape):
        raise ValueError(
            f"`normalized_shape` is {list(shape)}, but `input` has shape {list(input.shape)}"
        )
    if not dtype.is_floating_point and not dtype.is_complex:
        raise TypeError(f"`input` has dtype {dtype}, but must be floating-point")
    if weight is not None:
        weight = companion("weight", weight, shape, dtype)
    if bias is not None:
        bias = companion("bias", bias, shape, dtype)
    if residual is not None:
        residual = companion("residual", residual, input.shape, dtype)
    if eps is None:
        eps = _F64_EPS if dtype is torch.float64 else _F32_EPS
    elif not 0 <= eps <= _F32_MAX:
        raise ValueError(f"`eps` is {eps}, but must be finite and not negative")
    if rounding not in _ROUNDINGS:
        raise ValueError(f"`rounding` is {rounding!r}, but must be 'single' or 'llama'")
    settings = NormSettings(centred, row_dims, eps, weight_offset, rounding == "llama")
    return weight, bias, residual, settings


def _norm(
    centred: bool,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    residual: Tensor | None,
    weight_offset: float,
    rounding: Rounding,
    inplace: bool,
) -> Tensor | tuple[Tensor, Tensor]:
    if type(input) is not Tensor:
        check_is_tensor("input", input)
    if _is_any_autocast_enabled() and not inplace:
        input = _autocast(centred, input)

    is_eager = not is_dynamo_compiling()
    if is_eager and not inplace and rounding in _ROUNDINGS and (input.is_cuda or SIMULATE):
        # A plain tuple is made far sooner than a `NormSettings`.
        fields = centred, 1, _F32_EPS if eps is None else eps, weight_offset, rounding == "llama"
        outputs = _native.norm_shortcut(fields, input, normalized_shape, weight, bias, residual)
        if outputs is not None:
            y, total, _, rstd = outputs
            if rstd is not None:
                return _norm_autograd.record(input, weight, bias, residual, outputs, fields)
            return y if total is None else (y, total)

    given_residual = residual
    weight, bias, residual, settings = checked(
        centred, input, normalized_shape, weight, bias, eps, residual, weight_offset, rounding
    )
    if inplace and residual is not given_residual:
        raise TypeError("with `inplace`, `residual` must have the input's dtype or float32")
    chosen = "torch" if 0 in normalized_shape else route(input, weight, bias, residual)

    if chosen == "direct" and not needs_gradient(input, weight, bias, residual):
        if inplace:
            y, total = input, residual
        else:
            y, total = dense_like(input), None if residual is None else dense_like(residual)
        _native.norm_forward(settings, (input, weight, bias, residual, y, total), None, None)
        if inplace:
            torch.autograd.graph.increment_version([y] if total is None else [y, total])
        return y if total is None else (y, total)

    # The backward needs what was normalised: the sum if there is one, else the input as it is now.
    x = input.clone() if inplace and residual is None else input
    if chosen == "direct":
        launched = _norm_autograd.launch(x, weight, bias, residual, settings)
        recorded = _norm_autograd.record(x, weight, bias, residual, launched, settings)
        y, total = recorded if isinstance(recorded, tuple) else (recorded, None)
    elif chosen == "operator":
        y, total, _, _ = _norm_autograd.norm(x, weight, bias, residual, *settings)
    else:
        y, total = _fallback.norm(x, weight, bias, residual, settings)
    if inplace:
        y = input.copy_(y)
    if residual is None or total is None:
        return y
    return y, residual.copy_(total) if inplace else total


def _autocast(centred: bool, input: Tensor) -> Tensor:
    device = input.device.type
    if (centred, device) in _AUTOCAST_TO_F32 and torch.is_autocast_enabled(device):
        return input.float() if input.dtype in (torch.float16, torch.bfloat16) else input
    return input
