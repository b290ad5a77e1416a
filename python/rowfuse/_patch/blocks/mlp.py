"""The gated MLP: `down(activation(gate(x)) * up(x))`, with gate and up apart or in one matrix."""

from itertools import permutations
from typing import Any, Final, NamedTuple

from torch import Tensor, nn

from ..._core.routing import needs_gradient, route
from ..._core.sharding import has_kernels
from ..._ops import glu as _glu
from ..._ops.glu import Activation, GluSettings
from ..part import Unproven
from ..plain import is_plain
from . import linears, mlp_autograd
from .activation import activation_of, identify
from .swapped import Form, Joined, Offer
from .symbols import Symbol, symbols_in
from .tracing import Trace, called_child

_NO_MATCH: Final = "it is not `down(activation(gate(x)) * up(x))`"
_USUAL_STEPS: Final = ("child", "mul", "chunk", "silu", "gelu")


class Plan(NamedTuple):
    linears: tuple[str, ...]  # the gate and up, or the one for both, and then down
    order: Any  # where one matrix has the gate; empty if there are two
    calls_up_first: bool  # an adapter's dropout draws its numbers in that order
    activation_child: str
    activation: Activation | None  # if the forward calls a function, not a child


def _find(trace: Trace) -> Plan:
    result, x = trace.run_whole(), trace.first_input()
    for step in trace.steps:
        if step.op_ not in _USUAL_STEPS:
            name = step.args_[1] if step.op_ == "attribute" else step.op_
            raise Unproven(f"its forward uses `{name}`")
    down = called_child(result)
    # Two linears, or one and its split; the activation; the product; down.
    if down and len(trace.steps) == 5 and result.args_[1].op_ == "mul":
        factors = result.args_[1].args_
        for activated, up in permutations(symbols_in(factors), 2):
            if plan := _match(trace, x, activated, up, down):
                return plan
    raise Unproven(_NO_MATCH)


def _match(trace: Trace, x: Symbol, activated: Symbol, up: Symbol, down: str) -> Plan | None:
    child = called_child(activated)
    if not child and (activated.op_ not in ("silu", "gelu") or not symbols_in(activated.args_[:1])):
        return None
    gate = activated.args_[1 if child else 0]
    if called_child(gate, x) and called_child(up, x) and gate is not up:
        names, order = [called_child(gate), called_child(up)], ""
    elif both := _split_child(gate, up, x):
        names, order = [both], "up_first" if gate.args_[1] else "gate_first"
    else:
        return None
    activation = None if child else identify([activated], gate, activated)
    return Plan((*names, down), order, trace.steps[0] is up, child, activation)


def _split_child(gate: Symbol, up: Symbol, x: Symbol) -> str:
    """The child whose result has these two for the halves of its last dimension."""
    if gate.op_ != "item" or up.op_ != "item" or {gate.args_[1], up.args_[1]} != {0, 1}:
        return ""
    split = gate.args_[0]
    if split is not up.args_[0] or split.op_ != "chunk" or not split.args_:
        return ""
    given = dict(zip(("chunks", "dim"), split.args_[1:], strict=False)) | split.kwargs_
    return called_child(split.args_[0], x) if given == {"chunks": 2, "dim": -1} else ""


def _describe(module: Any, plan: Plan) -> str:
    found = (plan.activation,) if plan.activation else activation_of(_activation(module, plan))
    if isinstance(found, str):
        raise Unproven(f"its activation is none of ours: {found}")
    return f'glu, activation="{found[0]}"' + (", packed" if plan.order else "")


def _activation(module: Any, plan: Plan) -> Any:
    return module._modules[plan.activation_child]


def _settings(module: Any, plan: Plan) -> GluSettings | None:
    """None unless the kernel may do the activation's work."""
    activation = plan.activation
    if activation is None:
        found = activation_of(child := _activation(module, plan))
        if isinstance(found, str) or not is_plain(child):
            return None
        (activation,) = found
    return GluSettings(activation, 0.0, module.batch_invariant, module.sm_margin, plan.order)


def _node_parameters(module: Any, plan: Plan, x: Tensor) -> list[Any] | None:
    parameters = linears.parameters_of(module, plan.linears, x.dtype)
    # With those weights frozen, the node would keep more than the modules do.
    if parameters and needs_gradient(*parameters[:-2:2]) and _parts_match(plan, parameters):
        return parameters
    return None


def _join(
    module: Any, plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any], offer: Offer
) -> Joined | None:
    normed, may_add = offer
    x, settings = normed.outputs[0], _settings(module, plan)
    parameters = _node_parameters(module, plan, x)
    if len(args) + len(kwargs) != 1 or settings is None or parameters is None:
        return None
    adds = may_add and parameters[-2].size(0) == x.size(-1)
    y, total = mlp_autograd.record((settings, normed, adds), *normed.inputs, *parameters)
    return y, None if adds else total


def _run(module: Any, plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if len(args) + len(kwargs) != 1:
        return NotImplemented
    (x,) = args or kwargs.values()
    if not isinstance(x, Tensor) or not has_kernels(x) or not (settings := _settings(module, plan)):
        return NotImplemented
    if linears.can_share_a_node(x) and (parameters := _node_parameters(module, plan, x)):
        return mlp_autograd.record((settings, None, False), x, None, None, None, *parameters)

    *first, down = [module._modules[name] for name in plan.linears]
    if plan.calls_up_first:
        return down(_product([each(x) for each in first[::-1]][::-1], settings))
    return down(_product([each(x) for each in first], settings))


def _parts_match(plan: Plan, parameters: list[Any]) -> bool:
    width = parameters[0].size(0)
    return bool(width % 2 == 0 if plan.order else width == parameters[2].size(0))


def _product(projections: list[Tensor], settings: Any) -> Tensor:
    activation, _, invariant, margin, order = settings
    first, last = projections[0], projections[-1]
    chosen = route(first, last)
    if chosen == "direct" and not needs_gradient(first, last):
        is_even = not order or first.size(-1) % 2 == 0
        if is_even and first.dtype is last.dtype and first.shape == last.shape and first.numel():
            return mlp_autograd.product_of(projections, settings)
    if order and chosen != "torch" and not invariant and not margin:
        return _glu.apply(settings, first, None)
    if order:
        first, last = first.chunk(2, -1)[:: 1 if order == "gate_first" else -1]
    return _glu.glu(first, last, activation, batch_invariant=invariant, sm_margin=margin)


def _widths(module: nn.Module) -> list[tuple[Any, Any]]:
    return [
        (each.in_features, each.out_features)
        for each in module.children()
        if hasattr(each, "in_features") and hasattr(each, "out_features")
    ]


def _may_fit(module: nn.Module) -> bool:
    takes_one = type(module).forward.__code__.co_argcount == 2
    return len(module._modules) >= 2 and (takes_one or _is_evident(module))


def _is_evident(module: nn.Module) -> bool:
    """Its linears have the sizes of a gated MLP's."""
    widths = _widths(module)
    return any(
        inner != outer
        and sorted(widths)
        in (
            sorted([(outer, inner), (outer, inner), (inner, outer)]),
            sorted([(outer, 2 * inner), (inner, outer)]),
        )
        for inner, outer in widths
        if isinstance(inner, int) and isinstance(outer, int)
    )


FORM: Final = Form("mlp", _may_fit, _is_evident, _find, _describe, _run, _join)
