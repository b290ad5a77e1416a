"""The loss as a part: Transformers' next-token loss, and `torch.nn.CrossEntropyLoss`."""

import inspect
from types import MethodType
from typing import Any, Final

import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .. import _modules
from .._core.sharding import has_kernels, is_dtensor
from .._integrations import transformers
from .._ops.cross_entropy import LossSettings, in_pytorchs_dtype, stand_in_loss
from . import sites
from .interception import REPLACED, has_foreign_mode, is_pytorchs
from .norms.forward import NO_KERNELS
from .sites import SITE, Site, Unproven

ATTRIBUTE: Final = "loss_function"
_KNOWN_ARGUMENTS: Final = {
    *("logits", "labels", "vocab_size", "num_items_in_batch", "ignore_index", "shift_labels")
}
_FORWARD: Final = nn.CrossEntropyLoss.forward
_CROSS_ENTROPY: Final = F.cross_entropy if is_pytorchs(F.cross_entropy) else None


def is_replaced() -> bool:
    if is_dynamo_compiling():
        return F.cross_entropy is not _CROSS_ENTROPY
    return not is_pytorchs(F.cross_entropy) or has_foreign_mode()


class NextTokenLoss:
    """What a patched model has in place of Transformers' loss: the same, with no f32 logits."""

    def __init__(self, site: Site, own: Any) -> None:
        self.site, self.__wrapped__, self.__name__ = site, own, own.__name__

    def __call__(self, logits: Any, *args: Any, **kwargs: Any) -> Any:
        if "loss" not in self.site.parts:
            return self.__wrapped__(logits, *args, **kwargs)
        reason = "" if isinstance(logits, Tensor) and has_kernels(logits) else NO_KERNELS
        reason = reason or (REPLACED if is_replaced() or not transformers.is_loss_intact() else "")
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
        site: Site,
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


def loss_property(original: type) -> property:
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
        site = model.__dict__.get(SITE)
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


def check_is_next_token_loss(model: Any) -> None:
    function = own_function(model.loss_function)
    if not transformers.is_next_token_loss(function):
        raise Unproven("it is not Transformers' next-token loss")
    parameters = inspect.signature(function).parameters.values()
    if (
        unknown := {it.name for it in parameters if it.kind is not it.VAR_KEYWORD}
        - _KNOWN_ARGUMENTS
    ):
        raise Unproven(f"it takes `{min(unknown)}`, and ours does not")


def names_in_forward(module: nn.Module) -> set[str]:
    forwards = (vars(base).get("forward") for base in type(module).__mro__)
    codes = (getattr(inspect.unwrap(each), "__code__", None) for each in forwards if each)
    return {name for code in codes if code for name in code.co_names}


def find(module: nn.Module) -> str | None:
    """As `norms.find`."""
    if isinstance(module, _modules.CrossEntropyLoss):
        return None
    if isinstance(module, nn.CrossEntropyLoss):
        if type(module) is not nn.CrossEntropyLoss:
            raise Unproven("it is a subclass, and may compute another loss")
        sites.check_forward_is_the_classes(module)
        return "cross_entropy"
    if not hasattr(sites.own_class(module), ATTRIBUTE) and ATTRIBUTE not in vars(module):
        return None
    # Every model of Transformers has a `loss_function`, but many never call it.
    names = names_in_forward(module)
    if ATTRIBUTE in names:
        check_is_next_token_loss(module)
        return "cross_entropy"
    if names.isdisjoint({"CrossEntropyLoss", "cross_entropy"}):
        return None
    raise Unproven("its forward has a loss of its own")


def swap_module(module: nn.Module) -> Site:
    return sites.become(
        module, CrossEntropyLoss, {"z_loss": 0.0, "softcap": None, "inplace": False}
    )


class CrossEntropyLoss(_modules.CrossEntropyLoss):
    """As PyTorch's, it lets the logits change before the backward."""

    def forward(self, input: Tensor, target: Tensor, bad_target: Tensor | None = None) -> Tensor:
        site = self.__dict__[SITE]
        # Anything but a tensor is the stand-in of `torch.fx`, or an error.
        if bad_target is not None or self.inplace or not isinstance(input, Tensor):
            return super().forward(input, target, bad_target)
        is_own = nn.CrossEntropyLoss.forward is _FORWARD and not is_replaced()
        if not is_own and not self.z_loss and self.softcap is None:
            site.note("loss", REPLACED)
            return nn.CrossEntropyLoss.forward(self, input, target)
        site.note("loss", "" if has_kernels(input) else NO_KERNELS)
        definition = self.reduction, self.ignore_index, self.label_smoothing, self.z_loss
        settings = LossSettings(*definition, self.softcap, self.batch_invariant, self.sm_margin)
        return in_pytorchs_dtype(stand_in_loss(input, target, self.weight, settings), input, target)
