"""One call of a norm, after autocast: its checks, and its way to the kernels or to PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import _fallback, _native, _norm_autograd
from ._overwriting import check_autograd_can_overwrite, check_can_overwrite
from ._routing import SIMULATE, needs_gradient, route
from ._settings import (
    F32_EPS,
    ROUNDINGS,
    NormSettings,
    Rounding,
    checked_norm_numbers,
    is_usual_eps,
)
from ._sharded import rows as sharded
from ._sharded.layout import share_a_mesh
from ._tensors import check_has_memory, check_is_tensor, companion, dense_like


def kernels_take(normalized_shape: Sequence[int], eps: float) -> bool:
    return 0 not in normalized_shape and is_usual_eps(eps)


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
    batch_invariant: bool,
    sm_margin: int,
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
    numbers = checked_norm_numbers(dtype, eps, weight_offset, rounding, sm_margin)
    settings = NormSettings(centred, row_dims, *numbers, bool(batch_invariant), sm_margin)
    return weight, bias, residual, settings


def run(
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
    batch_invariant: bool,
    sm_margin: int,
) -> Tensor | tuple[Tensor, Tensor]:
    if type(input) is not Tensor:
        check_is_tensor("input", input)

    is_eager = not is_dynamo_compiling()
    if is_eager and not inplace and rounding in ROUNDINGS and (input.is_cuda or SIMULATE):
        # A plain tuple is made far sooner than a `NormSettings`.
        epsilon, llama = F32_EPS if eps is None else eps, rounding == "llama"
        fields = centred, 1, epsilon, weight_offset, llama, batch_invariant, sm_margin
        outputs = _native.norm_shortcut(fields, input, normalized_shape, weight, bias, residual)
        if outputs is not None:
            y, total, _, rstd = outputs
            if rstd is not None:
                return _norm_autograd.record(input, weight, bias, residual, outputs, fields)
            return y if total is None else (y, total)

    given_residual = residual
    weight, bias, residual, settings = checked(
        centred,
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
    if inplace and residual is not given_residual:
        raise TypeError("with `inplace`, `residual` must have the input's dtype or float32")
    is_taken = kernels_take(normalized_shape, settings.eps)
    chosen = route(input, weight, bias, residual) if is_taken else "torch"
    is_recorded = needs_gradient(input, weight, bias, residual)
    if inplace and is_eager:
        check_can_overwrite(input, residual)

    if chosen == "direct" and not is_recorded:
        if inplace:
            _launch_in_place(input, weight, bias, residual, settings)
            return input if residual is None else (input, residual)
        y, total = dense_like(input), None if residual is None else dense_like(residual)
        _native.norm_forward(settings, (input, weight, bias, residual, y, total), None, None)
        return y if total is None else (y, total)

    if inplace and is_eager:
        check_has_memory("input", input)
        check_autograd_can_overwrite("input", input, is_recorded)
        if residual is not None:
            check_autograd_can_overwrite("residual", residual, is_recorded)
    # The backward needs what was normalised: the sum if there is one, else the input as it is now.
    x = input.clone() if inplace and residual is None else input
    if chosen == "direct":
        launched = _norm_autograd.launch(x, weight, bias, residual, settings)
        recorded = _norm_autograd.record(x, weight, bias, residual, launched, settings)
        y, total = recorded if isinstance(recorded, tuple) else (recorded, None)
    elif chosen == "operator":
        y, total, _, _ = _norm_autograd.norm(x, weight, bias, residual, *settings)
    elif share_a_mesh(x, weight, bias, residual):
        options = eps, weight_offset, rounding, batch_invariant, sm_margin
        y, total = sharded.norm(run, centred, normalized_shape, options, x, weight, bias, residual)
    else:
        y, total = _fallback.norm(x, weight, bias, residual, settings)
    if inplace:
        y = input.copy_(y)
    if residual is None or total is None:
        return y
    return y, residual.copy_(total) if inplace else total


def _launch_in_place(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    settings: NormSettings,
) -> None:
    written = [x] if residual is None else [x, residual]
    operands = x, weight, bias, residual, x, residual
    if any(each.is_inference() for each in written):
        # Awkward strides are written through `copy_`, which would refuse after the launch.
        with torch.inference_mode():
            _native.norm_forward(settings, operands, None, None)
    else:
        _native.norm_forward(settings, operands, None, None)
    torch.autograd.graph.increment_version(written)
