"""One run of a class's forward on made-up numbers, and our formulas on the same numbers."""

import inspect
import math
from collections.abc import Mapping
from typing import Any, Final

import torch
from torch import Tensor, nn

from ..._core.observing import Observation, observe
from ..._core.sites import Unproven
from .formula import Formula, Plan

# Small rows show eps and where it is added. Large ones show squares that are taken in f16.
_SCALES: Final = (1.0, 1e-3, 300.0, 0.05, 1e-6, 7.0, 1e-12, 1e6)
_F16_SCALES: Final = (1.0, 1e-3, 300.0, 0.05)
# Enough values that two orders of rounding, which differ in a quarter of them, cannot agree.
_LEAST_VALUES: Final = 1024
_GATING: Final = ("silu", "sigmoid", "view", "reshape", "unflatten", "flatten")


def argument_names(kind: Any) -> list[str]:
    """Of the input, and of the gate if there is one."""
    _, *parameters = inspect.signature(kind.forward).parameters.values()
    are_positional = all(each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters)
    if len(parameters) not in (1, 2) or not are_positional:
        names = ", ".join(f"`{each.name}`" for each in parameters)
        raise Unproven(f"its forward takes {names or 'nothing'}, not one tensor")
    return [each.name for each in parameters]


class Probe:
    def __init__(
        self,
        module: nn.Module,
        tensor_names: list[str],
        row: tuple[int, ...],
        dtypes: tuple[torch.dtype | None, ...] = (torch.float32,) * 3,
        outer: tuple[int, ...] | None = None,
    ) -> None:
        self.module, self.row = module, row
        generator = torch.Generator().manual_seed(0)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.float32)

        if outer is None:
            outer = (2, max(len(_SCALES), _LEAST_VALUES // math.prod(row)) // 2)
        scales = _F16_SCALES if dtypes[0] is torch.float16 else _SCALES
        by_row = [scales[i % len(scales)] for i in range(math.prod(outer))]
        x = (normal(len(by_row), math.prod(row)) + 0.5) * normal().new_tensor(by_row)[:, None]
        self.x = x.reshape(outer + row).to(dtypes[0]).requires_grad_()
        self.tensors = {
            name: nn.Parameter(normal(*row).to(dtypes[1])) for name in sorted(tensor_names)
        }
        self.gates = [
            (3 * normal(*self.x.shape)).to(dtypes[2]).requires_grad_()
            for _ in argument_names(type(module))[1:]
        ]

    def run(self, replaced: Mapping[str, object] | None = None, x: Any = None) -> Observation:
        """Another `x` also serves as the gate."""
        inputs = [self.x, *self.gates] if x is None else [x] * (1 + len(self.gates))
        attributes = {**self.tensors, **(replaced or {})}
        also = _GATING if self.gates else ()
        return observe(self.module, inputs[0], attributes, *inputs[1:], also=also)

    def matches(
        self, found: Tensor, formula: Formula, plan: Plan = "single", eps: float | None = None
    ) -> bool:
        """Whether `plan` gives it. That is computed in f64, and rounded where the kernels round."""
        if eps is None:
            own = formula.eps
            eps = getattr(self.module, own) if isinstance(own, str) else own
        dtype, x = self.x.dtype, self.x.detach().double()
        gate = torch._C._nn.silu(self.gates[0].detach().double()) if formula.gate else 1.0
        rows = (x * gate if formula.gate == "first" else x).flatten(-len(self.row))
        rows = rows.unflatten(-1, (formula.groups, -1))
        if formula.centred:
            rows = rows - rows.mean(-1, keepdim=True)
        y = (rows * (rows.square().mean(-1, keepdim=True) + eps).rsqrt()).view(x.shape)
        if plan in ("llama", "apart"):
            y = y.to(dtype)
        # Apart, PyTorch works in the tensors' own dtypes.
        wide = None if plan == "apart" else torch.float64
        if formula.weight:
            y = y * (self.tensors[formula.weight].detach().to(wide) + formula.weight_offset)
        if formula.bias:
            y = y + self.tensors[formula.bias].detach().to(wide)
        # A class may round between the weight and the gate too, where the kernel does not.
        results = [y * gate, y.to(dtype) * gate] if formula.gate == "last" else [y]
        result_dtype = {"apart": y.dtype, "widened": torch.float32}.get(plan, dtype)
        is_exact = all(each.dtype is torch.float32 for each in (self.x, *self.tensors.values()))
        return any(_agree(found, it.to(result_dtype), 0 if is_exact else 0.01) for it in results)


def _agree(found: Tensor, expected: Tensor, strays: float) -> bool:
    """Equal but for f32 arithmetic. A share of `strays` may have been rounded the other way."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    found, expected = found.double(), expected.double()
    error, largest = (found - expected).abs(), expected.abs().amax(-1, keepdim=True)
    is_equal = error <= 4e-6 * expected.abs() + 2e-6 * largest
    is_near = error <= 2**-6 * largest
    return bool(is_near.all() and is_equal.double().mean() >= 1 - strays)
