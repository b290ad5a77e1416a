"""A value that a rewritten forward has asked for, and that is not computed yet.

Waiting lets the next operation absorb it into one kernel. That is allowed only if nothing else will
use the value, so nobody can miss it, its gradient or a hook on it.
"""

from typing import Any, Final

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


class Several(Traceable):
    """A tuple on its way to being unpacked or returned."""

    def __init__(self, *items: Any) -> None:
        self.operands = items

    def hold(self, _variable: int, _uses: int) -> Any:
        return self.get()

    def compute(self) -> Any:
        return tuple([force(each) for each in self.operands])

    def given(self) -> Any:
        for each in self.operands:
            if type(each) in LAZY:
                each.holds -= 1
        return tuple([each.given() if type(each) in LAZY else each for each in self.operands])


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
    """A slice of the last dimension. Those that cut up a value which nothing else reads are one
    split, whose backward is one copy. That of each slice would fill a whole gradient."""

    def compute(self) -> Any:
        source, own = self.operands
        waiting = [it for it in self.scope.pending if type(it) is Columns and it.value is None]
        pieces = [it for it in waiting if it.operands[0] is source]
        is_private, whole = source.is_only_for(len(pieces)), source.get()
        bounds = [it.operands[1].indices(whole.size(-1))[:2] for it in pieces]
        starts, stops = zip(*bounds, strict=True)
        sizes = [stop - start for start, stop in bounds]
        if not is_private or (*starts, whole.size(-1)) != (0, *stops) or min(sizes) <= 0:
            return whole[..., own]
        # Unlike a split's results, and as slices do, these allow a write in place.
        for each, part in zip(pieces, whole.unsafe_split_with_sizes(sizes, -1), strict=True):
            each.value = part
        return self.value
