"""Finds which of our formulas a class computes, by running its forward on probes."""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import permutations, product
from typing import Any, Final, get_args

import torch
from torch import Tensor, nn

from ..._core.observing import Observation, autocast_flags, is_number
from ..._core.routing import DTYPES
from ..._core.sites import Unproven
from .formula import Case, Formula, Plan
from .probe import Probe

_OTHER_EPS: Final = 0.37
_LARGEST_ROW: Final = 2**22
# The dimensions that count rows: a norm over dimension 1 or 2 is over the last only at one rank.
_OUTER_SHAPES: Final = ((), (1,), (3,), (1, 1), (2, 3, 2), (2, 1, 3, 2))


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """FSDP keeps a weight as a plain attribute."""
    members = {**vars(module), **module._parameters, **module._buffers}
    return {name: each for name, each in members.items() if isinstance(each, Tensor)}


def row_shapes(module: nn.Module) -> list[tuple[int, ...]]:
    """Shapes to try. The weight's may be of no use: sharding leaves it empty, or a fragment."""
    shapes = [tuple(each.shape) for each in tensors_of(module).values()]
    for value in vars(module).values():
        sizes = tuple(value) if isinstance(value, tuple) else (value,)
        if all(type(size) is int for size in sizes):
            shapes.append(sizes)
    usable = [each for each in shapes if each and min(each) > 1 and math.prod(each) <= _LARGEST_ROW]
    return list(dict.fromkeys([*usable, (64,)]))


def recognise(module: nn.Module) -> Formula:
    """Raises `Unproven` unless the class computes one of our formulas, as `module` is set up."""
    refusals = []
    for row in row_shapes(module):
        try:
            formula = _formula_in_f32(Probe(module, list(tensors_of(module)), row))
        except Unproven as refusal:
            refusals.append(refusal)
        else:
            return _with_its_limits(module, formula, row)
    raise refusals[0]


def _formula_in_f32(probe: Probe) -> Formula:
    seen = probe.run()
    for formula in _candidates(probe, seen):
        if probe.matches(seen.result, formula):
            if not isinstance(formula.eps, str):
                return formula
            with suppress(Unproven):
                other = probe.run({formula.eps: _OTHER_EPS}).result
                if probe.matches(other, formula, eps=_OTHER_EPS):
                    return formula
    raise Unproven("it computes none of our formulas")


def _candidates(probe: Probe, seen: Observation) -> Iterator[Formula]:
    tensors = [name for name in seen.reads if name in probe.tensors]
    if len(tensors) > 2:
        raise Unproven(f"its forward depends on {len(tensors)} tensors")
    numbers = list(dict.fromkeys([0.0, 1.0, *seen.numbers()]))
    attributes = [name for name, value in seen.reads.items() if is_number(value)]
    # Without an eps of its own, `torch.nn.functional.rms_norm` takes that of f32.
    every_eps: list[str | float] = [*attributes, *numbers, torch.finfo(torch.float32).eps]
    if not probe.gates:
        offsets = numbers if tensors else [0.0]
        for order, offset, centred, eps in product(
            permutations(tensors), offsets, (False, True), every_eps
        ):
            weight, bias = (*order, None, None)[:2]
            yield Formula(centred, weight, bias, eps, offset)
    elif len(tensors) == len(probe.row) == 1:
        (width,), sizes = probe.row, [it for it in seen.reads.values() if type(it) is int]
        divisors = [each for each in sizes if each > 0 and width % each == 0]
        counts = {1, *divisors, *(width // each for each in divisors)}
        gatings: Any = product(("last", "first"), sorted(counts))
        for gating, offset, eps in product(gatings, (0.0, 1.0), every_eps):
            yield Formula(False, tensors[0], None, eps, offset, *gating)


def _with_its_limits(module: nn.Module, formula: Formula, row: tuple[int, ...]) -> Formula:
    names = [name for name in (formula.weight, formula.bias) if name]
    probe = Probe(module, names, row)
    usual = probe.run()
    reads = dict(usual.reads)

    def has_the_usual_steps(seen: Observation, other_row: tuple[int, ...] = row) -> bool:
        # Another width may show among the constants, as may the sizes by which groups are made.
        is_comparable = other_row == row and not formula.gate
        return seen.steps == usual.steps if is_comparable else seen.names() == usual.names()

    def behaves_the_same(other: Probe, **replaced: object) -> bool:
        with suppress(Unproven):
            seen = other.run(replaced)
            reads.update(seen.reads)
            return has_the_usual_steps(seen, other.row) and other.matches(seen.result, formula)
        return False

    if not all(behaves_the_same(Probe(module, names, row, outer=each)) for each in _OUTER_SHAPES):
        raise Unproven("it does not normalise the last dimensions of every input")
    if usual.asks_sizes():
        many = torch.empty((2**12, 2**20, *row), dtype=torch.float32, device="meta")
        if not has_the_usual_steps(probe.run({name: many.new_empty(row) for name in names}, many)):
            raise Unproven("its forward depends on the number of rows")
    if not all(behaves_the_same(probe, training=mode) for mode in (False, True)):
        raise Unproven("its forward differs between training and evaluation")
    with torch.no_grad():
        if not behaves_the_same(probe):
            raise Unproven("its forward differs when there is no gradient")
    is_general = (len(row), formula.groups) == (1, 1) and all(
        behaves_the_same(Probe(module, names, (width,))) for width in (19, row[0] + 8)
    )
    plans = dict(_plans(module, formula, names, row, reads))
    free = (*names, formula.eps, "training")
    return formula._replace(
        shape=None if is_general else row,
        keeps_layout=bool(formula.gate) or _keeps_layout(probe),
        conditions=tuple((name, value) for name, value in reads.items() if name not in free),
        plans=plans,
    )


def _keeps_layout(probe: Probe) -> bool:
    seen = probe.run(x=probe.x.transpose(0, 1))
    # On a GPU `rms_norm` is one kernel, whose result is contiguous.
    return not seen.result.is_contiguous() and "rms_norm" not in seen.names()


def _plans(
    module: nn.Module,
    formula: Formula,
    names: list[str],
    row: tuple[int, ...],
    reads: dict[str, object],
) -> Iterator[tuple[Case, Plan]]:
    """Each case in which a plan gives the class's own dtype and roundings. Adds to `reads`."""
    plans = ("single", "llama") if formula.gate else get_args(Plan)
    for dtypes in product(DTYPES, DTYPES if names else [None], DTYPES if formula.gate else [None]):
        if dtypes[0] is not torch.float32 and dtypes[2] not in (None, dtypes[0]):
            continue
        probe = Probe(module, names, row, dtypes)
        with suppress(Unproven):
            seen = probe.run()
            reads.update(seen.reads)
            if plan := next((it for it in plans if probe.matches(seen.result, formula, it)), None):
                yield (*dtypes, False), plan
                with autocast_flags():
                    under_autocast = probe.run()
                reads.update(under_autocast.reads)
                if seen.ignores_autocast() and under_autocast.steps == seen.steps:
                    yield (*dtypes, True), plan
