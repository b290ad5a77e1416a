"""What a rewritten forward calls. It decides which operations wait, and when they must stop.

In eager mode the usual steps are native. Python has the others, and all that a compiler must trace.
"""

from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .._core.effects import EFFECTS, is_harmless
from .._core.interception import Obstacles
from .._core.sites import SITE, Site
from .._core.tensors import is_in_rows
from .._integrations import peft, transformers
from .._integrations.transformers import reads_config
from .._native import UsualSteps, is_our_norm
from .._ops import joined
from . import activations, head, rotary, variants
from .chains import Activated, Gated, Linear, Normed, Scaled, Sum
from .lazy import LAZY, Columns, Halves, Several, View, force, give, origin, peek
from .rewriting import SCOPE


class Run(Obstacles):
    """What the blocks of one outermost call share."""

    # An input of a norm's node, its version, and the node's alias of it.
    passed: tuple[Any, ...] = (None,)
    # Positions that are known to count up by one.
    consecutive: Any = None
    # The last group of linears, the last that has an adapter, and the last `1 + tensor`.
    last_linears: Any = None
    last_adapted: Any = None
    one_plus: Any = ()

    def __init__(self, site: Site, own_head: nn.Module | None) -> None:
        super().__init__(site, transformers.is_idle_hook)
        self.site, self.head, self.is_compiled = site, own_head, is_compiling()
        self.pending: list[Any] = []

    def scope(self, module: Any, site: Site) -> "Scope":
        # The compiler fuses all but the head itself.
        if self.is_compiled:
            return Scope(module, site, self, ())
        if (parts := site.blocks()) and not self.is_second:
            site.calls += 1
        return EagerScope(module, site, self, parts)


