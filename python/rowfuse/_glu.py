"""`glu`: the product in the middle of a gated MLP."""

from collections.abc import Sequence
from typing import Final, Literal, get_args

import torch
from torch import Tensor

from . import _fallback
from ._fusion import Fusion, Tensors
from ._launch import Launcher, launcher
from ._routing import Route, route
from ._settings import F32_MAX, Activation, GluSettings, check_number, check_sm_margin
from ._sharded import rows as sharded
from ._sharded.layout import share_a_mesh
from ._tensors import check_is_float, converted, dense_like

# Where one matrix has the gate: in its first half, its second half, or its even columns.
Order = Literal["gate_first", "up_first", "alternate"]

_ACTIVATIONS: Final = get_args(Activation)
_ORDERS: Final = get_args(Order)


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
    return _run(*checked_operands(gate, up), settings)


def _run(gate: Tensor, up: Tensor, settings: GluSettings) -> Tensor:
    chosen = choose_route(gate, up)
    if chosen == "torch":
        if share_a_mesh(gate, up):
            return sharded.row_wise(lambda gate, up: _run(gate, up, settings), 0, gate, up)
        return _in_torch(gate, up, settings)
    y: Tensor = _GLU.run(chosen, settings, gate, up)[0]
    return y


def packed(
    gate_up: Tensor, order: Order, activation: Activation = "silu", limit: float | None = None
) -> Tensor:
    """`glu` of the two parts of one matrix, whose gradient is then written in one piece."""
    settings = checked_settings(activation, limit, False, 0, order)
    check_is_float("gate_up", gate_up)
    if order not in _ORDERS:
        raise ValueError(f"`order` is {order!r}, but must be one of {_ORDERS}")
    if gate_up.dim() == 0 or gate_up.size(-1) % 2:
        raise ValueError("`gate_up` must have an even number of columns")
    chosen = choose_route(gate_up)
    if chosen == "torch":
        return _packed_in_torch(gate_up, settings)
    y: Tensor = _PACKED_GLU.run(chosen, settings, gate_up)[0]
    return y


def parts(gate_up: Tensor, order: str) -> Sequence[Tensor]:
    """Views of the gate and of the other part."""
    if order == "alternate":
        return gate_up[..., ::2], gate_up[..., 1::2]
    halves = gate_up.tensor_split(2, -1)
    return halves if order == "gate_first" else halves[::-1]


def launch(gate: Tensor, up: Tensor, activation: Activation, limit: float | None) -> Tensor:
    """The kernel alone, for an autograd node that does more."""
    return _forward(launcher, GluSettings(activation, limit or 0.0), False, gate, up)[0]


def launch_backward(
    gate: Tensor,
    up: Tensor,
    dy: Tensor,
    dgate: Tensor,
    dup: Tensor,
    product: Tensor | None,
    activation: Activation,
    limit: float | None,
) -> None:
    """The backward's kernel alone. `product` gets the forward's result again, and may be `dy`."""
    launch = launcher("GluBackward", GluSettings(activation, limit or 0.0))
    launch(1, gate=gate, up=up, dy=dy, dgate=dgate, dup=dup, product=product)


def checked_settings(
    activation: Activation,
    limit: float | None,
    batch_invariant: bool,
    sm_margin: int,
    order: str = "",
) -> GluSettings:
    if activation not in _ACTIVATIONS:
        raise ValueError(f"`activation` is {activation!r}, but must be one of {_ACTIVATIONS}")
    if (limit is None) == (activation == "clamped"):
        raise ValueError("`limit` must be given for the activation 'clamped', and for no other")
    if limit is not None:
        check_number("limit", limit)
        if not limit > 0:
            raise ValueError(f"`limit` is {limit}, but must be positive")
    check_sm_margin(sm_margin)
    limit = 0.0 if limit is None else min(float(limit), F32_MAX)
    return GluSettings(activation, limit, bool(batch_invariant), sm_margin, order)


def checked_operands(gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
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


def choose_route(gate: Tensor, up: Tensor | None = None) -> Route:
    chosen = route(gate, up)
    return chosen if chosen != "torch" and gate.dim() and gate.size(-1) != 0 else "torch"


def _in_torch(gate: Tensor, up: Tensor, settings: GluSettings) -> Tensor:
    return _fallback.unrounded_glu(gate, up, settings).to(gate.dtype)


def _forward(
    launcher: Launcher, settings: GluSettings, _with_statistics: bool, gate: Tensor, up: Tensor
) -> tuple[Tensor]:
    y = dense_like(gate)
    launcher("Glu", settings)(1, gate=gate, up=up, y=y)
    return (y,)


def _backward(
    launcher: Launcher, settings: GluSettings, _needed: object, gate: Tensor, up: Tensor, dy: Tensor
) -> Tensors:
    dgate, dup = dense_like(gate), dense_like(up)
    launcher("GluBackward", settings)(1, gate=gate, up=up, dy=dy, dgate=dgate, dup=dup)
    return dgate, dup


def _packed_in_torch(gate_up: Tensor, settings: GluSettings) -> Tensor:
    gate, up = parts(gate_up, settings.order)
    return _in_torch(gate, up, settings)


def _packed_forward(
    launcher: Launcher, settings: GluSettings, _with_statistics: bool, gate_up: Tensor
) -> Tensors:
    return _forward(launcher, settings, False, *parts(gate_up, settings.order))


def _packed_backward(
    launcher: Launcher, settings: GluSettings, _needed: object, gate_up: Tensor, dy: Tensor
) -> Tensors:
    gradient = dense_like(gate_up)
    (gate, up), (dgate, dup) = parts(gate_up, settings.order), parts(gradient, settings.order)
    launcher("GluBackward", settings)(1, gate=gate, up=up, dy=dy, dgate=dgate, dup=dup)
    return (gradient,)


_GLU: Final = Fusion(
    "glu",
    GluSettings,
    inputs=("gate", "up"),
    results=("y",),
    forward=_forward,
    backward=_backward,
    in_torch=_in_torch,
)
_PACKED_GLU: Final = Fusion(
    "packed_glu",
    GluSettings,
    inputs=("gate_up",),
    results=("y",),
    forward=_packed_forward,
    backward=_packed_backward,
    in_torch=_packed_in_torch,
)
