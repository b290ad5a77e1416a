"""The class of a swapped norm: a subclass of its own class, with our forward."""

from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar, Final, SupportsIndex

from torch import nn

from ..._modules import LaunchOptions, LayerNorm, RMSNorm
from .formula import Formula
from .forward import make_forward
from .operands import make_reader

# What a program may read on our modules.
_OUR_ATTRIBUTES: Final = (
    *("eps", "normalized_shape", "elementwise_affine"),
    *("bias", "weight_offset", "rounding"),
)


class Swapped(LaunchOptions):
    """The first base of each such class."""

    # The arguments of `_class_for`.
    _rowfuse_recipe: ClassVar[tuple[type[nn.Module], Formula, frozenset[str]]]

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if "_rowfuse_recipe" not in vars(type(self)):
            return super().__reduce_ex__(protocol)
        # No module holds this class by name, so the pickle says how to make it.
        return _new_instance, self._rowfuse_recipe, *super().__reduce_ex__(2)[2:]

    def extra_repr(self) -> str:
        own = super().extra_repr()  # type: ignore[misc]
        return ", ".join(filter(None, (own, "rowfuse")))


class _TransformersRMSNorm(RMSNorm):
    """Makes a class a `torch.nn.RMSNorm`, and gives its `super()` calls what they had before."""

    __init__ = nn.Module.__init__
    extra_repr = nn.Module.extra_repr


def swapped_class(module: nn.Module, formula: Formula) -> type[nn.Module]:
    # An attribute whose absence the forward tests has to stay absent.
    read = dict(formula.conditions)
    taken = frozenset(name for name in _OUR_ATTRIBUTES if name in read or hasattr(module, name))
    return _class_for(type(module), formula, taken)


def _new_instance(original: type[nn.Module], formula: Formula, taken: frozenset[str]) -> nn.Module:
    return object.__new__(_class_for(original, formula, taken))


def _class_for(original: Any, formula: Formula, taken: frozenset[str]) -> type[nn.Module]:
    return _make_class(original, formula, taken, original.forward)


@cache
def _make_class(
    original: type[nn.Module], formula: Formula, taken: frozenset[str], _forward: Callable[..., Any]
) -> type[nn.Module]:
    """`_forward` is only part of the cache's key, for a class whose forward gets replaced."""
    attributes = _attributes(formula)
    # Code tests for PyTorch's classes to choose initial values and weight decay, so a norm must not
    # come to be one. Transformers never tests for `nn.RMSNorm`, and programs find its norms by it.
    is_transformers_rms_norm = (
        original.__module__.startswith("transformers.models.")
        and formula.weight == "weight"
        and not formula.centred
        and not issubclass(original, nn.RMSNorm | nn.LayerNorm)
    )
    bases: tuple[type, ...] = Swapped, original
    if is_transformers_rms_norm:
        bases += (_TransformersRMSNorm,)
        attributes["bias"] = None
    is_adjustable = taken.isdisjoint({"weight_offset", "rounding"})
    forward = make_forward(original, formula, is_adjustable)
    members = {name: each for name, each in attributes.items() if name not in taken} | {
        "forward": forward,
        "_rowfuse_operands": staticmethod(make_reader(original, formula, is_adjustable, forward)),
        "_rowfuse_recipe": (original, formula, taken),
        "__module__": __name__,
    }
    # Code also looks for "RMSNorm" in the name.
    kind = type(original.__name__, bases, members)
    (LayerNorm if formula.centred else RMSNorm).register(kind)
    return kind


def _attributes(formula: Formula) -> dict[str, object]:
    """Those of our modules, each standing for the class's own."""
    _, weight, _, eps, *_ = formula

    def get_eps(self: nn.Module) -> object:
        return getattr(self, eps) if isinstance(eps, str) else eps

    def set_eps(self: nn.Module, value: float) -> None:
        if not isinstance(eps, str):
            raise AttributeError(f"the code of {type(self).__name__} fixes its eps")
        setattr(self, eps, value)

    def get_shape(self: nn.Module) -> tuple[int, ...] | None:
        return tuple(getattr(self, weight).shape) if weight else formula.shape

    return {
        "eps": property(get_eps, set_eps),
        # The weight decides the shape, so a program that keeps the two in step has nothing to do.
        "normalized_shape": property(get_shape, lambda self, shape: None),
        "elementwise_affine": weight is not None,
        "weight_offset": formula.weight_offset,
        "rounding": formula.rounding,
    }
