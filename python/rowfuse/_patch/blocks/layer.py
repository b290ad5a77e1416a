"""A layer whose residual adds join the norms beside them, in the forward and in the backward."""

from typing import Any, Final

from torch import Tensor, nn
from torch.compiler import is_compiling

from ..._core.routing import cannot_be_saved, route
from ..kernels import launched
from ..norms.operands import is_ours, operands
from ..part import Unproven
from .layer_plan import HIDDEN, Add, Call, Plan, find
from .leading_norm import Normed
from .linears import is_undisturbed
from .swapped import Form, Joined, join


def _run(module: Any, plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given: dict[Any, Any] = {**plan.constants, **kwargs, **dict(enumerate(args))}
    hidden = given[plan.input]
    if not isinstance(hidden, Tensor) or route(hidden) == "torch":
        return NotImplemented
    residual: Any = None
    calls, last_add = iter(plan.calls), plan.last_add
    for call in calls:
        child, normed = module._modules[call.child], None
        if call.is_unary and (call.add or call.forks):
            normed = _normalise(child, hidden, residual if call.add else None)
        if normed is None:
            given[HIDDEN] = hidden = _sum(call.add, hidden, residual)
            residual = hidden if call.forks else residual
            child_args, child_kwargs = _arguments(call, given)
            hidden = child(*child_args, **child_kwargs)
        else:
            joined = _join(module, call, given, normed)
            hidden, total = joined or normed.recorded()
            residual = total if call.forks else residual
            last_add = "" if total is None else last_add
            call = next(calls) if joined else call
        if call.index is not None:
            hidden = hidden[call.index]
        if call.scale is not None:
            hidden = hidden * call.scale
    hidden = _sum(last_add, hidden, residual)
    return (hidden,) if plan.returns_tuple else hidden


def _sum(add: Add, hidden: Any, residual: Any) -> Any:
    if not add:
        return hidden
    return residual + hidden if add == "left" else hidden + residual


def _normalise(norm: Any, x: Any, residual: Any) -> Normed | None:
    """The norm of `x + residual`, if that is one kernel."""
    if type(x) is not Tensor or not x.is_contiguous() or not (found := operands(norm, x.dtype)):
        return None
    if residual is None and cannot_be_saved(x):
        return None
    if residual is not None and not (
        type(residual) is Tensor and residual.dtype is x.dtype and residual.is_contiguous()
    ):
        return None
    weight, bias, fields = found
    inputs = x, residual, weight, bias
    if is_compiling():
        if residual is None or residual.shape != x.shape:
            return None
        y, total = norm(x, residual)
        return Normed(inputs, (y, total, None, None), fields)
    outputs = launched(fields, x, weight, bias, residual)
    if outputs is None:
        return None
    y, total, mean, rstd = outputs
    return Normed(inputs, (y, x if total is None else total, mean, rstd), fields)


def _join(module: Any, call: Call, given: dict[Any, Any], normed: Normed) -> Joined | None:
    """Makes the next call too, if the norm can share its autograd node."""
    y, _, _, rstd = normed.outputs
    if call.feeds is None or rstd is None or not is_undisturbed(y):
        return None
    given[HIDDEN] = y
    child = module._modules[call.feeds.child]
    # An old-style backward hook goes on the layer's last node, and must find the add there.
    closes = call.closes and not module._backward_hooks
    return join(child, *_arguments(call.feeds, given), (normed, closes))


def _arguments(call: Call, given: dict[Any, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return tuple([given[key] for key in call.args]), {name: given[key] for name, key in call.kwargs}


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
