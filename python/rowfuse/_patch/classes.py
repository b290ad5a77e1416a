"""Changes a module's class, and keeps what was built on the old one working."""

from collections.abc import Callable
from types import MethodType
from typing import Any, Final, SupportsIndex

from torch import nn

from .part import Unproven

# Where Accelerate keeps the forward that its hooks wrap.
_WRAPPED_FORWARD: Final = "_old_forward"
# On a module that has one of our public classes only because it was patched: the class that it had.
_ORIGINAL: Final = "_rowfuse_original"
LAUNCH_OPTIONS: Final = {"batch_invariant": False, "sm_margin": 0}


def check_forward_is_the_classes(module: nn.Module) -> None:
    """A forward that was set on the instance would go on calling the old code."""
    if "forward" in vars(module) and not _bound_forward(module):
        raise Unproven("its forward was replaced on the instance")


def set_class(module: nn.Module, kind: type[nn.Module]) -> None:
    slot = _bound_forward(module)
    module.__class__ = kind
    if slot == "forward":
        del vars(module)[slot]
    elif slot:
        vars(module)[slot] = MethodType(kind.forward, module)


def _bound_forward(module: nn.Module) -> str | None:
    """The instance's attribute that holds the class's forward, and through which calls reach it."""
    slot = _WRAPPED_FORWARD if _WRAPPED_FORWARD in vars(module) else "forward"
    return slot if vars(module).get(slot) == MethodType(type(module).forward, module) else None


def become(module: nn.Module, ours: type[nn.Module], attributes: dict[str, object]) -> None:
    """Turns one of PyTorch's modules into our subclass of it, which also needs `attributes`."""
    added = {name: value for name, value in attributes.items() if not hasattr(module, name)}
    vars(module).update(added, **{_ORIGINAL: (type(module), ours, list(added))})
    set_class(module, ours)


def revert(module: nn.Module) -> str:
    """Undoes `become`, and returns the name of the class. It is empty if there was no `become`."""
    if _ORIGINAL not in vars(module):
        return ""
    original, ours, added = vars(module).pop(_ORIGINAL)
    replace_base(module, ours, original)
    for name in added:
        vars(module).pop(name, None)
    return str(original.__name__)


def restore(module: nn.Module, marker: str) -> type[nn.Module] | None:
    """Removes the base that has `marker`, whose first item is the class that it stands for."""
    ours = next((each for each in type(module).__mro__ if marker in vars(each)), None)
    if ours is None:
        return None
    original: type[nn.Module] = vars(ours)[marker][0]
    replace_base(module, ours, original)
    return original


def replace_base(module: nn.Module, ours: type[nn.Module], original: type[nn.Module]) -> None:
    """FSDP2 and parametrisations derive a class from the one that they find, which may be ours."""

    def rebuilt(kind: type) -> type:
        if ours not in kind.__mro__[1:]:
            return original if kind is ours else kind
        members = {name: each for name, each in vars(kind).items() if not name.startswith("_abc")}
        return type(kind.__name__, tuple(map(rebuilt, kind.__bases__)), members)

    set_class(module, rebuilt(type(module)))
    for option in LAUNCH_OPTIONS:
        vars(module).pop(option, None)


def look_alike(
    original: Any,
    members: dict[str, object],
    marker: str,
    recipe: tuple[object, ...],
    new_instance: Callable[..., nn.Module],
) -> type[nn.Module]:
    """A subclass that passes for `original`, and has `recipe` as its attribute `marker`.

    No module holds it by name, so a pickle makes its instances with `new_instance(*recipe)`.
    """

    def reduce(self: nn.Module, protocol: SupportsIndex) -> Any:
        if marker not in vars(type(self)):
            return original.__reduce_ex__(self, protocol)
        return new_instance, recipe, *original.__reduce_ex__(self, 2)[2:]

    # Transformers saves a class's name, and finds its source and its settings by name and module.
    names = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    members = {**names, **members, "__reduce_ex__": reduce, marker: recipe}
    return type(original.__name__, (original,), members)
