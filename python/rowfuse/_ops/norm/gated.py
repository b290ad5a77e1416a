"""`rms_norm` with a gate, or by groups of columns."""

from collections.abc import Sequence
from math import prod
from typing import Any, Final, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core.launch import kernel
from ..._core.operator import Operator, Tensors
from ..._core.sharding import row_wise
from ..._core.tensors import accumulator, check_broadcasts, check_is_float, converted, dense_like
from .plain import unrounded
from .settings import NormSettings, backward_fields, forward_fields, kernels_take


class GatedSettings(NamedTuple):
    norm: NormSettings
    gate_first: bool
    groups: int
    dtype: torch.dtype  # of the caller's result, which may be narrower than x's

    @property
    def row_dims(self) -> int:
        return self.norm.row_dims


_FORWARD: Final = kernel(
    "GatedNorm",
    "x gate weight -> y rstd",
    lambda it: {"gate_first": it.gate_first, "groups": it.groups} | forward_fields(it.norm),
)
_BACKWARD: Final = kernel(
    "GatedNormBackward",
    "x gate dy weight rstd -> dx dgate dweight:weight",
    lambda it: {"gate_first": it.gate_first, "groups": it.groups} | backward_fields(it.norm),
)


def gated_norm(
    norm: NormSettings,
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor | None,
    gate_first: bool,
    groups: int,
    dtype: torch.dtype,
) -> Tensor:
    columns = prod(x.shape[-norm.row_dims :])
    if groups < 1 or columns % groups:
        raise ValueError(f"`groups` is {groups}, but must divide the row's {columns} columns")
    if gate is not None:
        check_is_float("gate", gate)
        if gate.dtype is not x.dtype or gate.shape != x.shape:
            check_broadcasts("gate", gate, x.shape)
            common = torch.promote_types(x.dtype, gate.dtype)
            x, gate = converted("input", x, common), converted("gate", gate, common).expand(x.shape)
    if x.dtype is not dtype and weight is not None:
        weight = converted("weight", weight, x.dtype)
    settings = GatedSettings(norm, bool(gate_first), int(groups), dtype)
    y: Tensor = _GATED_NORM(settings, x, gate, weight)[0]
    return y if y.dtype is dtype else y.to(dtype)


def _rows(settings: GatedSettings, *tensors: Tensor) -> Sequence[Tensor]:
    """Each group is a row to the kernels, which leaves them one stride for the rest."""
    if settings.groups == 1:
        return tensors
    return [each.reshape(-1, *each.shape[-settings.row_dims :]) for each in tensors]


class GatedNorm(Operator):
    name, settings_type = "gated_norm", GatedSettings
    inputs, statistics = ("x", "gate", "weight"), ("rstd",)

    def takes(self, settings: GatedSettings, x: Tensor, gate: Any, _weight: Any) -> bool:
        # The kernels would round to x's type before the weight.
        rounds_alike = x.dtype is settings.dtype or not settings.norm.llama_rounding
        return gate is not None and rounds_alike and kernels_take(settings.norm, x)

    def forward(self, settings: GatedSettings, with_statistics: bool, *inputs: Any) -> Any:
        (x, gate, weight), rstd = inputs, None
        if with_statistics:
            shape = *x.shape[: -settings.row_dims], settings.groups
            rstd = x.new_empty(shape, dtype=torch.float32)
        return _FORWARD(settings, *_rows(settings, x, gate), weight, dense_like(x), rstd)

    def backward(self, settings: GatedSettings, needed: Sequence[bool], *tensors: Any) -> Any:
        x, gate, weight, rstd, dy = tensors
        outputs = dense_like(x), dense_like(gate), needed[2]
        return _BACKWARD(settings, *_rows(settings, x, gate, dy), weight, rstd, *outputs)

    def in_torch(self, settings: GatedSettings, x: Tensor, gate: Any, weight: Any) -> Tensors:
        norm, wide = settings.norm, accumulator(x.dtype)
        y, factor = x.to(wide), 1.0 if gate is None else F.silu(gate.to(wide))
        if settings.gate_first:
            y = y * factor
        groups = y.flatten(-norm.row_dims).unflatten(-1, (settings.groups, -1))
        y = unrounded(norm._replace(row_dims=1), groups, None, None, settings.dtype)
        y = y.reshape(x.shape)
        if weight is not None:
            y = y * (weight.to(wide) + norm.weight_offset)
        return ((y if settings.gate_first else y * factor).to(x.dtype),)

    def on_shards(self, settings: GatedSettings, *inputs: Any) -> Any:
        return row_wise(self, settings, settings.row_dims, *inputs)


_GATED_NORM: Final = GatedNorm()
