"""`glu` and `glu_fp8`: the product in the middle of a gated MLP."""

from collections.abc import Sequence
from typing import Any, Final, Literal, NamedTuple, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.launch import kernel, launch_options
from .._core.operator import Operator, Tensors
from .._core.sharding import row_wise
from .._core.tensors import (
    F32_MAX,
    accumulator,
    check_choice,
    check_is_float,
    check_sm_margin,
    converted,
    dense_like,
    number,
)
from . import fp8
from .fp8 import Fp8Operator, Fp8Output

Activation = Literal["silu", "gelu", "gelu_tanh", "clamped"]

_ACTIVATIONS: Final = get_args(Activation)


class GluSettings(NamedTuple):
    activation: str
    limit: float = 0.0  # of "clamped" alone
    batch_invariant: bool = False
    sm_margin: int = 0
    # Where one matrix holds both parts: "gate_first", "up_first", or "alternate" columns.
    order: str = ""


class _Fp8Settings(NamedTuple):
    glu: GluSettings
    dtype: torch.dtype
    power_of_two: bool


def activation_fields(settings: GluSettings, is_backward: bool = False) -> dict[str, Any]:
    """A kernel gives a value at the limit its gradient. Some versions of PyTorch's `clamp` do
    not, and for those a backward's limit is the next f32 down."""
    if settings.activation != "clamped":
        return {"activation": settings.activation}
    limit = torch.tensor(settings.limit, dtype=torch.float32, device="cpu")
    if is_backward and not _CLAMP_PASSES_AT_LIMIT:
        limit = limit.nextafter(0 * limit)
    return {"activation": {"clamped": {"limit": limit.item()}}}


def _fields(settings: GluSettings, is_backward: bool = False) -> dict[str, Any]:
    return activation_fields(settings, is_backward) | launch_options(settings)


with torch.inference_mode(False), torch.enable_grad():
    _one = torch.ones((), dtype=torch.float32, device="cpu", requires_grad=True)
    # Its node is called by itself: autograd's engine would start threads, which a fork loses.
    _CLAMP_PASSES_AT_LIMIT: Final = bool(_one.clamp(max=1.0).grad_fn(_one.detach()))  # type: ignore[misc, operator]

_FORWARD: Final = kernel("Glu", "gate up -> y:gate", _fields)
_BACKWARD: Final = kernel(
    "GluBackward", "gate up dy -> dgate:gate dup:up product", lambda it: _fields(it, True)
)
_FORWARD_FP8: Final = kernel(
    "Glu",
    "gate up -> y:gate block_scale_inv",
    lambda it: {"power_of_two": it.power_of_two} | _fields(it.glu),
)


def glu(
    gate: Tensor,
    up: Tensor,
    activation: Activation = "silu",
    *,
    limit: float | None = None,
    batch_invariant: bool = False,
    sm_margin: int = 0,
) -> Tensor:
    """`activation(gate) * up`, rounded once. The two may be parts of one matrix.

    Args:
        activation: "silu", "gelu" (by erf), "gelu_tanh", or "clamped". The last is gpt-oss's:
            `(clamp(up, -limit, limit) + 1) * g * sigmoid(1.702 * g)` with `g = min(gate, limit)`.
        limit: Required by "clamped", and refused by the others.
    """
    settings = checked_settings(activation, limit, batch_invariant, sm_margin)
    y: Tensor = _GLU(settings, *_checked_operands(gate, up))[0]
    return y


def glu_fp8(
    gate: Tensor,
    up: Tensor,
    activation: Activation = "silu",
    *,
    limit: float | None = None,
    block: int = 128,
    power_of_two: bool = False,
    dtype: torch.dtype = torch.float8_e4m3fn,
    batch_invariant: bool = False,
    sm_margin: int = 0,
) -> Fp8Output:
    """`glu` in FP8, with a scale for each block as in `rms_norm_fp8`. It has no gradient."""
    settings = checked_settings(activation, limit, batch_invariant, sm_margin)
    gate, up = _checked_operands(gate, up)
    fp8.check_format(dtype)
    fp8.check_block(block, gate.size(-1) if gate.dim() else 1)
    data, scales = _GLU_FP8(_Fp8Settings(settings, dtype, bool(power_of_two)), gate, up)
    return Fp8Output(data, fp8.by_row(scales, gate, 1), None, None)


def checked_settings(
    activation: Activation, limit: float | None, batch_invariant: bool, sm_margin: int
) -> GluSettings:
    check_choice("activation", activation, _ACTIVATIONS)
    if (limit is None) == (activation == "clamped"):
        raise ValueError("`limit` must be given for the activation 'clamped', and for no other")
    if limit is not None and not (limit := number("limit", limit)) > 0:
        raise ValueError(f"`limit` is {limit}, but must be positive")
    check_sm_margin(sm_margin)
    limit = 0.0 if limit is None else min(limit, F32_MAX)
    return GluSettings(activation, limit, bool(batch_invariant), sm_margin)


