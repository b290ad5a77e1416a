"""The operations, in the forms in which the swapped parts call them."""

from contextlib import nullcontext
from typing import Any

import torch

from .._core.autograd import node
from .._core.routing import needs_gradient, route
from .._core.tensors import F32_MAX
from .._ops import norm
from .._ops.norm.plain import NORM as _NORM


def direct_apply(function: Any) -> Any:
    return super(torch.autograd.Function, function).apply


def run(centred: bool, x: Any, shape: Any, weight: Any, bias: Any, eps: Any, *others: Any) -> Any:
    names = "residual", "weight_offset", "rounding", "inplace", "batch_invariant", "sm_margin"
    function: Any = norm.layer_norm if centred else norm.rms_norm
    with (
        torch.autocast(x.device.type, enabled=False)
        if torch._C._is_any_autocast_enabled()
        else nullcontext()
    ):
        return function(
            x, shape, weight, bias=bias, eps=eps, **dict(zip(names, others, strict=True))
        )


def launched(settings: Any, x: Any, weight: Any, bias: Any, residual: Any) -> Any:
    inputs = x, weight, bias, residual
    fits = x.shape[-1:] == weight.shape and (residual is None or residual.shape == x.shape)
    fits = fits and weight.dtype in (x.dtype, torch.float32) and weight.device == x.device
    if not fits or not 0 <= settings.eps <= F32_MAX or route(*inputs) != "direct":
        return None
    return norm.forward(settings, *inputs, needs_gradient(*inputs))


def norm_gradients(settings: Any, saved: Any, dy: Any, dsum: Any, *needed: bool) -> Any:
    kept = *saved[:3], None, *saved[3:]
    return _NORM.gradients(settings, (True, *needed, False), kept, (dy, dsum))[:3]


def _forward(ctx: Any, *arguments: Any) -> Any:
    _, weight, bias, _, (y, total, mean, rstd), ctx.settings = arguments
    ctx.save_for_backward(arguments[0] if total is None else total, weight, bias, None, mean, rstd)
    ctx.set_materialize_grads(False)
    return y, total


def _backward(ctx: Any, *upstream: Any) -> Any:
    needed = ctx.needs_input_grad[:4]
    found = _NORM.gradients(ctx.settings, (True, *needed[1:]), ctx.saved_tensors, upstream)
    return *found, None, None


record = node("Norm", _forward, _backward)
