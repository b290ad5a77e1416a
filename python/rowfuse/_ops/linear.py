"""`linear`: a matrix product on the tensor cores, and its gradients with no transposed copy."""

from collections.abc import Sequence
from math import prod
from typing import Any, Final, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.amp.autocast_mode import is_autocast_available
from torch.compiler import is_dynamo_compiling

from .._core.autograd import saved, wanted_now
from .._core.cards import PACKET, has_products
from .._core.launch import kernel, launch_options
from .._core.operator import Operator, Tensors
from .._core.routing import RECORDED, SIMULATE, backward_route, needs_gradient
from .._core.tensors import check_is_tensor, check_sm_margin
from .._native import linear_directness
from . import scaled


class LinearSettings(NamedTuple):
    batch_invariant: bool = False
    sm_margin: int = 0


class Fp8LinearSettings(NamedTuple):
    options: LinearSettings
    keeps_input: bool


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
    fp8: bool = False,
    batch_invariant: bool = False,
    sm_margin: int = 0,
) -> Tensor:
    """`torch.nn.functional.linear`, summed in f32 and rounded once, to the same bits on every run.

    The kernels take bf16 and f16, with both sides of `weight` multiples of 8. PyTorch has the rest.

    Args:
        fp8: On Hopper, the product and both gradients' take their factors in FP8, with scales from
            this call's values. Results and gradients keep their dtypes.
    """
    is_usual = not (fp8 or batch_invariant or sm_margin != 0 or is_dynamo_compiling())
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
    if fp8 and _LINEAR.takes(settings, input, weight, bias) and has_products(input):
        in_fp8 = Fp8LinearSettings(settings, needs_gradient(weight))
        y: Tensor = _IN_FP8(in_fp8, input, weight, bias)[0]
    else:
        y = _LINEAR(settings, input, weight, bias)[0]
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
    # A batched backward has no rule for `flatten`.
    return tensor.reshape(prod(tensor.shape[:-1]), tensor.size(-1))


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
    multiply: Any, needed: Sequence[bool], input: Any, weight: Tensor, dy: Tensor
) -> Tensors:
    """`multiply` gives `a @ b.T`."""
    rows = _as_matrix(dy)
    return (
        multiply(rows, weight.t()).view(*dy.shape[:-1], weight.size(1)) if needed[0] else None,
        multiply(rows.t(), _as_matrix(input).t()) if needed[1] else None,
        rows.sum(0) if needed[2] else None,
    )


class LinearFp8(Operator):
    """It saves its input's transpose in FP8, and casts the weight again in the backward."""

    name, settings_type, inputs = "linear_fp8", Fp8LinearSettings, Linear.inputs
    statistics = "transposed", "scales"

    def forward(self, settings: Any, _: bool, input: Tensor, weight: Tensor, bias: Any) -> Tensors:
        y = input.new_empty(*input.shape[:-1], weight.size(0))
        scalings = "rows", "blocks" if settings.keeps_input else None
        x, kept = scaled.cast(settings.options, [input], scalings)
        scaled.forward(settings.options, x, [y], [weight], bias)
        return y, *kept

    def fake_forward(
        self, settings: Any, _: bool, input: Tensor, weight: Tensor, _bias: Any
    ) -> Tensors:
        scaling = "blocks" if settings.keeps_input else None
        kept = scaled.new_factor(input, input.size(-1), prod(input.shape[:-1]), scaling)
        return input.new_empty(*input.shape[:-1], weight.size(0)), *kept

    def kept(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        return None, inputs[1] if inputs[0].requires_grad else None, None, *outputs[1:]

    def backward(self, settings: Any, needed: Sequence[bool], *tensors: Any) -> Tensors:
        options, (_, weight, _, *x, dy) = settings.options, tensors
        found: list[Any] = [None, None, _as_matrix(dy).sum(0) if needed[2] else None]
        factors = scaled.cast(options, [dy], (needed[0] and "rows", needed[1] and "rows"))
        if needed[0]:
            dx = scaled.input_gradient(options, factors[0], [weight])
            found[0] = dx.view(*dy.shape[:-1], weight.size(1))
        if needed[1]:
            found[1] = scaled.weight_gradients(options, factors[1], x, dy.shape[-1:], dy.dtype)[0]
        return found

    def fake_backward(self, _settings: Any, needed: Sequence[bool], *tensors: Any) -> Tensors:
        _, weight, _, transposed, _, dy = tensors
        width = weight.size(1) if needed[0] else transposed.size(0) if needed[1] else 0
        shapes = (*dy.shape[:-1], width), (dy.size(-1), width), (dy.size(-1),)
        return [
            dy.new_empty(it) if wanted else None for it, wanted in zip(shapes, needed, strict=True)
        ]

    def gradients(
        self, settings: Any, needed: Sequence[bool], saved: Tensors, upstream: Tensors
    ) -> Tensors:
        (_, weight, _, *x), (dy,) = saved, upstream
        if backward_route(dy, *saved) != "torch":
            return Operator.gradients(self, settings, needed, saved, upstream)
        # The weight is saved if the input needs a gradient.
        if torch.is_grad_enabled() and needed[1] and weight is not None:
            raise RuntimeError(
                "a linear in FP8 keeps its input rounded, so the weight's gradient has no graph"
            )
        input = scaled.values_of(x, prod(dy.shape[:-1]), dy.dtype).t() if needed[1] else None
        return _gradients(F.linear, needed, input, weight, dy)

    def eager(self, forward: Any, backward: Any) -> tuple[Any, ...]:
        def of_what_is_wanted(ctx: Any, dy: Any) -> Any:
            """A penalty on the input's gradient leaves the weight's alone."""
            if dy is None or not torch.is_grad_enabled():
                return backward(ctx, dy)
            return *self.gradients(ctx.settings, wanted_now(ctx)[:3], saved(ctx), [dy]), None

        return forward, of_what_is_wanted

    in_torch = Linear.in_torch


_LINEAR: Final = Linear()
_IN_FP8: Final = LinearFp8()
