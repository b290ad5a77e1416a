"""What a norm's class was shown to compute, and under which conditions."""

from typing import Literal, NamedTuple

import torch

# How the kernels give the class's result:
#   single  in one call, with one rounding.
#   llama   in one call, with a rounding before the weight too.
#   widened in one call, on the input in f32.
#   apart   with no weight or bias, which PyTorch then applies, promoting the dtype.
Plan = Literal["single", "llama", "widened", "apart"]

# The dtypes of the input and of the weight, and whether autocast is on.
Case = tuple[torch.dtype, torch.dtype | None, bool]

# The value of an attribute that does not exist. Unlike a fresh object, it survives pickling.
MISSING = ...


class Formula(NamedTuple):
    centred: bool
    weight: str | None  # the name of the attribute, as are the next two
    bias: str | None
    eps: str | float  # or the value that is written in the code
    weight_offset: float
    # The shape of a row, unless the formula holds for a last dimension of any size.
    shape: tuple[int, ...] | None = None
    # Whether the result's dimensions lie in memory in the input's order, as elementwise code gives.
    keeps_layout: bool = False
    # The other attributes that the forward reads, with the values for which this holds.
    conditions: tuple[tuple[str, object], ...] = ()
    # In any other case the class's own forward runs.
    plans: tuple[tuple[Case, Plan], ...] = ()

    def plan_in(self, dtype: torch.dtype) -> Plan | None:
        """The plan for a model that is all in `dtype`."""
        return dict(self.plans).get((dtype, dtype if self.weight else None, False))

    @property
    def rounding(self) -> Literal["single", "llama"]:
        return "llama" if self.plan_in(torch.bfloat16) in ("llama", "apart") else "single"

    def describe(self) -> str:
        words = ["layer_norm" if self.centred else "rms_norm"]
        if self.rounding == "llama":
            words.append('rounding="llama"')
        if self.weight_offset:
            words.append(f"weight_offset={self.weight_offset:g}")
        if not self.plan_in(torch.bfloat16):
            words.append("but not in bfloat16, where it rounds otherwise")
        return ", ".join(words)
