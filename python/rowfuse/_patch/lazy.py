"""A value that a rewritten forward has asked for, and that is not computed yet.

Waiting lets the next operation absorb it into one kernel. That is allowed only if nothing else will
use the value, so nobody can miss it, its gradient or a hook on it.
"""

from operator import sub
from typing import Any, Final

from torch import Tensor

from .. import _native

# The kinds of use that a variable may have ahead of it.
READ, ADDED, RETURNED = 1, 2, 4
# The classes of lazy values. A test against this takes a third of the time of `isinstance`.
LAZY: Final[set[type]] = set()
# The methods that a `View` may stand for.
VIEWS: Final = {"view", "reshape", "transpose", "unflatten"}


class _Recipe:
    is_a_sum = False
    # It reads nothing but its first operand, so it can wait while a linear runs on another tensor.
    can_outwait_a_linear = False
    get: Any

    def __init_subclass__(cls) -> None:
        LAZY.add(cls)

    def like(self, with_dtype: bool) -> Any:
        """A tensor that has the value's shape and device, and perhaps its dtype."""
        return self.get()

    def given(self) -> Any:
        """What the forward's caller gets."""
        return self.get()


class Lazy(_native.Lazy, _Recipe):
    """A value of a block, which compiled code never has. Its native base is as `Traceable`."""


class Traceable(_Recipe):
    compute: Any
    value: Any = None
    # Its uses as an operand, or as a part of the expression that is being evaluated.
    holds = 1
    # For each variable that holds it, the kinds of use that are still ahead. Never set in place.
    claims: dict[int, int] = {}  # noqa: RUF012
    is_absorbed = False

    def __init__(self, scope: Any, *operands: Any) -> None:
        self.scope, self.operands = scope, operands
        scope.pending.append(self)

    def get(self) -> Any:
        if self.value is None:
            self.value, self.operands = self.compute(), ()
        return self.value

    def is_only_for(self, consumers: int, other_use: int = 0) -> bool:
        is_unclaimed = {*self.claims.values()} <= {0, other_use}
        return is_unclaimed and self.holds == consumers and self.value is None

    def take(self, variable: int, _use: int, later_uses: int) -> Any:
        self.holds, self.claims = self.holds + 1, {**self.claims, variable: later_uses}
        return self if self.value is None else self.value

    def hold(self, variable: int, uses: int) -> Any:
        self.holds, self.claims = self.holds - 1, {**self.claims, variable: uses}
        return self if self.value is None else self.value

    def narrow(self, fewer: tuple[tuple[int, int], ...]) -> None:
        """A branch has been chosen, and the uses in the other will not come."""
        for variable, uses in fewer:
            if variable in self.claims:
                self.claims[variable] &= uses


def force(value: Any) -> Any:
    return value.get() if type(value) in LAZY else value


def peek(value: Any, with_dtype: bool = False) -> Any:
    if type(value) not in LAZY:
        return value
    return value.like(with_dtype) if value.value is None else value.value


def origin(value: Any) -> Any:
    """The nearest tensor that it comes from. Nothing is computed."""
    while type(value) in LAZY:
        value = value.operands[0] if value.value is None else value.value
    return value


def give(value: Any) -> Any:
    if type(value) not in LAZY:
        return value
    value.holds -= 1
    return value.given()


class Several(Traceable):
    """A tuple on its way to being unpacked or returned."""

    def __init__(self, *items: Any) -> None:
        self.operands = items

    def hold(self, _variable: int, _uses: int) -> Any:
        return self.get()

    def compute(self) -> Any:
        return tuple([force(each) for each in self.operands])

    def given(self) -> Any:
        # In turn, so that none absorbs one that the caller gets too.
        return tuple([give(each) for each in self.operands])


class View(Lazy):
    """Its operands are a lazy value, the name of a method, and that method's arguments."""

    can_outwait_a_linear = True

    def compute(self) -> Any:
        source, name, arguments = self.operands
        return getattr(source.get(), name)(*arguments)


class Halves(Lazy):
    """`chunk(2, -1)`, each of whose results is a `View` of this."""

    def compute(self) -> Any:
        return force(self.operands[0]).chunk(2, -1)


class Columns(Lazy):
    """Its operands are a lazy value, and a slice of its last dimension."""

    def compute(self) -> Any:
        return self.operands[0].get()[..., self.operands[1]]


def split(pending: list[Any]) -> None:
    """Makes one split of waiting slices that cut up a value which nothing else reads. Its backward
    is one copy, where that of each slice would fill a whole gradient."""
    pieces = [it for it in pending if type(it) is Columns and it.value is None]
    sources = {it.operands[0] for it in pieces}
    if len(sources) != 1 or not (source := sources.pop()).is_only_for(len(pieces)):
        return
    if type(whole := source.get()) is not Tensor or whole.is_nested:
        return
    starts, stops, _ = zip(*[it.operands[1].indices(whole.size(-1)) for it in pieces], strict=True)
    sizes = [*map(sub, stops, starts)]
    if (*starts, whole.size(-1)) == (0, *stops) and min(sizes) > 0:
        # Unlike a plain split's results, and as slices do, these allow a write in place.
        for each, part in zip(pieces, whole.unsafe_split_with_sizes(sizes, -1), strict=True):
            each.value = part
