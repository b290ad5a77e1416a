"""`rms_norm` and `layer_norm`."""

from collections.abc import Sequence
from typing import Any, Final, overload

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling

from ..._core.tensors import check_has_memory, check_is_float, check_is_tensor, check_number
from .gated import gated_norm
from .in_place import in_place
from .modulated import Modulation, modulated_norm
from .plain import NORM, USUAL_NORM
from .settings import NormSettings, Rounding, checked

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
    gate: Tensor | None = ...,
    gate_first: bool = ...,
    groups: int = ...,
    modulation: Modulation | None = ...,
    weight_offset: float = ...,
    rounding: Rounding = ...,
    inplace: bool = ...,
    batch_invariant: bool = ...,
    sm_margin: int = ...,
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
    gate: Tensor | None = ...,
    gate_first: bool = ...,
    groups: int = ...,
    modulation: Modulation | None = ...,
    weight_offset: float = ...,
    rounding: Rounding = ...,
    inplace: bool = ...,
    batch_invariant: bool = ...,
    sm_margin: int = ...,
) -> tuple[Tensor, Tensor]: ...
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    gate: Tensor | None = None,
    gate_first: bool = False,
    groups: int = 1,
    modulation: Modulation | None = None,
    weight_offset: float = 0.0,
    rounding: Rounding = "single",
    inplace: bool = False,
    batch_invariant: bool = False,
    sm_margin: int = 0,
) -> Tensor | tuple[Tensor, Tensor]:
    """`torch.nn.functional.rms_norm`, with further keywords.

    Args:
        bias: Added after the weight.
        residual: Added to `input` first. The result is then the pair of the norm and that sum.
        gate: The result is then `norm(input) * silu(gate)`.
        gate_first: Makes that `norm(input * silu(gate))`.
        groups: Normalises each of this many parts of a row on its own.
        modulation: `(scale, shift)`, each of which broadcasts to `input`. The result is then
            `norm(input) * (1 + scale) + shift`. The shift may be None.
        weight_offset: Added to the weight in f32. Gemma's is 1.
        rounding: "llama" also rounds to the input's dtype before the weight is applied.
        inplace: Writes the norm over `input`, and the sum over `residual`.
        batch_invariant: Makes the bits of a row's result independent of the other rows.
        sm_margin: The number of multiprocessors to leave free for other kernels.
    """
    options = eps, weight_offset, rounding, batch_invariant, sm_margin
    if gate is None and modulation is None and type(groups) is int and groups == 1 and not inplace:
        return _plain(False, input, normalized_shape, weight, bias, residual, options)
    input = input if inplace else _autocast(False, input)
    call = checked(False, input, normalized_shape, weight, bias, residual, *options)
    return _fused(input, call, residual, inplace, modulation, gate, gate_first, groups)


@overload
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = ...,
    bias: Tensor | None = ...,
    eps: float = ...,
    *,
    residual: None = ...,
    modulation: Modulation | None = ...,
    weight_offset: float = ...,
    rounding: Rounding = ...,
    inplace: bool = ...,
    batch_invariant: bool = ...,
    sm_margin: int = ...,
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
    modulation: Modulation | None = ...,
    weight_offset: float = ...,
    rounding: Rounding = ...,
    inplace: bool = ...,
    batch_invariant: bool = ...,
    sm_margin: int = ...,
) -> tuple[Tensor, Tensor]: ...
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    modulation: Modulation | None = None,
    weight_offset: float = 0.0,
    rounding: Rounding = "single",
    inplace: bool = False,
    batch_invariant: bool = False,
    sm_margin: int = 0,
) -> Tensor | tuple[Tensor, Tensor]:
    """`torch.nn.functional.layer_norm`, with `rms_norm`'s keywords but for gates and groups."""
    options = eps, weight_offset, rounding, batch_invariant, sm_margin
    if modulation is None and not inplace:
        return _plain(True, input, normalized_shape, weight, bias, residual, options)
    input = input if inplace else _autocast(True, input)
    call = checked(True, input, normalized_shape, weight, bias, residual, *options)
    return _fused(input, call, residual, inplace, modulation)


def _plain(
    centred: bool, x: Tensor, shape: Any, weight: Any, bias: Any, residual: Any, options: Any
) -> Tensor | tuple[Tensor, Tensor]:
    y: Tensor
    if _is_any_autocast_enabled():
        x = _autocast(centred, x)
    if not is_dynamo_compiling():
        found = USUAL_NORM.call(centred, shape, (x, weight, bias, residual), options)
        if found is not None:
            return found
    call = checked(centred, x, shape, weight, bias, residual, *options)
    y, total = NORM(call[0], x, *call[1:])
    return y if total is None else (y, total)


def _fused(
    input: Tensor,
    call: tuple[NormSettings, Any, Any, Any],
    given_residual: Tensor | None,
    inplace: bool,
    modulation: Modulation | None,
    gate: Tensor | None = None,
    gate_first: bool = False,
    groups: int = 1,
) -> Tensor | tuple[Tensor, Tensor]:
    """Sends a norm with further keywords to its operation, if they go together."""
    settings, weight, bias, residual = call
    check_number("groups", groups, whole=True)
    is_gated = gate is not None or groups != 1
    if not is_gated and modulation is None:
        if not inplace:
            y, total = NORM(settings, input, weight, bias, residual)
            return y if total is None else (y, total)
        if residual is not given_residual:
            raise TypeError("with `inplace`, `residual` must have the input's dtype or float32")
        return in_place(settings, input, weight, bias, residual)
    check_is_float("input", input)
    if inplace:
        raise ValueError("`inplace` cannot go with `gate`, `groups` or `modulation`")
    for name, given in (("bias", bias), ("modulation", modulation)):
        if is_gated and given is not None:
            raise ValueError(f"`{name}` cannot go with `gate` or `groups`")
    x = input
    if residual is not None:
        check_has_memory("input", input)
        check_has_memory("residual", residual)
        x = input + residual
    if modulation is None:
        y = gated_norm(settings, x, gate, weight, gate_first, groups, input.dtype)
    else:
        y = modulated_norm(settings, x, modulation, weight, bias, input.dtype)
    return y if residual is None else (y, x)


def is_widened_by_autocast(centred: bool, input: Tensor) -> bool:
    if not _is_any_autocast_enabled():
        return False
    device = input.device.type
    return (centred, device) in _AUTOCAST_TO_F32 and torch.is_autocast_enabled(device)


def _autocast(centred: bool, input: Tensor) -> Tensor:
    if not _is_any_autocast_enabled():
        return input
    check_is_tensor("input", input)
    if is_widened_by_autocast(centred, input) and input.dtype in (torch.float16, torch.bfloat16):
        check_has_memory("input", input)
        return input.float()
    return input
