"""Values that hold no numbers, and only note what is done to them.

Code cannot branch on one, so a run on symbols shows all that it would do to any tensor.
"""

import dis
import sys
from collections.abc import Callable, Iterator
from typing import Any, Final, NoReturn

from ..part import Unproven

_ARITHMETIC: Final = ("add", "sub", "mul", "truediv", "floordiv", "pow", "matmul")
_TESTS: Final = ("bool", "index", "float", "eq", "ne", "lt", "le", "gt", "ge", "contains")
_SPLATS: Final = ("LIST_EXTEND", "CALL_FUNCTION_EX")


class Stopped(BaseException):
    """Ends a run that has shown enough. The code that is run does not expect to catch it."""


class Tape:
    """The steps of one run, in order."""

    def __init__(self) -> None:
        self.steps: list[Symbol] = []
        self.refusal = ""
        self.is_finished = False

    def check_is_running(self) -> None:
        if self.is_finished:
            raise Stopped

    def record(self, op: str, /, *args: Any, **kwargs: Any) -> "Symbol":
        self.check_is_running()
        self.steps.append(Symbol(self, op, args, kwargs))
        return self.steps[-1]

    def refuse(self, reason: str) -> NoReturn:
        self.check_is_running()
        # It is kept here too, since the forward might catch the exception.
        self.refusal = self.refusal or reason
        raise Unproven(reason)


class Opaque:
    """Refuses to be tested or changed."""

    tape_: Tape

    def __setattr__(self, name: str, value: object) -> None:
        self.tape_.refuse(f"its forward sets `{name}`")

    def __hash__(self) -> int:
        return id(self)


class Symbol(Opaque):
    """The result of `op_`. Its fields end in an underscore to leave a tensor's names free.

    Besides the names of functions and methods, `op_` may be:
        input      `args_` has the argument's position or keyword.
        child      `args_` starts with the name of the submodule that was called.
        item       `args_` has a value and an index. It is not among the tape's steps.
        attribute  `args_` has a value and a name.
    """

    op_: str
    args_: tuple[Any, ...]
    kwargs_: dict[str, Any]

    def __init__(self, tape: Tape, op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        vars(self).update(tape_=tape, op_=op, args_=args, kwargs_=kwargs)

    def __getattr__(self, name: str) -> "Symbol":
        if name.startswith("__"):
            raise AttributeError(name)
        return self.tape_.record("attribute", self, name)

    def __call__(self, *args: Any, **kwargs: Any) -> "Symbol":
        if self.op_ != "attribute":
            self.tape_.refuse("its forward calls one of its values")
        owner, name = self.args_
        self.tape_.steps[:] = [each for each in self.tape_.steps if each is not self]
        return self.tape_.record(name, owner, *args, **kwargs)

    def __getitem__(self, index: object) -> "Symbol":
        if type(index) is int:
            return Symbol(self.tape_, "item", (self, index), {})
        return self.tape_.record("slice", self, index)

    def __iter__(self) -> Iterator["Symbol"]:
        frame = sys._getframe(1)
        now = [each for each in dis.get_instructions(frame.f_code) if each.offset <= frame.f_lasti]
        if now[-1].opname == "UNPACK_SEQUENCE":
            return iter([self[index] for index in range(now[-1].argval)])
        if now[-1].opname not in _SPLATS:
            self.tape_.refuse("its forward loops over one of its values")
        return iter([self.tape_.record("splat", self)])


def operands_of(step: Symbol) -> list[Symbol]:
    """The symbols among its arguments, at any depth."""
    return symbols_in([step.args_, step.kwargs_])


def symbols_in(value: object) -> list[Symbol]:
    return [each for each in leaves(value) if isinstance(each, Symbol)]


def leaves(value: object) -> list[object]:
    if isinstance(value, slice):
        return leaves((value.start, value.stop, value.step))
    if isinstance(value, dict):
        return leaves(list(value.values()))
    if isinstance(value, tuple | list | set):
        return [leaf for each in value for leaf in leaves(each)]
    return [value]


def _arithmetic(op: str, is_reflected: bool) -> Callable[[Symbol, object], Symbol]:
    def method(self: Symbol, other: object) -> Symbol:
        return self.tape_.record(op, *((other, self) if is_reflected else (self, other)))

    return method


def _refusing(reason: str) -> Callable[..., NoReturn]:
    def method(self: Opaque, *others: object) -> NoReturn:
        self.tape_.refuse(reason)

    return method


for _op in _ARITHMETIC:
    setattr(Symbol, f"__{_op}__", _arithmetic(_op, False))
    setattr(Symbol, f"__r{_op}__", _arithmetic(_op, True))
    setattr(Symbol, f"__i{_op}__", _refusing("its forward changes a tensor in place"))
for _op in _TESTS:
    setattr(Opaque, f"__{_op}__", _refusing("its forward branches on a value that may change"))
