"""A norm that shares the autograd node of the linears after it, which need not keep its result.

Such a node takes a recipe, then `x`, the residual and the norm's weight and bias, then its own
parameters. Without a norm, the last three of those four are None.
"""

from collections.abc import Sequence
from typing import Any, Final, NamedTuple

from torch import Tensor

from ..._ops.norm import NormSettings
from ..kernels import norm_gradients, record, run

INPUTS: Final = 4
SAVED: Final = 5


class Normed(NamedTuple):
    """A norm whose kernel has run, and whose outputs have no history yet."""

    inputs: tuple[Tensor, Tensor | None, Tensor, Tensor | None]
    outputs: tuple[Tensor, Tensor, Tensor | None, Any]
    fields: NormSettings

    def recorded(self) -> tuple[Tensor, Tensor]:
        """The result and the sum, from a node of their own."""
        (x, residual, weight, bias), (y, total, mean, rstd), fields = self
        if rstd is None:
            return y, total
        if residual is None and not x.requires_grad:
            alone: Any = record(x, weight, bias, None, (y, None, mean, rstd), fields)
            return alone[0], x
        # Even with no add, the residual goes on as an output, so that the kernel adds its gradient.
        both: Any = record(x, weight, bias, residual, self.outputs, fields)
        return both[0], both[1]


def begin(ctx: Any, normed: Normed | None, x: Tensor) -> tuple[Tensor, Sequence[Any]]:
    """The input of the linears, and what to save so that `restore` can give it again."""
    ctx.set_materialize_grads(False)
    ctx.shape = x.shape
    if normed is None:
        ctx.norm = None
        return x, (x, None, None, None, None)
    (_, _, weight, bias), (y, total, mean, rstd), ctx.norm = normed
    return y, (total, weight, bias, mean, rstd)


def restore(ctx: Any, saved: Sequence[Any]) -> Any:
    x, weight, bias = saved[:3]
    if ctx.norm is None:
        return x
    centred, _, eps, offset, is_llama, invariant, margin = ctx.norm
    given = centred, x, weight.shape, weight, bias, eps, None, offset
    return run(*given, "llama" if is_llama else "single", False, invariant, margin)


def split(needed: Sequence[bool]) -> tuple[Sequence[bool], Sequence[bool]]:
    """The flags of the first four tensors, and of the parameters.

    The input of the linears needs a gradient if any of the first does.
    """
    return needed[1 : 1 + INPUTS], needed[1 + INPUTS :]


def gradients(
    ctx: Any, saved: Any, needed: Sequence[bool], dy: Tensor | None, dsum: Tensor | None
) -> tuple[Tensor | None, ...]:
    """Of the node's first four tensors. `dy` is that of the linears' input."""
    if ctx.norm is None:
        return dy, None, None, None
    _, residual_needed, weight_needed, bias_needed = needed
    dx, dweight, dbias = dsum, None, None
    if dy is not None and any(needed):
        given = ctx.norm, saved[:SAVED], dy, dsum, weight_needed, bias_needed
        dx, dweight, dbias = norm_gradients(*given)
    return dx, dx if residual_needed else None, dweight, dbias


def total_of(one: Tensor | None, other: Tensor | None) -> Tensor | None:
    """None stands for a gradient of zeros."""
    return other if one is None else one if other is None else one + other
