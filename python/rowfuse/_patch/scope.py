"""What a rewritten forward calls. It decides which operations wait, and when they must stop."""

from collections.abc import Callable, Set
from functools import partial, wraps
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from .._core.routing import is_watched
from .._integrations import peft, transformers
from .._ops.linears import Projection
from . import activations, head, interception, rotary
from .chains import Activated, Gated, Linear, Normed, Scaled, Sum
from .lazy import ADDED, LAZY, Half, Halves, Lazy, Several, View, force, peek
from .loss import loss_property
from .norms.forward import is_ours as is_our_norm
from .rewriting import SCOPE, rewritten
from .sites import SITE, Site, Unproven
from .source import layers_of, rewrapped

_NOT_BLOCKS: Final = {"loss", "head"}
_NO_PARTS: Final[Set[str]] = frozenset()
_VIEWS: Final = {"view", "reshape", "transpose", "unflatten"}
_HARMLESS: Final = isinstance, len, getattr, hasattr, int, float, bool, min, max, type
# A tensor's methods that write, run a backward or count on everything before them.
_EFFECTS: Final = {"backward", "register_hook", "retain_grad"}


class Run:
    """What the blocks of one outermost call share."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.pending: list[Lazy] = []
        self.head: nn.Module | None = None
        self._passed: tuple[Any, ...] = ()
        self._met: dict[int, str] | None = None
        self._is_second = False
        self.has_nodes = False
        if not is_dynamo_compiling():
            self._met, self._is_second = interception.checkpointed_obstacles(site)
            self.has_nodes = not self._recorded(0, "watched" if is_watched() else "")
        self.is_checkpointed = self._met is not None

    def obstacle(self, module: nn.Module) -> str:
        if self._met is None:
            return interception.obstacle(module)
        return self._recorded(id(module), "" if self._is_second else interception.obstacle(module))

    def runs_only_a_linear(self, module: nn.Module) -> bool:
        is_so = not self._is_second and interception.runs_only_a_linear(module)
        return bool(self._recorded(-id(module), "a linear" if is_so else ""))

    def _recorded(self, key: int, reason: str) -> str:
        if self._met is not None:
            if self._is_second:
                return self._met.get(key, "")
            if reason:
                self._met[key] = reason
        return reason

    def pass_on(self, x: Tensor, alias: Tensor, site: Site) -> None:
        """An add of `x` may use this alias from a norm's node, which then adds the two gradients."""
        self._passed = x, alias, site, x._version

    def as_passed(self, left: Any, right: Any) -> tuple[Any, Any]:
        if self._passed and (self._passed[0] is left or self._passed[0] is right):
            (x, alias, site, version), self._passed = self._passed, ()
            if x._version == version and x.requires_grad and x.is_set_to(alias):
                site.note("residual")
                return (alias, right) if x is left else (left, alias)
        return left, right


