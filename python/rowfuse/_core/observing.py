"""Runs a module's forward on a stand-in, and notes all that it reads and does.

Numbers alone would miss a clamp that the probe never reaches, or a branch that it never takes. So
the forward may use only plain arithmetic, and is stopped before anything else runs.
"""

import dis
import inspect
import threading
from collections import abc
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Final, NamedTuple, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .autograd import has_custom_backward
from .sites import Unproven

# The value of an attribute that does not exist. Unlike a fresh object, it survives pickling.
MISSING: Final = ...

_CONTAINERS: Final = abc.MutableMapping, abc.MutableSequence, abc.MutableSet
_QUERIES: Final = {"dtype", "is_floating_point", "promote_types", "dim", "ndim", "shape", "size"}
# Autocast has no rule for these.
_ELEMENTWISE: Final = {
    *("to", "type", "type_as", "float", "half", "bfloat16", "contiguous", "clone"),
    *("add", "radd", "iadd", "sub", "rsub", "isub", "mul", "rmul", "imul"),
    *("div", "truediv", "itruediv", "idiv"),
}
_OTHERS: Final = {
    *("pow", "square", "sqrt", "rsqrt", "reciprocal", "rdiv", "rtruediv", "addcmul"),
    *("mean", "sum", "var", "std", "var_mean", "norm", "linalg_norm", "linalg_vector_norm"),
    *("layer_norm", "rms_norm"),
}


def is_constant(value: object) -> bool:
    """Whether it cannot change unless it is assigned to, and can be compared and pickled."""
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    return value is None or value is MISSING or isinstance(value, int | float | str | torch.dtype)


def comparable(value: object) -> object:
    """A setting, in a form that is equal for modules that were built alike."""
    if isinstance(value, partial):
        return value.func, value.args, tuple(value.keywords.items())
    return value.__func__ if isinstance(value, MethodType) else value


def conditions_hold(module: nn.Module, conditions: Sequence[tuple[str, object]]) -> bool:
    for name, value in conditions:
        now = getattr(module, name, MISSING)
        # A tensor's `!=` would not give a bool.
        if now is not value and (isinstance(now, Tensor) or comparable(now) != value):
            return False
    return True


# A function's globals, one's name, and the value that a probe saw.
Global = tuple[dict[str, Any], str, object]


def globals_of(function: Any, kind: type = object) -> list[Global]:
    """What it reads, with the functions of its file and the methods of `kind` that it names.

    Raises `Unproven` if one could keep state, which a probe would change and a kernel would not.
    """
    found: list[Global] = []
    pending, seen = [function], set()
    while pending:
        if not isinstance(each := pending.pop(), FunctionType) or each in seen:
            continue
        seen.add(each)
        used = dict(inspect.getclosurevars(each).nonlocals)
        for step in _instructions(each.__code__):
            sets_a_cell = step.opname == "STORE_DEREF" and step.argval in used
            if sets_a_cell or step.opname == "STORE_GLOBAL":
                raise Unproven(f"its forward sets `{step.argval}`")
            if step.opname == "LOAD_GLOBAL" and step.argval in each.__globals__:
                value = used[step.argval] = each.__globals__[step.argval]
                if not isinstance(value, ModuleType):
                    found.append((each.__globals__, step.argval, value))
            elif step.opcode in dis.hasname:
                pending += [vars(base).get(step.argval) for base in kind.__mro__[:-2]]
        for name, value in used.items():
            # A library's own kind of dict is a registry, which a forward only reads.
            is_standard = type(value).__module__ in ("builtins", "collections")
            if isinstance(value, Tensor) or (is_standard and isinstance(value, _CONTAINERS)):
                raise Unproven(f"its forward depends on `{name}`, a {type(value).__name__}")
            if getattr(value, "__module__", None) == each.__module__:
                pending.append(value)
    return found


def globals_hold(read: list[Global]) -> bool:
    for scope, name, value in read:  # noqa: SIM110, for it runs at each call
        if scope.get(name) is not value:
            return False
    return True


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for step in dis.get_instructions(code):
        yield from _instructions(step.argval) if isinstance(step.argval, CodeType) else [step]


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


class Observation(NamedTuple):
    result: Tensor
    steps: list[tuple[str, list[object]]]  # each operation, with its dtypes and constants
    reads: dict[str, object]
    asks: set[str]  # of its tensors: "shape", "dtype" and the like

    def asks_sizes(self) -> bool:
        return not self.asks.isdisjoint({"shape", "size"})

    def names(self) -> list[str]:
        return [name for name, _ in self.steps]

    def numbers(self) -> list[float]:
        constants = (each for _, arguments in self.steps for each in arguments)
        return [float(each) for each in constants if is_number(each)]

    def ignores_autocast(self) -> bool:
        """Autocast's rules vary by device and version, but those for a norm only widen to f32."""
        return not any(
            name not in _ELEMENTWISE and (torch.float16 in given or torch.bfloat16 in given)
            for name, given in self.steps
        )


