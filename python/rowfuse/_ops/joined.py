"""The products of linears that share an input, each kind as one launch of our own product.

A low-rank pair, such as LoRA's, is one more step of that product. An operand is a matrix, or a
contiguous tensor whose last dimension makes its rows.
"""

from collections.abc import Sequence
from typing import Any, Final

import torch
from torch import Tensor

from .._core.cards import has_products, in_packets
from .._core.launch import kernel, launch_options
from .._native import joined_work
from .glu import GluSettings, activation_fields
from .linear import LinearSettings, kernel_fields

# Two tensors whose product is added to the sums, or two Nones.
LowRank = tuple[Any, Any]

NO_LOW_RANK: Final[LowRank] = None, None
# With fewer multiplications than this, the tiles fill no GPU, and cuBLAS has kernels that do.
LEAST_WORK = 1 << 32
LEAST_ROWS = 256
# Matrices are joined at multiples of this.
_JOINT: Final = 64
_ABSENT: Final = (), (None,), (None, None)

_JOINED: Final = kernel(
    "Linear",
    "x second_x third_x weight second_weight third_weight low_x low_weight bias residual -> "
    "y:@weight second_y:@second_weight third_y:@third_weight",
    kernel_fields,
)
_GATED: Final = kernel(
    "LinearGlu",
    "x gate_weight up_weight gate_bias up_bias low_x low_gate_weight low_up_weight -> "
    "y:@gate_weight gate:@gate_weight up:@up_weight",
    lambda it: activation_fields(it) | launch_options(it),
)
_UNGATED: Final = kernel(
    "LinearGluBackward",
    "dy down_weight gate up low_dy low_weight -> dgate:gate dup:up product:gate",
    lambda it: activation_fields(it, is_backward=True) | launch_options(it),
)


def can_join(weights: Sequence[Tensor]) -> bool:
    return len(weights) <= 3 and not any(len(each) % _JOINT for each in weights[:-1])


def is_faster(x: Tensor, weights: Sequence[Tensor]) -> bool:
    """Whether these linears should run here, and not on cuBLAS. The weights are cast already."""
    rows, work = joined_work(x, weights, _JOINT)
    return work > 0 and work >= LEAST_WORK and rows >= LEAST_ROWS and has_products(x)


def has_enough_rows(x: Any) -> bool:
    """Whether some linear of these rows may be faster here."""
    return type(x) is Tensor and x.shape[:-1].numel() >= LEAST_ROWS and has_products(x)


def bias_of(weights: Any, biases: Any) -> Any:
    """That of all the linears together, or None."""
    if len(biases) == 1 or all(each is None for each in biases):
        return biases[0]
    pairs = zip(weights, biases, strict=True)
    return torch.cat([weight.new_zeros(len(weight)) if it is None else it for weight, it in pairs])


def _three(tensors: Sequence[Any]) -> tuple[Any, ...]:
    return *tensors, *_ABSENT[3 - len(tensors)]


def forward(
    settings: LinearSettings, x: Tensor, weights: Any, biases: Any, low_rank: LowRank, addend: Any
) -> Any:
    """`linear(x, weight, bias)` for each. `low_rank[1]` has the rows of all the weights."""
    key, count = (settings, False, False), len(weights)
    others = *_three(weights), *low_rank, bias_of(weights, biases), addend
    return _JOINED(key, in_packets(x), None, None, *others, *(True,) * count)[:count]


def input_gradient(settings: LinearSettings, dys: Any, weights: Any, low_rank: LowRank) -> Tensor:
    """The sum of each `dy @ weight`."""
    dx: Tensor = dys[0].new_empty(dys[0].size(0), weights[0].size(1))
    _JOINED((settings, False, True), *_three(dys), *_three(weights), *low_rank, None, None, dx)
    return dx


def weight_gradients(settings: LinearSettings, dys: Any, x: Tensor, dtype: Any) -> list[Tensor]:
    """Each `dy.T @ x`, in the operands' dtype or f32."""
    found = [x.new_empty(dy.size(1), x.size(1), dtype=dtype) for dy in dys]
    _JOINED((settings, True, True), *_three(dys), in_packets(x), *[None] * 6, *found)
    return found


def gated(
    settings: GluSettings, x: Tensor, weights: Any, biases: Any, low_rank: LowRank, sides: Any
) -> Any:
    """`glu` of the gate's and up's linears, and those two. `sides` are as a kernel's outputs."""
    low_x, low_weights = low_rank[0], low_rank[1] or NO_LOW_RANK
    return _GATED(settings, in_packets(x), *weights, *biases, low_x, *low_weights, True, *sides)


def ungated(
    settings: GluSettings, dy: Tensor, weight: Tensor, sides: Any, low_rank: LowRank, results: Any
) -> Any:
    """The gradients of `sides` and their product again, from `dy @ weight`."""
    return _UNGATED(settings, dy, weight, *map(in_packets, sides), *low_rank, *results)
