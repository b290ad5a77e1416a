"""Runs a module's forward on symbols, with its children as opaque functions.

No weight is read, so it serves for meta, sharded, quantised and adapted modules alike. The forward
sees no global but a few pure functions, so its steps depend only on the attributes that it reads
and on the pattern of its arguments.
"""

import dis
import inspect
import math
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from types import BuiltinFunctionType, CodeType, FunctionType, SimpleNamespace
from typing import Any, Final

import torch
import torch.nn.functional as F
from torch import nn

from ..norms.formula import MISSING
from ..norms.observing import is_constant
from ..part import Unproven
from .symbols import Opaque, Stopped, Symbol, Tape

FUNCTIONS: Final[dict[str, Callable[..., Any]]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    **{name: getattr(torch, name) for name in ("chunk", "split", "tanh", "erf", "sigmoid", "pow")},
}

# The keywords of a call, and then for each argument None, a bool, or `ANY`.
Pattern = tuple[tuple[str, ...], tuple[object, ...]]
ANY: Final = "any"
Global = tuple[dict[str, Any], str, object]


def pattern_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Pattern:
    given = (*args, *kwargs.values())
    kinds = [each if each is None or each is True or each is False else ANY for each in given]
    return tuple(kwargs), tuple(kinds)


def usual_pattern(forward: Callable[..., Any]) -> Pattern:
    """That of a call with every argument but the flags."""
    parameters = list(inspect.signature(forward).parameters.values())[2:]
    keywords = tuple(
        each.name
        for each in parameters
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        and not isinstance(each.default, bool)
    )
    return keywords, (ANY,) * (1 + len(keywords))


def fingerprint(value: object) -> object:
    """All that a run can learn from an attribute, short of reading the attribute's own."""
    if is_constant(value) or isinstance(value, FunctionType | BuiltinFunctionType):
        return value
    if isinstance(value, partial) and is_constant((*value.args, *value.keywords.values())):
        return value.func, value.args, tuple(value.keywords.items())
    return type(value)


class Trace(Tape):
    def __init__(self, module: nn.Module, forward: Any, pattern: Pattern) -> None:
        super().__init__()
        self.module, self.forward = module, forward
        self.children: set[str] = set()
        # The fingerprint of each other attribute that was read, by its path from the module.
        self.reads: dict[tuple[str, ...], object] = {}
        # Each global on which the plan depends: where it is, its name and its value.
        self.globals: list[Global] = []
        keywords, kinds = pattern
        keys = [*range(len(kinds) - len(keywords)), *keywords]
        self.arguments = {
            key: Symbol(self, "input", (key,), {}) if kind == ANY else kind
            for key, kind in zip(keys, kinds, strict=True)
        }

    def first_input(self) -> Symbol:
        name = self.forward.__code__.co_varnames[1]
        first = self.arguments.get(0, self.arguments.get(name))
        if not isinstance(first, Symbol):
            raise Unproven("its forward is not given a tensor")
        return first

    def read(self, name: str, default: object) -> object:
        """An attribute of the module, on which the plan then depends."""
        value = getattr(self.module, name, default)
        self.reads[(name,)] = fingerprint(value)
        return value

    def run(self, more_globals: Mapping[str, object] | None = None) -> Any:
        forward = self.forward
        if not isinstance(forward, FunctionType) or forward.__closure__:
            raise Unproven("its forward wraps another function")
        for before, step in pairwise(dis.get_instructions(forward.__code__)):
            # A symbol cannot tell that it is being compared so.
            if step.opname == "IS_OP" and before.opname != "LOAD_CONST":
                raise Unproven("its forward tests whether two values are one object")
        known = {
            name: stand_in
            for name in forward.__code__.co_names
            if (stand_in := self.stand_in_for(forward.__globals__.get(name))) is not None
        }
        copy = with_code(forward, forward.__code__, {**known, **(more_globals or {})}, {})
        args = [each for key, each in self.arguments.items() if isinstance(key, int)]
        kwargs = {key: each for key, each in self.arguments.items() if isinstance(key, str)}
        try:
            result = copy(Attribute(self, self.module, ()), *args, **kwargs)
        except Exception as error:
            if self.is_finished:
                raise Stopped().with_traceback(error.__traceback__) from None
            if isinstance(error, NameError | AttributeError) and error.name:
                raise Unproven(self.refusal or f"its forward uses `{error.name}`") from None
            message = f"{type(error).__name__}: {error}".partition("\n")[0]
            raise Unproven(self.refusal or f"its forward fails on a probe ({message})") from None
        if self.refusal:
            raise Unproven(self.refusal)
        return result

    def run_whole(self) -> Any:
        """For a forward that is to be replaced, and so must hold nothing that a run cannot show."""
        result, code = self.run(), self.forward.__code__
        ops = {each.opname for each in dis.get_instructions(code)}
        if getattr(code, "co_exceptiontable", b"") or ops & {"SETUP_FINALLY", "STORE_GLOBAL"}:
            raise Unproven("its forward handles exceptions or sets a global")
        return result

    def stand_in_for(self, value: object) -> object:
        """What the forward sees in place of one of the functions that it may use, or its module."""
        if isinstance(value, partial) and isinstance(fingerprint(value), tuple):
            inner: Any = self.stand_in_for(value.func)
            return inner and partial(inner, *value.args, **value.keywords)
        for name, function in FUNCTIONS.items():
            if value is function:
                return partial(self.record, name)
        if value is torch or value is nn or value is F:
            members = {name: vars(value).get(name) for name in (*FUNCTIONS, "nn", "functional")}
            found = {name: self.stand_in_for(each) for name, each in members.items()}
            return SimpleNamespace(**{name: each for name, each in found.items() if each})
        return math if value is math else None


class Attribute(Opaque):
    """The module, or an object that it holds."""

    tape_: Trace

    def __init__(self, trace: Trace, target: object, path: tuple[str, ...]) -> None:
        vars(self).update(tape_=trace, target_=target, path_=path)

    def __getattr__(self, name: str) -> Any:
        trace, path = self.tape_, (*self.path_, name)
        trace.check_is_running()
        value = getattr(self.target_, name, MISSING)
        if not self.path_ and isinstance(value, nn.Module):
            if trace.module._modules.get(name) is not value:
                trace.refuse(f"`{name}` is not one of its children")
            trace.children.add(name)
            return Attribute(trace, value, path)
        trace.reads[path] = fingerprint(value)
        if value is MISSING:
            raise AttributeError(name, name=name)
        if is_constant(value):
            return value
        function = trace.stand_in_for(value) if callable(value) else None
        return function or Attribute(trace, value, path)

    def __call__(self, *args: Any, **kwargs: Any) -> Symbol:
        if len(self.path_) != 1 or self.path_[0] not in self.tape_.children:
            self.tape_.refuse(f"its forward calls `{'.'.join(self.path_)}`")
        return self.tape_.record("child", self.path_[0], *args, **kwargs)


def with_code(
    function: FunctionType, code: CodeType, names: Mapping[str, object], builtins: object
) -> FunctionType:
    """A copy of `function` that runs `code`, and has only `names` for its globals."""
    scope = {**names, "__builtins__": builtins}
    copy = FunctionType(code, scope, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def called_child(step: object, argument: Symbol | None = None) -> str:
    """The child's name, if `step` is its call on one symbol alone, which is `argument` if given."""
    if not isinstance(step, Symbol) or step.op_ != "child" or step.kwargs_ or len(step.args_) != 2:
        return ""
    name, given = step.args_
    return name if isinstance(given, Symbol) and (argument is None or given is argument) else ""
