"""The class of a model with a fused head: a subclass of its own, that passes for it."""

import inspect
from functools import cache, wraps
from typing import Any, Final, SupportsIndex

from torch import nn

from .forward import fused_forward

# On each such class: the arguments of `fused_class`.
RECIPE: Final = "_rowfuse_fused_head"


@cache
def fused_class(original: Any, path: str) -> type[nn.Module]:
    _, *positional = (
        name
        for name, each in inspect.signature(original.forward).parameters.items()
        if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    )
    position = positional.index("labels") if "labels" in positional else None

    # `Trainer` and `generate` read the signature.
    @wraps(original.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        is_positional = position is not None and position < len(args)
        labels = args[position or 0] if is_positional else kwargs.get("labels")
        # Accelerate's wrapper for mixed precision keeps this function after `unpatch`.
        if labels is None or not hasattr(type(self), RECIPE):
            return original.forward(self, *args, **kwargs)
        return fused_forward(original.forward, self, path, args, kwargs)

    def reduce(self: nn.Module, protocol: SupportsIndex) -> Any:
        if RECIPE not in vars(type(self)):
            return original.__reduce_ex__(self, protocol)
        return _new_instance, (original, path), *original.__reduce_ex__(self, 2)[2:]

    # Transformers saves a class's name, and finds its source and its settings by name and module.
    names = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    members = {"forward": forward, "__reduce_ex__": reduce, RECIPE: (original, path)}
    return type(original.__name__, (original,), names | members)


def _new_instance(original: Any, path: str) -> nn.Module:
    return object.__new__(fused_class(original, path))
