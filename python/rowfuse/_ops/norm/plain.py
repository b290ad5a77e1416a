"""A norm with a weight, a bias and a residual."""

from collections.abc import Sequence
from typing import Any, Final

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..._core import autograd
from ..._core.launch import kernel
from ..._core.operator import Operator, Tensors
from ..._core.routing import RECORDED, SIMULATE
from ..._core.sharding import Layout, row_axes, row_wise, share_a_mesh
from ..._core.tensors import F32_MAX, accumulator
from ..._native import NormNode, UsualNorm, directness
from ..fp8 import FP8_BLOCK, new_block_scales
from .settings import (
    NormSettings,
    backward_fields,
    forward_fields,
    kernels_take,
    kind_field,
    usual_settings,
)

FORWARD: Final = kernel(
    "NormForward",
    "x weight bias residual -> y:x sum:residual mean:rows rstd:rows",
    lambda it: kind_field(it) | forward_fields(it),
)
_TO_FACTOR: Final = kernel(
    "NormForward",
    "x weight bias residual -> y:x sum:residual mean:rows rstd:rows block_scale_inv",
    # FP8 keeps nothing of a rounding to 16 bits, and the fastest kernel has none.
    lambda it: (
        kind_field(it) | forward_fields(it._replace(llama_rounding=False)) | {"power_of_two": True}
    ),
)
_BACKWARD: Final = kernel(
    "NormBackward",
    "x dy dsum weight mean rstd -> dx:x rounded_dx:dy dweight:weight dbias",
    lambda it: kind_field(it) | backward_fields(it),
)
_ZEROS: Final[dict[tuple[torch.device, torch.dtype, torch.Size], Tensor]] = {}


def forward(
    settings: NormSettings,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    with_statistics: bool,
    dtype: torch.dtype | None = None,
) -> Any:
    """`(y, total, mean, rstd)` by the kernels alone. `dtype` is y's, if that is narrower than x."""
    with_mean = with_statistics and settings.centred
    if dtype is None or dtype is x.dtype:
        return FORWARD(settings, x, weight, bias, residual, True, True, with_mean, with_statistics)
    if x.dtype is not torch.float32 or residual is not None:
        y, *others = forward(settings, x, weight, bias, residual, with_statistics)
        return y.to(dtype), *others
    # y has the type of the kernel's x, so the input goes in as the residual of a row of zeros. The
    # kernel normalises it unrounded only if it stores an f32 sum, which is dropped.
    settings = settings._replace(llama_rounding=False) if settings.llama_rounding else settings
    zeros = _zeros_like(x, settings.row_dims, dtype)
    y, _, mean, rstd = FORWARD(
        settings, zeros, weight, bias, x, True, True, with_mean, with_statistics
    )
    return y, None, mean, rstd


def forward_to_factor(settings: NormSettings, *operands: Any) -> Any:
    """The same, with y as the left factor of a product in FP8."""
    (x, *others, with_statistics), e4m3 = operands, torch.float8_e4m3fn
    outputs = e4m3, True, with_statistics and settings.centred, with_statistics
    y, *found, scales = _TO_FACTOR(settings, x, *others, *outputs, new_block_scales(x, 1))
    if padding := -scales.size(1) % FP8_BLOCK:
        scales = torch.nn.functional.pad(scales, (0, padding))
    return (y, scales), *found


def _zeros_like(x: Tensor, row_dims: int, dtype: torch.dtype) -> Tensor:
    shape = x.shape
    key = x.device, dtype, shape[-row_dims:]
    if key not in _ZEROS:
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            return x.new_zeros(key[2], dtype=dtype).expand(shape)
        # This copy has ended when it returns, so any stream may read it.
        _ZEROS[key] = torch.zeros(key[2], dtype=dtype, device="cpu").to(x.device)
    return _ZEROS[key].expand(shape)


