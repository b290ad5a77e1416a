"""A layer whose residual adds join the norms beside them, in the forward and in the backward."""

from typing import Any, Final

from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.modules import module as torch_module

from ... import _native
from ..._norm_autograd import record
from ..._routing import route
from ..norms.operands import Operands, is_ours, operands
from ..part import Unproven
from .layer_plan import HIDDEN, Add, Call, Plan, find
from .linears import OFFER, Origin
from .swapped import Form


def _run(module: Any, plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given: dict[Any, Any] = {**plan.constants, **kwargs, **dict(enumerate(args))}
    hidden = given[plan.input]
    if not isinstance(hidden, Tensor) or route(hidden) == "torch":
        return NotImplemented
    residual: Any = None
    origin = None
    for call in plan.calls:
        child, fused = module._modules[call.child], None
        if call.is_unary and (call.add or call.forks) and type(hidden) is Tensor:
            found = operands(child, hidden.dtype)
            fused = found and _normalise(child, hidden, residual if call.add else None, found)
        if fused:
            hidden, total, origin = fused
            residual = total if call.forks else residual
        else:
            hidden = _sum(call.add, hidden, residual)
            residual = hidden if call.forks else residual
            given[HIDDEN] = hidden
            hidden, origin = _call(child, call, given, origin), None
        if call.index is not None:
            hidden = hidden[call.index]
        if call.scale is not None:
            hidden = hidden * call.scale
    hidden = _sum(plan.last_add, hidden, residual)
    return (hidden,) if plan.returns_tuple else hidden


def _sum(add: Add, hidden: Any, residual: Any) -> Any:
    if not add:
        return hidden
    return residual + hidden if add == "left" else hidden + residual


def _normalise(
    norm: Any, x: Tensor, residual: Any, found: Operands
) -> tuple[Tensor, Tensor, Origin | None] | None:
    """The norm of `x + residual`, that sum, and how to make the norm again."""
    if not x.is_contiguous():
        return None
    if residual is not None and not (
        type(residual) is Tensor and residual.dtype is x.dtype and residual.is_contiguous()
    ):
        return None
    if is_compiling():
        if residual is None or residual.shape != x.shape:
            return None
        both = norm(x, residual)
        return both[0], both[1], None
    weight, bias, fields = found
    outputs = _native.norm_shortcut(fields, x, weight.shape, weight, bias, residual)
    if outputs is None:
        return None
    y, total, mean, rstd = outputs
    if rstd is None:
        return y, x if total is None else total, None
    if total is None and not x.requires_grad:
        y, total = record(x, weight, bias, None, outputs, fields), x  # type: ignore[assignment]
    else:
        # Even with no add, the residual goes on as an output, so that the kernel adds its gradient.
        outputs = y, x if total is None else total, mean, rstd
        y, total = record(x, weight, bias, residual, outputs, fields)
    return y, total, Origin(y, y._version, total, found)


def _call(child: Any, call: Call, given: dict[Any, Any], origin: Origin | None) -> Any:
    args = [given[key] for key in call.args]
    kwargs = {name: given[key] for name, key in call.kwargs}
    # A hook could write to the norm's result in a way that leaves no trace.
    if origin is None or child._forward_pre_hooks or torch_module._global_forward_pre_hooks:
        return child(*args, **kwargs)
    OFFER.origin = origin
    try:
        return child(*args, **kwargs)
    finally:
        OFFER.origin = None


def _describe(module: Any, plan: Plan) -> str:
    for call in plan.calls:
        if call.is_unary and (call.add or call.forks) and is_ours(module._modules[call.child]):
            return "residual adds in the norms"
    raise Unproven("none of our norms follows a residual add")


def _may_fit(module: nn.Module) -> bool:
    return len(module._modules) >= 2 and any(map(is_ours, module.children()))


def _is_evident(module: nn.Module) -> bool:
    return type(module).__name__.endswith(("Layer", "Block"))


FORM: Final = Form("residual", _may_fit, _is_evident, find, _describe, _run)
