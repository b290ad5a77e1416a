"""A language model's logits as a lazy value. With its loss, they become `linear_cross_entropy`."""

import math
from functools import partial
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor, nn

from .._core.interception import Obstacles
from .._core.observing import is_number
from .._core.sites import Site
from .._integrations import next_token_loss, peft, sharded_head, trainer, transformers
from .._integrations.next_token_loss import Terms, own_function
from .._ops.head import checked_head, head_loss, product_dtype
from .lazy import RETURNED, Traceable, force

_FEWER_ROWS: Final = 2048


class Transform(NamedTuple):
    """`outer * tanh(inner * logit)`, or `inner * logit` if there is no `outer`."""

    inner: float = 1.0
    outer: float | None = None

    def then(self, step: str, number: float = 1.0) -> "Transform | None":
        """None if the loss cannot take that step too."""
        if step == "tanh":
            return Transform(self.inner, 1.0) if self.outer is None else None
        factor = 1 / number if step == "div" else number
        if self.outer is None:
            return Transform(self.inner * factor, None)
        return Transform(self.inner, self.outer * factor)

    def logit_scale(self) -> float:
        return self.inner if self.outer is None else self.inner * self.outer

    def describe(self) -> str:
        scale = f"{self.logit_scale():g}"
        words = ["linear_cross_entropy", *[f"logit_scale={scale}"] * (scale != "1")]
        return ", ".join(words + ([] if self.outer is None else [f"softcap={self.outer:g}"]))


def is_a_factor(value: object) -> bool:
    return is_number(value) and 0 < value < math.inf


def step_of_method(name: str, args: Any, kwargs: Any) -> str | None:
    if name == "to" and [*args, *kwargs.values()] == [torch.float32]:
        return "float"
    return name if name in ("tanh", "float", "contiguous") and not args and not kwargs else None


def of(model: nn.Module, site: Site) -> Any:
    """The head, if this call may leave out its logits."""
    if site.keeps_logits is not None:
        reason = "the trainer reads the logits" if site.keeps_logits else ""
    elif not model.training and not torch.is_grad_enabled():
        reason = "an evaluation returns the logits"
    else:
        reason = trainer.needs_logits(model)
    if reason:
        return site.note("head", reason)
    head: Any = model
    for name in site.head.split("."):
        head = getattr(head, name, None)
    return head


def obstacle(head: Any, obstacles: Obstacles) -> str:
    """Why the head must be called as it is now. It is empty if it need not."""
    is_sharded = sharded_head.is_sharded(head)
    if sharded_head.is_hooked(head) if is_sharded else obstacles.obstacle(head):
        return "it has a hook, or a forward of its own, which needs the logits"
    if is_sharded:
        return ""
    if (found := peft.projection(head, obstacles.obstacle)) is None:
        return f"it is a {type(head).__module__}.{type(head).__name__}, not a plain Linear"
    if found.needs_more_range(product_dtype(found.weight)):
        return "its adapter's products need more range than f16 has"
    return ""


def logits(scope: Any, head: Any, input: Any) -> Any:
    if reason := obstacle(head, scope.run):
        scope.run.site.note("head", reason)
        return NotImplemented
    return Logits(scope, force(input), head)


class Logits(Traceable):
    """Its operands are the input and the head, or else earlier logits, a step and its number."""

    transform = Transform(1.0, None)
    loss: "Loss | None" = None

    def compute(self) -> Any:
        source, step, *number = self.operands
        if isinstance(step, str):
            return getattr(force(source), step)(*number)
        self.scope.run.site.note("head", "the call took no loss, or read the logits")
        return step(source)

    def then(self, step: str, *number: float) -> Any:
        transform = self.transform.then(step, *number)
        if transform is None:
            return None
        later = Logits(self.scope, self, step, *number)
        later.transform = transform
        return later

    def after_method(self, name: str, args: Any, kwargs: Any) -> Any:
        step = step_of_method(name, args, kwargs)
        # To round f64 to f32 is a step that the loss does not take.
        return self.then(step) if step and self.chain()[-1].operands[0].element_size() < 8 else None

    def chain(self) -> list["Logits"]:
        """These logits, and those from which they come."""
        is_last = type(source := self.operands[0]) is not Logits or source.value is not None
        return [self] if is_last else [self, *source.chain()]

    def like(self, with_dtype: bool) -> Any:
        chain = self.chain()
        input, head = chain[-1].operands[:2]
        if isinstance(head, str) or type(input) is not Tensor:
            return self.get()
        is_widened = "float" in [each.operands[1] for each in chain]
        one = input.new_empty((), dtype=torch.float32 if is_widened else product_dtype(input))
        return one.expand(*input.shape[:-1], head.weight.size(0))

    def given(self) -> Any:
        if self.loss is not None:
            self.loss.get()
        return None if self.is_absorbed else self.get()


def loss(scope: Any, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A `Loss`, if this is a call of the model's loss on lazy logits."""
    logits = args[0] if args else kwargs.get("logits")
    if type(logits) is not Logits or logits.value is not None:
        return None
    if not transformers.is_next_token_loss(own_function(function)):
        return None
    others = {name: force(each) for name, each in kwargs.items() if name != "logits"}
    logits.loss = Loss(scope, logits, function, [force(each) for each in args[1:]], others)
    return logits.loss


class Loss(Traceable):
    """It waits until it is known whether the forward reads the logits too."""

    def compute(self) -> Any:
        logits, function, args, kwargs = self.operands
        run, logits.loss = self.scope.run, None
        chain = logits.chain() if logits.is_only_for(1, RETURNED) else []
        if not chain or not all(each.is_only_for(1) for each in chain[1:]):
            return function(force(logits), *args, **kwargs)
        (input, head, *_), terms = chain[-1].operands, Terms(run.site, *args, **kwargs)
        is_whole = type(head) is not str and len(head.weight) == terms.classes
        if not is_whole or not next_token_loss.is_intact():
            return function(force(logits), *args, **kwargs)
        for each in chain:
            each.is_absorbed = True
        run.site.note("head")
        run.site.note("loss")
        # A model that checkpoints has chosen memory over time.
        rows = _FEWER_ROWS if transformers.is_checkpointed(self.scope.module) else None
        loss_of = partial(_fused_loss, logits.transform, terms, rows)
        if sharded_head.is_sharded(head):
            return terms.finished(sharded_head.call_as(head, input, loss_of).float())
        projection: Any = peft.projection(head, run.obstacle)
        return terms.finished(loss_of(input, *projection[:3]).float())


def _fused_loss(transform: Transform, terms: Terms, rows: Any, input: Tensor, *own: Any) -> Tensor:
    weight, bias, adapters = own if own[2:] else (own[0], own[1], [])
    low_rank, bias = peft.low_rank(input, bias, adapters) if adapters else (None, bias)
    head = checked_head(input, weight, bias, transform.logit_scale(), rows, low_rank)
    target = terms.target.to(input.device)
    if target.numel() == input.shape[:-1].numel():
        target = target.reshape(input.shape[:-1])
    return head_loss(head, target, terms.settings(transform.outer), terms.divisor(input))
