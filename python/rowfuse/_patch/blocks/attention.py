"""Attention runs a copy of its own forward, in which a few names lead to our code.

The rotary helper becomes `rope`. The norms of q and k wait for it, and the projections of the input
share one autograd node. Caches, masks and back ends are the class's own business, as before.
"""

import dis
import inspect
import threading
from collections.abc import Callable
from functools import cache
from types import CodeType, FunctionType
from typing import Any, Final, NamedTuple

from torch import Tensor, nn
from torch.compiler import is_compiling

from ..._core.routing import needs_gradient
from ..._modules import RMSNorm
from ..classes import LAUNCH_OPTIONS
from ..norms.formula import MISSING
from ..norms.operands import is_ours
from ..part import Unproven
from ..plain import is_plain
from . import linears
from .attention_flow import Flow, follow
from .rotary import DeferredNorm, make_helper
from .rotary_probe import Rotation, prove
from .swapped import Form, Joined, Offer
from .tracing import Global, Trace, fingerprint, with_code

# A global is worth a probe if its name, or that of one of its parameters, has one of these.
_HINTS: Final = ("rotary", "rope", "cos")


class Plan(NamedTuple):
    forward: Callable[..., Any]
    input: int | str  # a position or a keyword
    flow: Flow
    rotation: Rotation


class _Call(threading.local):
    """What is ready for the forward that is running: by linear, its input, version and result."""

    projected: dict[nn.Module, tuple[Tensor, int, Tensor]] | None = None


_CALL: Final = _Call()


