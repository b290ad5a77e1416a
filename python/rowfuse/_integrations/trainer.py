"""Transformers' `Trainer`, and those that derive from it: their models, and their losses."""

import inspect
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Final

import torch
from torch import nn

from .._core.sites import site_of
from . import trl
from .next_token_loss import own_function
from .seams import Seams, comes_from, overriding

# On a trainer: its `Seams`, and what `fuse_loss` answered.
_STATE: Final = "_rowfuse_loss"


def is_trainer(value: object) -> bool:
    module = sys.modules.get("transformers.trainer")
    return module is not None and isinstance(value, module.Trainer)


def models_of(trainer: Any) -> dict[str, nn.Module]:
    """The models to patch. A policy and its reference must round alike."""
    return {} if why_not(trainer) else _models(trainer)


def why_not(trainer: Any, part: str = "") -> str:
    """Why it is too late to give its models this part, or any."""
    sites = filter(None, map(site_of, trainer.model.modules()))
    is_there = any(not part or part in site.parts for site in sites)
    if getattr(trainer, "precompute_ref_logps", False) and not is_there:
        return "it scored its reference when it was made, so its models must be patched before then"
    return ""


def _models(trainer: Any) -> dict[str, nn.Module]:
    found = {name: getattr(trainer, name, None) for name in ("model", "ref_model", "teacher_model")}
    if isinstance(teachers := getattr(trainer, "teacher_models", None), dict):
        found |= {f"teacher_models.{name}": each for name, each in teachers.items()}
    return {name: each for name, each in found.items() if isinstance(each, nn.Module)}


def fuse_loss(trainer: Any) -> str:
    """Makes its loss run on our head. Gives the reason if it does not."""
    if _STATE not in vars(trainer):
        seams = Seams()
        if trl.kinds_of(trainer):
            reason = why_not(trainer) or trl.fuse(trainer, _models(trainer).values(), seams)
        else:
            reason = Loss(trainer, seams).obstacle(trainer.model)
        is_stock = comes_from("transformers", trainer, "training_step")
        if not is_stock and not needs_logits(trainer.model):
            seams.wrap(trainer, "training_step", _with_logits)
        vars(trainer)[_STATE] = seams, reason
    return str(vars(trainer)[_STATE][1])


def restore(trainer: Any) -> bool:
    """Undoes `fuse_loss`, and says whether that had been called."""
    state = vars(trainer).pop(_STATE, None)
    if state:
        state[0].undo.close()
    return state is not None


def tally(trainer: Any) -> Counter[str]:
    """The calls of its loss so far: under "" if they were fused, else under the reason why not."""
    state = vars(trainer).get(_STATE)
    return Counter(state[0].tally if state else ())


def needs_logits(model: nn.Module) -> str:
    """Why a call of `model` must return its logits, though it has labels."""
    # Those of TRL's trainers that pass labels to the model's own forward also read its logits.
    is_tagged = "trl" in (getattr(model, "model_tags", None) or ())
    return "one of TRL's trainers has the model, and may read its logits" if is_tagged else ""


