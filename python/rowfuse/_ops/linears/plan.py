"""What a node of linears is given, and what its forward tells its backward."""

from collections.abc import Sequence
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor

from ..._core.sites import Site
from .. import glu
from ..glu import GluSettings
from ..head import product_dtype
from ..linear import LinearSettings


class Adapter(NamedTuple):
    """It adds `scale * linear(linear(dropout(x), a), b, bias)`."""

    a: Tensor
    b: Tensor
    bias: Tensor | None
    scale: float
    dropout: float


class Gate:
    """Asks a projection for the gated product of its result: with that of the only other one, or of
    its own halves. It may get none."""

    settings: GluSettings
    product: Tensor
    # Whether nothing else gets the results, and so nothing else sees their gradients.
    is_only_reader = False
    # If so, how the gate's backward should cast those for a node in FP8.
    scalings: tuple[Any, Any] = None, None


class Projection(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    adapters: Sequence[Adapter] = ()
    gate: Gate | None = None
    options: LinearSettings = LinearSettings()
    # If it is to be in FP8, where to note whether it was.
    fp8: Site | None = None

    def needs_more_range(self, dtype: torch.dtype) -> bool:
        """Without autocast, PEFT takes an adapter's products in f32, whose range f16 lacks."""
        is_f16 = dtype is torch.float16
        return is_f16 and any(product_dtype(each.a) is not dtype for each in self.adapters)


class Bundle(NamedTuple):
    """Adapters whose first products are one."""

    scale: float
    dropout: float
    # Each one's projection, and the place of its `a`, `b` and bias among the parameters.
    members: list[tuple[int, int]]


class Plan:
    # The forward leaves here what the products need.
    operands: Any = None
    # The place of the projection that is a gate, and its request.
    gate: tuple[int, Gate] | None = None
    options = LinearSettings()
    is_fp8 = False
    # Whether the last of the inputs is added to the only result.
    adds = False

    def __init__(self, lead: Any, dtype: torch.dtype, size: int, *flags: bool) -> None:
        self.lead, self.dtype, self.size = lead, dtype, size
        self.is_checkpointed, self.may_be_last, self.copies_input = flags
        self.bundles: list[Bundle] = []


# A norm has x, the residual, its weight and its bias. A gate has two inputs, or one that is packed,
# then their product if that is known, and what to add to the result of its linear.
INPUTS: Final = 4
# How many tensors are saved for either, before the weights.
KEPT: Final = 6


def as_rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2) if tensor.ndim > 1 else tensor[None]


def sides(gate: GluSettings, tensors: Any) -> Sequence[Tensor]:
    """The gate and up as matrices, from the first two tensors or from the first that packs them."""
    if tensors[1] is None:
        return glu.parts(as_rows(tensors[0]), gate.order)
    return as_rows(tensors[0]), as_rows(tensors[1])


def by_member(tensor: Tensor, each_b: Sequence[Tensor], dim: int = 1) -> Sequence[Tensor]:
    """Cuts a dimension that has the ranks of a bundle's adapters."""
    return tensor.split_with_sizes([b.size(1) for b in each_b], dim) if each_b[1:] else [tensor]


def by_bundle(plan: Plan, low_ranks: Sequence[Any]) -> list[tuple[Any, ...]]:
    """For each: itself, the mask, `a`, the first product, and each member's `b`."""
    found, start = [], 0
    for bundle in plan.bundles:
        mask, a, low_rank, *each_b = low_ranks[start : (start := start + 3 + len(bundle.members))]
        found.append((bundle, mask, a, low_rank, each_b))
    return found
