"""What a norm's class was shown to compute, and under which conditions."""

from typing import Literal, NamedTuple

import torch

# How the kernels give the class's result:
#   single  in one call, with one rounding.
#   llama   in one call, with a rounding before the weight too.
#   widened in one call, on the input in f32.
#   apart   with no weight or bias, which PyTorch then applies, promoting the dtype.
Plan = Literal["single", "llama", "widened", "apart"]

# The dtypes of the input, the weight and the gate, and whether autocast is on.
Case = tuple[torch.dtype, torch.dtype | None, torch.dtype | None, bool]


class Formula(NamedTuple):
    centred: bool
    weight: str | None  # the name of the attribute, as are the next two
    bias: str | None
    eps: str | float  # or the value that is written in the code
    weight_offset: float
    # When a second argument's SiLU multiplies: before the norm, or after the weight.
    gate: Literal["first", "last"] | None = None
    groups: int = 1
    # The shape of a row, unless the formula holds for a last dimension of any size.
    shape: tuple[int, ...] | None = None
    # Whether the result's dimensions lie in memory in the input's order, as elementwise code gives.
    keeps_layout: bool = False
    # The other attributes that the forward reads, with the values for which this holds.
    conditions: tuple[tuple[str, object], ...] = ()
    # In any other case the class's own forward runs.
    plans: dict[Case, Plan] = {}  # noqa: RUF012, for nothing changes it

    def plan_in(self, dtype: torch.dtype) -> Plan | None:
        """The plan for a model that is all in `dtype`."""
        weight, gate = dtype if self.weight else None, dtype if self.gate else None
        return self.plans.get((dtype, weight, gate, False))

    def describe(self) -> str:
        plan = self.plan_in(torch.bfloat16)
        words = {
            "layer_norm" if self.centred else "rms_norm": True,
            "gate_first=True" if self.gate == "first" else "gated": self.gate,
            f"groups={self.groups}": self.groups > 1,
            'rounding="llama"': plan in ("llama", "apart"),
            f"weight_offset={self.weight_offset:g}": self.weight_offset,
            "but not in bfloat16, where it rounds otherwise": not plan,
        }
        return ", ".join(word for word, applies in words.items() if applies)
