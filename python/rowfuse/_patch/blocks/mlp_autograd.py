"""A gated MLP of plain linears as one autograd node, which keeps neither activation nor product."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Final

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core.autograd import gradients, wanted_now
from ..._core.routing import backward_route
from ..._ops import glu as _glu
from ..._ops.glu import GluSettings
from ..kernels import direct_apply
from . import leading_norm, linears
from .leading_norm import INPUTS, SAVED, Normed

# The last says whether the leading norm's sum is added to the result.
Recipe = tuple[GluSettings, Normed | None, bool]


def _halves(projections: Sequence[Tensor], settings: GluSettings) -> Sequence[Tensor]:
    """The gate and the other part, of one matrix or two."""
    return _glu.parts(projections[0], settings.order) if settings.order else projections


def product_of(projections: Sequence[Tensor], settings: GluSettings) -> Tensor:
    """The kernel alone."""
    return _glu.forward(settings, projections[0], None if settings.order else projections[1])


def _in_torch(settings: GluSettings, x: Tensor, *parameters: Any) -> Tensor:
    *first, last = zip(parameters[::2], parameters[1::2], strict=True)
    gate, up = _halves([F.linear(x, *each) for each in first], settings)
    return F.linear(_glu.unrounded(settings, gate, up).to(x.dtype), *last)


class RowfuseMlp(torch.autograd.Function):
    """Its parameters are a weight and a bias for the gate and up, or for both at once, then down.

    A leading norm's sum follows the result. A second derivative needs its history.
    """

    @staticmethod
    def forward(ctx: Any, recipe: Recipe, *tensors: Any) -> Tensor | tuple[Tensor, Tensor]:
        (ctx.settings, normed, ctx.adds), parameters = recipe, tensors[INPUTS:]
        x, kept = leading_norm.begin(ctx, normed, tensors[0])
        *first, last = zip(parameters[::2], parameters[1::2], strict=True)
        projections = [F.linear(x, weight, bias) for weight, bias in first]
        ctx.save_for_backward(*kept, *parameters, *projections)
        y = linears.linear(product_of(projections, ctx.settings), *last)
        if normed is None:
            return y
        total = normed.outputs[1]
        return y.add_(total) if ctx.adds else y, total

    @staticmethod
    @linears.without_autocast
    def backward(
        ctx: Any, dy: Tensor | None, dsum: Tensor | None = None
    ) -> tuple[Tensor | None, ...]:
        saved, (leading, needed) = ctx.saved_tensors, leading_norm.split(wanted_now(ctx))
        dx, of_linears = None, [None] * len(needed)
        if dy is not None:
            by_route = _gradients if backward_route(dy) == "direct" else _gradients_in_torch
            dx, *of_linears = by_route(ctx, saved, any(leading), needed, dy)
        dsum = leading_norm.total_of(dsum, dy) if ctx.adds else dsum
        return None, *leading_norm.gradients(ctx, saved, leading, dx, dsum), *of_linears


def _gradients(
    ctx: Any, saved: Sequence[Any], wants_dx: bool, needed: Sequence[bool], dy: Tensor
) -> list[Any]:
    """Of the linears' input, and of each parameter."""
    settings, dy, end = ctx.settings, linears.as_rows(dy), SAVED + len(needed)
    parameters, projections = saved[SAVED:end], [linears.as_rows(each) for each in saved[end:]]
    if not wants_dx and not any(needed[:-2]):
        of_down = linears.parameter_gradients([dy], product_of(projections, settings), needed[-2:])
        return [None] * (len(needed) - 1) + of_down
    # The kernel writes the product over the product's gradient.
    product = dy.mm(parameters[-2])
    again = product if needed[-2] else None
    up = None if settings.order else projections[1]
    gradients: Any = _glu.backward(settings, projections[0], up, product, again)[: len(projections)]
    of_down = linears.parameter_gradients([dy], again, needed[-2:])
    del product, again

    dx = x = None
    if wants_dx:
        dx = linears.input_gradient(gradients, parameters[:-2:2], True).view(ctx.shape)
    if any(needed[:-2:2]):
        x = linears.as_rows(leading_norm.restore(ctx, saved))
    return [dx, *linears.parameter_gradients(gradients, x, needed), *of_down]


def _gradients_in_torch(
    ctx: Any, saved: Sequence[Any], wants_dx: bool, needed: Sequence[bool], dy: Tensor
) -> list[Any]:
    x = leading_norm.restore(ctx, saved)
    if wants_dx and not x.requires_grad:
        with torch.enable_grad():
            x = x + torch.zeros((), dtype=x.dtype, device=x.device, requires_grad=True)
    inputs = x, *saved[SAVED : SAVED + len(needed)]
    return gradients(partial(_in_torch, ctx.settings), inputs, dy)


record: Final = direct_apply(RowfuseMlp)
