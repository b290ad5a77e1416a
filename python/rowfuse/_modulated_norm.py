"""`rms_norm` and `layer_norm` with a modulation."""

from collections.abc import Sequence
from typing import Any, Final

import torch
from torch import Tensor

from . import _fallback
from ._fusion import Fusion, Tensors
from ._launch import Launcher
from ._routing import route
from ._settings import NormSettings
from ._sharded import rows as sharded
from ._sharded.layout import share_a_mesh
from ._tensors import check_broadcasts, converted, dense_like, in_kernel_type, like_if, per_row

# The scale, and the shift if there is one.
Modulation = tuple[Tensor, Tensor | None]


def modulated_norm(
    x: Tensor,
    modulation: Modulation,
    weight: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    settings: NormSettings,
    is_taken: bool,
) -> Tensor:
    """The result in `dtype`, which may be narrower than x's. `is_taken` allows the kernels."""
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
        # The kernels would round to x's type before the weight.
        is_taken = is_taken and not settings.llama_rounding
    chosen = route(x, scale, shift, weight, bias) if is_taken and 0 not in shape else "torch"
    if chosen == "torch":
        if share_a_mesh(x, scale, shift, weight, bias):

            def local(x: Tensor, scale: Tensor, shift: Any, weight: Any, bias: Any) -> Tensor:
                return modulated_norm(x, (scale, shift), weight, bias, dtype, settings, is_taken)

            return sharded.row_wise(local, settings.row_dims, x, scale, shift, weight, bias)
        return _in_torch(x, scale, shift, weight, bias, settings, dtype)

    shared = _shared_shape(shape, settings.row_dims, scale, shift)
    scale = scale if scale.shape == shared else scale.expand(shared)
    shift = shift if shift is None or shift.shape == shared else shift.expand(shared)
    y: Tensor = _MODULATED_NORM.run(chosen, settings, x, scale, shift, weight, bias)[0]
    return y if y.dtype is dtype else y.to(dtype)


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


def _in_torch(
    x: Tensor,
    scale: Tensor,
    shift: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    settings: NormSettings,
    dtype: torch.dtype | None = None,
) -> Tensor:
    y = _fallback.unrounded_norm(x, weight, bias, dtype or x.dtype, settings)
    y = y * (1 + scale.to(y.dtype))
    return (y if shift is None else y + shift).to(dtype or x.dtype)


def _forward(
    launcher: Launcher,
    settings: NormSettings,
    with_statistics: bool,
    x: Tensor,
    scale: Tensor,
    shift: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
) -> Tensors:
    y, rstd = dense_like(x), per_row(x, settings.row_dims) if with_statistics else None
    mean = like_if(settings.centred, rstd)
    launcher("ModulatedNorm", settings)(
        settings.row_dims,
        x=x,
        y=y,
        scale=scale,
        shift=shift,
        weight=weight,
        bias=bias,
        mean=mean,
        rstd=rstd,
    )
    return y, mean, rstd


def _backward(
    launcher: Launcher,
    settings: NormSettings,
    needed: Sequence[bool],
    x: Tensor,
    scale: Tensor,
    shift: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor,
    dy: Tensor,
) -> Tensors:
    dx = dense_like(x)
    dscale, dshift, dweight, dbias = map(like_if, needed[1:], (scale, shift, weight, bias))
    launcher("ModulatedNormBackward", settings)(
        settings.row_dims,
        x=x,
        dy=dy,
        mean=mean,
        rstd=rstd,
        scale=scale,
        weight=weight,
        bias=bias,
        dx=dx,
        dscale=dscale,
        dshift=dshift,
        dweight=dweight,
        dbias=dbias,
    )
    return dx, dscale, dshift, dweight, dbias


_MODULATED_NORM: Final = Fusion(
    "modulated_norm",
    NormSettings,
    inputs=("x", "scale", "shift", "weight", "bias"),
    results=("y",),
    statistics=("mean", "rstd"),
    forward=_forward,
    backward=_backward,
    in_torch=_in_torch,
)