class Recorder(TorchFunctionMode):
    """Allows plain arithmetic, and the operations that are named in `also`."""

    def __init__(self, also: Collection[str] = ()) -> None:
        super().__init__()
        self.also = also
        self.steps: list[tuple[str, list[object]]] = []
        self.asks: set[str] = set()
        self.refusal = ""

    def refuse(self, reason: str) -> Unproven:
        # It is kept here too, since the forward might catch the exception.
        self.refusal = self.refusal or reason
        return Unproven(reason)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__.strip("_")
        kwargs = kwargs or {}
        if name in _QUERIES:
            self.asks.add(name)
        elif name in _ELEMENTWISE or name in _OTHERS or name in self.also:
            given = [*args, *kwargs.values()]
            if name not in self.also and any(isinstance(it, torch.device | str) for it in given):
                raise self.refuse(f"its forward gives `{name}` a device or a mode")
            constants = [each for each in given if isinstance(each, int | float | torch.dtype)]
            dtypes = [each.dtype for each in given if isinstance(each, Tensor)]
            self.steps.append((name, [*dtypes, *constants]))
        else:
            raise self.refuse(f"its forward uses `{name}`")
        return func(*args, **kwargs)


def observe(
    module: nn.Module,
    x: Tensor,
    replaced: Mapping[str, object],
    *more: Tensor,
    also: Collection[str] = (),
) -> Observation:
    """Runs the forward of `module`'s class on `x` and `more`, as if `replaced` were set on it.

    The module itself is only read, and any tensor of its that the forward needs must be replaced.
    """
    recorder, reads = Recorder(also), dict[str, object]()

    def read(stand_in: object, name: str) -> object:
        member = inspect.getattr_static(type(module), name, None)
        if name == "__class__":
            return type(module)
        if name not in vars(module) and isinstance(member, FunctionType | property):
            return member.__get__(stand_in)
        if name not in vars(module) and isinstance(member, staticmethod | classmethod):
            return getattr(module, name)
        value = reads[name] = replaced[name] if name in replaced else getattr(module, name, MISSING)
        if isinstance(value, MethodType) and value.__self__ is module:
            return MethodType(value.__func__, stand_in)
        is_pytorchs = inspect.isbuiltin(getattr(value, "func", value)) or value is F.silu
        if name not in replaced and not is_constant(value) and not is_pytorchs:
            raise recorder.refuse(f"its forward depends on `{name}`, a {type(value).__name__}")
        if value is MISSING:
            raise AttributeError(name)
        return value

    def write(stand_in: object, name: str, value: object) -> None:
        raise recorder.refuse(f"its forward sets `{name}`")

    globals_of(type(module).forward, type(module))
    stand_in = type("StandIn", (), {"__getattribute__": read, "__setattr__": write})()
    tensors = [x, *more, *(each for each in replaced.values() if isinstance(each, Tensor))]
    versions = [each._version for each in tensors]
    try:
        with recorder:
            result = type(module).forward(stand_in, x, *more)
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        reason = f"its forward fails on a probe ({type(error).__name__}: {first_line})"
        raise Unproven(recorder.refusal or reason) from None
    if recorder.refusal:
        raise Unproven(recorder.refusal)
    if not isinstance(result, Tensor):
        raise Unproven(f"its forward returns a {type(result).__name__}")
    if versions != [each._version for each in tensors]:
        raise Unproven("its forward overwrites its input or its weight")
    is_recorded = x.requires_grad and torch.is_grad_enabled()
    if is_recorded and (not result.requires_grad or has_custom_backward(result)):
        raise Unproven("it has a gradient of its own")
    settings = {name: comparable(value) for name, value in reads.items()}
    return Observation(result.detach(), recorder.steps, settings, recorder.asks)


@contextmanager
def autocast_flags() -> Iterator[None]:
    """Makes code that asks whether autocast is on take that branch, with or without a GPU."""
    torch.set_autocast_enabled("cuda", True)
    try:
        with torch.autocast("cpu", torch.bfloat16):
            yield
    finally:
        torch.set_autocast_enabled("cuda", False)


def in_fresh_thread(function: Callable[..., Any], *arguments: object) -> Any:
    """PyTorch's modes belong to a thread, so a new one is free of the caller's: no inference mode,
    autocast, default device or fake tensors."""
    result: Future[Any] = Future()

    def run() -> None:
        try:
            result.set_result(function(*arguments))
        except BaseException as error:
            result.set_exception(error)

    # An executor takes no work once the main thread has ended.
    threading.Thread(target=run).start()
    return result.result()
