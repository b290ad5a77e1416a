"""The forward of a swapped norm: the kernels where its formula was shown to hold, else its own."""

from contextlib import suppress
from functools import wraps
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor, nn
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling

from ..._core.interception import NO_KERNELS, REPLACED, is_pytorch_intact
from ..._core.observing import Global, conditions_hold, globals_hold, globals_of
from ..._core.routing import cannot_be_saved, needs_gradient
from ..._core.sharding import has_kernels
from ..._core.sites import SITE, Site, Unproven
from ..._core.tensors import is_in_rows, memory_order
from ..._modules import LayerNorm, RMSNorm
from ..._native import usual_operands
from ..._ops import norm as kernel
from ..._ops.norm import NormSettings
from .formula import Plan
from .probe import argument_names

# On a swapped class: the class that was probed, its forward then, and the globals which that read.
_PROOF: Final = "_rowfuse_proof"
OUR_FORWARDS: Final = RMSNorm.forward, LayerNorm.forward


class Operands(NamedTuple):
    """A call of a norm, as one of the kernel's."""

    weight: Tensor | None
    bias: Tensor | None
    settings: NormSettings
    plan: Plan
    # The class may keep a copy of its input, so that a program may then overwrite it.
    copies_input: bool

    def result_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if self.plan == "apart" and self.weight is not None:
            return torch.promote_types(dtype, self.weight.dtype)
        return torch.float32 if self.plan == "widened" else dtype

    def is_one_call(self, is_narrowed: bool = False) -> bool:
        return self.plan != "apart" and (is_narrowed or self.plan != "widened")

    def fits(self, x: Tensor, residual: Tensor | None = None) -> bool:
        """Whether the kernel takes them by their last dimension, and lays out the result alike."""
        if not has_kernels(x, residual, self.weight, self.bias):
            return False
        is_laid_out = is_in_rows(x) and (residual is None or is_in_rows(residual))
        is_refused = x.is_inference() and cannot_be_saved(x)
        return is_laid_out and self.settings.row_dims == 1 and not is_refused


def operands(norm: Any, x: Tensor, dtype: torch.dtype, gate: Any = None) -> Operands | str:
    """For an input that has `dtype` and the shape of `x`. A string is why there are none.

    Whatever can change after the patch is read at each call.
    """
    usual: Operands | None = None if is_dynamo_compiling() else usual_operands(norm, x, dtype)
    if usual:
        return usual
    if x.is_nested:
        return NO_KERNELS
    if (site := norm.__dict__.get(SITE)) is None or site.formula is None:
        return _of_our_module(norm, x, dtype)
    centred, weight_name, bias_name, eps, offset, _, _, row, _, conditions, plans = site.formula
    weight, bias = (
        weight_name and getattr(norm, weight_name),
        bias_name and getattr(norm, bias_name),
    )
    eps = getattr(norm, eps) if type(eps) is str else eps
    original, proven, read = getattr(norm, _PROOF)
    if (
        not (original.forward is proven and globals_hold(read))
        or (conditions and not conditions_hold(norm, conditions))
        or type(eps) not in (float, int)
        or (weight is None) != (weight_name is None)
        or (
            bias_name and (bias is None or (bias.dtype, bias.shape) != (weight.dtype, weight.shape))
        )
    ):
        return "its code or a setting has changed"
    shape = row or x.shape[-1:]
    is_like = shape and (not row or x.shape[-len(row) :] == row)
    if not is_like or (weight is not None and weight.shape != shape):
        return "its input has another shape than the probes had"
    case = dtype, None if weight is None else weight.dtype, gate, _is_any_autocast_enabled()
    if (plan := plans.get(case)) is None:
        return "in these dtypes it rounds as no kernel does"
    options = plan == "llama" or plan == "apart", site.batch_invariant, site.sm_margin
    settings = NormSettings(centred, len(shape), eps, offset, *options)
    return _in_kernel_types(Operands(weight, bias, settings, plan, True), dtype)


def _in_kernel_types(found: Operands, dtype: torch.dtype) -> Operands:
    weight, bias, _, plan, _ = found
    taken = torch.float32, torch.float32 if plan == "widened" else dtype
    if weight is None or plan == "apart" or weight.dtype in taken:
        return found
    return found._replace(weight=weight.float(), bias=None if bias is None else bias.float())


