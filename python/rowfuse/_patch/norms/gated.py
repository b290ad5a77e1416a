"""The class of a swapped gated norm: the kernel where its formula was shown to hold."""

import inspect
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, Final

from torch import Tensor, nn
from torch._C import _is_any_autocast_enabled

from ..._core.routing import cannot_be_saved
from ..._core.sharding import has_kernels
from ..._ops.norm import rms_norm
from .. import classes
from ..compiling import is_left_to_the_compiler
from .forward import conditions_hold, memory_order
from .gated_probe import GatedFormula

# On each such class: the class that it stands for, and its formula.
RECIPE: Final = "_rowfuse_gated_norm"


def gated_class(original: Any, formula: GatedFormula) -> type[nn.Module]:
    return _make_class(original, formula, original.forward)


@cache
def _make_class(
    original: Any, formula: GatedFormula, proven: Callable[..., Any]
) -> type[nn.Module]:
    weight_name, eps_source, offset, gate_first, groups, width, conditions, _ = formula
    plans = dict(formula.plans)
    _, input_name, gate_name = inspect.signature(proven).parameters

    @wraps(proven)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        x: Any = args[0] if args else kwargs.get(input_name)
        gate: Any = args[1] if len(args) > 1 else kwargs.get(gate_name)
        weight = getattr(self, weight_name)
        eps = getattr(self, eps_source) if isinstance(eps_source, str) else eps_source
        rounding = None
        if (
            len(args) + len(kwargs) == 2
            and _are_covered(x, gate, weight, width)
            and not cannot_be_saved(x)
            and isinstance(eps, float | int)
            and original.forward is proven
            and conditions_hold(self, conditions)
            and not is_left_to_the_compiler("norms", self)
        ):
            rounding = plans.get((x.dtype, gate.dtype, weight.dtype, _is_any_autocast_enabled()))
        if rounding is None:
            return original.forward(self, *args, **kwargs)
        return rms_norm(
            x,
            weight.shape,
            weight,
            eps,
            weight_offset=offset,
            rounding=rounding,
            gate=gate.to(x.dtype),
            gate_first=gate_first,
            groups=groups,
            batch_invariant=self.batch_invariant,
            sm_margin=self.sm_margin,
        )

    members = {"forward": forward, **classes.LAUNCH_OPTIONS}
    return classes.look_alike(original, members, RECIPE, (original, formula), _new_instance)


def _are_covered(x: Any, gate: Any, weight: Any, width: int | None) -> bool:
    """Whether the kernel takes these tensors, and they are like those of the probes."""
    if not (isinstance(x, Tensor) and isinstance(gate, Tensor) and isinstance(weight, Tensor)):
        return False
    if not has_kernels(x, gate, weight) or x.dim() == 0 or gate.shape != x.shape:
        return False
    if weight.shape != x.shape[-1:] or (width is not None and x.size(-1) != width):
        return False
    # The class's result would lie in memory as its input does, and ours is contiguous.
    return x.is_contiguous() or (x.stride(-1) == 1 and memory_order(x) is None)


def _new_instance(original: Any, formula: GatedFormula) -> nn.Module:
    return object.__new__(gated_class(original, formula))
