"""Finds whether a layer is a chain of calls of its children, with residual adds between them."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Final, Literal, NamedTuple

from ..norms.observing import is_constant, is_number
from ..part import Unproven
from .symbols import Symbol
from .tracing import Trace

# The key of the value that runs along the chain. Constants have the keys below it.
HIDDEN: Final = -1
_NO_MATCH: Final = "its forward is not one chain of children and residual adds"

# Which operand of the add is the residual. That decides the layout of the sum.
Add = Literal["", "left", "right"]


@dataclass
class Call:
    child: str
    args: tuple[int | str, ...]  # keys, as are the values of the next
    kwargs: tuple[tuple[str, int | str], ...]
    is_unary: bool
    add: Add  # before the call
    forks: bool = False  # whether its input is the residual of the next add
    index: int | None = None  # of the item of its result that goes on
    scale: float | None = None  # by which that is multiplied
    feeds: "Call | None" = None  # the next call, if nothing else sees this one's result
    closes: bool = False  # whether all that follows that call is the add of this one's input


class Plan(NamedTuple):
    input: int | str  # a position or a keyword
    calls: list[Call]
    last_add: Add
    constants: dict[int | str, object]
    returns_tuple: bool


class _Chain:
    def __init__(self, first: Symbol) -> None:
        self.first = self.hidden = first
        self.calls: list[Call] = []
        self.constants: dict[int | str, object] = {}
        self.add: Add = ""
        # The calls since the last add, each with its input.
        self.branch: list[tuple[Call, Symbol]] = []

    def advances(self, value: object) -> bool:
        """Whether `value` is the chain's last value. It may pick an item of a child's result."""
        if isinstance(value, Symbol) and value.op_ == "item":
            source, index = value.args_
            if source is self.hidden and source.op_ == "child":
                self.calls[-1].index, self.hidden = index, value
        return value is self.hidden

    def key(self, value: Any) -> int | str:
        if self.advances(value):
            return HIDDEN
        if isinstance(value, Symbol) and value.op_ == "input":
            key: int | str = value.args_[0]
            return key
        if not is_constant(value):
            raise Unproven(_NO_MATCH)
        self.constants[HIDDEN - 1 - len(self.constants)] = value
        return HIDDEN - len(self.constants)

    def follow_call(self, step: Symbol) -> None:
        child, *given = step.args_
        args = tuple(map(self.key, given))
        kwargs = tuple((name, self.key(each)) for name, each in step.kwargs_.items())
        if [*args, *(key for _, key in kwargs)].count(HIDDEN) != 1:
            raise Unproven(_NO_MATCH)
        self.calls.append(Call(child, args, kwargs, args == (HIDDEN,) and not kwargs, self.add))
        self.branch.append((self.calls[-1], self.hidden))
        self.add = ""

    def follow_add(self, left: object, right: object) -> None:
        self.add = "left" if self.advances(right) else "right" if self.advances(left) else ""
        residual = left if self.add == "left" else right
        forks = [call for call, input in self.branch if input is residual]
        if not self.add or not forks:
            raise Unproven(_NO_MATCH)
        forks[0].forks, self.branch = True, []

    def follow_product(self, left: object, right: object) -> None:
        value, factor = (right, left) if is_number(left) else (left, right)
        is_first = self.branch and self.calls[-1].scale is None
        if not (is_first and is_number(factor) and self.advances(value)):
            raise Unproven(_NO_MATCH)
        self.calls[-1].scale = factor


def find(trace: Trace) -> Plan:
    result, chain = trace.run_whole(), _Chain(trace.first_input())
    for step in trace.steps:
        if step.op_ == "child":
            chain.follow_call(step)
        elif step.op_ in ("add", "mul") and len(step.args_) == 2 and not step.kwargs_:
            (chain.follow_add if step.op_ == "add" else chain.follow_product)(*step.args_)
        else:
            name = step.args_[1] if step.op_ == "attribute" else step.op_
            raise Unproven(f"its forward uses `{name}`")
        chain.hidden = step
    returns_tuple = type(result) is tuple and len(result) == 1
    if not chain.advances(result[0] if returns_tuple else result):
        raise Unproven("its forward returns more than the end of its chain")
    for call, following in pairwise(chain.calls):
        if _ends_as_it_is(call) and not following.add and not following.forks:
            is_last = following is chain.calls[-1] and _ends_as_it_is(following)
            call.feeds, call.closes = following, is_last and call.forks and bool(chain.add)
    return Plan(chain.first.args_[0], chain.calls, chain.add, chain.constants, returns_tuple)


def _ends_as_it_is(call: Call) -> bool:
    return call.index is None and call.scale is None
