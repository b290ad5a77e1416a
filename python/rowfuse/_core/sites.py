"""What `patch` keeps on a module, and how it changes the module's class."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from types import MethodType
from typing import Any, Final, SupportsIndex

from torch import nn
from torch.compiler import is_dynamo_compiling

# The attribute of a module that has its site.
SITE: Final = "_rowfuse"
# On a class of ours: the class that it stands for.
_ORIGINAL: Final = "_rowfuse_original"
# Where Accelerate keeps the forward that its hooks wrap.
_WRAPPED_FORWARD: Final = "_old_forward"
_NO_BLOCKS: Final = {"norms", "loss", "head", "fp8"}


class Unproven(Exception):
    """A part cannot be swapped. The message finishes the sentence "It was left alone because"."""


@dataclass(eq=False)
class Site:
    # What each of the module's swapped parts does, in the report's words.
    parts: dict[str, str] = field(default_factory=dict)
    batch_invariant: bool = False
    sm_margin: int = 0
    # Of a norm: what it computes. Of one of PyTorch's modules: its class, and what we added to it.
    formula: Any = None
    became: tuple[type[nn.Module], tuple[str, ...]] | None = None
    # Of a block: the other functions that are rewritten when its forward calls them.
    follows: frozenset[str] = frozenset()
    # Of a language model: the path to its head, and what a trainer has set for this call.
    head: str = ""
    wants_head: bool = False
    label_smoothing: float = 0.0
    keeps_logits: bool | None = None
    # Of a module through which a model calls its head.
    holds_head: bool = False
    # Whether a report of its model should say which linears stay in 16 bits.
    wants_fp8: bool = False
    # The calls so far. The tally counts by part and by the reason not to fuse, which may be empty.
    calls: int = 0
    tally: Counter[tuple[str, str]] = field(default_factory=Counter)
    # For each key of the tally, the call of the block in which it was last counted.
    counted: dict[tuple[str, str], int] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, object]:
        """A copy has not run yet."""
        return {**vars(self), "calls": 0, "tally": Counter(), "counted": {}}

    def blocks(self) -> set[str]:
        return self.parts.keys() - {"loss", "head"}

    def note(self, part: str, reason: str = "") -> None:
        # Compiled code would be traced again for each count.
        if is_dynamo_compiling():
            return
        key = part, reason
        if part in _NO_BLOCKS:
            self.tally[key] += 1
        elif self.counted.get(key) != self.calls:
            # One call of a block may fuse in several places, and again in a checkpoint's backward.
            self.counted[key] = self.calls
            self.tally[key] += 1

    def note_a_call_without(self, parts: set[str], reason: str) -> None:
        if not is_dynamo_compiling():
            self.calls += 1
        for part in parts:
            self.note(part, reason)


def site_of(module: object) -> Site | None:
    site: Site | None = getattr(module, "__dict__", {}).get(SITE)
    return site


def own_class(module: nn.Module) -> type[nn.Module]:
    site = site_of(module)
    original: type[nn.Module] = getattr(type(module), _ORIGINAL, type(module))
    return site.became[0] if site and site.became else original


def check_forward_is_the_classes(module: nn.Module) -> None:
    """A forward that was set on the instance would go on calling the old code."""
    if "forward" in vars(module) and not _bound_forward(module):
        raise Unproven("its forward was replaced on the instance")


def _bound_forward(module: nn.Module) -> str | None:
    """The instance's attribute that holds the class's forward, and through which calls reach it."""
    slot = _WRAPPED_FORWARD if _WRAPPED_FORWARD in vars(module) else "forward"
    return slot if vars(module).get(slot) == MethodType(type(module).forward, module) else None


def _set_class(module: nn.Module, kind: type[nn.Module]) -> None:
    slot = _bound_forward(module)
    module.__class__ = kind
    if slot == "forward":
        del vars(module)[slot]
    elif slot:
        vars(module)[slot] = MethodType(kind.forward, module)


# Gives the members of a class of ours, for the class that it stands for.
Members = Callable[[Any], dict[str, object]]


def swap(module: nn.Module, members: Members) -> Site:
    """Gives the module a site, and a subclass of its class that passes for it."""
    if (site := site_of(module)) is None:
        # `type(patched)(config)` has our class, but no site.
        kind: Any = vars(type(module)).get(_ORIGINAL, type(module))
        _set_class(module, _look_alike(kind, members, kind.forward))
        site = vars(module)[SITE] = Site()
    return site


@cache
def _look_alike(original: Any, members: Members, _forward: object) -> type[nn.Module]:
    """`_forward` is only part of the cache's key, for a class whose forward gets replaced."""

    def reduce(self: nn.Module, protocol: SupportsIndex) -> Any:
        if _ORIGINAL not in vars(type(self)):
            return original.__reduce_ex__(self, protocol)
        # No module holds this class by name, so the pickle says how to make it.
        return _new_instance, (original, members), *original.__reduce_ex__(self, 2)[2:]

    # Transformers saves a class's name, and finds its source and its settings by name and module.
    names = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    everything = {**names, **members(original), "__reduce_ex__": reduce, _ORIGINAL: original}
    return type(original.__name__, (original,), everything)


def _new_instance(original: Any, members: Members) -> nn.Module:
    return object.__new__(_look_alike(original, members, original.forward))


def become(module: nn.Module, ours: type[nn.Module], attributes: dict[str, object]) -> Site:
    """Turns one of PyTorch's modules into our subclass of it, which also needs `attributes`."""
    added = {name: value for name, value in attributes.items() if not hasattr(module, name)}
    site = Site(became=(type(module), (*added, "batch_invariant", "sm_margin")))
    vars(module).update(added, **{SITE: site})
    _set_class(module, ours)
    return site


def restore(module: nn.Module) -> None:
    """Undoes `swap` or `become`."""
    original, site = own_class(module), vars(module).pop(SITE)
    ours = next(each for each in type(module).__mro__ if original in each.__bases__)
    if site.became:
        ours = next(each for each in type(module).__mro__ if each.__module__.startswith("rowfuse."))
        for name in site.became[1]:
            vars(module).pop(name, None)

    def rebuilt(kind: type) -> type:
        """FSDP2 and parametrisations derive a class from the one that they find."""
        if ours not in kind.__mro__[1:]:
            return original if kind is ours else kind
        members = {name: each for name, each in vars(kind).items() if not name.startswith("_abc")}
        return type(kind.__name__, tuple(map(rebuilt, kind.__bases__)), members)

    _set_class(module, rebuilt(type(module)))
