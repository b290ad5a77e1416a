"""Remembers what a class's forward was shown to do, and under which conditions."""

from collections.abc import Callable
from typing import Any, Final, Generic, TypeVar

from torch import nn
from torch.compiler import is_dynamo_compiling

from ..norms.formula import MISSING
from ..norms.observing import in_fresh_thread
from ..part import Unproven
from .tracing import Global, Pattern, Trace, fingerprint

Plan = TypeVar("Plan")
# A trace's children, reads and globals.
_Setup = tuple[list[str], list[tuple[tuple[str, ...], object]], list[Global]]

# An attribute that changes at every call must not fill the memory.
_MOST_SETUPS: Final = 256


class Plans(Generic[Plan]):
    """A plan for each setup of a module and each pattern of arguments, found when first needed."""

    def __init__(self, forward: Callable[..., Any], find: Callable[[Trace], Plan]) -> None:
        self.forward, self.find = forward, find
        self.known: dict[Pattern, list[tuple[_Setup, Plan | str]]] = {}

    def get(self, module: nn.Module, pattern: Pattern) -> Plan | str:
        """The plan, or why there is none."""
        for setup, plan in self.known.get(pattern, ()):
            if _is_set_up_so(module, setup):
                return plan
        if is_dynamo_compiling():
            return "it has not been probed"
        setups = self.known.setdefault(pattern, [])
        if len(setups) >= _MOST_SETUPS:
            return "its settings keep changing"
        trace = Trace(module, self.forward, pattern)
        try:
            plan = in_fresh_thread(self.find, trace)
        except Unproven as reason:
            plan = str(reason)
        setups.append(((list(trace.children), list(trace.reads.items()), trace.globals), plan))
        return plan


def _is_set_up_so(module: nn.Module, setup: _Setup) -> bool:
    (children, reads, globals_), modules = setup, module._modules
    for scope, name, expected in globals_:
        if scope.get(name, MISSING) is not expected:
            return False
    for name in children:
        if modules.get(name) is None:
            return False
    for path, expected in reads:
        value: object = module
        for name in path:
            value = getattr(value, name, MISSING)
        if value is not expected and fingerprint(value) != expected:
            return False
    return True
