"""`rms_norm` and `layer_norm` with a modulation."""

from collections.abc import Sequence
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor

from ..._core.launch import kernel
from ..._core.operator import Operator, Tensors
from ..._core.routing import DTYPES
from ..._core.sharding import is_dtensor, row_wise
from ..._core.tensors import check_broadcasts, converted, dense_like, in_kernel_type
from .plain import unrounded
from .settings import NormSettings, backward_fields, forward_fields, kernels_take, kind_field

# The scale, and the shift if there is one.
Modulation = tuple[Tensor, Tensor | None]

_FORWARD: Final = kernel(
    "ModulatedNorm",
    "x scale shift weight bias -> y:x mean:rows rstd:rows",
    lambda it: kind_field(it) | forward_fields(it),
)
_BACKWARD: Final = kernel(
    "ModulatedNormBackward",
    "x scale weight bias mean rstd dy -> dx:x dscale:scale dshift dweight:weight dbias:bias",
    lambda it: kind_field(it) | backward_fields(it),
)


class ModulatedSettings(NamedTuple):
    norm: NormSettings
    dtype: torch.dtype  # of the caller's result, which may be narrower than x's


def modulated_norm(
    norm: NormSettings,
    x: Tensor,
    modulation: Modulation,
    weight: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    if not isinstance(modulation, tuple | list) or len(modulation) != 2:
        raise TypeError("`modulation` must be the pair (scale, shift)")
    scale, shift = modulation
    shape = x.shape
    check_broadcasts("scale", scale, shape)
    scale = in_kernel_type("scale", scale, x.dtype)
    if shift is not None:
        check_broadcasts("shift", shift, shape)
        shift = in_kernel_type("shift", shift, x.dtype)
    if x.dtype is not dtype:
        weight = None if weight is None else converted("weight", weight, x.dtype)
        bias = None if bias is None else converted("bias", bias, x.dtype)
    y: Tensor = _expanded(ModulatedSettings(norm, dtype), x, scale, shift, weight, bias)[0]
    return y if y.dtype is dtype else y.to(dtype)


def _expanded(settings: ModulatedSettings, x: Tensor, scale: Any, shift: Any, *others: Any) -> Any:
    if not is_dtensor(x):
        shared = _shared_shape(x.shape, settings.norm.row_dims, scale, shift)
        scale = scale if scale.shape == shared else scale.expand(shared)
        shift = shift if shift is None or shift.shape == shared else shift.expand(shared)
    return _MODULATED_NORM(settings, x, scale, shift, *others)


def _shared_shape(
    shape: Sequence[int], row_dims: int, scale: Tensor, shift: Tensor | None
) -> tuple[int, ...]:
    """The smallest shape of a modulation in which each row serves neighbouring rows of x."""
    shapes = (scale.shape,) if shift is None else (scale.shape, shift.shape)
    shared = list(shape)
    for dim in range(-row_dims - 1, -len(shape) - 1, -1):
        for each in shapes:
            if len(each) >= -dim and each[dim] != 1:
                return tuple(shared)
        shared[dim] = 1
    return tuple(shared)


class ModulatedNorm(Operator):
    name, settings_type = "modulated_norm", ModulatedSettings
    inputs, statistics = ("x", "scale", "shift", "weight", "bias"), ("mean", "rstd")

    def takes(self, settings: ModulatedSettings, x: Tensor, *_others: Any) -> bool:
        # The kernels would round to x's type before the weight.
        rounds_alike = x.dtype is settings.dtype or not settings.norm.llama_rounding
        return rounds_alike and x.numel() != 0 and kernels_take(settings.norm, x)

    def forward(self, settings: ModulatedSettings, with_statistics: bool, *inputs: Any) -> Any:
        with_mean = with_statistics and settings.norm.centred
        return _FORWARD(settings.norm, *inputs, True, with_mean, with_statistics)

    def backward(self, settings: ModulatedSettings, needed: Sequence[bool], *tensors: Any) -> Any:
        x, scale, shift, *others = tensors
        dshift = dense_like(shift) if needed[2] else None
        return _BACKWARD(settings.norm, x, scale, *others, True, needed[1], dshift, *needed[3:])

    def in_torch(self, settings: ModulatedSettings, *inputs: Any) -> Tensors:
        x, scale, shift, weight, bias = inputs
        y = unrounded(settings.norm, x, weight, bias, settings.dtype)
        y = y * (1 + scale.to(y.dtype))
        return ((y if shift is None else y + shift).to(x.dtype),)

    def on_shards(self, settings: ModulatedSettings, *inputs: Any) -> Any:
        return row_wise(_expanded, settings, settings.norm.row_dims, *inputs)


_MODULATED_NORM: Final = ModulatedNorm()


def is_a_modulation(tensor: Tensor, x: Tensor) -> bool:
    """Whether it has fewer rows than x, and would change neither the shape nor the dtype."""
    sizes = zip(tensor.shape[::-1], x.shape[::-1], strict=False)
    is_alike = (type(tensor), tensor.shape[-1:], tensor.device) == (type(x), x.shape[-1:], x.device)
    is_smaller = tensor.ndim <= x.ndim and tensor.numel() < x.numel()
    dtypes = DTYPES if x.dtype is torch.float32 else [x.dtype]
    return is_alike and is_smaller and tensor.dtype in dtypes and all(a in (1, b) for a, b in sizes)
