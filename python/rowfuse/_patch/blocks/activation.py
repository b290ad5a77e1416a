"""Finds which of the kernel's activations a child, or a step of a forward, computes."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, Final

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._ops.glu import Activation
from ..part import Unproven
from .plans import Plans
from .symbols import Symbol
from .tracing import ANY, FUNCTIONS, Trace

_FORMULAS: Final[dict[Activation, Callable[[Tensor], Tensor]]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}
# These are all smooth, so no clamp or threshold can hide between the values of the probe.
_SMOOTH: Final[dict[str, Callable[..., Any]]] = {
    **{name: FUNCTIONS[name] for name in ("silu", "gelu", "tanh", "erf", "sigmoid", "pow")},
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv")},
}


def activation_of(child: nn.Module) -> tuple[Activation] | str:
    """Its activation, or why it has none."""
    forward = type(child).forward
    plans = _PLANS.get(forward) or _PLANS.setdefault(forward, Plans(forward, _find))
    return plans.get(child, ((), (ANY,)))


_PLANS: Final[dict[object, Plans[tuple[Activation]]]] = {}


def _find(trace: Trace) -> tuple[Activation]:
    result = trace.run_whole()
    return (identify(trace.steps, trace.first_input(), result),)


def identify(steps: list[Symbol], input: Symbol, result: object) -> Activation:
    """The activation that `steps` apply to `input`."""
    sizes = torch.logspace(-4, 5, 256, dtype=torch.float64)
    x = torch.cat([sizes, -sizes])
    values = {id(input): x}
    for step in steps:
        if step.op_ not in _SMOOTH or step.kwargs_.get("inplace"):
            raise Unproven(f"it uses `{step.op_}{'_' * (step.op_ in _SMOOTH)}`")
        try:
            args = [values[id(each)] if isinstance(each, Symbol) else each for each in step.args_]
            values[id(step)] = _SMOOTH[step.op_](*args, **step.kwargs_)
        except (KeyError, TypeError, RuntimeError, Unproven):
            raise Unproven("it depends on more than its input") from None
    found = values.get(id(result))
    for name, formula in _FORMULAS.items():
        is_same = found is not None and torch.allclose(found, formula(x), rtol=1e-8, atol=1e-9)
        if is_same and torch.equal(x, torch.cat([sizes, -sizes])):
            return name
    raise Unproven("it is neither SiLU nor GELU")
