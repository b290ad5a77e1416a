"""Norms as a part. One is known by what its forward does, never by its name."""

import inspect
from typing import Final
from weakref import WeakKeyDictionary

import torch
from torch import nn

from ..._core.routing import DTYPES
from ..._modules import LayerNorm, RMSNorm
from .. import classes
from ..part import Options, Outcome, Part, Unproven
from . import gated, gated_probe
from .formula import Formula
from .gated_probe import GatedFormula, takes_two
from .observing import in_fresh_thread, is_constant
from .recognising import recognise, tensors_of
from .registry import REGISTERED, confirm
from .swapped import Swapped, swapped_class

_DEFAULTS: Final[dict[str, object]] = {"bias": None, "weight_offset": 0.0, "rounding": "single"}
_NAMESAKES: Final[dict[type, type[nn.Module]]] = {nn.RMSNorm: RMSNorm, nn.LayerNorm: LayerNorm}
# Code that has one of these is a norm, even if not one of ours.
_SIGNS_OF_A_NORM: Final = {"rsqrt", "layer_norm", "rms_norm"}
# Code that has one of these may be.
_HINTS_OF_A_NORM: Final = {"sqrt", "pow", "mean", "var", "var_mean", "std"}

# The formula, or why there is none, for each class as set up in each way.
# A class that was made for one module may refer to it, so these must not keep classes alive.
_VERDICTS: Final[WeakKeyDictionary[type, dict[object, Formula | GatedFormula | str]]] = (
    WeakKeyDictionary()
)
_NAMES_IN_CODE: Final[WeakKeyDictionary[type, frozenset[str]]] = WeakKeyDictionary()


def _swap(module: nn.Module, options: Options) -> Outcome | None:
    kind = type(module)
    if isinstance(module, Swapped | RMSNorm | LayerNorm) or hasattr(kind, gated.RECIPE):
        vars(module).update(options)
        return None
    is_norm = _is_evidently_a_norm(module)
    if not is_norm and not _may_be_a_norm(module):
        return None
    try:
        classes.check_forward_is_the_classes(module)
        if kind in _NAMESAKES:
            classes.become(module, _NAMESAKES[kind], _DEFAULTS)
            detail = "layer_norm" if kind is nn.LayerNorm else "rms_norm"
        else:
            formula = _formula(module)
            if isinstance(formula, GatedFormula):
                classes.set_class(module, gated.gated_class(kind, formula))
            else:
                classes.set_class(module, swapped_class(module, formula))
            detail = formula.describe()
    except Unproven as reason:
        return Outcome(kind.__name__, str(reason), is_left_alone=True) if is_norm else None
    vars(module).update(options)
    return Outcome(kind.__name__, detail)


def _restore(module: nn.Module) -> Outcome | None:
    for marker in ("_rowfuse_recipe", gated.RECIPE):
        if original := classes.restore(module, marker):
            return Outcome(original.__name__)
    name = classes.revert(module) if isinstance(module, RMSNorm | LayerNorm) else ""
    return Outcome(name) if name else None


def _formula(module: nn.Module) -> Formula | GatedFormula:
    kind, tensors = type(module), tensors_of(module)
    # Everything that a probe can see of the module.
    state = (
        *(kind.forward, REGISTERED.get(kind)),
        *((name, each if is_constant(each) else type(each)) for name, each in vars(module).items()),
        *((name, each.shape) for name, each in tensors.items()),
        *module._modules,
    )
    verdicts = _VERDICTS.setdefault(kind, {})
    if state not in verdicts:
        try:
            verdicts[state] = (
                in_fresh_thread(confirm, module, REGISTERED[kind])
                if kind in REGISTERED
                else in_fresh_thread(
                    gated_probe.recognise if takes_two(kind) else recognise, module
                )
            )
        except Unproven as reason:
            verdicts[state] = str(reason)
    formula = verdicts[state]
    if isinstance(formula, str):
        raise Unproven(formula)
    dtype = tensors[formula.weight].dtype if formula.weight else torch.bfloat16
    if dtype in DTYPES and not formula.plan_in(dtype):
        raise Unproven(f"in {str(dtype).removeprefix('torch.')} it rounds as no kernel does")
    return formula


def _is_evidently_a_norm(module: nn.Module) -> bool:
    """This decides only whether the user is told that it was left alone."""
    kind = type(module)
    if kind in REGISTERED or isinstance(module, nn.RMSNorm | nn.LayerNorm):
        return True
    is_named = "norm" in kind.__name__.lower()
    has_signs = (_names_in_code(kind) & _SIGNS_OF_A_NORM) - module._modules.keys()
    return bool(is_named and has_signs if module._modules else is_named or has_signs)


def _may_be_a_norm(module: nn.Module) -> bool:
    """Spares most modules the probe."""
    names = _names_in_code(type(module))
    return not module._modules and any(
        name in _HINTS_OF_A_NORM or "norm" in name.lower() for name in names
    )


def _names_in_code(kind: type[nn.Module]) -> frozenset[str]:
    """The names that the forward uses, with those of the methods and functions that it calls."""
    if kind in _NAMES_IN_CODE:
        return _NAMES_IN_CODE[kind]
    names: set[str] = set()
    pending: list[object] = [vars(base).get("forward") for base in kind.__mro__]
    while pending:
        function = pending.pop()
        function = inspect.unwrap(function) if callable(function) else function
        if inspect.isfunction(function):
            for name in set(function.__code__.co_names) - names:
                names.add(name)
                helper = function.__globals__.get(name)
                if getattr(helper, "__module__", None) == function.__module__:
                    pending.append(helper)
                pending.append(inspect.getattr_static(kind, name, None))
    return _NAMES_IN_CODE.setdefault(kind, frozenset(names))


PART: Final = Part(_swap, _restore)
