"""`experts`: a layer of gated experts, from the sort of its tokens to the sum of their results."""

from collections.abc import Sequence
from typing import Any, Final, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.cards import HALVES, PACKET, has_products, in_packets
from .._core.launch import kernel, launch_options
from .._core.operator import Tensors
from .._core.tensors import accumulator, check_is_float, check_is_tensor, check_shape
from . import glu
from .glu import Activation, GluSettings
from .head.call import check_beside, product_dtype
from .head.products import fake_gradients
from .targets import TargetOperator, is_bad, stopping_at_bad

# The sort has a word of shared memory for each expert.
_MOST_EXPERTS: Final = 8192
_BAD_INDEX: Final = "Index {} is out of bounds: there are {} experts"


class ExpertSettings(NamedTuple):
    glu: GluSettings  # Its order is "gate_first" or "alternate".
    transposed: bool
    dtype: torch.dtype  # of the products' operands, and of the result
    fp8: bool = False


def _fields(key: tuple[ExpertSettings, int], is_backward: bool = False) -> dict[str, Any]:
    (gate, transposed, _, fp8), count = key
    layout = {"experts": count, "transposed": transposed, "interleaved": gate.order == "alternate"}
    return {
        "layout": layout | {"fp8": fp8},
        **glu.activation_fields(gate, is_backward),
        **launch_options(gate),
    }


_FORWARD: Final = kernel(
    "Experts",
    "x indices weights gate_up down gate_up_bias down_bias -> y:x kept bad_index",
    _fields,
)
_BACKWARD: Final = kernel(
    "ExpertsBackward",
    "x indices weights gate_up down down_bias kept dy -> "
    "dx dweights dgate_up ddown dgate_up_bias ddown_bias",
    lambda key: _fields(key, is_backward=True),
)


def experts(
    input: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    activation: Activation = "silu",
    limit: float | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    transposed: bool = False,
    interleaved: bool = False,
    fp8: bool = False,
    sm_margin: int = 0,
) -> Tensor:
    """The sum over k of `weights[t, k] * down[e] @ glu(gate_up[e] @ input[t])`, where `e` is
    `indices[t, k]`. It is taken in f32, in the order of k.

    The kernels need Hopper, bf16 or f16, and sizes H and I that are multiples of 8. They never wait
    for the GPU. Any other call is a loop in PyTorch, which does.

    Args:
        input: `[T, H]`.
        indices: `[T, K]`. An index of E marks an expert that is elsewhere, and adds nothing. Any
            other that is out of range raises an `IndexError`, as a target does in `cross_entropy`.
        weights: `[T, K]`.
        gate_up: `[E, 2I, H]`, with the gates first.
        down: `[E, H, I]`.
        activation: As in `glu`, with its `limit`.
        gate_up_bias: `[E, 2I]`.
        down_bias: `[E, H]`. It is under the routing weight.
        transposed: Says that `gate_up` is `[E, H, 2I]`, and `down` is `[E, I, H]`.
        interleaved: Says that gates and ups alternate along 2I.
        fp8: As in `linear`, for all the products that the kernels make.
    """
    gate = glu.checked_settings(activation, limit, False, sm_margin)
    gate = gate._replace(order="alternate" if interleaved else "gate_first")
    inputs = input, indices, weights, gate_up, down, gate_up_bias, down_bias
    _check(bool(transposed), *inputs)
    settings = ExpertSettings(gate, bool(transposed), product_dtype(input), bool(fp8))
    y: Tensor = EXPERTS(settings, *inputs)[0]
    return y


def _check(
    transposed: bool, input: Tensor, indices: Tensor, weights: Tensor, *parameters: Any
) -> None:
    gate_up, down, gate_up_bias, down_bias = parameters
    for name, tensor, dims in ("input", input, 2), ("weights", weights, 2), ("down", down, 3):
        check_is_float(name, tensor)
        if tensor.dim() != dims:
            raise ValueError(
                f"`{name}` has shape {list(tensor.shape)}, but must have {dims} dimensions"
            )
    check_is_tensor("indices", indices)
    if indices.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"`indices` has dtype {indices.dtype}, but must have int64 or int32")
    (tokens, width), count, gates = input.shape, len(down), down.size(1 if transposed else 2)
    step = -1 if transposed else 1
    for name, tensor, shape in (
        ("indices", indices, (tokens, weights.size(1))),
        ("weights", weights, (tokens, weights.size(1))),
        ("down", down, (count, *(width, gates)[::step])),
        ("gate_up", gate_up, (count, *(2 * gates, width)[::step])),
        ("gate_up_bias", gate_up_bias, (count, 2 * gates)),
        ("down_bias", down_bias, (count, width)),
    ):
        if tensor is None and name.endswith("bias"):
            continue
        check_shape(name, tensor, shape)
        check_beside(name, tensor, input)
        if name not in ("indices", "weights") and product_dtype(tensor) != product_dtype(input):
            raise TypeError(f"`{name}` has dtype {tensor.dtype}, but `input` has {input.dtype}")


