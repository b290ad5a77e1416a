"""The class of a model with a fused head: a subclass of its own, that passes for it."""

import inspect
from functools import cache, wraps
from typing import Any, Final

from torch import nn

from ..classes import look_alike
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

    return look_alike(original, {"forward": forward}, RECIPE, (original, path), _new_instance)


def _new_instance(original: Any, path: str) -> nn.Module:
    return object.__new__(fused_class(original, path))
