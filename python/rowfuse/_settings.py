"""The arguments that are not tensors. The native module has the same fields, in the same order."""

from typing import Literal, NamedTuple

Rounding = Literal["single", "llama"]


class NormSettings(NamedTuple):
    centred: bool  # LayerNorm, not RMSNorm
    row_dims: int  # how many trailing dimensions make one row
    eps: float
    weight_offset: float
    llama_rounding: bool
    batch_invariant: bool = False
    sm_margin: int = 0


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
