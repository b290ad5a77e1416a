"""Finds which of our formulas a class computes, by running its forward on probes."""

import inspect
import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import permutations, product
from typing import Final, get_args

import torch
from torch import Tensor, nn

from ..._core.routing import DTYPES
from ..part import Unproven
from .formula import Case, Formula, Plan
from .observing import Observation, autocast_flags, is_number, observe
from .probe import Probe, agree

NO_MATCH: Final = "it computes none of our formulas"
OTHER_EPS: Final = 0.37
_LARGEST_ROW: Final = 2**22
# The dimensions that count rows: a norm over dimension 1 or 2 is over the last only at one rank.
OUTER_SHAPES: Final = ((), (1,), (3,), (1, 1), (2, 3, 2), (2, 1, 3, 2))


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """FSDP keeps a weight as a plain attribute."""
    members = {**vars(module), **module._parameters, **module._buffers}
    return {name: each for name, each in members.items() if isinstance(each, Tensor)}


def input_name(kind: type[nn.Module]) -> str:
    _, *parameters = inspect.signature(kind.forward).parameters.values()
    if len(parameters) != 1 or parameters[0].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD:
        names = ", ".join(f"`{each.name}`" for each in parameters)
        raise Unproven(f"its forward takes {names or 'nothing'}, not one tensor")
    return parameters[0].name


def recognise(module: nn.Module) -> Formula:
    """Raises `Unproven` unless the class computes one of our formulas, as `module` is set up."""
    input_name(type(module))
    names = list(tensors_of(module))
    refusals = []
    for row in row_shapes(module):
        try:
            formula = _formula_in_f32(Probe(module, names, row))
        except Unproven as refusal:
            refusals.append(refusal)
        else:
            return _with_its_limits(module, formula, row)
    raise refusals[0]


def row_shapes(module: nn.Module) -> list[tuple[int, ...]]:
    """Shapes to try. The weight's may be of no use: sharding leaves it empty, or a fragment."""
    shapes = [tuple(each.shape) for each in tensors_of(module).values()]
    for value in vars(module).values():
        sizes = tuple(value) if isinstance(value, tuple) else (value,)
        if all(type(size) is int for size in sizes):
            shapes.append(sizes)
    usable = [each for each in shapes if each and min(each) > 1 and math.prod(each) <= _LARGEST_ROW]
    return list(dict.fromkeys([*usable, (64,)]))


def _formula_in_f32(probe: Probe) -> Formula:
    seen = probe.run()
    tensors = [name for name in seen.reads if name in probe.tensors]
    if len(tensors) > 2:
        raise Unproven(f"its forward depends on {len(tensors)} tensors")
    numbers = list(dict.fromkeys([0.0, 1.0, *seen.numbers()]))
    attributes = [name for name, value in seen.reads.items() if is_number(value)]
    # Without an eps of its own, `torch.nn.functional.rms_norm` takes that of f32.
    every_eps: list[str | float] = [*attributes, *numbers, torch.finfo(torch.float32).eps]
    offsets = numbers if tensors else [0.0]
    for order, offset, centred, eps in product(
        permutations(tensors), offsets, (False, True), every_eps
    ):
        weight, bias = (*order, None, None)[:2]
        formula = Formula(centred, weight, bias, eps, offset)
        if not agree(seen.result, probe.expected(formula, "single")):
            continue
        if not isinstance(eps, str) or _follows_eps(probe, formula, eps):
            return formula
    raise Unproven(NO_MATCH)


def _follows_eps(probe: Probe, formula: Formula, attribute: str) -> bool:
    with suppress(Unproven):
        found = probe.run({attribute: OTHER_EPS}).result
        return agree(found, probe.expected(formula, "single", OTHER_EPS))
    return False


def _with_its_limits(module: nn.Module, formula: Formula, row: tuple[int, ...]) -> Formula:
    names = [name for name in (formula.weight, formula.bias) if name]
    probe = Probe(module, names, row)
    usual = probe.run()
    reads = dict(usual.reads)

    def behaves_the_same(other: Probe, **replaced: object) -> bool:
        with suppress(Unproven):
            seen = other.run(replaced)
            reads.update(seen.reads)
            # Another width may show among the constants.
            is_same = (
                seen.steps == usual.steps if other.row == row else seen.names() == usual.names()
            )
            return is_same and agree(seen.result, other.expected(formula, "single"))
        return False

    if not all(behaves_the_same(Probe(module, names, row, outer=each)) for each in OUTER_SHAPES):
        raise Unproven("it does not normalise the last dimensions of every input")
    if usual.asks_sizes and _on_many_rows(probe).steps != usual.steps:
        raise Unproven("its forward depends on the number of rows")
    if not all(behaves_the_same(probe, training=mode) for mode in (False, True)):
        raise Unproven("its forward differs between training and evaluation")
    with torch.no_grad():
        if not behaves_the_same(probe):
            raise Unproven("its forward differs when there is no gradient")
    is_general = len(row) == 1 and all(
        behaves_the_same(Probe(module, names, (width,))) for width in (19, row[0] + 8)
    )
    plans = tuple(_plans(module, formula, names, row, reads))
    free = (*names, formula.eps, "training")
    return formula._replace(
        shape=None if is_general else row,
        keeps_layout=_keeps_layout(probe),
        conditions=tuple((name, value) for name, value in reads.items() if name not in free),
        plans=plans,
    )


def _on_many_rows(probe: Probe) -> Observation:
    x = torch.empty((2**12, 2**20, *probe.row), dtype=torch.float32, device="meta")
    return observe(probe.module, x, {name: t.to("meta") for name, t in probe.tensors.items()})


def _keeps_layout(probe: Probe) -> bool:
    swapped = probe.x.transpose(0, 1)
    seen = observe(probe.module, swapped, probe.tensors)
    # On a GPU `rms_norm` is one kernel, whose result is contiguous.
    return not seen.result.is_contiguous() and all(name != "rms_norm" for name, _ in seen.steps)


def _plans(
    module: nn.Module,
    formula: Formula,
    names: list[str],
    row: tuple[int, ...],
    reads: dict[str, object],
) -> Iterator[tuple[Case, Plan]]:
    """Each case in which a plan gives the class's own dtype and roundings. Adds to `reads`."""
    for dtype, weight_dtype in product(DTYPES, DTYPES if names else [None]):
        probe = Probe(module, names, row, dtype, weight_dtype or dtype)
        with suppress(Unproven):
            seen = probe.run()
            reads.update(seen.reads)
            plans = (
                each
                for each in get_args(Plan)
                if agree(seen.result, probe.expected(formula, each), strays=0.01)
            )
            if not (plan := next(plans, None)):
                continue
            yield (dtype, weight_dtype, False), plan
            with autocast_flags():
                under_autocast = probe.run()
            reads.update(under_autocast.reads)
            if seen.ignores_autocast() and under_autocast.steps == seen.steps:
                yield (dtype, weight_dtype, True), plan
