"""PEFT's LoRA layers and saved modules, as the projections that they compute at this call."""

from collections.abc import Callable
from typing import Any

from torch import nn

from .._ops.linears import Adapter, Projection

# What calling a module computes, and why it would do more than run its forward.
Reader = Callable[[nn.Module], Projection | None]
Obstacle = Callable[[nn.Module], str]


def _is(module: object, home: str, name: str) -> bool:
    kind: Any = type(module)
    is_named = kind.__name__ == name and kind.__module__ == home
    return is_named and getattr(kind.forward, "__globals__", {}).get("__name__") == home


def is_lora(module: object) -> bool:
    """The quantised layers are other classes, which run themselves."""
    return _is(module, "peft.tuners.lora.layer", "Linear")


def projection(module: Any, read: Reader, obstacle: Obstacle) -> Projection | None:
    """None if it is another kind of module, or must run itself."""
    if is_lora(module):
        return _with_adapters(module, read, obstacle)
    if not _is(module, "peft.utils.other", "ModulesToSaveWrapper"):
        return None
    active = module.active_adapters
    if module.disable_adapters or not active or any(it not in module._adapters for it in active):
        return read(module.original_module)
    return read(module.modules_to_save[active[0]])


def _with_adapters(layer: Any, read: Reader, obstacle: Obstacle) -> Projection | None:
    children = layer._modules
    base, is_merged = read(children["base_layer"]), layer.merged
    # A layer that is merged and disabled unmerges itself when it is called.
    if base is None or base.adapters or (is_merged and layer.disable_adapters):
        return None
    if is_merged or layer.disable_adapters:
        return base
    adapters = []
    for name in layer.active_adapters:
        if name not in children["lora_A"]._modules:
            continue
        a, b = (read(children[each]._modules[name]) for each in ("lora_A", "lora_B"))
        dropout, scale = children["lora_dropout"]._modules[name], layer.scaling[name]
        # A variant, such as DoRA, has a formula of its own.
        if name in layer.lora_variant or a is None or b is None or a.bias is not None:
            return None
        if type(dropout) not in (nn.Identity, nn.Dropout) or obstacle(dropout):
            return None
        share = dropout.p if type(dropout) is nn.Dropout and dropout.training else 0.0
        if not isinstance(scale, float | int) or share >= 1:
            return None
        adapters.append(Adapter(a.weight, b.weight, b.bias, scale, share))
    return Projection(base.weight, base.bias, adapters)