class Scope:
    force, peek, several, lazy = staticmethod(force), staticmethod(peek), Several, LAZY

    def __init__(self, module: Any, site: Site, run: Run) -> None:
        self.module, self.site, self.run = module, site, run
        self.pending, self.parts = run.pending, _NO_PARTS
        # The compiler fuses all but the head itself.
        if not is_compiling():
            self.parts = site.parts.keys() - _NOT_BLOCKS
            site.calls += 1

    @staticmethod
    def take(value: Any, variable: int, use: int, later_uses: int) -> Any:
        if value.value is not None:
            return value.value
        if use == ADDED and type(value) is Sum:
            # It stays free to become a result of the norm that reads it too.
            later_uses |= ADDED
        else:
            value.holds += 1
        value.claims[variable] = later_uses
        return value

    @staticmethod
    def hold(value: Any, variable: int, uses: int) -> Any:
        if type(value) in LAZY:
            if value.value is not None or type(value) is Several:
                return value.get()
            value.holds -= 1
            value.claims[variable] = uses
        return value

    def narrow(self, fewer: tuple[tuple[int, int], ...]) -> None:
        """A branch has been chosen, and the uses in the other will not come."""
        for each in self.pending:
            for variable, uses in fewer:
                if variable in each.claims:
                    each.claims[variable] &= uses

    @staticmethod
    def unpack(value: Any) -> Any:
        return value.operands if type(value) is Several else force(value)

    @staticmethod
    def give(value: Any, keeps_its_place: bool = False) -> Any:
        if type(value) not in LAZY:
            return value
        value.holds -= 1
        given = value.given()
        return head.SPENT if given is None and keeps_its_place else given

    def settle(self, value: Any) -> Any:
        value = self.give(value)
        self.flush()
        return value

    def flush(self) -> None:
        """Computes all that waits, since code follows that could change what it means."""
        if pending := self.pending:
            for each in pending:
                if each.value is None and not each.is_operand and not each.is_absorbed:
                    each.get()
            pending.clear()

    def add(self, left: Any, right: Any) -> Any:
        if _is_a_value(left) and _is_a_value(right):
            if type(left) is Scaled and left.value is None:
                return left.shifted(force(right))
            if "residual" in self.parts:
                return Sum(self, left, right)
        return force(left) + force(right)

    def mul(self, left: Any, right: Any) -> Any:
        for one, other in ((left, right), (right, left)):
            if type(one) in LAZY and one.value is None:
                if type(one) is Activated and _is_a_value(other):
                    return Gated(self, one, other)
                if (
                    type(one) is Normed
                    and "modulation" in self.parts
                    and type(peek(other)) is Tensor
                ):
                    return Scaled(self, one, force(other))
                if type(one) is head.Logits and head.is_a_factor(other):
                    return one.then("mul", other)
        return force(left) * force(right)

    def div(self, left: Any, right: Any) -> Any:
        if type(left) is head.Logits and left.value is None and head.is_a_factor(right):
            return left.then("div", right)
        return force(left) / force(right)

    def method(self, owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if type(owner) not in LAZY and not isinstance(owner, Tensor):
            return self.call(getattr(owner, name), *args, **kwargs)
        is_lazy = type(owner) in LAZY and owner.value is None
        if is_lazy and type(owner) is head.Logits:
            if (logits := owner.after_method(name, args, kwargs)) is not None:
                return logits
        elif is_lazy and name in _VIEWS and not kwargs and _are_sizes(args):
            return View(self, owner, name, args)
        elif name == "chunk" and "mlp" in self.parts and _are_halves(*args, **kwargs):
            halves = Halves(self, owner)
            return Several(Half(self, halves, 0), Half(self, halves, 1))
        if name[-1] == "_" or name in _EFFECTS:
            self.flush()
        return _forced_call(getattr(force(owner), name), args, kwargs)

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(function, nn.Module):
            result = self._call_module(function, args, kwargs)
        elif (
            self.run.head is not None
            and (loss := head.loss(self, function, args, kwargs)) is not None
        ):
            return loss
        elif not is_dynamo_compiling():
            result = self._call_function(function, args, kwargs)
        elif function is torch.tanh:
            return self.method(args[0], "tanh", *args[1:], **kwargs)
        else:
            result = self._follow(function, args, kwargs)
        if result is not NotImplemented:
            return result
        if self.pending and not _is_harmless(function, kwargs):
            self.flush()
        return _forced_call(function, args, kwargs)

    def _call_function(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if args and _is_a_value(args[0]):
            if function is torch.tanh or function is torch.chunk:
                return self.method(args[0], function.__name__, *args[1:], **kwargs)
            if "mlp" in self.parts and not args[1:]:
                if activation := activations.of_function(function, kwargs):
                    return Activated(self, args[0], activation, partial(function, **kwargs))
        if "rope" in self.parts:
            if rotary.may_be_a_rotation(function):
                return rotary.rotate(self, function, args, kwargs)
            if transformers.is_sdpa(function):
                self.flush()
                return _forced_call(function, rotary.as_they_lie(args), kwargs)
        return self._follow(function, args, kwargs)

    def _follow(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Into a method, or a callable object, in which `patch` has found work."""
        if not self.site.follows:
            return NotImplemented
        if isinstance(function, MethodType):
            function, args = function.__func__, (function.__self__, *args)
        elif not isinstance(function, FunctionType):
            function, args = type(function).__call__, (function, *args)
        if not isinstance(function, FunctionType) or function.__qualname__ not in self.site.follows:
            return NotImplemented
        if isinstance(found := _VARIANTS.get(function) or variants(function), str):
            return NotImplemented
        if found.inline is not None:
            return self._inline(found, args, kwargs, self)
        if not args or args[0] is not self.module:
            return NotImplemented
        self.flush()
        return _forced_call(found.entry, args, kwargs)

    def _inline(self, found: "Variants", args: Any, kwargs: dict[str, Any], scope: "Scope") -> Any:
        # No variable holds what goes into `*args` or `**kwargs`.
        for name, value in kwargs.items():
            if type(value) in LAZY and name not in found.keywords:
                kwargs[name] = value.get()
        if len(args) > found.positions:
            args = *args[: found.positions], *map(force, args[found.positions :])
        kwargs[SCOPE] = scope
        return found.inline(*args, **kwargs)  # type: ignore[misc]

    def _call_module(self, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        run, parts = self.run, self.parts
        has_one_input = len(args) == 1 and not kwargs and _is_a_value(args[0])
        if module is run.head and has_one_input:
            return head.logits(self, module, args[0])
        site = module.__dict__.get(SITE)
        if not parts and (site is None or not site.holds_head):
            return NotImplemented
        if reason := run.obstacle(module):
            if self.pending:
                self.site.note("", reason)
        elif site is not None and not site.formula and (found := inlined(module)) is not None:
            return self._inline(found, (module, *args), kwargs, Scope(module, site, run))
        elif not has_one_input:
            if "rope" in parts and (function := transformers.hub_function(module, self.module)):
                return self._call_function(function, args, kwargs)
        elif (lazy := self._of_one_input(module, args[0])) is not NotImplemented:
            return lazy
        if has_one_input and self.pending and run.runs_only_a_linear(module):
            return module(self._before_a_linear(args[0]))
        return NotImplemented

    def _of_one_input(self, module: Any, x: Any) -> Any:
        kind = type(module)
        if kind is not nn.Linear and is_our_norm(module):
            return Normed(self, x, module)
        if (projection := self.projection(module)) is not None:
            # The first forward of a reentrant checkpoint has no gradient, and is still training.
            if self.run.has_nodes and (torch.is_grad_enabled() or module.training or projection[2]):
                return Linear(self, x, module, projection)
            return module.forward(force(x)) if kind is nn.Linear else NotImplemented
        if kind is nn.Identity or (kind is nn.Dropout and not (module.training and module.p)):
            return x
        if "mlp" in self.parts and (activation := activations.of_module(module)):
            return Activated(self, x, activation, module.forward)
        return NotImplemented

    def projection(self, module: Any) -> Projection | None:
        """What a call of it computes, if that is only a linear and its adapters."""
        if type(module) is not nn.Linear:
            return peft.projection(module, self._plain_projection, self.run.obstacle)
        held = module._parameters
        if (weight := held.get("weight")) is None or "bias" not in held:
            return None
        return Projection(weight, held["bias"])

    def _plain_projection(self, module: nn.Module) -> Projection | None:
        return None if self.run.obstacle(module) else self.projection(module)

    def _before_a_linear(self, x: Any) -> Any:
        """Its input. It may write to that, but what reads another tensor can go on waiting."""
        x, waiting = force(x), []
        for each in reversed(self.pending):
            if each.can_outwait_a_linear and each.value is None and not each.is_absorbed:
                if not each.is_operand or any(each is it.operands[0] for it in waiting):
                    waiting.append(each)
        for each in waiting:
            source = each.operands[0]
            if not (type(source) in LAZY and source in waiting) and force(source) is x:
                self.flush()
                return x
        self.pending[:] = [each for each in self.pending if each not in waiting]
        self.flush()
        self.pending += waiting[::-1]
        return x


def _is_a_value(value: object) -> bool:
    return type(value) in LAZY or isinstance(value, Tensor)


def _forced_call(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    for name in kwargs:
        if type(kwargs[name]) in LAZY:
            kwargs[name] = kwargs[name].get()
    return function(*[it.get() if type(it) in LAZY else it for it in args], **kwargs)


def _are_sizes(arguments: Any) -> bool:
    for each in arguments:
        if type(each) is not int and not (isinstance(each, tuple | list) and _are_sizes(each)):
            return False
    return True


def _are_halves(chunks: object = 0, dim: object = 0, *others: object, **named: object) -> bool:
    return (
        type(chunks) is type(dim) is int and (chunks, dim) == (2, -1) and not others and not named
    )


def _is_harmless(function: Any, kwargs: dict[str, Any]) -> bool:
    """Whether it is known to write to no tensor, and to set nothing."""
    if type(function) is BuiltinFunctionType and not is_dynamo_compiling():
        name, owner = function.__name__, function.__self__
        if (
            isinstance(owner, Tensor)
            or getattr(torch._C._VariableFunctions, name, None) is function
        ):
            return name[-1] != "_" and "out" not in kwargs
    return any([function is each for each in _HARMLESS]) or transformers.reads_config(function)


class Variants(NamedTuple):
    """A function, rewritten and in its wrappers."""

    # It makes a scope, and computes whatever it returns.
    entry: Callable[..., Any]
    # It takes a scope and lazy arguments, if its wrappers are known to hand them on unread.
    inline: Callable[..., Any] | None
    positions: int
    keywords: frozenset[str]


_VARIANTS: Final[dict[object, Variants | str]] = {}


def variants(function: Any) -> Variants | str:
    """A string is why it cannot be rewritten."""
    if function not in _VARIANTS:
        try:
            _VARIANTS[function] = _make_variants(layers_of(function))
        except Unproven as reason:
            _VARIANTS[function] = str(reason)
    return _VARIANTS[function]


def _make_variants(layers: list[FunctionType]) -> Variants:
    own, code = layers[-1], layers[-1].__code__
    body = rewritten(own)

    def entry(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        site = module.__dict__.get(SITE)
        if site is None or not _is_worth_a_scope(module, site):
            return own(module, *args, **kwargs)
        scope = Scope(module, site, Run(site))
        if site.head:
            scope.run.head = head.of(module, site)
        kwargs[SCOPE] = scope
        try:
            return scope.settle(body(module, *args, **kwargs))
        finally:
            # After an exception, as at the end of a checkpoint's second forward, this ends a cycle.
            scope.pending.clear()

    # `torch.compile` keeps, and limits, its graphs for each code object.
    entry.__code__ = entry.__code__.replace(co_name=f"{own.__name__}_entry")
    is_transparent = all(map(transformers.hands_on_unread, layers[:-1]))
    names = code.co_varnames[code.co_posonlyargcount : code.co_argcount + code.co_kwonlyargcount]
    inline = rewrapped(layers, body) if is_transparent else None
    return Variants(rewrapped(layers, entry), inline, code.co_argcount, frozenset(names))


def _is_worth_a_scope(module: nn.Module, site: Site) -> bool:
    if is_compiling() or site.parts.keys() <= _NOT_BLOCKS:
        if not site.head or head.keeps_logits(module, site):
            return False
    if is_dynamo_compiling():
        return interception.is_pytorch_intact()
    if torch.jit.is_tracing() or not interception.is_pytorch_intact():
        site.calls += 1
        site.note("", interception.REPLACED)
        return False
    return True


def inlined(module: nn.Module) -> Variants | None:
    """Those of a block's forward, if another block may run it in its own scope."""
    kind: Any = type(module)
    found = getattr(kind.forward, "_rowfuse_inlined", None)
    return found[0] if found and found[1] is kind.forward and found[2].forward is found[3] else None


def members(original: Any) -> dict[str, object]:
    """Of the class of a block, or of a model with a loss."""
    proven = original.forward

    @wraps(proven)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        site = self.__dict__.get(SITE)
        if site is None or original.forward is not proven:
            return original.forward(self, *args, **kwargs)
        result = entry(self, *args, **kwargs)
        return head.without_spent(result) if site.head else result

    forward.__code__ = forward.__code__.replace(co_name=f"{original.__name__}_forward")
    entry = proven
    if not isinstance(made := variants(proven), str):
        entry = made.entry
        if made.inline is not None:
            vars(forward)["_rowfuse_inlined"] = made, forward, original, proven
    return {"forward": forward, "loss_function": loss_property(original)}
