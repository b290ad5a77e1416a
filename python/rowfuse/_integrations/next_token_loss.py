"""What stands in for Transformers' next-token loss in a patched model."""

import inspect
from types import MethodType
from typing import Any, Final

import torch.nn.functional as F
from torch import Tensor

from .._core.interception import NO_KERNELS, REPLACED, is_loss_replaced
from .._core.sharding import has_kernels, is_dtensor
from .._ops.cross_entropy import LossSettings, stand_in_loss
from . import transformers

ATTRIBUTE: Final = "loss_function"
_KNOWN_ARGUMENTS: Final = {
    *("logits", "labels", "vocab_size", "num_items_in_batch", "ignore_index", "shift_labels")
}


def is_intact() -> bool:
    return not is_loss_replaced() and transformers.is_loss_intact()


class NextTokenLoss:
    """What a patched model has in place of Transformers' loss: the same, with no f32 logits."""

    def __init__(self, site: Any, own: Any) -> None:
        self.site, self.__wrapped__, self.__name__ = site, own, own.__name__

    def __call__(self, logits: Any, *args: Any, **kwargs: Any) -> Any:
        if "loss" not in self.site.parts:
            return self.__wrapped__(logits, *args, **kwargs)
        reason = "" if isinstance(logits, Tensor) and has_kernels(logits) else NO_KERNELS
        reason = reason or ("" if is_intact() else REPLACED)
        self.site.note("loss", reason)
        if reason and not self.site.label_smoothing:
            return self.__wrapped__(logits, *args, **kwargs)
        terms = Terms(self.site, *args, **kwargs)
        if is_dtensor(logits) and logits.shape[-1] == terms.classes:
            # To flatten a sharded sequence would be to gather it.
            rows, target = logits.movedim(-1, 1), terms.target.reshape(logits.shape[:-1])
        else:
            rows, target = logits.reshape(-1, terms.classes), terms.target.reshape(-1)
        rows, target = rows.float() if reason else rows, target.to(logits.device)
        loss = stand_in_loss(rows, target, None, terms.settings(), terms.divisor(logits))
        return terms.finished(loss)


class Terms:
    """The arguments of Transformers' loss that follow the logits."""

    def __init__(
        self,
        site: Any,
        /,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **_model_arguments: Any,
    ) -> None:
        if shift_labels is None:
            shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
        self.target, self.classes, self._count = shift_labels, vocab_size, num_items_in_batch
        self._site, self._ignore_index = site, ignore_index

    def settings(self, softcap: float | None = None) -> LossSettings:
        site, reduction = self._site, "mean" if self._count is None else "sum"
        definition = reduction, self._ignore_index, site.label_smoothing, 0.0, softcap
        return LossSettings(*definition, site.batch_invariant, site.sm_margin)

    def divisor(self, beside: Tensor) -> Any:
        if not isinstance(self._count, Tensor):
            return self._count
        return self._count.to(beside.device).reshape(()) if self._count.numel() == 1 else None

    def finished(self, loss: Tensor) -> Tensor:
        """As in Transformers, the loss has the count's shape."""
        count = self._count
        if not isinstance(count, Tensor) or not count.dim():
            return loss
        return (
            loss.reshape(count.shape).clone()
            if count.numel() == 1
            else loss / count.to(loss.device)
        )


def attribute(original: type, site_name: str) -> property:
    """A patched model's `loss_function`. It asks the model's class at each read, so that another
    `loss_type` or function takes effect whenever it is set."""
    own: Any = inspect.getattr_static(original, ATTRIBUTE, None)
    getter, is_method = own.fget if isinstance(own, property) else None, inspect.isfunction(own)

    def read(model: Any) -> Any:
        if getter is not None:
            function = getter(model)
        elif ATTRIBUTE in model.__dict__:
            function = model.__dict__[ATTRIBUTE]
        else:
            function = MethodType(own, model) if is_method else getattr(original, ATTRIBUTE)
        site = model.__dict__.get(site_name)
        if site is not None and "loss" in site.parts and transformers.is_next_token_loss(function):
            return NextTokenLoss(site, function)
        return function

    def write(model: Any, function: Any) -> None:
        model.__dict__[ATTRIBUTE] = function

    if isinstance(own, property):
        return own.getter(read)
    return property(read, write, lambda model: model.__dict__.pop(ATTRIBUTE))


def own_function(function: Any) -> Any:
    return function.__wrapped__ if isinstance(function, NextTokenLoss) else function


def obstacle(model: Any) -> str:
    """Why ours cannot stand in for the model's loss."""
    function = own_function(model.loss_function)
    if not transformers.is_next_token_loss(function):
        return "its loss is not Transformers' next-token loss"
    parameters = inspect.signature(function).parameters.values()
    unknown = {it.name for it in parameters if it.kind is not it.VAR_KEYWORD} - _KNOWN_ARGUMENTS
    return f"its loss takes `{min(unknown)}`, and ours does not" if unknown else ""