def _operand(tensor: Tensor | None, dtype: torch.dtype) -> Any:
    return None if tensor is None else in_packets(tensor.to(dtype))


def _operands(
    settings: ExpertSettings, input: Tensor, indices: Tensor, weights: Tensor, *others: Any
) -> Any:
    """The settings and the operands that both kernels start with."""
    dtype = settings.dtype
    weights = weights if weights.dtype is dtype else weights.float()
    parameters = [_operand(each, dtype) for each in others]
    return (
        (settings, len(others[0])),
        _operand(input, dtype),
        indices,
        weights.contiguous(),
        *parameters,
    )


def _new_kept(settings: ExpertSettings, indices: Tensor, down: Tensor) -> Tensor:
    """Room for the gates and ups of all slots. Each expert's are padded to whole steps."""
    step = 128 if settings.fp8 else 64
    choices, gates = indices.numel(), down.size(1 if settings.transposed else 2)
    padded = choices + torch.sym_min(len(down), choices) * (step - 1)
    return down.new_empty(padded // step * step, 2 * gates, dtype=settings.dtype)


class Experts(TargetOperator):
    name, settings_type, statistics = "experts", ExpertSettings, ("kept",)
    inputs = "input", "indices", "weights", "gate_up", "down", "gate_up_bias", "down_bias"

    def takes(self, settings: ExpertSettings, input: Tensor, *others: Any) -> bool:
        count, rows, columns = others[3].shape
        if settings.dtype not in HALVES or rows % PACKET or columns % PACKET or not rows * columns:
            return False
        return 0 < count <= _MOST_EXPERTS and has_products(input)

    def forward(self, settings: ExpertSettings, with_statistics: bool, *inputs: Any) -> Tensors:
        indices, down, count = inputs[1], inputs[4], len(inputs[4])
        kept = _new_kept(settings, indices, down) if with_statistics else None
        operands = _operands(settings, *inputs)
        y = stopping_at_bad(
            lambda flag: _FORWARD(*operands, True, kept, flag), indices, count, count, _BAD_INDEX
        )
        return y[0], kept

    def fake_forward(self, settings: ExpertSettings, _with: bool, *inputs: Any) -> Tensors:
        y = inputs[0].new_empty(inputs[0].shape, dtype=settings.dtype)
        return y, _new_kept(settings, inputs[1], inputs[4])

    def backward(self, settings: ExpertSettings, needed: Sequence[bool], *tensors: Any) -> Tensors:
        dtype, (*inputs, kept, dy) = settings.dtype, tensors
        dtypes = [
            dtype,
            None,
            *(dtype if it is None or it.dtype is dtype else torch.float32 for it in inputs[2:]),
        ]
        found = [
            it.new_empty(it.shape, dtype=own) if is_needed else None
            for it, is_needed, own in zip(inputs, needed, dtypes, strict=True)
        ]
        operands = _operands(settings, *inputs[:5], inputs[6])
        _BACKWARD(*operands, kept, _operand(dy, dtype), found[0], *found[2:])
        return [it if it is None else it.to(of.dtype) for it, of in zip(found, inputs, strict=True)]

    def fake_backward(self, _settings: Any, needed: Sequence[bool], *tensors: Any) -> Tensors:
        return fake_gradients(needed, tensors)

    def in_torch(self, settings: ExpertSettings, *inputs: Any) -> Tensors:
        (gate, transposed, dtype, _), (input, indices, weights, *parameters) = settings, inputs
        count, choices = len(parameters[0]), indices.size(1)
        for bad in indices[is_bad(indices, count, count)][:1].tolist():
            raise IndexError(_BAD_INDEX.format(bad, count))
        order = indices.flatten().argsort(stable=True)
        sizes = indices.flatten().bincount(minlength=count + 1).tolist()
        *groups, elsewhere = input.to(dtype)[order // max(choices, 1)].split(sizes)
        gate_up, down = ((it.mT if transposed else it).to(dtype).unbind() for it in parameters[:2])
        biases = [[None] * count if it is None else it.to(dtype).unbind() for it in parameters[2:]]
        results = [
            F.linear(
                glu.apply(gate, F.linear(rows, gate_up[at], biases[0][at]), None),
                down[at],
                biases[1][at],
            )
            for at, rows in enumerate(groups)
        ]
        rows = torch.cat([*results, torch.zeros_like(elsewhere)])[order.argsort()]
        weights = weights.to(accumulator(dtype)).masked_fill(indices == count, 0)
        return ((rows.view(*indices.shape, input.size(1)) * weights[..., None]).sum(1).to(dtype),)


EXPERTS: Final = Experts()
