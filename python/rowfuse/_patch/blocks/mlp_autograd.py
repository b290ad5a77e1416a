"""A gated MLP of plain linears as one autograd node, which keeps neither activation nor product."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Final

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import _fallback, _glu
from ..._launch import launcher
from ..._routing import backward_route, direct_apply
from ..._settings import GluSettings
from . import linears


def _halves(projections: Sequence[Tensor], settings: GluSettings) -> Sequence[Tensor]:
    """The gate and the other part, of one matrix or two."""
    return _glu.parts(projections[0], settings.order) if settings.order else projections


def product_of(projections: Sequence[Tensor], settings: GluSettings) -> Tensor:
    """The kernel alone."""
    gate, up = _halves(projections, settings)
    product = torch.empty_like(gate, memory_format=torch.contiguous_format)
    launcher("Glu", settings)(1, gate=gate, up=up, y=product)
    return product


def _in_torch(settings: GluSettings, x: Tensor, *parameters: Any) -> Tensor:
    *first, last = zip(parameters[::2], parameters[1::2], strict=True)
    gate, up = _halves([F.linear(x, *each) for each in first], settings)
    return F.linear(_fallback.unrounded_glu(gate, up, settings).to(x.dtype), *last)


class RowfuseMlp(torch.autograd.Function):
    """`parameters` has a weight and a bias for the gate and up, or for both at once, then down."""

    @staticmethod
    def forward(ctx: Any, settings: GluSettings, x: Tensor, *parameters: Any) -> Tensor:
        *first, last = zip(parameters[::2], parameters[1::2], strict=True)
        projections = [F.linear(x, weight, bias) for weight, bias in first]
        ctx.settings, ctx.shape = settings, x.shape
        ctx.save_for_backward(*linears.keep(ctx, x), *parameters, *projections)
        return linears.linear(product_of(projections, settings), *last)

    @staticmethod
    @linears.without_autocast
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        settings, saved = ctx.settings, ctx.saved_tensors
        _, x_needed, *needed = ctx.needs_input_grad
        kept, parameters = saved[:3], saved[3 : 3 + len(needed)]
        if backward_route(dy) != "direct":
            x = linears.restore(ctx.norm, kept)
            x = x if x.requires_grad or not x_needed else x.detach().requires_grad_()
            return None, *_fallback.gradients(partial(_in_torch, settings), (x, *parameters), dy)

        dy = linears.as_rows(dy)
        projections = [linears.as_rows(each) for each in saved[3 + len(needed) :]]
        gradients = [torch.empty_like(each) for each in projections]
        (gate, up), (dgate, dup) = _halves(projections, settings), _halves(gradients, settings)
        # The kernel writes the product over the product's gradient.
        product = dy.mm(parameters[-2])
        again = product if needed[-2] else None
        launch = launcher("GluBackward", settings)
        launch(1, gate=gate, up=up, dy=product, dgate=dgate, dup=dup, product=again)
        of_down = linears.parameter_gradients([dy], again, needed[-2:])
        del product, again

        dx = x = None
        if x_needed:
            dx = linears.input_gradient(gradients, parameters[:-2:2], True).view(ctx.shape)
        if any(needed[:-2:2]):
            x = linears.as_rows(linears.restore(ctx.norm, kept))
        return None, dx, *linears.parameter_gradients(gradients, x, needed), *of_down


record: Final = direct_apply(RowfuseMlp)
