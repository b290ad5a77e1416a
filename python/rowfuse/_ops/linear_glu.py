"""`linear_glu`: the first half of a gated MLP as one product, with the gate in its epilogue."""

from collections.abc import Sequence
from typing import Any, Final

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.cards import HALVES, PACKET, has_products, in_packets
from .._core.operator import Operator, Tensors
from .._core.tensors import check_is_float, check_shape
from . import glu, joined
from .glu import Activation, GluSettings
from .linear import LinearSettings, as_autocast_would, product


def linear_glu(
    input: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    activation: Activation = "silu",
    *,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    limit: float | None = None,
    batch_invariant: bool = False,
    sm_margin: int = 0,
) -> Tensor:
    """`glu(linear(input, gate_weight, gate_bias), linear(input, up_weight, up_bias), activation)`.

    The weights may be the halves of one matrix, and are not copied. The kernel needs Hopper, bf16
    or f16, and weights whose sides are multiples of 8. Other calls run as it is written here.
    """
    settings = glu.checked_settings(activation, limit, batch_invariant, sm_margin)
    check_is_float("input", input)
    check_is_float("gate_weight", gate_weight)
    if gate_weight.dim() != 2 or gate_weight.shape[1:] != input.shape[-1:]:
        found, expected = list(gate_weight.shape), list(input.shape)
        raise ValueError(f"`gate_weight` has shape {found}, but `input` has {expected}")
    check_shape("up_weight", up_weight, gate_weight.shape)
    for name, bias in ("gate_bias", gate_bias), ("up_bias", up_bias):
        if bias is not None:
            check_shape(name, bias, gate_weight.shape[:1])
    operands = input, gate_weight, up_weight, gate_bias, up_bias
    y: Tensor = _LINEAR_GLU(settings, *map(as_autocast_would, operands))[0]
    return y


class LinearGlu(Operator):
    name, settings_type, statistics = "linear_glu", GluSettings, ("gate", "up")
    inputs = "input", "gate_weight", "up_weight", "gate_bias", "up_bias"

    def takes(self, _: GluSettings, input: Tensor, *others: Any) -> bool:
        sizes, dtype = others[0].shape, input.dtype
        if dtype not in HALVES or sizes[0] % PACKET or sizes[1] % PACKET or not sizes.numel():
            return False
        present = [it for it in (input, *others) if it is not None]
        is_alike = all(it.dtype is dtype and it.layout is torch.strided for it in present)
        return is_alike and has_products(input)

    def forward(
        self, settings: GluSettings, with_statistics: bool, input: Tensor, *others: Any
    ) -> Tensors:
        weights, sides = [in_packets(each) for each in others[:2]], [with_statistics] * 2
        found: Tensors = joined.gated(
            settings, input, weights, others[2:], joined.NO_LOW_RANK, sides
        )
        return found

    def fake_forward(self, _settings: Any, _with: bool, input: Tensor, *others: Any) -> Tensors:
        return [input.new_empty(*input.shape[:-1], len(others[0])) for _ in range(3)]

    def backward(self, settings: GluSettings, needed: Sequence[bool], *tensors: Any) -> Tensors:
        input, *weights, _, _, gate, up, dy = tensors
        options, x = LinearSettings(*settings[2:4]), input.reshape(-1, input.size(-1))
        pair: Any = glu.backward(settings, gate, up, dy, None)
        dsides = [each.view(len(x), gate.size(-1)) for each in pair]
        dx = None
        if needed[0] and len(x) and joined.is_faster(x, weights):
            dx = joined.input_gradient(options, dsides, weights, joined.NO_LOW_RANK)
        elif needed[0]:
            dx = product(options, torch.cat(dsides, 1), torch.cat(weights).t())
        return (
            None if dx is None else dx.view(input.shape),
            *(
                product(options, it.t(), x.t()) if needed[1 + at] else None
                for at, it in enumerate(dsides)
            ),
            *(it.sum(0) if needed[3 + at] else None for at, it in enumerate(dsides)),
        )

    def fake_backward(self, _settings: Any, needed: Sequence[bool], *tensors: Any) -> Tensors:
        pairs = zip(needed, tensors, strict=False)
        return [each.new_empty(each.shape) if is_needed else None for is_needed, each in pairs]

    def in_torch(self, settings: GluSettings, input: Tensor, *others: Any) -> Tensors:
        gate, up = (F.linear(input, others[side], others[2 + side]) for side in range(2))
        return (glu.apply(settings, gate, up),)


_LINEAR_GLU: Final = LinearGlu()
