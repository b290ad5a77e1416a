"""Linears, and PEFT's layers around them, as the projections that they compute at this call."""

from collections.abc import Callable
from typing import Any, Final

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._core.sites import site_of
from .._fp8_linear import Fp8Linear
from .._ops.head import product_dtype
from .._ops.linears import Adapter, Projection

_DROPOUTS: Final = nn.Identity, nn.Dropout
# Why a call of a module would do more than run its forward.
Obstacle = Callable[[nn.Module], str]


def _is(module: object, home: str, name: str) -> bool:
    kind: Any = type(module)
    is_named = kind.__name__ == name and kind.__module__ == home
    return is_named and getattr(kind.forward, "__globals__", {}).get("__name__") == home


def is_lora(module: object) -> bool:
    """The quantised layers are other classes, which run themselves."""
    return _is(module, "peft.tuners.lora.layer", "Linear")


def is_plain(module: object) -> bool:
    return type(module) in (nn.Linear, Fp8Linear)


def projection(module: Any, obstacle: Obstacle) -> Projection | None:
    """What its forward computes, if that is only a linear and its adapters."""
    if is_plain(module):
        held: Any = module._parameters
        is_whole = "weight" in held and "bias" in held
        site = site_of(module) if type(module) is Fp8Linear else None
        return Projection(held["weight"], held["bias"], fp8=site) if is_whole else None
    if is_lora(module):
        return _with_adapters(module, obstacle)
    if not _is(module, "peft.utils.other", "ModulesToSaveWrapper"):
        return None
    active = module.active_adapters
    is_off = module.disable_adapters or not active or not {*active} <= module._adapters
    inner = module.original_module if is_off else module.modules_to_save[active[0]]
    return None if obstacle(inner) else projection(inner, obstacle)


def _with_adapters(layer: Any, obstacle: Obstacle) -> Projection | None:
    children, adapters = layer._modules, []
    is_merged, is_disabled, base = layer.merged, layer.disable_adapters, children["base_layer"]
    # A layer that is merged and disabled unmerges itself when it is called.
    if (is_merged and is_disabled) or not is_plain(base) or obstacle(base):
        return None
    for name in () if is_merged or is_disabled else layer.active_adapters:
        if (a := children["lora_A"]._modules.get(name)) is None:
            continue
        b, dropout = children["lora_B"]._modules[name], children["lora_dropout"]._modules[name]
        # A variant, such as DoRA, has a formula of its own.
        if name in layer.lora_variant or obstacle(a) or obstacle(b) or obstacle(dropout):
            return None
        if (type(a), type(b)) != (nn.Linear, nn.Linear) or type(dropout) not in _DROPOUTS:
            return None
        share = dropout.p if type(dropout) is nn.Dropout and dropout.training else 0.0
        scale, of_a, of_b = layer.scaling[name], a._parameters, b._parameters
        if type(scale) not in (float, int) or share >= 1 or of_a.get("bias", a) is not None:
            return None
        if "weight" not in of_a or "weight" not in of_b or "bias" not in of_b:
            return None
        adapters.append(Adapter(of_a["weight"], of_b["weight"], of_b["bias"], scale, share))
    plain = projection(base, obstacle)
    return plain and Projection(plain[0], plain[1], adapters, fp8=plain.fp8)


def low_rank(input: Tensor, bias: Any, adapters: list[Adapter]) -> tuple[Any, Any]:
    """A head's adapters as `checked_head` takes them, and its bias with theirs."""
    dtype, products = product_dtype(input), []
    for a, _, own_bias, scale, dropout in adapters:
        products.append(F.linear(F.dropout(input, dropout).to(dtype), a.to(dtype)) * scale)
        if own_bias is not None:
            bias = (scale * own_bias + (0 if bias is None else bias)).to(dtype)
    return (torch.cat(products, -1), torch.cat([each.b.to(dtype) for each in adapters], 1)), bias