class Scope:
    force, peek, several, lazy = staticmethod(force), staticmethod(peek), Several, LAZY

    def __init__(self, module: Any, site: Site, run: Run, parts: Any) -> None:
        self.module, self.site, self.run, self.parts = module, site, run, parts
        self.pending = run.pending

    def hold(self, value: Any, variable: int, uses: int) -> Any:
        return value.hold(variable, uses) if type(value) in LAZY else value

    def narrow(self, fewer: tuple[tuple[int, int], ...]) -> None:
        for each in self.pending:
            each.narrow(fewer)

    @staticmethod
    def unpack(value: Any) -> Any:
        return value.operands if type(value) is Several else force(value)

    @staticmethod
    def give(value: Any, keeps_its_place: bool = False) -> Any:
        given = give(value)
        is_spent = keeps_its_place and given is None and value is not None
        return transformers.SPENT if is_spent else given

    def settle(self, value: Any) -> Any:
        value = self.give(value)
        self.flush()
        return value

    def flush(self) -> None:
        """Computes all that waits, since code follows that could change what it means."""
        # Each comes before its operands, which it may absorb.
        for each in self.pending[::-1]:
            if each.value is None and not each.is_absorbed:
                each.get()
        self.pending.clear()

    def add(self, left: Any, right: Any) -> Any:
        if _is_a_value(left) and _is_a_value(right):
            if type(left) is Scaled and left.value is None:
                return left.shifted(force(right))
            if "residual" in self.parts:
                return Sum(self, left, right)
        total = force(left) + force(right)
        if left is self.run.consecutive and type(right) is int and left._version == 0:
            self.run.consecutive = total
        elif any(type(each) in (int, float) and each == 1 for each in (left, right)):
            self.run.one_plus = total
        return total

    def mul(self, left: Any, right: Any) -> Any:
        for one, other in ((left, right), (right, left)):
            if type(one) in LAZY and one.value is None:
                if type(one) is Activated and _is_a_value(other):
                    return Gated(self, one, other, one is left)
                # The kernel adds 1 itself, and would lose the digits of any other small factor.
                is_scaled = type(one) is Normed and "modulation" in self.parts
                if is_scaled and self._is_one_plus(other) and (one is left or is_in_rows(other)):
                    return Scaled(self, one, other, one is left)
                if type(one) is head.Logits and head.is_a_factor(other):
                    return one.then("mul", other)
        return force(left) * force(right)

    def _is_one_plus(self, it: Any) -> bool:
        return isinstance(it, Tensor) and id(self.run.one_plus) in (id(it), id(it._base))

    def div(self, left: Any, right: Any) -> Any:
        if type(left) is head.Logits and left.value is None and head.is_a_factor(right):
            return left.then("div", right)
        return force(left) / force(right)

    def columns(self, owner: Any, start: Any, stop: Any) -> Any:
        waits = type(owner) is Linear and owner.value is None
        if waits and {type(start), type(stop)} <= {int, type(None)}:
            return Columns(self, owner, slice(start, stop))
        return force(owner)[..., start:stop]

    def method(self, owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if type(owner) in LAZY and owner.value is None:
            if type(owner) is head.Logits and (later := owner.after_method(name, args, kwargs)):
                return later
        elif not _is_a_value(owner):
            return self.call(getattr(owner, name), *args, **kwargs)
        if name == "chunk" and "mlp" in self.parts and (*args, *kwargs.values()) == (2, -1):
            halves = Halves(self, owner)
            return Several(*[View(self, halves, "__getitem__", (index,)) for index in (0, 1)])
        if name[-1] == "_" or name in EFFECTS:
            self.flush()
            self.run.passed = (None,)  # `detach_` changes a history, and no version
            self.run.has_met_a_hook |= name == "register_hook"
        result = self.forced_call(getattr(force(owner), name), args, kwargs)
        if owner is self.run.consecutive and (name, args) == ("unsqueeze", (0,)):
            self.run.consecutive = result
        return result

    def child(self, owner: Any, name: str, x: Any) -> Any:
        return self.call(getattr(owner, name), x)

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(function, nn.Module):
            result = self._call_module(function, args, kwargs)
        else:
            result = self._call_function(function, args, kwargs)
        if result is not NotImplemented:
            return result
        if self.pending and not is_harmless(function, kwargs) and not reads_config(function):
            self.flush()
        return self.forced_call(function, args, kwargs)

    def forced_call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        kwargs = {name: force(each) for name, each in kwargs.items()}
        return function(*map(force, args), **kwargs)

    def _call_function(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        run, parts = self.run, self.parts
        if run.head is not None and (loss := head.loss(self, function, args, kwargs)) is not None:
            return loss
        name = "tanh" if function is torch.tanh else "chunk" if function is torch.chunk else ""
        if name and args and _is_a_value(args[0]) and "out" not in kwargs:
            return self.method(args[0], name, *args[1:], **kwargs)
        if "rope" in parts and type(function) is FunctionType:
            if rotary.is_hinted(function.__code__):
                return rotary.rotate(self, function, args, kwargs)
            if transformers.is_sdpa(function):
                self.flush()
                return self.forced_call(function, rotary.as_they_lie(self, args), kwargs)
        if "mlp" in parts and len(args) == 1 and (gate := activations.of(function, kwargs)):
            return Activated(self, args[0], gate, partial(function, **kwargs))
        # Inference mode keeps no version, by which to know that the positions are as counted.
        if "masks" in parts and not torch.is_inference_mode_enabled():
            if function is torch.arange and {*map(type, args)} == {int} and len(args) < 3:
                run.consecutive = function(*args, **kwargs)
                return run.consecutive
            if run.consecutive is not None and getattr(function, "__self__", 0) is run.consecutive:
                return self.method(run.consecutive, function.__name__, *args, **kwargs)
            if transformers.spare_the_search(function, kwargs, run.consecutive):
                self.site.note("masks")
        return self._follow(function, args, kwargs) if self.site.follows else NotImplemented

    def _follow(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Into a method, or a callable object, in which `patch` has found work."""
        if isinstance(function, MethodType):
            function, args = function.__func__, (function.__self__, *args)
        elif not isinstance(function, FunctionType):
            function, args = type(function).__call__, (function, *args)
        is_listed = getattr(function, "__qualname__", "") in self.site.follows
        if not is_listed or isinstance(found := variants.of(function), str):
            return NotImplemented
        if found.inline is not None:
            return self._inline(found, (*map(force, args[:1]), *args[1:]), kwargs)
        self.flush()
        is_own = args and args[0] is self.module
        return self.forced_call(found.entry, args, kwargs) if is_own else NotImplemented

    def _inline(self, found: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # No variable holds what goes into `*args` or `**kwargs`.
        for name in kwargs.keys() - found.keywords:
            kwargs[name] = force(kwargs[name])
        if len(args) > found.positions:
            args = *args[: found.positions], *map(force, args[found.positions :])
        kwargs[SCOPE] = self
        return found.inline(*args, **kwargs)

    def _call_module(self, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        run, site = self.run, module.__dict__.get(SITE)
        x = args[0] if len(args) == 1 and not kwargs and _is_a_value(args[0]) else None
        if module is run.head and x is not None:
            return head.logits(self, module, x)
        if not self.parts and (site is None or not site.holds_head):
            return NotImplemented
        if reason := run.obstacle(module):
            self.site.note("", reason)
        elif site is not None and site.formula is None and site.became is None:
            found, holds = getattr(type(module).forward, variants.INLINED, (None, bool))
            if found and holds(type(module).forward):
                return run.scope(module, site)._inline(found, (module, *args), kwargs)
        elif x is None:
            if function := transformers.hub_function(module, self.module):
                return self._call_function(function, args, kwargs)
        elif (lazy := self._of_one_input(module, x)) is not NotImplemented:
            return lazy
        if x is None or not self.pending or not run.runs_only_a_linear(module):
            return NotImplemented
        # It may write to its input, but what reads another tensor can go on waiting.
        x = force(x)
        for each in self.pending[::-1]:
            if each.value is None and not each.is_absorbed:
                source = each.operands[0]
                if not each.can_outwait_a_linear or getattr(source, "value", source) is x:
                    each.get()
        return module(x)

    def _of_one_input(self, module: Any, x: Any) -> Any:
        kind, run = type(module), self.run
        if kind is not nn.Linear and is_our_norm(module):
            return Normed(self, x, module)
        if (projection := peft.projection(module, run.obstacle)) is not None:
            # The first forward of a reentrant checkpoint has no gradient, and is still training.
            is_training = module.training or torch.is_grad_enabled()
            # A reference model must round as its policy does, and so take the same products.
            waits = is_training or projection.adapters or projection.fp8
            if run.has_nodes and (waits or joined.has_enough_rows(origin(x))):
                return Linear(self, x, module, projection)
            return module.forward(force(x)) if kind is nn.Linear else NotImplemented
        if kind is nn.Identity or (kind is nn.Dropout and not (module.training and module.p)):
            return x
        if "mlp" in self.parts and (activation := activations.of_module(module)):
            return Activated(self, x, activation, module.forward)
        return NotImplemented


class EagerScope(UsualSteps, Scope):
    """It also makes a `View` of a block's lazy value, and finds a child without `__getattr__`."""


def _is_a_value(value: object) -> bool:
    return type(value) in LAZY or isinstance(value, Tensor)
