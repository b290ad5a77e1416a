"""The settings of a norm, and the checks of its arguments."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Final, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from ..._core.launch import launch_options
from ..._core.tensors import (
    F32_MAX,
    brief,
    check_choice,
    check_is_tensor,
    check_sm_margin,
    companion,
    number,
)

Rounding = Literal["single", "llama"]

ROUNDINGS: Final = get_args(Rounding)
F32_EPS: Final = torch.finfo(torch.float32).eps
_F64_EPS: Final = torch.finfo(torch.float64).eps


class NormSettings(NamedTuple):
    centred: bool  # LayerNorm, not RMSNorm
    row_dims: int  # how many trailing dimensions make one row
    eps: float
    weight_offset: float
    llama_rounding: bool
    batch_invariant: bool = False
    sm_margin: int = 0


def backward_fields(settings: Any) -> dict[str, Any]:
    """What the backward of every operation with a norm in it takes."""
    if not math.isfinite(offset := settings.weight_offset):
        raise ValueError(f"`weight_offset` is {offset}, but must be finite")
    rounding = "llama" if settings.llama_rounding else "single"
    return {"weight_offset": offset, "rounding": rounding, **launch_options(settings)}


def forward_fields(settings: Any) -> dict[str, Any]:
    return {"eps": settings.eps, **backward_fields(settings)}


def kind_field(settings: NormSettings) -> dict[str, Any]:
    return {"norm": "layer" if settings.centred else "rms"}


def kernels_take(settings: NormSettings, x: Tensor) -> bool:
    """PyTorch takes any `eps`, and rows of no elements."""
    return 0 <= settings.eps <= F32_MAX and (
        x.numel() != 0 or 0 not in x.shape[-settings.row_dims :]
    )


@functools.lru_cache(maxsize=256, typed=True)
def usual_settings(centred: bool, row_dims: int, *options: Any) -> NormSettings | None:
    """Those of `checked`, if the kernels take them and the options are plain values. For one that
    cannot be hashed this raises a `TypeError`."""
    if not all(type(each) in (bool, int, float, str, type(None)) for each in options):
        return None
    eps, weight_offset, rounding, batch_invariant, sm_margin = options
    numbers = checked_numbers(torch.float32, eps, weight_offset, rounding, sm_margin)
    settings = NormSettings(centred, row_dims, *numbers, bool(batch_invariant), sm_margin)
    return settings if 0 <= settings.eps <= F32_MAX else None


def checked_numbers(
    dtype: torch.dtype, eps: float | None, weight_offset: float, rounding: Rounding, sm_margin: int
) -> tuple[float, float, bool]:
    """`eps`, `weight_offset` and `llama_rounding`, as plain values."""
    if eps is None:
        eps = _F64_EPS if dtype is torch.float64 else F32_EPS
    check_sm_margin(sm_margin)
    check_choice("rounding", rounding, ROUNDINGS)
    return number("eps", eps), number("weight_offset", weight_offset), rounding == "llama"


def checked(
    centred: bool,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    eps: float | None,
    weight_offset: float,
    rounding: Rounding,
    batch_invariant: bool,
    sm_margin: int,
) -> tuple[NormSettings, Tensor | None, Tensor | None, Tensor | None]:
    """The settings, and the weight, bias and residual in types that the kernels take."""
    check_is_tensor("input", input)
    shape = _as_tuple(normalized_shape)
    dtype, row_dims = input.dtype, len(shape)
    if not input.is_nested and (not shape or input.shape[-row_dims:] != shape):
        raise ValueError(
            f"`normalized_shape` is {brief(list(shape))}, but `input` has shape {list(input.shape)}"
        )
    if not dtype.is_floating_point and not dtype.is_complex:
        raise TypeError(f"`input` has dtype {dtype}, but must be floating-point")
    if weight is not None:
        weight = companion("weight", weight, shape, dtype)
    if bias is not None:
        bias = companion("bias", bias, shape, dtype)
    if residual is not None:
        residual = companion("residual", residual, input.shape, dtype)
    eps, offset, is_llama = checked_numbers(dtype, eps, weight_offset, rounding, sm_margin)
    invariant = bool(batch_invariant)
    settings = NormSettings(centred, row_dims, eps, offset, is_llama, invariant, sm_margin)
    return settings, weight, bias, residual


def _as_tuple(shape: Any) -> tuple[int, ...]:
    if isinstance(shape, Tensor) and shape.is_floating_point():
        raise TypeError(
            f"`normalized_shape` is {brief(shape)}, but must be a sequence of sizes: "
            "the weight comes after it"
        )
    try:
        return tuple(shape)
    except TypeError:
        raise TypeError(
            f"`normalized_shape` is {brief(shape)}, but must be a sequence of sizes"
        ) from None
