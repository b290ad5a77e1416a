"""The norms under autograd: a function for eager mode, and operators for tracing."""

from typing import Any

import torch
from torch import Tensor

from . import _fallback, _native
from ._routing import DEVICE_TYPES, backward_route, direct_apply
from ._settings import NormSettings
from ._tensors import dense_like, or_empty, per_row

# y, the sum, the mean, rstd
Outputs = tuple[Tensor, Tensor | None, Tensor | None, Tensor]


def _new_outputs(x: Tensor, residual: Tensor | None, settings: NormSettings) -> Outputs:
    rstd = per_row(x, settings.row_dims)
    mean = torch.empty_like(rstd) if settings.centred else None
    return dense_like(x), None if residual is None else dense_like(residual), mean, rstd


def launch(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    settings: NormSettings,
) -> Outputs:
    y, total, mean, rstd = outputs = _new_outputs(x, residual, settings)
    _native.norm_forward(settings, (x, weight, bias, residual, y, total), mean, rstd)
    return outputs


def _save(
    ctx: Any,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    outputs: Outputs,
    settings: NormSettings,
) -> None:
    _, total, mean, rstd = outputs
    ctx.save_for_backward(x if total is None else total, weight, bias, mean, rstd)
    ctx.settings = settings
    ctx.has_sum = total is not None
    if total is not None:
        # Either output may go unused, and a gradient of zeros is not worth reading.
        ctx.set_materialize_grads(False)


def _backward(ctx: Any, dy: Tensor | None, dsum: Tensor | None) -> tuple[Tensor | None, ...]:
    """The gradients of x, the weight, the bias and the residual."""
    if dy is None:
        return dsum, None, None, dsum
    x, weight, bias, mean, rstd = ctx.saved_tensors
    settings: NormSettings = ctx.settings
    _, weight_needed, bias_needed = ctx.needs_input_grad[:3]
    dx: Tensor | None
    chosen = backward_route(dy, dsum)
    if chosen == "direct":
        dx = dense_like(x)
        dweight = dense_like(weight) if weight_needed else None
        dbias = dense_like(bias) if bias_needed else None
        _native.norm_backward(settings, x, weight, mean, rstd, dy, dsum, dx, dweight, dbias)
    elif chosen == "operator":
        dx, dweight, dbias = norm_backward(
            x, weight, bias if bias_needed else None, mean, rstd, dy, dsum, weight_needed, *settings
        )
    else:
        dtype = dy.dtype
        dx, dweight, dbias = _fallback.gradients(
            lambda x, weight, bias: _fallback.normalise(x, weight, bias, dtype, settings),
            (x, weight, bias),
            dy,
        )
        dx = dx if dx is None or dsum is None else dx + dsum
    return (
        dx,
        dweight if weight_needed else None,
        dbias if bias_needed else None,
        dx if ctx.has_sum else None,
    )


class RowfuseNorm(torch.autograd.Function):
    """Gives a history to outputs that are already computed."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        outputs: Outputs,
        settings: NormSettings,
    ) -> tuple[Tensor, Tensor | None]:
        _save(ctx, x, weight, bias, outputs, settings)
        return outputs[:2]

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dsum: Tensor | None) -> tuple[Tensor | None, ...]:
        return *_backward(ctx, dy, dsum), None, None


record = direct_apply(RowfuseNorm)


@torch.library.custom_op("rowfuse::norm", mutates_args=(), device_types=DEVICE_TYPES)
def norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    centred: bool,
    row_dims: int,
    eps: float,
    weight_offset: float,
    llama_rounding: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """y, the sum, the mean and rstd."""
    settings = NormSettings(centred, row_dims, eps, weight_offset, llama_rounding)
    y, total, mean, rstd = launch(x, weight, bias, residual, settings)
    return y, or_empty(total, y), or_empty(mean, rstd), rstd


@norm.register_fake
def _(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, *settings: Any
) -> tuple[Tensor, ...]:
    y, total, mean, rstd = _new_outputs(x, residual, NormSettings(*settings))
    return y, or_empty(total, y), or_empty(mean, rstd), rstd


def _set_up_operator(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weight, bias, residual, *fields = inputs
    y, total, mean, rstd = output
    settings = NormSettings(*fields)
    ctx.mark_non_differentiable(mean, rstd, *([total] if residual is None else []))
    outputs = y, None if residual is None else total, mean if settings.centred else None, rstd
    _save(ctx, x, weight, bias, outputs, settings)


def _operator_backward(
    ctx: Any, dy: Tensor | None, dsum: Tensor | None, *_statistics: Tensor | None
) -> tuple[Tensor | None, ...]:
    return _backward(ctx, dy, dsum if ctx.has_sum else None) + (None,) * len(ctx.settings)


norm.register_autograd(_operator_backward, setup_context=_set_up_operator)


@torch.library.custom_op("rowfuse::norm_backward", mutates_args=(), device_types=DEVICE_TYPES)
def norm_backward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor,
    dy: Tensor,
    dsum: Tensor | None,
    weight_needed: bool,
    centred: bool,
    row_dims: int,
    eps: float,
    weight_offset: float,
    llama_rounding: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """dx, dweight and dbias. `bias` gives only the shape and type of its gradient."""
    settings = NormSettings(centred, row_dims, eps, weight_offset, llama_rounding)
    dx = dense_like(x)
    dweight = dense_like(weight) if weight is not None and weight_needed else None
    dbias = None if bias is None else dense_like(bias)
    _native.norm_backward(settings, x, weight, mean, rstd, dy, dsum, dx, dweight, dbias)
    return dx, or_empty(dweight, dx), or_empty(dbias, dx)


@norm_backward.register_fake
def _(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor,
    dy: Tensor,
    dsum: Tensor | None,
    weight_needed: bool,
    *settings: Any,
) -> tuple[Tensor, ...]:
    return tuple(dense_like(or_empty(t, x)) for t in (x, weight if weight_needed else None, bias))
