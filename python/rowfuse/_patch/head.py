"""A language model's logits as a lazy value. With its loss, they become `linear_cross_entropy`."""

import math
import operator
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, Final, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._integrations import trainer, transformers
from .._ops.head import checked_head, head_loss, product_dtype
from .._ops.linears import Adapter
from . import sharded_head
from .lazy import RETURNED, Lazy, force
from .loss import Terms, is_replaced, own_function
from .observing import is_number
from .sites import Site, site_of

if TYPE_CHECKING:
    from .scope import Scope

_STEPS: Final[dict[str, Any]] = {
    **{"mul": operator.mul, "div": operator.truediv},
    **{"tanh": Tensor.tanh, "float": Tensor.float, "contiguous": Tensor.contiguous},
}


class Spent:
    """Stands for the logits in an output of Transformers', which would drop a None from a tuple."""

    def __repr__(self) -> str:
        return "<logits that `fused_head=True` has left out>"


SPENT: Final = Spent()


def without_spent(output: Any) -> Any:
    if type(output) is tuple:
        return tuple([without_spent(each) for each in output])
    if hasattr(output, "to_tuple") and any([each is SPENT for each in output.values()]):
        return type(output)(**{name: without_spent(each) for name, each in output.items()})
    return None if output is SPENT else output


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
    if keeps_logits(model, site):
        return None
    head: Any = model
    for name in site.head.split("."):
        head = getattr(head, name, None)
    return head


def keeps_logits(model: nn.Module, site: Site) -> bool:
    if site.keeps_logits is not None:
        reason = "the trainer reads the logits" if site.keeps_logits else ""
    elif not model.training and not torch.is_grad_enabled():
        reason = "an evaluation returns the logits"
    else:
        reason = trainer.needs_logits(model)
    if reason:
        site.note("head", reason)
    return bool(reason)


@contextmanager
def serving(
    model: nn.Module, *, label_smoothing: float = 0.0, keeps_logits: bool | None = None
) -> Iterator[bool]:
    """For a trainer: the model's loss has this smoothing, and `keeps_logits` decides whether a call
    with labels returns them. It gives whether the loss is ours, and so follows the smoothing."""
    is_ours = False
    with ExitStack() as stack:
        for module in model.modules():
            if (
                (site := site_of(module))
                and (site.head or "loss" in site.parts)
                and not site.became
            ):
                stack.callback(vars(site).update, label_smoothing=site.label_smoothing)
                stack.callback(vars(site).update, keeps_logits=site.keeps_logits)
                site.label_smoothing, site.keeps_logits = label_smoothing, keeps_logits
                is_ours = is_ours or module.loss_function is not own_function(module.loss_function)
        yield is_ours


def obstacle(scope: "Scope", head: Any) -> str:
    """Why the head must be called as it is now. It is empty if it need not."""
    if sharded_head.is_sharded(head):
        return "it has a hook, which needs the logits" if sharded_head.is_hooked(head) else ""
    if scope.run.obstacle(head):
        return "it has a hook, or a forward of its own, which needs the logits"
    if scope.projection(head) is None:
        return f"it is a {type(head).__module__}.{type(head).__name__}, not a plain Linear"
    return ""


def logits(scope: "Scope", head: Any, input: Any) -> Any:
    if reason := obstacle(scope, head):
        scope.run.site.note("head", reason)
        return NotImplemented
    return Logits(scope, force(input), head)


class Logits(Lazy):
    """Its operands are the input and the head, or else earlier logits, a step and its number."""

    transform = Transform(1.0, None)
    loss: "Loss | None" = None

    def compute(self) -> Any:
        source, step, *number = self.operands
        if isinstance(step, str):
            return _STEPS[step](force(source), *number)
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
        source = self.operands[0]
        return (
            [self, *source.chain()] if type(source) is Logits and source.value is None else [self]
        )

    def like(self, with_dtype: bool) -> Any:
        chain = self.chain()
        input, head = chain[-1].operands[:2]
        if isinstance(head, str) or type(input) is not Tensor:
            return self.get()
        is_widened = any([each.operands[1] == "float" for each in chain])
        one = input.new_empty((), dtype=torch.float32 if is_widened else product_dtype(input))
        return one.expand(*input.shape[:-1], head.weight.size(0))

    def given(self) -> Any:
        if self.loss is not None:
            self.loss.get()
        return None if self.is_absorbed else self.get()


def loss(scope: "Scope", function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A `Loss`, if this is a call of the model's loss on lazy logits."""
    logits = args[0] if args else kwargs.get("logits")
    if type(logits) is not Logits or logits.value is not None:
        return None
    if not transformers.is_next_token_loss(own_function(function)):
        return None
    others = {name: force(each) for name, each in kwargs.items() if name != "logits"}
    logits.loss = Loss(scope, logits, function, [force(each) for each in args[1:]], others)
    return logits.loss


class Loss(Lazy):
    """It waits until it is known whether the forward reads the logits too."""

    def compute(self) -> Any:
        logits, function, args, kwargs = self.operands
        site, logits.loss = self.scope.run.site, None
        is_free = logits.is_only_for(1, RETURNED) and not is_replaced()
        if is_free and transformers.is_loss_intact():
            chain, terms = logits.chain(), Terms(site, *args, **kwargs)
            input, head = chain[-1].operands[:2]
            if not isinstance(head, str) and all([each.is_only_for(1) for each in chain[1:]]):
                if head.weight.size(0) == terms.classes:
                    logits.is_absorbed = True
                    site.note("head")
                    site.note("loss")
                    return terms.finished(self._fused(input, head, logits.transform, terms))
        return function(force(logits), *args, **kwargs)

    def _fused(self, input: Tensor, head: Any, transform: Transform, terms: Terms) -> Tensor:
        def loss_of(input: Tensor, weight: Tensor, bias: Any, adapters: Any = ()) -> Tensor:
            low_rank, bias = _low_rank(input, bias, adapters)
            scale = transform.logit_scale()
            checked = checked_head(input, weight, bias, scale, None, **low_rank)
            target = terms.target.to(input.device)
            if target.numel() == input.shape[:-1].numel():
                target = target.reshape(input.shape[:-1])
            return head_loss(checked, target, terms.settings(transform.outer), terms.divisor(input))

        if sharded_head.is_sharded(head):
            return sharded_head.call_as(head, input, loss_of).float()
        return loss_of(input, *self.scope.projection(head)).float()  # type: ignore[misc]


def _low_rank(input: Tensor, bias: Any, adapters: list[Adapter]) -> tuple[dict[str, Any], Any]:
    """The keyword by which the head takes adapters, and its bias with theirs."""
    if not adapters:
        return {}, bias
    dtype, products = product_dtype(input), []
    for a, _, own_bias, scale, dropout in adapters:
        products.append(F.linear(F.dropout(input, dropout).to(dtype), a.to(dtype)) * scale)
        if own_bias is not None:
            bias = (scale * own_bias + (0 if bias is None else bias)).to(dtype)
    each_b = torch.cat([each.b.to(dtype) for each in adapters], 1)
    return {"low_rank": (torch.cat(products, -1), each_b)}, bias
