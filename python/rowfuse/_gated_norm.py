"""`rms_norm` with a gate, or by groups of columns."""

from collections.abc import Sequence
from math import prod
from typing import Final

import torch
from torch import Tensor

from . import _fallback
from ._fusion import Fusion, Tensors
from ._launch import Launcher
from ._routing import route
from ._settings import GatedNormSettings, NormSettings, check_number
from ._sharded import rows as sharded
from ._sharded.layout import share_a_mesh
from ._tensors import check_broadcasts, converted, dense_like, like_if


def gated_norm(
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor | None,
    gate_first: bool,
    groups: int,
    dtype: torch.dtype,
    norm: NormSettings,
    is_taken: bool,
) -> Tensor:
    """The result in `dtype`, which may be narrower than x's. `is_taken` allows the kernels."""
    check_number("groups", groups, whole=True)
    columns = prod(x.shape[-norm.row_dims :])
    if groups < 1 or columns % groups:
        raise ValueError(f"`groups` is {groups}, but must divide the row's {columns} columns")
    settings = GatedNormSettings(bool(gate_first), int(groups), *norm[1:])
    if gate is not None and (gate.dtype is not x.dtype or gate.shape != x.shape):
        check_broadcasts("gate", gate, x.shape)
        common = torch.promote_types(x.dtype, gate.dtype)
        x, gate = converted("input", x, common), converted("gate", gate, common).expand(x.shape)
    if x.dtype is not dtype:
        weight = None if weight is None else converted("weight", weight, x.dtype)
        # The kernels would round to x's type before the weight.
        is_taken = is_taken and not settings.llama_rounding
    chosen = route(x, gate, weight) if is_taken and gate is not None else "torch"
    if chosen == "torch":
        if share_a_mesh(x, gate, weight):

            def local(x: Tensor, gate: Tensor | None, weight: Tensor | None) -> Tensor:
                return gated_norm(x, gate, weight, gate_first, groups, dtype, norm, is_taken)

            return sharded.row_wise(local, norm.row_dims, x, gate, weight)
        return _in_torch(x, gate, weight, settings, dtype)
    y: Tensor = _GATED_NORM.run(chosen, settings, x, gate, weight)[0]
    return y if y.dtype is dtype else y.to(dtype)


def _in_torch(
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor | None,
    settings: GatedNormSettings,
    dtype: torch.dtype | None = None,
) -> Tensor:
    return _fallback.gated_norm(x, gate, weight, dtype or x.dtype, settings)


def _rows(tensor: Tensor, settings: GatedNormSettings) -> Tensor:
    """Each group is a row to the kernels, which leaves them one stride for the rest."""
    if settings.groups == 1:
        return tensor
    return tensor.reshape(-1, *tensor.shape[-settings.row_dims :])


def _forward(
    launcher: Launcher,
    settings: GatedNormSettings,
    with_statistics: bool,
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None,
) -> Tensors:
    y, rstd = dense_like(x), None
    if with_statistics:
        rstd = x.new_empty((*x.shape[: -settings.row_dims], settings.groups), dtype=torch.float32)
    x, gate = _rows(x, settings), _rows(gate, settings)
    launcher("GatedNorm", settings)(
        settings.row_dims, x=x, gate=gate, y=y, weight=weight, rstd=rstd
    )
    return y, rstd


def _backward(
    launcher: Launcher,
    settings: GatedNormSettings,
    needed: Sequence[bool],
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None,
    rstd: Tensor,
    dy: Tensor,
) -> Tensors:
    dx, dgate, dweight = dense_like(x), dense_like(gate), like_if(needed[2], weight)
    launcher("GatedNormBackward", settings)(
        settings.row_dims,
        x=_rows(x, settings),
        gate=_rows(gate, settings),
        dy=_rows(dy, settings),
        rstd=rstd,
        weight=weight,
        dx=dx,
        dgate=dgate,
        dweight=dweight,
    )
    return dx, dgate, dweight


_GATED_NORM: Final = Fusion(
    "gated_norm",
    GatedNormSettings,
    inputs=("x", "gate", "weight"),
    results=("y",),
    statistics=("rstd",),
    forward=_forward,
    backward=_backward,
    in_torch=_in_torch,
)