def _of_our_module(norm: Any, x: Tensor, dtype: torch.dtype) -> Operands | str:
    eps, shape = kernel.F32_EPS if norm.eps is None else norm.eps, tuple(norm.normalized_shape)
    if x.shape[-1:] != shape or type(eps) is not float or norm.rounding not in ("single", "llama"):
        return "it is not a plain norm of the last dimension"
    centred, is_llama = isinstance(norm, LayerNorm), norm.rounding == "llama"
    options = norm.weight_offset, is_llama, norm.batch_invariant, norm.sm_margin
    is_widened = dtype is not torch.float32 and kernel.is_widened_by_autocast(centred, x)
    plan: Plan = "widened" if is_widened else "llama" if is_llama else "single"
    found = Operands(norm.weight, norm.bias, NormSettings(centred, 1, eps, *options), plan, False)
    if found.bias is not None and found.bias.dtype is not getattr(found.weight, "dtype", None):
        return "its weight and bias differ in dtype"
    return _in_kernel_types(found, dtype)


def keeps_layout(norm: nn.Module) -> bool:
    formula = getattr(norm.__dict__.get(SITE), "formula", None)
    return formula is not None and formula.keeps_layout


def note(norm: nn.Module, reason: str = "") -> None:
    if (site := norm.__dict__.get(SITE)) is not None:
        site.note("norms", reason)


def _why_not(x: Any, options: Any) -> str:
    """`options` has the launch options, which only our operators can honour."""
    if is_dynamo_compiling() and not (options.batch_invariant or options.sm_margin):
        return "the compiler fuses it"
    if not isinstance(x, Tensor) or not has_kernels(x) or cannot_be_saved(x):
        return NO_KERNELS
    return "" if is_pytorch_intact() else REPLACED


def is_left_to_pytorch(norm: Any, x: Any) -> bool:
    """For a norm that was one of PyTorch's, and whose further settings may since have been used."""
    has_bias = isinstance(norm, RMSNorm) and norm.bias is not None
    is_extended = has_bias or norm.weight_offset or norm.rounding != "single"
    note(norm, reason := "" if is_extended else _why_not(x, norm))
    return bool(reason)


def members(original: Any) -> dict[str, object]:
    proven, names, read = original.forward, argument_names(original), list[Global]()
    with suppress(Unproven):
        read = globals_of(proven, original)

    @wraps(proven)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        site: Site | None = self.__dict__.get(SITE)
        if site is not None:
            tensors = [*args, *map(kwargs.get, names[len(args) :])] if kwargs else args
            is_whole = len(tensors) == len(names) == len(args) + len(kwargs)
            result = _by_kernel(self, site, *tensors) if is_whole else "an argument is left out"
            if not isinstance(result, str):
                site.note("norms")
                return result
            site.note("norms", result)
        return own_forward(original, self, *args, **kwargs)

    setattr(forward, _PROOF, True)
    return {"forward": forward, _PROOF: (original, proven, read)}


def own_forward(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    return original.forward(*args, **kwargs)


def _by_kernel(norm: nn.Module, site: Site, x: Any, *gates: Any) -> Tensor | str:
    if reason := _why_not(x, site):
        return reason
    if not all(isinstance(it, Tensor) and it.shape == x.shape and is_in_rows(it) for it in gates):
        return "it has no gate like its input"
    found = operands(norm, x, x.dtype, *(each.dtype for each in gates))
    if isinstance(found, str):
        return found
    weight, bias, settings, *_ = found
    if not has_kernels(x, weight, bias, *gates):
        return NO_KERNELS
    # A model may `view` the result in a way that only the input's layout allows.
    order = None
    if site.formula.keeps_layout and not x.is_contiguous():
        order = memory_order(x)
        if settings.row_dims > 1 or x.stride(-1) != 1 or (gates and order):
            return "its input lies in memory in another order"
    x = kept(x if order is None else x.permute(order), weight, bias, *gates)
    if gates:
        gate, formula = kept(gates[0].to(x.dtype), x, weight), site.formula
        gating = formula.gate == "first", formula.groups
        return kernel.gated_norm(settings, x, gate, weight, *gating, x.dtype)
    y: Tensor = follow(found, x)[0]
    return y if order is None else y.permute([order.index(dim) for dim in range(len(order))])


def kept(x: Tensor, *others: Tensor | None) -> Tensor:
    """What the backward may read, though the caller can still write to `x`."""
    return x.clone() if needs_gradient(x, *others) and not torch.compiler.is_compiling() else x


def follow(found: Operands, x: Tensor, residual: Tensor | None = None) -> Any:
    """The norm, and the sum."""
    weight, bias, settings, plan, _ = found
    if plan != "apart":
        return kernel.apply(settings, x.float() if plan == "widened" else x, weight, bias, residual)
    offset = settings.weight_offset
    y, total = kernel.apply(settings._replace(llama_rounding=False), x, None, None, residual)
    if weight is not None:
        y = y * (weight + offset if offset else weight)
    return y if bias is None else y + bias, total
