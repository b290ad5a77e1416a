"""Finds which gated RMSNorm a class computes, by running its forward on probes."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import product
from typing import Final, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._core.routing import DTYPES
from ..._ops.norm import ROUNDINGS, Rounding
from ..part import Unproven
from .observing import Observation, autocast_flags, is_number, observe
from .probe import Probe, agree
from .recognising import NO_MATCH, OTHER_EPS, OUTER_SHAPES, row_shapes, tensors_of

_GATING: Final = ("silu", "sigmoid", "view", "reshape", "unflatten", "flatten")

# The dtypes of the input, the gate and the weight, and whether autocast is on.
Case = tuple[torch.dtype, torch.dtype, torch.dtype, bool]


class GatedFormula(NamedTuple):
    weight: str  # the name of the attribute
    eps: str | float  # likewise, or the value that is written in the code
    weight_offset: float
    gate_first: bool
    groups: int
    width: int | None = None  # unless the formula holds for any
    # The other attributes that the forward reads, with the values for which this holds.
    conditions: tuple[tuple[str, object], ...] = ()
    # In any other case the class's own forward runs.
    plans: tuple[tuple[Case, Rounding], ...] = ()

    def plan_in(self, dtype: torch.dtype) -> Rounding | None:
        """The rounding for a model that is all in `dtype`."""
        return dict(self.plans).get((dtype, dtype, dtype, False))

    def describe(self) -> str:
        words = ["rms_norm", "gate_first=True" if self.gate_first else "gated"]
        if self.groups > 1:
            words.append(f"groups={self.groups}")
        if self.plan_in(torch.bfloat16) == "llama":
            words.append('rounding="llama"')
        if self.weight_offset:
            words.append(f"weight_offset={self.weight_offset:g}")
        return ", ".join(words)


def takes_two(kind: type[nn.Module]) -> bool:
    _, *parameters = inspect.signature(kind.forward).parameters.values()
    return [each.kind for each in parameters] == [inspect.Parameter.POSITIONAL_OR_KEYWORD] * 2


class GatedProbe(Probe):
    def __init__(
        self,
        module: nn.Module,
        names: list[str],
        width: int,
        dtypes: tuple[torch.dtype, ...] = (torch.float32,) * 3,
        outer: tuple[int, ...] | None = None,
    ) -> None:
        super().__init__(module, names, (width,), dtypes[0], dtypes[2], outer)
        gate = torch.randn(self.x.shape, generator=torch.Generator().manual_seed(1)) * 3
        self.gate = gate.to(dtypes[1]).requires_grad_()

    def run(self, replaced: Mapping[str, object] | None = None) -> Observation:
        attributes = {**self.tensors, **(replaced or {})}
        return observe(self.module, self.x, attributes, self.gate, also=_GATING)

    def matches(
        self, found: Tensor, formula: GatedFormula, rounding: Rounding, eps: float | None = None
    ) -> bool:
        if eps is None:
            eps = getattr(self.module, formula.eps) if isinstance(formula.eps, str) else formula.eps
        dtype, gate = self.x.dtype, F.silu(self.gate.detach().double())
        x = self.x.detach().double() * (gate if formula.gate_first else 1)
        x = x.unflatten(-1, (formula.groups, -1))
        y = (x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()).flatten(-2)
        y = y.to(dtype) if rounding == "llama" else y
        y = y * (self.tensors[formula.weight].detach().double() + formula.weight_offset)
        # A class may round between the weight and the gate too, where the kernel does not.
        results = [y] if formula.gate_first else [y * gate, y.to(dtype) * gate]
        strays = 0.0 if dtype is torch.float32 else 0.01
        return any(agree(found, each.to(dtype), strays) for each in results)


def recognise(module: nn.Module) -> GatedFormula:
    """Raises `Unproven` unless the class computes a gated norm, as `module` is set up."""
    refusals = []
    for width, *more in row_shapes(module):
        try:
            if not more:
                probe = GatedProbe(module, list(tensors_of(module)), width)
                return _with_its_limits(module, _formula_in_f32(probe), width)
        except Unproven as refusal:
            refusals.append(refusal)
    raise refusals[0]


def _formula_in_f32(probe: GatedProbe) -> GatedFormula:
    seen, (width,) = probe.run(), probe.row
    tensors = [name for name in seen.reads if name in probe.tensors]
    numbers = list(dict.fromkeys([0.0, 1.0, *seen.numbers()]))
    attributes = [name for name, value in seen.reads.items() if is_number(value)]
    sizes = [each for each in seen.reads.values() if type(each) is int and each > 0]
    divisors = [each for each in sizes if width % each == 0]
    every_eps: list[str | float] = [*attributes, *numbers]
    for groups, offset, gate_first, eps in product(
        {1, *divisors, *(width // each for each in divisors)}, (0.0, 1.0), (False, True), every_eps
    ):
        if len(tensors) != 1:
            break
        formula = GatedFormula(tensors[0], eps, offset, gate_first, groups)
        if probe.matches(seen.result, formula, "single") and (
            not isinstance(eps, str)
            or probe.matches(probe.run({eps: OTHER_EPS}).result, formula, "single", OTHER_EPS)
        ):
            return formula
    raise Unproven(NO_MATCH)


def _with_its_limits(module: nn.Module, formula: GatedFormula, width: int) -> GatedFormula:
    names = [formula.weight]
    probe = GatedProbe(module, names, width)
    usual = probe.run()
    reads = dict(usual.reads)

    def behaves_the_same(other: GatedProbe, **replaced: object) -> bool:
        with suppress(Unproven):
            seen = other.run(replaced)
            reads.update(seen.reads)
            return seen.names() == usual.names() and other.matches(seen.result, formula, "single")
        return False

    shaped = (GatedProbe(module, names, width, outer=each) for each in OUTER_SHAPES)
    if not all(map(behaves_the_same, shaped)):
        raise Unproven("it does not normalise the last dimension of every input")
    many = torch.empty((2**12, 2**20, width), device="meta")
    weight = {formula.weight: many.new_empty(width)}
    if (
        usual.asks_sizes
        and observe(module, many, weight, many, also=_GATING).names() != usual.names()
    ):
        raise Unproven("its forward depends on the number of rows")
    if not all(behaves_the_same(probe, training=mode) for mode in (False, True)):
        raise Unproven("its forward differs between training and evaluation")
    with torch.no_grad():
        if not behaves_the_same(probe):
            raise Unproven("its forward differs when there is no gradient")
    is_general = (
        formula.groups == 1
        and not usual.asks_sizes
        and all(behaves_the_same(GatedProbe(module, names, other)) for other in (19, 2 * width))
    )
    plans = tuple(_plans(module, formula, width, reads))
    free = (formula.weight, formula.eps, "training")
    conditions = tuple((name, value) for name, value in reads.items() if name not in free)
    return formula._replace(width=None if is_general else width, conditions=conditions, plans=plans)


def _plans(
    module: nn.Module, formula: GatedFormula, width: int, reads: dict[str, object]
) -> Iterator[tuple[Case, Rounding]]:
    """Each case in which the kernel gives the class's own dtype and roundings. Adds to `reads`."""
    for dtype, gate_dtype, weight_dtype in product(DTYPES, repeat=3):
        if dtype is not torch.float32 and gate_dtype is not dtype:
            continue
        dtypes = dtype, gate_dtype, weight_dtype
        probe = GatedProbe(module, [formula.weight], width, dtypes)
        with suppress(Unproven):
            seen = probe.run()
            reads.update(seen.reads)
            for rounding in [
                each for each in ROUNDINGS if probe.matches(seen.result, formula, each)
            ][:1]:
                yield (*dtypes, False), rounding
                with autocast_flags():
                    under_autocast = probe.run()
                reads.update(under_autocast.reads)
                if seen.ignores_autocast() and under_autocast.steps == seen.steps:
                    yield (*dtypes, True), rounding