def _checked_operands(gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """The two in one type and one shape, by PyTorch's rules for a product."""
    check_is_float("gate", gate)
    check_is_float("up", up)
    if gate.dtype is not up.dtype:
        dtype = torch.promote_types(gate.dtype, up.dtype)
        if (gate.dim() == 0) != (up.dim() == 0):
            dtype = gate.dtype if up.dim() == 0 else up.dtype
        gate, up = converted("gate", gate, dtype), converted("up", up, dtype)
    if not gate.is_nested and gate.shape != up.shape:
        for ours, theirs in zip(gate.shape[::-1], up.shape[::-1], strict=False):
            if ours != theirs and ours != 1 and theirs != 1:
                raise ValueError(
                    f"`up` has shape {list(up.shape)}, but `gate` has {list(gate.shape)}"
                )
        gate, up = torch.broadcast_tensors(gate, up)
    return gate, up


def parts(gate_up: Tensor, order: str) -> Sequence[Tensor]:
    """Views of the gate and of the other part."""
    if order == "alternate":
        return gate_up[..., ::2], gate_up[..., 1::2]
    halves = gate_up.tensor_split(2, -1)
    return halves if order == "gate_first" else halves[::-1]


def apply(settings: GluSettings, gate: Tensor, up: Tensor | None) -> Tensor:
    """Of valid operands, by any route. `up` is None if `gate` is packed."""
    y: Tensor = (_PACKED_GLU(settings, gate) if up is None else _GLU(settings, gate, up))[0]
    return y


def forward(settings: GluSettings, gate: Tensor, up: Tensor | None) -> Tensor:
    """The kernel alone."""
    operands = parts(gate, settings.order) if up is None else (gate, up)
    y: Tensor = _FORWARD(settings, *operands, True)[0]
    return y


def backward(
    settings: GluSettings, gate: Tensor, up: Tensor | None, dy: Tensor, product: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The kernel alone. `product` gets the forward's result again, and may be `dy`."""
    if up is not None:
        dgate, dup, _ = _BACKWARD(settings, gate, up, dy, True, True, product)
        return dgate, dup
    both, order = dense_like(gate), settings.order
    _BACKWARD(settings, *parts(gate, order), dy, *parts(both, order), product)
    return both, None


def unrounded(settings: GluSettings, gate: Tensor, up: Tensor) -> Tensor:
    """In PyTorch's operators, and at least f32."""
    wide = accumulator(gate.dtype)
    gate, up = gate.to(wide), up.to(wide)
    if settings.activation == "clamped":
        gate, up = gate.clamp(max=settings.limit), up.clamp(-settings.limit, settings.limit)
        return (up + 1) * (gate * torch.sigmoid(1.702 * gate))
    if settings.activation == "silu":
        return F.silu(gate) * up
    return F.gelu(gate, approximate="tanh" if settings.activation == "gelu_tanh" else "none") * up


def _has_columns(gate: Tensor) -> bool:
    return gate.dim() != 0 and gate.size(-1) != 0


class Glu(Operator):
    name, settings_type, inputs = "glu", GluSettings, ("gate", "up")

    def takes(self, _settings: GluSettings, gate: Tensor, _up: Tensor) -> bool:
        return _has_columns(gate)

    def forward(self, settings: GluSettings, _with_statistics: bool, *inputs: Tensor) -> Any:
        return _FORWARD(settings, *inputs, True)

    def backward(self, settings: GluSettings, _needed: Any, *tensors: Tensor) -> Any:
        return _BACKWARD(settings, *tensors, True, True)[:2]

    def in_torch(self, settings: GluSettings, gate: Tensor, up: Tensor) -> Tensors:
        return (unrounded(settings, gate, up).to(gate.dtype),)

    def on_shards(self, settings: GluSettings, *inputs: Tensor) -> Any:
        return row_wise(self, settings, 0, *inputs)


class PackedGlu(Operator):
    name, settings_type, inputs = "packed_glu", GluSettings, ("gate_up",)

    def takes(self, _settings: GluSettings, gate_up: Tensor) -> bool:
        return _has_columns(gate_up)

    def forward(self, settings: GluSettings, _with_statistics: bool, gate_up: Tensor) -> Tensors:
        return (forward(settings, gate_up, None),)

    def backward(self, settings: GluSettings, _needed: Any, gate_up: Tensor, dy: Tensor) -> Tensors:
        return backward(settings, gate_up, None, dy, None)[:1]

    def in_torch(self, settings: GluSettings, gate_up: Tensor) -> Tensors:
        return (unrounded(settings, *parts(gate_up, settings.order)).to(gate_up.dtype),)

    def on_shards(self, settings: GluSettings, gate_up: Tensor) -> Any:
        return _GLU(settings, *parts(gate_up, settings.order))


class GluFp8(Fp8Operator):
    name, settings_type = "glu_fp8", _Fp8Settings
    inputs, results = ("gate", "up"), ("data", "scale_inv")

    def forward(self, settings: _Fp8Settings, _with_statistics: bool, *inputs: Tensor) -> Any:
        return _FORWARD_FP8(settings, *inputs, settings.dtype, fp8.new_block_scales(inputs[0], 1))

    def in_torch(self, settings: _Fp8Settings, gate: Tensor, up: Tensor) -> Tensors:
        y = unrounded(settings.glu, gate, up)
        return fp8.blocks_in_torch(y, 1, None, settings.dtype, settings.power_of_two)


_GLU: Final = Glu()
_PACKED_GLU: Final = PackedGlu()
_GLU_FP8: Final = GluFp8()
