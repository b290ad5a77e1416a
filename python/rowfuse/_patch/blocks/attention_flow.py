"""Follows attention's forward as far as its rotary helper, to see what may be fused on the way."""

import dis
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Final, NamedTuple

from ..part import Unproven
from .symbols import Stopped, Symbol, leaves, operands_of
from .tracing import Attribute, Trace, called_child

# They leave the last of four dimensions where it is.
_TRANSPOSES: Final = ((1, 2), (2, 1), (-3, -2), (-2, -3))


class Flow(NamedTuple):
    # The children that take the forward's input alone.
    projections: tuple[str, ...] = ()
    # The two whose results become q and k, and are used in no other way.
    norms: tuple[str, ...] = ()


def follow(trace: Trace, helpers: Mapping[str, str]) -> Flow:
    """`helpers` has the name of each rotary helper, with why it is not ours, if it is not."""
    calls: list[tuple[str, tuple[Any, ...], dict[str, Any]]] = []

    def helper(name: str, /, *args: Any, **kwargs: Any) -> tuple[Symbol, Symbol]:
        trace.check_is_running()
        calls.append((name, args, kwargs))
        results = trace.record("rotated"), trace.record("rotated")
        # The next step of any kind ends the run. By then the results have been assigned.
        trace.is_finished = True
        return results

    remaining = None
    try:
        with suppress(Unproven):
            trace.run({name: partial(helper, name) for name in helpers})
    except Stopped as stop:
        remaining = leaves(_locals_of(trace, stop))
    if not calls:
        return Flow()
    name, args, kwargs = calls[0]
    if helpers[name]:
        raise Unproven(helpers[name])
    if len(args) != 4 or kwargs:
        raise Unproven(f"it does not give `{name}` just `q`, `k`, `cos` and `sin`")
    if remaining is None or trace.refusal:
        return Flow()
    replaceable, x = _replaceable(trace, remaining), trace.first_input()
    projections = [name for step in trace.steps if (name := called_child(step, x)) in replaceable]
    chains = [_chain_to_norm(trace, each, args, remaining) for each in args[:2]]
    norms = tuple(name for chain in chains if (name := called_child(chain)) in replaceable)
    return Flow(
        tuple(projections), norms if len(norms) == 2 and _inputs_stay(trace, chains) else ()
    )


def _locals_of(trace: Trace, stop: Stopped) -> dict[str, Any]:
    entry: Any = stop.__traceback__
    while entry.tb_frame.f_code is not trace.forward.__code__:
        entry = entry.tb_next
    return dict(entry.tb_frame.f_locals)


def _replaceable(trace: Trace, remaining: list[object]) -> set[str]:
    """The children that the code names once, to call them once."""
    code = trace.forward.__code__
    named = Counter(
        each.argval for each in dis.get_instructions(code) if each.opcode in dis.hasname
    )
    called = Counter(step.args_[0] for step in trace.steps if step.op_ == "child")
    held = [each.path_ for each in remaining if isinstance(each, Attribute)]
    used_otherwise = {path[0] for path in (*trace.reads, *held) if path}
    return {name for name in called if called[name] == named[name] == 1} - used_otherwise


def _chain_to_norm(trace: Trace, value: Any, args: object, remaining: list[object]) -> Any:
    """The step that `value` is a transpose of, if nothing else sees any value between the two."""
    uses = [each for step in trace.steps for each in operands_of(step)]
    uses += [each for each in (*leaves(args), *remaining) if isinstance(each, Symbol)]
    # Items are not steps, so they stand for what they were taken from.
    for index, each in enumerate(uses):
        while each.op_ == "item":
            uses[index] = each = each.args_[0]
    while isinstance(value, Symbol) and sum(each is value for each in uses) == 1:
        if value.op_ != "transpose":
            return value
        dims = value.args_[1:]
        if value.kwargs_ or any(type(each) is not int for each in dims) or dims not in _TRANSPOSES:
            return None
        value = value.args_[0]
    return None


def _inputs_stay(trace: Trace, norms: list[Symbol]) -> bool:
    """Whether nothing that could write to a norm's input runs between the norm and the helper."""
    x = trace.first_input()
    start = next(i for i, step in enumerate(trace.steps) if any(step is each for each in norms))
    for step in trace.steps[start:]:
        if any(step is each for each in norms):
            is_harmless = step.args_[1] is not x
        elif step.op_ == "child":
            is_harmless = bool(called_child(step, x))
        else:
            is_harmless = not step.op_.endswith("_") and not {"out", "inplace"} & {*step.kwargs_}
        if not is_harmless:
            return False
    return True
