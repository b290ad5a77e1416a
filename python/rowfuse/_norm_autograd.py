"""The norms under autograd: a function for eager mode, and operators for tracing."""

from collections.abc import Callable
from typing import Any, Final

import torch
from torch import Tensor

from . import _fallback, _native
from ._operators import define, differentiate
from ._routing import Route, backward_route, direct_apply
from ._settings import NORM_SCHEMA, NormFields, NormSettings
from ._tensors import dense_like, or_empty, per_row

# y, the sum, the mean, rstd
Outputs = tuple[Tensor, Tensor | None, Tensor | None, Tensor]
# x or the sum, the weight, the bias, the mean, rstd
Saved = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor]
# of x, the weight and the bias
Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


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
        settings: NormFields,
    ) -> Tensor | tuple[Tensor, Tensor]:
        y, total, mean, rstd = outputs
        ctx.settings = settings
        ctx.save_for_backward(x if total is None else total, weight, bias, mean, rstd)
        if total is None:
            return y
        # Either output may go unused, and a gradient of zeros is not worth reading.
        ctx.set_materialize_grads(False)
        return y, total

    @staticmethod
    def backward(
        ctx: Any, dy: Tensor | None, dsum: Tensor | None = None
    ) -> tuple[Tensor | None, ...]:
        if dy is None:
            return dsum, None, None, dsum, None, None
        saved = ctx.saved_tensors
        _, weight_needed, bias_needed, residual_needed = ctx.needs_input_grad[:4]
        dx, dweight, dbias = gradients(ctx.settings, saved, dy, dsum, weight_needed, bias_needed)
        return dx, dweight, dbias, dx if residual_needed else None, None, None


record: Callable[..., Tensor | tuple[Tensor, Tensor]] = direct_apply(RowfuseNorm)


def _run_node(ctx: Any, dy: Tensor | None, dsum: Tensor | None = None) -> tuple[Tensor | None, ...]:
    return _native.norm_backward_shortcut(ctx, dy, dsum) or RowfuseNorm.backward(ctx, dy, dsum)


# The engine runs a node on a thread that has just woken up, where all code takes several times its
# usual time. Compiled autograd, which could not trace the shortcut, calls `backward` itself.
RowfuseNorm._backward_cls.apply = _run_node  # type: ignore[attr-defined]


def gradients(
    settings: NormFields,
    saved: Saved,
    dy: Tensor,
    dsum: Tensor | None,
    weight_needed: bool,
    bias_needed: bool,
) -> Gradients:
    by_route = _GRADIENTS[backward_route(dy, dsum, *saved)]
    return by_route(settings, saved, dy, dsum, weight_needed, bias_needed)


def _gradients_by_operator(
    settings: NormFields,
    saved: Saved,
    dy: Tensor,
    dsum: Tensor | None,
    weight_needed: bool,
    bias_needed: bool,
) -> Gradients:
    x, weight, bias, mean, rstd = saved
    dx, dweight, dbias = norm_backward(
        x, weight, bias if bias_needed else None, mean, rstd, dy, dsum, weight_needed, *settings
    )
    return dx, dweight if weight_needed else None, dbias if bias_needed else None


def _gradients_in_torch(
    settings: NormFields,
    saved: Saved,
    dy: Tensor,
    dsum: Tensor | None,
    weight_needed: bool,
    bias_needed: bool,
) -> Gradients:
    def normalise(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return _fallback.normalise(x, weight, bias, dy.dtype, NormSettings(*settings))

    dx, dweight, dbias = _fallback.gradients(normalise, saved[:3], dy)
    dx = dx if dx is None or dsum is None else dx + dsum
    return dx, dweight if weight_needed else None, dbias if bias_needed else None


_GRADIENTS: Final[dict[Route, Callable[..., Gradients]]] = {
    "direct": _native.norm_backward,
    "operator": _gradients_by_operator,
    "torch": _gradients_in_torch,
}


def _forward_operator(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, *fields: Any
) -> tuple[Tensor, ...]:
    y, total, mean, rstd = launch(x, weight, bias, residual, NormSettings(*fields))
    return y, or_empty(total, y), or_empty(mean, rstd), rstd


def _fake_forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, *fields: Any
) -> tuple[Tensor, ...]:
    y, total, mean, rstd = _new_outputs(x, residual, NormSettings(*fields))
    return y, or_empty(total, y), or_empty(mean, rstd), rstd


def _set_up_operator(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weight, bias, residual, *fields = inputs
    y, total, mean, rstd = output
    settings = NormSettings(*fields)
    ctx.mark_non_differentiable(mean, rstd, *([total] if residual is None else []))
    outputs = y, None if residual is None else total, mean if settings.centred else None, rstd
    RowfuseNorm.forward(ctx, x, weight, bias, residual, outputs, settings)
    ctx.has_sum = residual is not None


def _operator_backward(
    ctx: Any, dy: Tensor | None, dsum: Tensor | None, *_statistics: Tensor | None
) -> tuple[Tensor | None, ...]:
    found = RowfuseNorm.backward(ctx, dy, dsum if ctx.has_sum else None)
    return found[:4] + (None,) * len(ctx.settings)


def _backward_operator(*arguments: Any) -> tuple[Tensor, ...]:
    saved, (dy, dsum, weight_needed), fields = arguments[:5], arguments[5:8], arguments[8:]
    settings = NormSettings(*fields)
    dx, dweight, dbias = _native.norm_backward(settings, saved, dy, dsum, weight_needed, True)
    return dx, or_empty(dweight, dx), or_empty(dbias, dx)


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    x, weight, bias, _mean, _rstd, _dy, _dsum, weight_needed = arguments[:8]
    return tuple(dense_like(or_empty(t, x)) for t in (x, weight if weight_needed else None, bias))


# Gives y, the sum, the mean and rstd.
norm = define(
    "norm",
    _forward_operator,
    _fake_forward,
    schema=f"(Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, {NORM_SCHEMA}) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
)
differentiate("norm", _set_up_operator, _operator_backward)

# Gives dx, dweight and dbias. `bias` gives only the shape and type of its gradient.
norm_backward = define(
    "norm_backward",
    _backward_operator,
    _fake_backward,
    schema="(Tensor x, Tensor? weight, Tensor? bias, Tensor? mean, Tensor rstd, Tensor dy, "
    f"Tensor? dsum, bool weight_needed, {NORM_SCHEMA}) -> (Tensor, Tensor, Tensor)",
)