def backward(
    settings: NormSettings,
    saved: Tensors,
    dy: Tensor,
    dsum: Tensor | None,
    needed: Sequence[bool],
    x_dtype: torch.dtype,
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """By the kernels alone, the gradients that are `needed` of x, the residual, weight and bias.

    `saved` is x or the sum, the weight, the bias, the mean and rstd. The first two gradients are
    one tensor where they have one dtype.
    """
    x, weight, bias, mean, rstd = saved
    x_needed, residual_needed, weight_needed, bias_needed = needed
    if settings.llama_rounding and dy.dtype is not x_dtype:
        settings = settings._replace(llama_rounding=False)
    dbias = bias.new_empty(bias.shape) if bias_needed else None
    is_rounded = x_needed and x.dtype is not x_dtype
    # With an f32 residual under a narrower x, the two are the same values in two types.
    outputs = (x_dtype, False) if is_rounded and not residual_needed else (True, is_rounded)
    dx, rounded, dweight, _ = _BACKWARD(
        settings, x, dy, dsum, weight, mean, rstd, *outputs, weight_needed, dbias
    )
    of_x = (dx if rounded is None else rounded) if x_needed else None
    return of_x, dx if residual_needed else None, dweight, dbias


def unrounded(
    settings: NormSettings,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """In PyTorch's operators, the norm before it is rounded to `dtype`."""
    wide = accumulator(dtype)
    standardise = F.layer_norm if settings.centred else F.rms_norm
    y: Tensor = standardise(x.to(wide), list(x.shape[-settings.row_dims :]), eps=settings.eps)
    if settings.llama_rounding:
        y = y.to(dtype).to(wide)
    if weight is not None:
        y = y * (weight.to(wide) + settings.weight_offset)
    return y if bias is None else y + bias


class Norm(Operator):
    name, settings_type = "norm", NormSettings
    inputs = "x", "weight", "bias", "residual"
    results, statistics = ("y", "total"), ("mean", "rstd")

    def takes(self, settings: NormSettings, x: Tensor, *_others: Any) -> bool:
        return kernels_take(settings, x)

    def forward(self, settings: NormSettings, with_statistics: bool, *inputs: Any) -> Any:
        with_mean = with_statistics and settings.centred
        return FORWARD(settings, *inputs, True, True, with_mean, with_statistics)

    def eager(self, _forward: Any, backward: Any) -> tuple[Any, ...]:
        general = autograd.sparing_hooks(backward)
        native = NormNode(FORWARD, _BACKWARD, general, self.gradients, SIMULATE)
        return native.forward, backward, native.backward

    def kept(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        (x, weight, bias, _), (_, total, mean, rstd) = inputs, outputs
        return x if total is None else total, weight, bias, None, mean, rstd

    def backward(self, settings: NormSettings, needed: Sequence[bool], *tensors: Any) -> Tensors:
        x, weight, bias, _, mean, rstd, dy, dsum = tensors
        x_needed, weight_needed, bias_needed, residual_needed = needed
        wanted = x_needed, residual_needed, weight_needed, bias_needed
        kept = x, weight, bias, mean, rstd
        dx, dresidual, dweight, dbias = backward(settings, kept, dy, dsum, wanted, dy.dtype)
        return dx, dweight, dbias, dresidual

    def gradients(
        self, settings: Any, needed: Sequence[bool], saved: Tensors, upstream: Tensors
    ) -> Tensors:
        dy, dsum = upstream
        if dy is None:
            return dsum, None, None, dsum if needed[3] else None
        if not needed[3] or saved[0].dtype is not dy.dtype:
            return Operator.gradients(self, settings, needed, saved, upstream)
        # An operator cannot return one tensor twice.
        found = Operator.gradients(self, settings, (True, *needed[1:3], False), saved, upstream)
        return *found[:3], found[0]

    def gradients_in_torch(
        self, settings: Any, needed: Sequence[bool], kept: Tensors, upstream: Tensors
    ) -> Tensors:
        def normalise(*inputs: Any) -> Any:
            return self.fall_back(settings, *inputs, None, upstream[0].dtype)[0]

        wanted = needed[0] or needed[3], *needed[1:3]
        dx, dweight, dbias = autograd.gradients(normalise, kept[:3], upstream[0], wanted)
        dx = dx if dx is None or upstream[1] is None else dx + upstream[1]
        return dx, dweight, dbias, dx if needed[3] else None

    def in_torch(
        self,
        settings: NormSettings,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        dtype: torch.dtype | None = None,
    ) -> Tensors:
        """From PyTorch's namesake alone, where that has the options."""
        total, dtype = None if residual is None else x + residual, dtype or x.dtype
        x = x if total is None else total
        shape = [x.size(dim) for dim in range(-settings.row_dims, 0)]
        one_dtype = all(tensor is None or tensor.dtype == dtype for tensor in (x, weight, bias))
        if one_dtype and not settings.weight_offset and not settings.llama_rounding:
            if settings.centred:
                return F.layer_norm(x, shape, weight, bias, settings.eps).to(dtype), total
            if bias is None:
                return F.rms_norm(x, shape, weight, settings.eps).to(dtype), total
        return unrounded(settings, x, weight, bias, dtype).to(dtype), total

    def on_shards(self, settings: NormSettings, *inputs: Any) -> Tensors | None:
        x, weight, bias, residual = inputs
        if not share_a_mesh(*inputs):
            return None
        if residual is None:
            return *row_wise(self, settings, settings.row_dims, *inputs), None
        axes = row_axes(x, settings.row_dims)
        layout = Layout((x, axes), (residual, axes))
        # The backward reads their sum, and so either may change.
        terms = [layout.local(each, axes, is_saved=False) for each in (x, residual)]
        y, total = self(settings, terms[0], layout.local(weight), layout.local(bias), terms[1])
        total = layout.spread(total, axes, x.shape)
        layout.note_saved(total)
        return layout.spread(layout.watched(y)[0], axes, x.shape), total


NORM: Final = Norm()
USUAL_NORM: Final = UsualNorm(FORWARD, NORM.record, usual_settings, SIMULATE)


def apply(settings: NormSettings, x: Tensor, weight: Any, bias: Any, residual: Any) -> Any:
    """`(y, total or None)` of valid operands, by any route."""
    if not is_dynamo_compiling() and 0 <= settings.eps <= F32_MAX:
        way = directness((x, weight, bias, residual), SIMULATE)
        if way == RECORDED:
            return NORM.record(x, weight, bias, residual, settings)
        if way:
            return FORWARD(settings, x, weight, bias, residual, True, True)[:2]
    return NORM(settings, x, weight, bias, residual)