class Loss:
    """Tells the model's head, for each call that `Trainer` makes, who will read the logits."""

    def __init__(self, trainer: Any, seams: Seams) -> None:
        self.trainer, self.tally = trainer, seams.tally
        self.has_own_loss = not comes_from("transformers", trainer, "compute_loss")
        self.wants_only_the_loss = False
        # By the model's mode and the names of its inputs.
        self.is_next_token_loss: dict[tuple[bool, frozenset[str]], bool] = {}
        if comes_from("transformers", trainer, "prediction_step"):
            seams.wrap(trainer, "prediction_step", self.prediction_step)
        seams.wrap(trainer, "compute_loss", self.compute_loss)

    def obstacle(self, model: nn.Module) -> str:
        if self.has_own_loss:
            return "it has a `compute_loss` of its own"
        if self.trainer.compute_loss_func is not None:
            return "it has a `compute_loss_func`"
        is_smoothed = self.trainer.label_smoother is not None
        return _smoothing_obstacle(self.trainer, model) if is_smoothed else ""

    def prediction_step(
        self,
        own: Callable[..., Any],
        model: Any,
        inputs: Any,
        prediction_loss_only: bool,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        with overriding(self, "wants_only_the_loss", prediction_loss_only):
            return own(model, inputs, prediction_loss_only, *args, **kwargs)

    def compute_loss(
        self, own: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        reason = self.obstacle(model)
        if not reason:
            return self.stock_loss(own, model, inputs, *args, **kwargs)
        self.tally[reason] += 1
        return _with_logits(own, model, inputs, *args, **kwargs)

    def stock_loss(
        self,
        own: Callable[..., Any],
        model: Any,
        inputs: Any,
        return_outputs: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        keeps_logits = return_outputs and not self.wants_only_the_loss
        reason = "the caller asked for the logits" if keeps_logits else ""
        smoother, smoothing = self.trainer.label_smoother, 0.0
        if smoother is not None and not reason:
            reason = self.why_not_smoothed(model, inputs)
            # Without a smoother, `Trainer` gives the labels to the model.
            smoother, smoothing = (smoother, 0.0) if reason else (None, smoother.epsilon)
        with (
            _serving(model, label_smoothing=smoothing, keeps_logits=keeps_logits),
            overriding(self.trainer, "label_smoother", smoother),
        ):
            loss, outputs = own(model, inputs, True, *args, **kwargs)
        logits = outputs.get("logits") if isinstance(outputs, dict) else (*outputs, None)[1]
        self.tally[reason or ("" if logits is None else "the model made its logits")] += 1
        return (loss, outputs) if return_outputs else loss

    def why_not_smoothed(self, model: Any, inputs: Any) -> str:
        """Whether the model's loss, smoothed, is what `LabelSmoother` makes of its logits."""
        if "labels" not in inputs or "shift_labels" in inputs:
            return "`LabelSmoother` would not read the labels that the model does"
        with _serving(model, keeps_logits=False) as is_ours:
            if not is_ours:
                return "the model's loss is not ours"
            kind = self.trainer.model.training, frozenset(inputs)
            if kind not in self.is_next_token_loss:
                self.is_next_token_loss[kind] = _has_no_loss_without_next_tokens(model, inputs)
        if not self.is_next_token_loss[kind]:
            return "the model's loss has more in it than `LabelSmoother`'s"
        return ""


def _with_logits(own: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    with _serving(model, keeps_logits=True):
        return own(model, *args, **kwargs)


def _has_no_loss_without_next_tokens(model: nn.Module, inputs: Any) -> bool:
    """A further term, such as a router's, shows here. So do unshifted labels and a lost count."""
    labels = inputs["labels"].clone()
    labels[..., 0], labels[..., 1:] = 0, -100
    with torch.no_grad(), torch.random.fork_rng([labels.device] if labels.is_cuda else []):
        try:
            loss = model(**{**inputs, "labels": labels, "num_items_in_batch": 1})[0]
        except (RuntimeError, TypeError, ValueError):
            # With a smoother, `Trainer` never asks the model for its own loss.
            return False
    return loss.numel() == 1 and bool(loss == 0)


def _smoothing_obstacle(trainer: Any, model: Any) -> str:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    from transformers.trainer_pt_utils import LabelSmoother

    smoother = trainer.label_smoother
    if type(smoother) is not LabelSmoother or smoother.ignore_index != -100:
        return "it has a `label_smoother` of its own"
    if "num_items_in_batch" not in inspect.signature(smoother).parameters:
        return "this version's `LabelSmoother` does not count the tokens of a whole step"
    if not trainer.model_accepts_loss_kwargs:
        return "its model does not take the count of a step's tokens"
    if trainer.args.n_gpu > 1:
        return "`DataParallel` copies its model"
    # `Trainer` goes by the name of the model in each call, and a compiled one has another name.
    model = trainer.accelerator.unwrap_model(model)
    model = model.base_model.model if hasattr(type(model), "get_base_model") else model
    if model._get_name() not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
        return "its `LabelSmoother` does not shift the labels of this model"
    return ""


@contextmanager
def _serving(
    model: nn.Module, *, label_smoothing: float = 0.0, keeps_logits: bool | None = None
) -> Iterator[bool]:
    """The model's loss has this smoothing, and `keeps_logits` decides whether a call
    with labels returns them. It gives whether the loss is ours, and so follows the smoothing."""
    is_ours = False
    with ExitStack() as stack:
        for module in model.modules():
            site = site_of(module)
            if site and (site.head or "loss" in site.parts) and not site.became:
                stack.callback(vars(site).update, label_smoothing=site.label_smoothing)
                stack.callback(vars(site).update, keeps_logits=site.keeps_logits)
                site.label_smoothing, site.keeps_logits = label_smoothing, keeps_logits
                is_ours = is_ours or module.loss_function is not own_function(module.loss_function)
        yield is_ours
