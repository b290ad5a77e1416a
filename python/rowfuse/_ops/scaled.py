"""Products in FP8, and the casts that make their factors.

A product's left factor has a scale for each 128 values of a row, and its right one for each
128 x 128. Nothing is cast ahead of a call or kept after it, so no weight is ever stale.
"""

from collections.abc import Sequence
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor

from .._core.cards import HALVES, PACKET, has_products, in_packets
from .._core.launch import kernel, launch_options
from .fp8 import FP8_BLOCK as BLOCK
from .glu import GluSettings, activation_fields

# What FP8 saves on this many multiplications is what a cast takes for a byte.
WORK_PER_BYTE = 80
# And on this many, what the casts' launches take.
LEAST_WORK = 1 << 32
# With `batch_invariant`, a call is judged as if it had so many, since the choice changes its bits.
USUAL_TOKENS: Final = 8192
NO_FP8: Final = "FP8 needs a Hopper GPU"

# The values and the scales, or two Nones.
Factor = Sequence[Any]
ABSENT: Final[Factor] = None, None
# For a matrix and for its transpose: "rows" for a left factor, "blocks" for a right one, or None.
Scalings = tuple[Any, Any]
# The attribute of a gate's gradient that has the casts of it and of up's.
_CASTS: Final = "_rowfuse_casts"


class _Cast(NamedTuple):
    options: Any
    scalings: Scalings
    is_joined_down: bool
    gate: GluSettings | None
    is_tuned: bool = False


def _cast_fields(it: _Cast) -> dict[str, Any]:
    straight, transposed = (each or "rows" for each in it.scalings)
    fields = {"scaling": straight, "transposed_scaling": transposed} | launch_options(it.options)
    return (
        fields
        | {"joined_down": it.is_joined_down}
        | (activation_fields(it.gate) if it.gate else {})
    )


_CAST: Final = kernel(
    "CastFp8", "x second_x third_x up -> y scales transposed transposed_scales", _cast_fields
)
_UNGATE: Final = kernel(
    "GluBackwardFp8",
    "gate up dy -> dgate dup both both_scales transposed transposed_scales product product_scales",
    lambda it: activation_fields(it.gate, is_backward=True) | launch_options(it.options),
)
_PRODUCT: Final = kernel(
    "LinearFp8",
    "x x_scales weight weight_scales low_x low_weight bias -> y second_y third_y",
    lambda key: {"joined_down": key[1]} | launch_options(key[0]),
)


def obstacle(
    like: Tensor, dtype: torch.dtype, sizes: tuple[int, int, int], experts: int = 0
) -> str:
    """Why a linear of these rows, outputs and inputs, or so many experts, had better stay as is."""
    rows, outputs, inputs = sizes
    if not has_products(like):
        return NO_FP8
    if dtype not in HALVES:
        return "FP8 needs bf16 or f16, or autocast"
    if outputs % PACKET or inputs % PACKET:
        return "its sizes are not multiples of 8"
    # A linear's input and weight are cast in each direction, and its gradient both ways at once.
    # The experts cast their rows for each product.
    moved = 6 * outputs * inputs + (2 if experts else 1) * rows * (6 * inputs + 4 * outputs)
    saved = (experts or 1) * (rows * outputs * inputs - WORK_PER_BYTE * moved)
    return "" if saved > LEAST_WORK else "it is too small to gain from FP8"


def _padded(size: int, unit: int) -> int:
    return (size + unit - 1) // unit * unit


