"""The loss as a part: Transformers' next-token loss, and `torch.nn.CrossEntropyLoss`."""

import inspect
from functools import partial
from typing import Any, Final

from torch import nn

from ... import _modules
from .. import classes
from ..part import Options, Outcome, Part, Unproven
from .causal import causal_lm_loss
from .module import CrossEntropyLoss

_THEIRS: Final = "ForCausalLMLoss"
_ATTRIBUTE: Final = "loss_function"


def _swap(module: nn.Module, options: Options) -> Outcome | None:
    if isinstance(module, nn.CrossEntropyLoss):
        return _swap_module(module, options)
    if not hasattr(type(module), _ATTRIBUTE) and _ATTRIBUTE not in vars(module):
        return None
    return _swap_function(module, options)


def _swap_module(module: nn.Module, options: Options) -> Outcome | None:
    name = type(module).__name__
    if isinstance(module, _modules.CrossEntropyLoss):
        vars(module).update(options)
        return None
    try:
        if type(module) is not nn.CrossEntropyLoss:
            raise Unproven("it is a subclass, and may compute another loss")
        classes.check_forward_is_the_classes(module)
    except Unproven as reason:
        return Outcome(name, str(reason), is_left_alone=True)
    classes.become(module, CrossEntropyLoss, {"z_loss": 0.0, "softcap": None, "inplace": False})
    vars(module).update(options)
    return Outcome(name, "cross_entropy")


def _swap_function(module: Any, options: Options) -> Outcome | None:
    # Every model of Transformers has a `loss_function`, but many never call it.
    names = names_in_forward(module)
    if _ATTRIBUTE not in names:
        if names.isdisjoint({"CrossEntropyLoss", "cross_entropy"}):
            return None
        return Outcome(type(module).__name__, "its forward has a loss of its own", True, _ATTRIBUTE)

    function = module.loss_function
    is_ours = _is_ours(function)
    if not is_ours and not _is_theirs(function):
        name = getattr(function, "__name__", type(function).__name__)
        return Outcome(name, "it is not Transformers' next-token loss", True, _ATTRIBUTE)
    if unknown := _arguments(function) - _arguments(causal_lm_loss):
        return Outcome(_THEIRS, f"it takes `{min(unknown)}`, and ours does not", True, _ATTRIBUTE)
    keywords = {**getattr(function, "keywords", {}), **options}
    module.loss_function = partial(causal_lm_loss, **keywords) if keywords else causal_lm_loss
    return None if is_ours else Outcome(_THEIRS, "cross_entropy", attribute=_ATTRIBUTE)


def names_in_forward(module: nn.Module) -> set[str]:
    forwards = (vars(base).get("forward") for base in type(module).__mro__)
    codes = (getattr(inspect.unwrap(each), "__code__", None) for each in forwards if each)
    return {name for code in codes if code for name in code.co_names}


def _arguments(function: Any) -> set[str]:
    parameters = inspect.signature(function).parameters.values()
    return {each.name for each in parameters if each.kind is not each.VAR_KEYWORD}


def is_next_token_loss(function: object) -> bool:
    if _is_ours(function):
        return True
    return _is_theirs(function) and _arguments(function) <= _arguments(causal_lm_loss)


def _is_ours(function: object) -> bool:
    return (function.func if isinstance(function, partial) else function) is causal_lm_loss


def _is_theirs(function: object) -> bool:
    # A wrapper may borrow the function's name, but not its globals.
    home = getattr(function, "__globals__", {}).get("__name__")
    return (home, getattr(function, "__name__", "")) == ("transformers.loss.loss_utils", _THEIRS)


def _restore(module: Any) -> Outcome | None:
    if isinstance(module, nn.CrossEntropyLoss):
        name = classes.revert(module)
        return Outcome(name) if name else None
    slots = [name for name in (_ATTRIBUTE, f"_{_ATTRIBUTE}") if _is_ours(vars(module).get(name))]
    if not slots:
        return None
    for name in slots:
        del vars(module)[name]
    if not _is_theirs(getattr(module, _ATTRIBUTE, None)):
        # It had been set on the instance, and is not the model's default.
        from transformers.loss.loss_utils import ForCausalLMLoss

        module.loss_function = ForCausalLMLoss
    return Outcome(_THEIRS, attribute=_ATTRIBUTE)


PART: Final = Part(_swap, _restore)
