"""The arguments that are not tensors.

The native module's own functions read the fields of `NormSettings` and `LossSettings` in order.
`native` gives the settings of an operation that is launched by its name.
"""

from typing import Any, Final, Literal, NamedTuple, get_args

import torch

Rounding = Literal["single", "llama"]
Activation = Literal["silu", "gelu", "gelu_tanh", "clamped"]

ROUNDINGS: Final = get_args(Rounding)
FP8_BLOCK: Final = 128
F32_EPS: Final = torch.finfo(torch.float32).eps
F32_MAX: Final = torch.finfo(torch.float32).max
_F64_EPS: Final = torch.finfo(torch.float64).eps


class NormSettings(NamedTuple):
    centred: bool  # LayerNorm, not RMSNorm
    row_dims: int  # how many trailing dimensions make one row
    eps: float
    weight_offset: float
    llama_rounding: bool
    batch_invariant: bool = False
    sm_margin: int = 0

    def native(self, name: str) -> dict[str, Any]:
        return {"norm": "layer" if self.centred else "rms", **_native_norm(self, name)}


# The fields of `NormSettings`, as the norms' operators take them.
NORM_SCHEMA: Final = (
    "bool centred, SymInt row_dims, float eps, float weight_offset, bool llama_rounding, "
    "bool batch_invariant=False, SymInt sm_margin=0"
)
# A `NormSettings`, or a plain tuple of its fields.
NormFields = tuple[bool, int, float, float, bool, bool, int]


class LossSettings(NamedTuple):
    reduction: str
    ignore_index: int
    label_smoothing: float
    z_loss: float
    softcap: float | None
    batch_invariant: bool = False
    sm_margin: int = 0

    def native(self) -> dict[str, Any]:
        definition = dict(zip(self._fields[:5], self[:5], strict=True))
        return {"loss_options": definition, **_native_options(self)}


# Its fields, in an operator's schema.
LOSS_SCHEMA: Final = (
    "str reduction, int ignore_index, float label_smoothing, float z_loss, float? softcap, "
    "bool batch_invariant, int sm_margin"
)


class GluSettings(NamedTuple):
    activation: str
    limit: float  # of "clamped" alone
    batch_invariant: bool = False
    sm_margin: int = 0
    order: str = ""  # of a packed matrix alone

    def native(self, name: str) -> dict[str, Any]:
        is_clamped = self.activation == "clamped"
        activation = {"clamped": {"limit": self.limit}} if is_clamped else self.activation
        return {"activation": activation, **_native_options(self)}


class RopeSettings(NamedTuple):
    heads: int  # of q
    interleaved: bool
    eps: float
    weight_offset: float
    llama_rounding: bool
    batch_invariant: bool = False
    sm_margin: int = 0

    def native(self, name: str) -> dict[str, Any]:
        return {"heads": self.heads, "interleaved": self.interleaved, **_native_norm(self, name)}


class GatedNormSettings(NamedTuple):
    gate_first: bool
    groups: int
    row_dims: int
    eps: float
    weight_offset: float
    llama_rounding: bool
    batch_invariant: bool = False
    sm_margin: int = 0

    def native(self, name: str) -> dict[str, Any]:
        return {"gate_first": self.gate_first, "groups": self.groups, **_native_norm(self, name)}


class BlockSettings(NamedTuple):
    """Of an operation whose result is FP8, with a scale for each block."""

    operation: NormSettings | GluSettings
    power_of_two: bool

    def native(self, name: str) -> dict[str, Any]:
        return {"power_of_two": self.power_of_two, **self.operation.native(name)}


def _native_options(settings: Any) -> dict[str, Any]:
    options = {"batch_invariant": settings.batch_invariant, "sm_margin": settings.sm_margin}
    return {"options": options}


def _native_norm(settings: Any, name: str) -> dict[str, Any]:
    """What every operation with a norm in it takes. A backward has rstd, and needs no eps."""
    return {
        **({} if name.endswith("Backward") else {"eps": settings.eps}),
        "weight_offset": settings.weight_offset,
        "rounding": "llama" if settings.llama_rounding else "single",
        **_native_options(settings),
    }


def checked_norm_numbers(
    dtype: torch.dtype, eps: float | None, weight_offset: float, rounding: Rounding, sm_margin: int
) -> tuple[float, float, bool]:
    """`eps`, `weight_offset` and `llama_rounding`, as plain values."""
    if eps is None:
        eps = _F64_EPS if dtype is torch.float64 else F32_EPS
    check_number("eps", eps)
    check_number("weight_offset", weight_offset)
    check_sm_margin(sm_margin)
    if rounding not in ROUNDINGS:
        raise ValueError(f"`rounding` is {rounding!r}, but must be 'single' or 'llama'")
    return float(eps), float(weight_offset), rounding == "llama"


def is_usual_eps(eps: float) -> bool:
    """PyTorch takes any, and the kernels only these."""
    return 0 <= eps <= F32_MAX


def check_number(name: str, value: object, whole: bool = False) -> None:
    """Takes what PyTorch takes for a number, which includes NumPy's scalars and tensors."""
    if isinstance(value, int) or (not whole and isinstance(value, float)):
        return
    if not hasattr(value, "__index__" if whole else "__float__"):
        kind = "an integer" if whole else "a number"
        raise TypeError(f"`{name}` must be {kind}, not {type(value).__name__}")


def check_sm_margin(sm_margin: int) -> None:
    if not isinstance(sm_margin, int) or sm_margin < 0:
        raise ValueError(f"`sm_margin` is {sm_margin!r}, but must count multiprocessors")
