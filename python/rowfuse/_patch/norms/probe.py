"""One run of a class's forward on made-up numbers, and our formulas on the same numbers."""

import math
from collections.abc import Mapping
from typing import Final

import torch
from torch import Tensor, nn

from .formula import Formula, Plan
from .observing import Observation, observe

# Small rows show eps and where it is added. Large ones show squares that are taken in f16.
_SCALES: Final = (1.0, 1e-3, 300.0, 0.05, 1e-6, 7.0, 1e-12, 1e6)
_F16_SCALES: Final = (1.0, 1e-3, 300.0, 0.05)
# Enough values that two orders of rounding, which differ in a quarter of them, cannot agree.
_LEAST_VALUES: Final = 1024


class Probe:
    def __init__(
        self,
        module: nn.Module,
        tensor_names: list[str],
        row: tuple[int, ...],
        dtype: torch.dtype = torch.float32,
        weight_dtype: torch.dtype = torch.float32,
        outer: tuple[int, ...] | None = None,
    ) -> None:
        self.module, self.row = module, row
        generator = torch.Generator().manual_seed(0)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.float32)

        if outer is None:
            outer = (2, max(len(_SCALES), _LEAST_VALUES // math.prod(row)) // 2)
        scales = _F16_SCALES if dtype is torch.float16 else _SCALES
        by_row = [scales[i % len(scales)] for i in range(math.prod(outer))]
        x = (normal(len(by_row), math.prod(row)) + 0.5) * normal().new_tensor(by_row)[:, None]
        self.x = x.reshape(outer + row).to(dtype).requires_grad_()
        self.tensors = {
            name: nn.Parameter(normal(*row).to(weight_dtype)) for name in sorted(tensor_names)
        }

    def run(self, replaced: Mapping[str, object] | None = None) -> Observation:
        return observe(self.module, self.x, {**self.tensors, **(replaced or {})})

    def expected(self, formula: Formula, plan: Plan, eps: float | None = None) -> Tensor:
        """What `plan` gives. It is computed in f64, and rounded where the kernels round."""
        if eps is None:
            own = formula.eps
            eps = getattr(self.module, own) if isinstance(own, str) else own
        dims = list(range(-len(self.row), 0))
        x = self.x.detach().double()
        if formula.centred:
            x = x - x.mean(dims, keepdim=True)
        y = x * (x.square().mean(dims, keepdim=True) + eps).rsqrt()
        if plan in ("llama", "apart"):
            y = y.to(self.x.dtype)
        # Apart, PyTorch works in the tensors' own dtypes.
        wide = None if plan == "apart" else torch.float64
        if formula.weight:
            y = y * (self.tensors[formula.weight].detach().to(wide) + formula.weight_offset)
        if formula.bias:
            y = y + self.tensors[formula.bias].detach().to(wide)
        return y if plan == "apart" else y.to(torch.float32 if plan == "widened" else self.x.dtype)


def agree(found: Tensor, expected: Tensor, strays: float = 0.0) -> bool:
    """Equal but for f32 arithmetic. A share of `strays` may have been rounded the other way."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    found, expected = found.double(), expected.double()
    error, largest = (found - expected).abs(), expected.abs().amax(-1, keepdim=True)
    is_equal = error <= 4e-6 * expected.abs() + 2e-6 * largest
    is_near = error <= 2**-6 * largest
    return bool(is_near.all() and is_equal.double().mean() >= 1 - strays)
