"""Finds which of the gate's activations a module or a function computes."""

from collections.abc import Callable
from functools import partial
from typing import Any, Final, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._core.observing import (
    Global,
    conditions_hold,
    globals_hold,
    globals_of,
    in_fresh_thread,
    observe,
)
from .._core.sites import Unproven
from .._ops.glu import Activation

_FORMULAS: Final[dict[Activation, Callable[[Tensor], Tensor]]] = {
    "silu": torch._C._nn.silu,
    "gelu": torch._C._nn.gelu,
    "gelu_tanh": partial(torch._C._nn.gelu, approximate="tanh"),
}
# These are all smooth, so no clamp or threshold can hide between the values of the probe.
_SMOOTH: Final = ("silu", "gelu", "tanh", "erf", "sigmoid")
_SILU, _GELU = F.silu, F.gelu


class _Verdict(NamedTuple):
    activation: Activation | None
    forward: object
    # The attributes and globals for whose values it holds.
    conditions: tuple[tuple[str, object], ...] = ()
    globals: list[Global] = []  # noqa: RUF012, for nothing changes it


_VERDICTS: Final[WeakKeyDictionary[type, list[_Verdict]]] = WeakKeyDictionary()


def of(function: object, options: dict[str, Any]) -> Activation | None:
    if function is _SILU:
        return None if options else "silu"
    if function is _GELU:
        return "gelu_tanh" if options == {"approximate": "tanh"} else None if options else "gelu"
    return None


def of_module(module: nn.Module) -> Activation | None:
    if module._modules or module._parameters or module._buffers:
        return None
    verdicts = _VERDICTS.get(kind := type(module)) or _VERDICTS.setdefault(kind, [])
    for activation, forward, conditions, read in verdicts:
        if forward is kind.forward and conditions_hold(module, conditions) and globals_hold(read):
            return activation
    verdicts.append(in_fresh_thread(_probe, module))
    return verdicts[-1].activation


def _probe(module: nn.Module) -> _Verdict:
    sizes, forward = torch.logspace(-4, 5, 256, dtype=torch.float64), type(module).forward
    x = torch.cat([sizes, -sizes]).requires_grad_()
    try:
        seen = observe(module, x, {}, also=_SMOOTH)
        with torch.no_grad():
            is_steady = observe(module, x, {}, also=_SMOOTH).steps == seen.steps
    except Unproven:
        return _Verdict(None, forward, (("inplace", vars(module).get("inplace", ...)),))
    is_steady = is_steady and not seen.asks and seen.result.shape == x.shape
    matches = (
        name
        for name, formula in _FORMULAS.items()
        if is_steady and torch.allclose(seen.result.double(), formula(x), rtol=1e-8, atol=1e-9)
    )
    read = globals_of(forward, type(module))
    return _Verdict(next(matches, None), forward, tuple(seen.reads.items()), read)
