"""`linear`: a matrix product on the tensor cores, and its gradients with no transposed copy."""

from collections.abc import Sequence
from typing import Any, Final, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.amp.autocast_mode import is_autocast_available
from torch.compiler import is_dynamo_compiling

from .._core.cards import PACKET
from .._core.launch import kernel, launch_options
from .._core.operator import Operator, Tensors
from .._core.routing import RECORDED, SIMULATE
from .._core.tensors import check_is_tensor, check_sm_margin
from .._native import linear_directness


class LinearSettings(NamedTuple):
    batch_invariant: bool = False
    sm_margin: int = 0


def kernel_fields(key: tuple[LinearSettings, bool, bool]) -> dict[str, Any]:
    settings, x, weight = key
    return {"transposed_x": x, "transposed_weight": weight, **launch_options(settings)}


_KERNEL: Final = kernel("Linear", "x weight bias -> y:@weight", kernel_fields)
_USUAL: Final = LinearSettings()
_BY_ROWS: Final = _USUAL, False, False


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    batch_invariant: bool = False,
    sm_margin: int = 0,
) -> Tensor:
    """`torch.nn.functional.linear`, summed in f32 and rounded once, to the same bits on every run.

    The kernels take bf16 and f16, with both sides of `weight` multiples of 8. PyTorch has the rest.
    """
    is_usual = not (batch_invariant or sm_margin != 0 or is_dynamo_compiling())
    if is_usual and (way := linear_directness(input, weight, bias, SIMULATE)):
        results: Sequence[Tensor] = (
            _LINEAR.record(input, weight, bias, _USUAL)
            if way == RECORDED
            else _KERNEL(_BY_ROWS, input, weight, bias, True)
        )
        return results[0]
    if not (isinstance(input, Tensor) and isinstance(weight, Tensor)):
        check_is_tensor("input", input)
        check_is_tensor("weight", weight)
    if bias is not None:
        check_is_tensor("bias", bias)
    settings = _USUAL
    if batch_invariant or sm_margin != 0:
        check_sm_margin(sm_margin)
        settings = LinearSettings(bool(batch_invariant), sm_margin)
    if torch._C._is_any_autocast_enabled():
        input, weight, bias = map(as_autocast_would, (input, weight, bias))
    y: Tensor = _LINEAR(settings, input, weight, bias)[0]
    return y


def as_autocast_would(tensor: Tensor | None) -> Any:
    """As it treats an operand of PyTorch's product."""
    if tensor is None or not torch._C._is_any_autocast_enabled():
        return tensor
    device = tensor.device.type
    is_on = is_autocast_available(device) and torch.is_autocast_enabled(device)
    if is_on and tensor.is_floating_point() and tensor.dtype is not torch.float64:
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def product(settings: LinearSettings, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """`a @ b.T + bias` by the kernel alone, for matrices that lie by rows or by columns."""
    y = a.new_empty(a.size(0), b.size(0))
    (a, is_a_transposed), (b, is_b_transposed) = _as_stored(a), _as_stored(b)
    _KERNEL((settings, is_a_transposed, is_b_transposed), a, b, bias, y)
    return y


def _as_stored(matrix: Tensor) -> tuple[Tensor, bool]:
    """The matrix or its transpose, in rows that TMA can read, and which of the two it is."""
    down, across = matrix.stride()
    if across == 1 and down > 0 and down % PACKET == 0:
        return matrix, False
    if down == 1 and across > 0 and across % PACKET == 0:
        return matrix.t(), True
    if matrix.size(1) % PACKET:
        return matrix.t().contiguous(), True
    return matrix.contiguous(), False


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2) if tensor.dim() > 1 else tensor[None]


class Linear(Operator):
    name, settings_type, inputs = "linear", LinearSettings, ("input", "weight", "bias")

    def takes(self, _: LinearSettings, input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
        dtype = input.dtype
        if dtype is torch.float32 or weight.dtype is not dtype:
            return False
        if input.layout is not torch.strided or weight.layout is not torch.strided:
            return False
        sizes = weight.shape
        if len(sizes) != 2 or sizes[0] % PACKET or sizes[1] % PACKET:
            return False
        if not input.dim() or input.size(-1) != sizes[1]:
            return False
        return bias is None or (bias.dtype is dtype and bias.shape == sizes[:1])

    def forward(
        self, settings: LinearSettings, _: bool, input: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensors:
        if input.is_contiguous() and weight.is_contiguous():
            return _KERNEL((settings, False, False), input, weight, bias, True)  # type: ignore[no-any-return]
        # Not a view, which could not be changed in place.
        y = input.new_empty(*input.shape[:-1], weight.shape[0])
        (x, is_x_transposed), (weight, is_transposed) = map(_as_stored, (_as_matrix(input), weight))
        return _KERNEL((settings, is_x_transposed, is_transposed), x, weight, bias, y)  # type: ignore[no-any-return]

    def kept(self, inputs: Tensors, _outputs: Tensors) -> Tensors:
        """Each is needed only for the other's gradient, and a frozen layer's input is large."""
        input, weight, _ = inputs
        return (
            input if weight.requires_grad else None,
            weight if input.requires_grad else None,
            None,
        )

    def backward(self, settings: LinearSettings, needed: Sequence[bool], *tensors: Any) -> Tensors:
        input, weight, _, dy = tensors
        return _gradients(lambda a, b: product(settings, a, b), needed, input, weight, dy)

    def gradients_in_torch(
        self, settings: LinearSettings, needed: Sequence[bool], kept: Tensors, upstream: Tensors
    ) -> Tensors:
        def in_torch(a: Tensor, b: Tensor) -> Any:
            return self.fall_back(settings, a, b, None)[0]

        return _gradients(in_torch, needed, kept[0], kept[1], upstream[0])

    def in_torch(self, _: LinearSettings, input: Tensor, weight: Tensor, bias: Tensor) -> Tensors:
        return (F.linear(input, weight, bias),)


def _gradients(
    multiply: Any, needed: Sequence[bool], input: Tensor, weight: Tensor, dy: Tensor
) -> Tensors:
    """`multiply` gives `a @ b.T`."""
    rows = _as_matrix(dy)
    return (
        multiply(rows, weight.t()).view(*dy.shape[:-1], weight.size(1)) if needed[0] else None,
        multiply(rows.t(), _as_matrix(input).t()) if needed[1] else None,
        rows.sum(0) if needed[2] else None,
    )


_LINEAR: Final = Linear()
