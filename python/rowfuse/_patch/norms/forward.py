"""The forward of a swapped norm: the kernels where its formula was shown to hold, else its own."""

from collections.abc import Callable
from typing import Any, Final

from torch import Tensor, nn
from torch._C import _is_any_autocast_enabled

from ..._core.routing import SIMULATE, cannot_be_saved
from ..._core.sharding import has_kernels
from ..compiling import is_left_to_the_compiler
from ..kernels import run
from .formula import MISSING, Formula, Plan
from .recognising import input_name

_NUMBERS: Final = (float, int)


def make_forward(
    original: type[nn.Module], formula: Formula, is_adjustable: bool
) -> Callable[..., Any]:
    """Whatever can change after the patch is read at each call: eps, the weight and the dtypes."""
    centred, weight_name, bias_name, eps_source, offset, row, _, conditions, _ = formula
    plans, keyword, proven_forward = dict(formula.plans), input_name(original), original.forward
    eps_name = eps_source if isinstance(eps_source, str) else None
    rounding, row_dims = formula.rounding, len(row) if row else 1

    def forward(self: Any, x: Any = None, residual: Tensor | None = None, **named: Any) -> Any:
        if named or x is None:
            if x is not None or list(named) != [keyword]:
                raise TypeError(f"{original.__name__}.forward takes one tensor, `{keyword}`")
            x = named[keyword]
        weight: Any = getattr(self, weight_name) if weight_name else None
        bias = getattr(self, bias_name) if bias_name else None
        eps: Any = getattr(self, eps_name) if eps_name else eps_source
        invariant, margin = self.batch_invariant, self.sm_margin
        if is_adjustable and (self.rounding != rounding or self.weight_offset != offset):
            # As with our own modules, these two may be set. The class's code knows nothing of that.
            given = centred, x, x.shape[-row_dims:], weight, bias, eps, residual
            return run(*given, self.weight_offset, self.rounding, False, invariant, margin)

        if is_left_to_the_compiler("norms", self):
            return own_forward(original, self, x, residual)

        plan = None
        if (
            isinstance(x, Tensor)
            and (x.is_cuda or SIMULATE)
            and not cannot_be_saved(x)
            and (weight is not None or weight_name is None)
            and isinstance(eps, _NUMBERS)
            and original.forward is proven_forward
            and (not conditions or conditions_hold(self, conditions))
        ):
            weight_dtype = None if weight is None else weight.dtype
            plan = plans.get((x.dtype, weight_dtype, _is_any_autocast_enabled()))
        if plan is None:
            return own_forward(original, self, x, residual)
        if not _is_covered(formula, plan, x, weight, bias, residual):
            return own_forward(original, self, x, residual)
        return _follow(formula, plan, x, weight, bias, eps, residual, invariant, margin)

    return forward


def conditions_hold(module: nn.Module, conditions: tuple[tuple[str, object], ...]) -> bool:
    for name, value in conditions:
        now = getattr(module, name, MISSING)
        # A tensor's `!=` would not give a bool.
        if now is not value and (isinstance(now, Tensor) or now != value):
            return False
    return True


def _is_covered(
    formula: Formula,
    plan: Plan,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
) -> bool:
    """Whether the kernels take these tensors, and they are like those of the probes."""
    if not has_kernels(x, weight, bias) or x.dim() == 0:
        return False
    row = formula.shape or x.shape[-1:]
    if x.shape[-len(row) :] != row or (weight is not None and weight.shape != row):
        return False
    if formula.bias and (
        bias is None or weight is None or bias.shape != row or bias.dtype is not weight.dtype
    ):
        return False
    if residual is not None:
        return plan in ("single", "llama")
    # The kernels write each row in one piece.
    return not formula.keeps_layout or x.is_contiguous() or (len(row) == 1 and x.stride(-1) == 1)


def _follow(
    formula: Formula,
    plan: Plan,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None,
    batch_invariant: bool,
    sm_margin: int,
) -> Any:
    order = None
    if formula.keeps_layout and residual is None and not x.is_contiguous():
        order = memory_order(x)
        x = x if order is None else x.permute(order)
    is_apart, offset = plan == "apart", formula.weight_offset
    y: Any = run(
        formula.centred,
        x.float() if plan == "widened" else x,
        formula.shape or x.shape[-1:],
        None if is_apart else weight,
        None if is_apart else bias,
        eps,
        residual,
        offset,
        "llama" if plan == "llama" else "single",
        False,
        batch_invariant,
        sm_margin,
    )
    if is_apart and weight is not None:
        y = y * (weight + offset if offset else weight)
        y = y if bias is None else y + bias
    return y if order is None else y.permute([order.index(dim) for dim in range(len(order))])


def own_forward(original: type[nn.Module], module: Any, x: Tensor, residual: Tensor | None) -> Any:
    if residual is None:
        return original.forward(module, x)
    total = x + residual
    return original.forward(module, total).to(x.dtype), total


def memory_order(x: Tensor) -> list[int] | None:
    """The dimensions from the widest stride to the last dimension, or None if they are in order.

    A model may `view` the result in a way that only the input's layout allows.
    """
    order: list[int] = []
    # Compiled code cannot call `sorted` on symbolic strides.
    for dim in range(x.dim() - 1):
        order.insert(len([each for each in order if x.stride(each) >= x.stride(dim)]), dim)
    return None if order == list(range(len(order))) else [*order, len(order)]