def _global_names(code: CodeType) -> list[str]:
    names = [each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"]
    inner = [each for each in code.co_consts if isinstance(each, CodeType)]
    return list(dict.fromkeys(names + [name for each in inner for name in _global_names(each)]))


@cache
def _helper_names(forward: Any) -> list[str]:
    def is_hinted(name: str) -> bool:
        value = forward.__globals__.get(name)
        code = value.__code__ if isinstance(value, FunctionType) else None
        words = [name, *(code.co_varnames[: code.co_argcount] if code else ())]
        is_function = callable(value) and not isinstance(value, type)
        return is_function and any(hint in word.lower() for word in words for hint in _HINTS)

    is_python = isinstance(forward, FunctionType)
    return list(filter(is_hinted, _global_names(forward.__code__))) if is_python else []


def _globals_of(function: FunctionType) -> list[Global]:
    scope = function.__globals__
    return [(scope, name, scope.get(name, MISSING)) for name in _global_names(function.__code__)]


@cache
def _rotation(helper: Callable[..., Any], _its_globals: tuple[object, ...]) -> Rotation | str:
    try:
        return prove(helper)
    except Unproven as reason:
        return str(reason)


def _may_view(names: list[str], forward: FunctionType, kind: type) -> bool:
    """Whether code with these names calls `view`, itself or in a method or function of its own."""
    pending, seen = list(names), set()
    while pending:
        seen.add(name := pending.pop())
        for each in (forward.__globals__.get(name), inspect.getattr_static(kind, name, None)):
            if isinstance(each, FunctionType) and each.__globals__ is forward.__globals__:
                pending += set(each.__code__.co_names) - seen
    return "view" in seen


def _find(trace: Trace) -> Plan:
    forward = trace.forward
    if not _helper_names(forward):
        raise Unproven("its forward wraps another function")
    instructions = list(dis.get_instructions(forward.__code__))
    if any(each.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") for each in instructions):
        raise Unproven("its forward sets a global")
    words = [each.argval for each in instructions if each.opcode in dis.hasname]
    trace.globals += _globals_of(forward)
    scope: dict[str, Any] = {
        name: value for _, name, value in trace.globals if value is not MISSING
    }
    scope["__package__"] = forward.__globals__.get("__package__")
    options = {name: trace.read(name, default) for name, default in LAUNCH_OPTIONS.items()}
    reasons, rotations = {}, []
    for name in _helper_names(forward):
        own: Any = scope.get(name)
        inner = _globals_of(own) if isinstance(own, FunctionType) else []
        trace.globals += inner
        rotation = _rotation(own, tuple(fingerprint(value) for _, _, value in inner))
        reasons[name] = f"`{name}` is left alone: {rotation}" if isinstance(rotation, str) else ""
        if isinstance(rotation, Rotation):
            later = words[words.index(name) + 1 :] if name in words else words
            is_viewed = _may_view(later, forward, type(trace.module))
            scope[name] = make_helper(own, rotation, is_viewed, options)
            rotations.append(rotation)
    if not rotations:
        raise Unproven(next(iter(reasons.values())))

    flow = follow(trace, reasons)
    renamed = {name: f"_rowfuse_projection_{name}" for name in flow.projections}
    renamed |= {name: f"_rowfuse_norm_{name}" for name in flow.norms}
    names = tuple(renamed.get(name, name) for name in forward.__code__.co_names)
    code = forward.__code__.replace(co_names=names)
    copy = with_code(forward, code, scope, forward.__builtins__)
    return Plan(copy, trace.first_input().args_[0], flow, rotations[0])


def _input(plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[plan.input] if isinstance(plan.input, int) else kwargs[plan.input]


def _run(module: Any, plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    x, names, parameters = _input(plan, args, kwargs), plan.flow.projections, None
    if names and type(x) is Tensor and linears.can_share_a_node(x):
        parameters = linears.parameters_of(module, names, x.dtype)
    if not parameters or not needs_gradient(x, *parameters):
        return plan.forward(module, *args, **kwargs)
    projected = linears.project(None, x, None, None, None, *parameters)
    return _run_projected(module, plan, args, kwargs, projected)


def _join(
    module: Any, plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any], offer: Offer
) -> Joined | None:
    normed, x = offer[0], _input(plan, args, kwargs)
    if x is not normed.outputs[0]:
        return None
    if not (parameters := linears.parameters_of(module, plan.flow.projections, x.dtype)):
        return None
    # This also gives `x` its history, in case the forward has another use for it.
    *projected, _, total = linears.project(normed, *normed.inputs, *parameters)
    return _run_projected(module, plan, args, kwargs, projected), total


def _run_projected(
    module: Any, plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any], projected: list[Tensor]
) -> Any:
    x, children = _input(plan, args, kwargs), module._modules
    _CALL.projected = {
        children[name]: (x, x._version, y)
        for name, y in zip(plan.flow.projections, projected, strict=True)
    }
    try:
        return plan.forward(module, *args, **kwargs)
    finally:
        _CALL.projected = None


def _members(forward: Any) -> dict[str, object]:
    """The methods that the copies call in place of children."""

    def projection(name: str) -> Callable[[Any, Any], Any]:
        def call(self: Any, x: Any) -> Any:
            child = self._modules[name]
            if not is_compiling() and _CALL.projected and child in _CALL.projected:
                input, version, y = _CALL.projected.pop(child)
                if input is x and x._version == version:
                    return y
            return child(x)

        return call

    def norm(name: str) -> Callable[[Any, Any], Any]:
        def call(self: Any, x: Any) -> Any:
            child = self._modules[name]
            can_wait = isinstance(x, Tensor) and x.dim() == 4 and is_ours(child) and is_plain(child)
            return DeferredNorm(child, x) if can_wait else child(x)

        return call

    return {
        f"_rowfuse_{make.__name__}_{name}": make(name)
        for name in forward.__code__.co_names
        for make in (projection, norm)
    }


def _describe(module: Any, plan: Plan) -> str:
    words = ["rope", "interleaved"] if plan.rotation.interleaved else ["rope"]
    if plan.flow.norms and all(isinstance(module._modules[n], RMSNorm) for n in plan.flow.norms):
        words.append("with the norms of q and k")
    return ", ".join(words)


def _may_fit(module: nn.Module) -> bool:
    return bool(_helper_names(inspect.unwrap(type(module).forward)))


def _is_evident(module: nn.Module) -> bool:
    return "att" in type(module).__name__.lower()


FORM: Final = Form("rope", _may_fit, _is_evident, _find, _describe, _run, _join, _members)