def new_factor(like: Tensor, rows: int, columns: int, scaling: str | None) -> Factor:
    if not scaling:
        return ABSENT
    lines = _padded(rows, BLOCK) if scaling == "rows" else _padded(rows, 4 * BLOCK) // BLOCK
    return (
        like.new_empty(rows, _padded(columns, 16), dtype=torch.float8_e4m3fn),
        like.new_empty((columns + BLOCK - 1) // BLOCK, lines, dtype=torch.float32),
    )


def _new_factors(like: Tensor, rows: int, columns: int, scalings: Scalings) -> list[Factor]:
    straight, transposed = scalings
    return [new_factor(like, rows, columns, straight), new_factor(like, columns, rows, transposed)]


def cast(
    options: Any, parts: Sequence[Tensor], scalings: Scalings, down: bool = False
) -> list[Factor]:
    """The factors of up to three matrices, side by side or `down`, and of their transpose."""
    first, *others = map(in_packets, parts)
    rows, columns = first.shape[:-1].numel(), first.size(-1)
    for each in others:
        rows, columns = (rows + len(each), columns) if down else (rows, columns + each.size(-1))
    factors = _new_factors(first, rows, columns, scalings)
    absent = [None] * (3 - len(others))
    _CAST(_Cast(options, scalings, down, None), first, *others, *absent, *factors[0], *factors[1])
    return factors


def gated(gate: GluSettings, sides: Sequence[Tensor], scalings: Scalings) -> list[Factor]:
    """The same of the gated product of two matrices, which is never stored."""
    first, up = map(in_packets, sides)
    factors = _new_factors(first, len(first), first.size(1), scalings)
    _CAST(_Cast(gate, scalings, False, gate), first, None, None, up, *factors[0], *factors[1])
    return factors


def ungated(
    gate: GluSettings, sides: Any, dy: Tensor, dsides: Any, scalings: Scalings, wants_product: bool
) -> tuple[list[Factor], Factor]:
    """Fills `dsides`. Gives their factors, and that of the gated product's transpose."""
    rows, columns = dy.shape
    factors = _new_factors(dy, rows, 2 * columns, scalings)
    product = new_factor(dy, columns, rows, "blocks" if wants_product else None)
    outputs = *dsides, *factors[0], *factors[1], *product
    _UNGATE(_Cast(gate, scalings, False, gate), *map(in_packets, sides), dy, *outputs)
    return factors, product


def hand_on(gradients: Sequence[Tensor], factors: list[Factor]) -> None:
    """Leaves the factors of some gradients, side by side, for the node that gets those."""
    setattr(gradients[0], _CASTS, (gradients[1:], [each._version for each in gradients], factors))


def of_gradients(options: Any, gradients: Sequence[Tensor], scalings: Scalings) -> list[Factor]:
    """Those that were handed on, unless autograd or a hook has changed a gradient on the way."""
    others, versions, factors = vars(gradients[0]).pop(_CASTS, ((), (), ()))
    is_same = [*map(id, others)] == [*map(id, gradients[1:])]
    is_same = is_same and versions == [each._version for each in gradients]
    if is_same and all(factors[way][0] is not None for way in (0, 1) if scalings[way]):
        return list(factors)
    return cast(options, gradients, scalings)


def forward(
    options: Any, x: Factor, ys: Any, weights: Any, bias: Any, low_rank: Any = ABSENT
) -> None:
    """Gives each of `ys` the product with its weight. The bias and the adapter are of them all."""
    weight = cast(options, weights, ("blocks", None), down=True)[0]
    _PRODUCT((options, False), *x, *weight, *low_rank, bias, *ys)


def input_gradient(options: Any, dy: Factor, weights: Any, low_rank: Any = ABSENT) -> Tensor:
    """`dy @ cat(weights) + low_rank[0] @ low_rank[1]`."""
    weight, (low_dy, low_weight) = cast(options, weights, (None, "blocks"), down=True)[1], low_rank
    dx: Tensor = weights[0].new_empty(len(dy[0]), weights[0].size(1))
    low_weight = None if low_weight is None else low_weight.t().contiguous()
    _PRODUCT((options, False), *dy, *weight, low_dy, low_weight, None, dx)
    return dx


def weight_gradients(options: Any, dy: Factor, x: Factor, rows: Any, dtype: Any) -> list[Tensor]:
    """From the factors of the two transposes, in parts of so many rows."""
    found = [x[0].new_empty(each, len(x[0]), dtype=dtype) for each in rows]
    _PRODUCT((options, True), *dy, *x, None, None, None, *found)
    return found


def values_of(factor: Factor, columns: int, dtype: torch.dtype) -> Tensor:
    """What a right factor stands for, in PyTorch's own operators."""
    values, scales = factor
    scales = scales.t().repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
    matrix: Tensor = values[:, :columns].float() * scales[: len(values), :columns]
    return matrix.to(dtype)
