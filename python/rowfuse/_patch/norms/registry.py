"""Norms whose formula their author gives, for code that a probe cannot follow."""

import copy
from contextlib import suppress
from typing import Final, get_args

import torch
from torch import Tensor, nn

from ..._core.observing import is_number
from ..._core.routing import DTYPES
from ..._core.sites import Unproven
from ..._core.tensors import check_number
from ..._ops.norm import Rounding
from .formula import Case, Formula, Plan
from .probe import Probe, argument_names
from .recognising import row_shapes, tensors_of

REGISTERED: Final[dict[type[nn.Module], Formula]] = {}


def register_norm(
    kind: type[nn.Module],
    *,
    eps: str | float = "eps",
    weight: str | None = "weight",
    bias: str | None = None,
    centred: bool = False,
    weight_offset: float = 0.0,
    rounding: Rounding = "single",
) -> None:
    """Tells `patch` that the class `kind` is a norm over the last dimension of its one argument.

    Only a class that `patch` leaves alone needs this, such as one that has a kernel of its own.

    Args:
        eps: The name of the attribute that holds eps, or its value.
        weight: The name of the attribute that holds the weight, or None if there is none.
        bias: Likewise.
        centred: Whether it subtracts the mean, as LayerNorm does.
        weight_offset: As in `rms_norm`.
        rounding: As in `rms_norm`.
    """
    if not isinstance(kind, type) or not issubclass(kind, nn.Module):
        raise TypeError(f"`kind` must be a subclass of torch.nn.Module, not {kind!r}")
    try:
        if len(argument_names(kind)) > 1:
            raise Unproven("its forward takes two arguments, not one tensor")
    except Unproven as reason:
        raise TypeError(f"`kind` cannot be swapped: {reason}") from None
    if not isinstance(eps, str):
        check_number("eps", eps)
    check_number("weight_offset", weight_offset)
    for argument, name in (("weight", weight), ("bias", bias)):
        if name is not None and not isinstance(name, str):
            raise TypeError(f"`{argument}` must be the name of an attribute, or None")
    if bias and not weight:
        raise ValueError("`bias` needs a `weight`")
    if rounding not in get_args(Rounding):
        raise ValueError(f"`rounding` is {rounding!r}, but must be 'single' or 'llama'")
    # What it does with mixed dtypes or under autocast has not been said, so there it runs itself.
    plans: dict[Case, Plan] = {(it, it if weight else None, None, False): rounding for it in DTYPES}
    REGISTERED[kind] = Formula(centred, weight, bias, eps, weight_offset, plans=plans)


def confirm(module: nn.Module) -> Formula:
    """Checks what was registered, as far as the class can run on the CPU."""
    formula = REGISTERED[type(module)]
    names = [name for name in (formula.weight, formula.bias) if name]
    for name in names:
        if name not in tensors_of(module):
            raise Unproven(f"it was registered with `{name}`, and has no such tensor")
    if isinstance(formula.eps, str) and not is_number(getattr(module, formula.eps, None)):
        raise Unproven(f"it was registered with `{formula.eps}`, and has no such number")
    probe = Probe(module, names, row_shapes(module)[0])
    twin = object.__new__(type(module))
    # Its forward may count its calls, or keep what it saw.
    state = {name: each for name, each in vars(module).items() if name not in probe.tensors}
    state["_parameters"] = {name: probe.tensors.get(name) for name in module._parameters}
    found = None
    with suppress(Exception), torch.no_grad():
        vars(twin).update(copy.deepcopy(state), **probe.tensors)
        found = type(module).forward(twin, probe.x.clone())
    if found is None:
        return formula
    if not isinstance(found, Tensor) or not probe.matches(found, formula):
        raise Unproven("it does not compute what was registered")
    return formula
