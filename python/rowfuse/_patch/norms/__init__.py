"""Norms as a part. One is known by what its forward does, never by its name."""

import inspect
from typing import Final
from weakref import WeakKeyDictionary

import torch
from torch import nn

from ..._core import sites
from ..._core.observing import comparable, in_fresh_thread, is_constant
from ..._core.routing import DTYPES
from ..._core.sites import Site, Unproven
from ..._modules import LayerNorm, RMSNorm
from .formula import Formula
from .forward import is_left_to_pytorch, members
from .recognising import recognise, tensors_of
from .registry import REGISTERED, confirm

_DEFAULTS: Final[dict[str, object]] = {
    **{"bias": None, "weight_offset": 0.0, "rounding": "single"},
    "_is_left_to_pytorch": is_left_to_pytorch,
}
_NAMESAKES: Final[dict[type, type[nn.Module]]] = {nn.RMSNorm: RMSNorm, nn.LayerNorm: LayerNorm}
# Code that has one of these is a norm, even if not one of ours.
_SIGNS_OF_A_NORM: Final = {"rsqrt", "layer_norm", "rms_norm"}
# Code that has one of these may be.
_HINTS_OF_A_NORM: Final = {"sqrt", "pow", "mean", "var", "var_mean", "std"}

# The formula, or why there is none, for each class as set up in each way.
# A class that was made for one module may refer to it, so these must not keep classes alive.
_VERDICTS: Final[WeakKeyDictionary[type, dict[object, Formula | str]]] = WeakKeyDictionary()
_NAMES_IN_CODE: Final[WeakKeyDictionary[type, frozenset[str]]] = WeakKeyDictionary()


def find(module: nn.Module) -> str | None:
    """What it would become, or None if it is no norm. Raises `Unproven` for another norm."""
    if isinstance(module, RMSNorm | LayerNorm):
        return None
    is_norm = _is_evidently_a_norm(module)
    if not is_norm and not _may_be_a_norm(module):
        return None
    try:
        sites.check_forward_is_the_classes(module)
        if type(module) in _NAMESAKES:
            return "layer_norm" if type(module) is nn.LayerNorm else "rms_norm"
        return _formula(module).describe()
    except Unproven:
        if is_norm:
            raise
        return None


def swap(module: nn.Module) -> Site:
    if type(module) in _NAMESAKES:
        return sites.become(module, _NAMESAKES[type(module)], _DEFAULTS)
    formula = _formula(module)
    site = sites.swap(module, members)
    site.formula = formula
    return site


def _formula(module: nn.Module) -> Formula:
    kind, tensors = type(module), tensors_of(module)
    settings = {name: comparable(each) for name, each in vars(module).items()}
    # Everything that a probe can see of the module.
    state = (
        *(kind.forward, str(REGISTERED.get(kind))),
        *((name, each if is_constant(each) else type(each)) for name, each in settings.items()),
        *((name, each.shape) for name, each in tensors.items()),
        *module._modules,
    )
    verdicts = _VERDICTS.setdefault(kind, {})
    if state not in verdicts:
        try:
            verdicts[state] = in_fresh_thread(confirm if kind in REGISTERED else recognise, module)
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
