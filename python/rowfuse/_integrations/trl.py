"""TRL's trainers, which ask their models for `forward(fused_lm_head=True)`.

TRL gives each model a function of its own for that. A copy of it, whose globals name our head in
place of TRL's, takes its place in that one model. All the rest is TRL's code, losses and metrics
included.
"""

import inspect
from collections.abc import Iterable
from functools import partial, update_wrapper
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any, Final

import torch
from torch import nn

from . import gkd
from .seams import Seams
from .trl_head import PARAMETERS, RESULTS, score

_HEAD: Final = "_ChunkedLogProbFunction"
_UNKNOWN: Final = "this version of TRL has no head that we know"
# These get every log-probability of their loss from that function.
_SCORING: Final = frozenset(
    {"SFTTrainer", "DPOTrainer", "GRPOTrainer", "KTOTrainer", "RLOOTrainer"}
)


def kinds_of(trainer: Any) -> set[str]:
    """The names of TRL's classes that it is an instance of."""
    return {each.__name__ for each in type(trainer).__mro__ if each.__module__.startswith("trl.")}


def fuse(trainer: Any, models: Iterable[nn.Module], seams: Seams) -> str:
    kinds = kinds_of(trainer)
    if "GKDTrainer" in kinds:
        return gkd.fuse(trainer, seams)
    if not kinds & _SCORING:
        return "it is not one of TRL's trainers whose loss we know"
    if getattr(trainer.accelerator.state.deepspeed_plugin, "zero_stage", 0) == 3:
        return "ZeRO 3 lends the head's weight only to TRL's own code"
    is_mean = "SFTTrainer" in kinds and trainer.args.loss_type == "nll"
    if "SFTTrainer" in kinds and trainer.compute_loss_func is not None:
        return "it has a `compute_loss_func`"
    if is_mean and trainer.label_smoother is not None:
        return "TRL computes its label smoothing from the logits"

    # A reference and its policy must round alike, so it is all of them or none.
    bases = [_base_of(trainer.accelerator.unwrap_model(each)) for each in models]
    functions = [_fused_forward(each) for each in bases]
    if not all(function and _is_known(function) for function in functions):
        return _UNKNOWN
    for base, function in dict(zip(bases, functions, strict=True)).items():
        _replace_head(base, function, seams, is_mean)
    return ""


def _base_of(model: Any) -> Any:
    model = getattr(model, "_orig_mod", model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _layers(model: nn.Module) -> list[Any]:
    """The functions that wrap one another in its `forward`, from the outside in."""
    layers, layer = [], vars(model).get("forward")
    while layer is not None:
        layers.append(getattr(layer, "__func__", layer))
        layer = getattr(layer, "__wrapped__", None)
    return layers


def _fused_forward(model: nn.Module) -> Any:
    functions = (each for each in _layers(model) if isinstance(each, FunctionType))
    return next((each for each in functions if _HEAD in each.__code__.co_names), None)


def _is_known(function: FunctionType) -> bool:
    forward = getattr(function.__globals__.get(_HEAD), "forward", None)
    if forward is None or tuple(inspect.signature(forward).parameters)[1:] != PARAMETERS:
        return False
    output = function.__globals__.get("FusedCausalLMOutput")
    fields = tuple(getattr(output, "__dataclass_fields__", ()))
    return fields == ("loss", *RESULTS, "label_mask", "aux_loss")


def _replace_head(model: nn.Module, function: FunctionType, seams: Seams, is_mean: bool) -> None:
    own = function.__globals__[_HEAD]
    # TRL's own head breaks a compiled graph too.
    ours = torch.compiler.disable(partial(score, own.apply, seams.tally, is_mean))
    names = {**function.__globals__, _HEAD: SimpleNamespace(apply=ours)}
    # With it, the compiler would read the globals from TRL's module.
    names.pop("__name__", None)
    # It also keeps what it compiled on the code, which the two must not share.
    code = function.__code__.replace()
    copy = FunctionType(code, names, None, function.__defaults__, function.__closure__)
    update_wrapper(copy, function)
    vars(copy).update(vars(function))
    copy.__kwdefaults__ = function.__kwdefaults__
    _relink(model, function, copy)
    seams.undo.callback(_relink, model, copy, function)
    # A later trainer's function may have come to hold the copy.
    seams.undo.callback(names.update, {_HEAD: own})


def _relink(model: nn.Module, old: FunctionType, new: FunctionType) -> None:
    """Accelerate's mixed precision may have wrapped it: a reference's at once, and the policy's
    when training first began. The wrappers stay, and call `new`."""

    def renewed(link: Any) -> Any:
        if isinstance(link, MethodType) and link.__func__ is old:
            return MethodType(new, link.__self__)
        return new if link is old else link

    for layer in _layers(model):
        inner = getattr(layer, "__wrapped__", None)
        if renewed(inner) is not inner:
            layer.__wrapped__ = renewed(inner)
            for cell in getattr(layer, "__closure__", None) or ():
                cell.cell_contents = renewed(cell.cell_contents)
    for name in vars(model).keys() & {"forward", "_original_forward"}:
        vars(model)[name] = renewed(vars(model)[name])
