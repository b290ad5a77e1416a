"""A norm as the operands of a kernel, for a block that does the norm's work with other work."""

from collections.abc import Callable
from typing import Any, Final

import torch
from torch import Tensor, nn
from torch._C import _is_any_autocast_enabled

from ..._modules import LayerNorm, RMSNorm
from ..._ops.norm import NormSettings
from ..plain import is_plain
from .formula import Formula
from .forward import conditions_hold

# The weight, the bias and the settings.
Operands = tuple[Tensor, Tensor | None, NormSettings]
Reader = Callable[[Any, torch.dtype], Operands | None]

_OUR_FORWARDS: Final = (RMSNorm.forward, LayerNorm.forward)


def is_ours(module: nn.Module) -> bool:
    return hasattr(type(module), "_rowfuse_operands") or type(module).forward in _OUR_FORWARDS


def operands(norm: Any, dtype: torch.dtype) -> Operands | None:
    """None unless calling `norm` on a tensor of `dtype` is one kernel over the last dimension."""
    kind = type(norm)
    if kind.forward in _OUR_FORWARDS:
        return _of_our_module(norm, dtype) if is_plain(norm) else None
    read = getattr(kind, "_rowfuse_operands", None)
    return read(norm, dtype) if read is not None and is_plain(norm) else None


def _of_our_module(norm: Any, dtype: torch.dtype) -> Operands | None:
    weight, eps = norm._parameters.get("weight"), norm.eps
    if weight is None or weight.dim() != 1 or tuple(norm.normalized_shape) != weight.shape:
        return None
    if _is_any_autocast_enabled() and dtype is not torch.float32:
        return None
    if not isinstance(eps, float) or norm.rounding not in ("single", "llama"):
        return None
    centred, is_llama = type(norm).forward is LayerNorm.forward, norm.rounding == "llama"
    fields = NormSettings(
        centred, 1, eps, norm.weight_offset, is_llama, norm.batch_invariant, norm.sm_margin
    )
    return weight, norm.bias, fields


def make_reader(
    original: type[nn.Module], formula: Formula, is_adjustable: bool, forward: object
) -> Reader:
    """`operands` for a swapped class. It tests what that class's `forward` tests."""
    centred, weight_name, bias_name, eps_source, offset, row, _, conditions, _ = formula
    plans, rounding, proven_forward = dict(formula.plans), formula.rounding, original.forward

    def read(norm: Any, dtype: torch.dtype) -> Operands | None:
        weight, bias = norm._parameters.get(weight_name), norm._parameters.get(bias_name)
        eps = getattr(norm, eps_source) if isinstance(eps_source, str) else eps_source
        if (
            weight is None
            or weight.dim() != 1
            or (row is not None and weight.shape != row)
            or (bias_name is not None and (bias is None or bias.dtype is not weight.dtype))
            or not isinstance(eps, float)
            or type(norm).forward is not forward
            or original.forward is not proven_forward
            or (is_adjustable and (norm.rounding != rounding or norm.weight_offset != offset))
            or (conditions and not conditions_hold(norm, conditions))
        ):
            return None
        plan = plans.get((dtype, weight.dtype, _is_any_autocast_enabled()))
        if plan != "llama" and plan != "single":
            return None
        fields = NormSettings(
            centred, 1, eps, offset, plan == "llama", norm.batch_invariant, norm.sm_margin
        )
        return weight, bias, fields

    return read
