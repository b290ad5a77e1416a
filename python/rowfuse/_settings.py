"""The arguments that are not tensors. The native module has the same fields, in the same order."""

from typing import Literal, NamedTuple

Rounding = Literal["single", "llama"]


class NormSettings(NamedTuple):
    centred: bool  # LayerNorm, not RMSNorm
    row_dims: int  # how many trailing dimensions make one row
    eps: float
    weight_offset: float
    llama_rounding: bool


# A `NormSettings`, or a plain tuple of its fields.
NormFields = tuple[bool, int, float, float, bool]


class LossSettings(NamedTuple):
    reduction: str
    ignore_index: int
    label_smoothing: float
    z_loss: float
    softcap: float | None
