"""Runs a model's own forward so that its head and its loss become one call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from ..losses import is_next_token_loss
from .deferred import DeferredLogits
from .loss import fused_causal_lm_loss
from .sharded import is_sharded_linear, is_sharding_hook, parallel_steps


def modules_on(model: nn.Module, path: str) -> list[Any]:
    """The modules through which the model calls its head, and last the head."""
    modules: list[Any] = [model]
    for name in path.split("."):
        modules.append(getattr(modules[-1], name, None))
    return modules[1:]


def obstacle(model: Any, path: str) -> str:
    """Why the logits are needed as the model is now. It is empty if they are not."""
    *holders, head = modules_on(model, path)
    if type(head) is not nn.Linear and not is_sharded_linear(head):
        return f"it is a {type(head).__module__}.{type(head).__name__}, not a plain Linear"
    if _is_intercepted(head, is_sharded_linear(head), parallel_steps(head)):
        return "it has a hook, or a forward of its own, which needs the logits"
    for holder in holders:
        if _is_intercepted(holder, False) or type(holder).__call__ is not nn.Module.__call__:
            return "a module that holds it has a hook, or is called in a way of its own"
    if not is_next_token_loss(model.loss_function):
        return "the loss is not Transformers' next-token loss"
    return ""


def _is_intercepted(module: nn.Module, may_be_sharded: bool, known: Sequence[object] = ()) -> bool:
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    return bool(
        not all(may_be_sharded and is_sharding_hook(each) for each in hooks if each not in known)
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._has_any_global_hook()
        or ("forward" in module.__dict__ and module.forward not in known)
    )


class StandIn:
    """`target`, but for some attributes. The model itself never changes, so threads, checkpointing
    and exceptions find nothing half done."""

    # `torch.compile` inspects an instance before it is initialised.
    _rowfuse_target: Any = None

    def __init__(self, target: nn.Module, replaced: dict[str, object]) -> None:
        object.__setattr__(self, "_rowfuse_target", target)
        for name, value in replaced.items():
            object.__setattr__(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._rowfuse_target, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._rowfuse_target, name, value)

    # This is what `super()` and `isinstance` read.
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._rowfuse_target)


class Holder(StandIn):
    """A module between the model and its head."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return type(self._rowfuse_target).forward(self, *args, **kwargs)


def with_head(
    model: nn.Module, path: str, head: object, holder: type[StandIn], **replaced: object
) -> StandIn:
    """A stand-in for `model` from which `path` leads to `head`."""
    name, _, rest = path.partition(".")
    child = with_head(getattr(model, name), rest, head, holder) if rest else head
    return holder(model, {name: child, **replaced})


class DeferringHead(StandIn):
    def __call__(self, input: Tensor) -> DeferredLogits:
        return DeferredLogits.of(self._rowfuse_target, input)


def fused_forward(
    own_forward: Callable[..., Any],
    model: Any,
    path: str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """For a call that has labels."""
    # Evaluation computes its metrics from the logits.
    is_evaluation = not model.training and not torch.is_grad_enabled()
    if is_evaluation or obstacle(model, path):
        return own_forward(model, *args, **kwargs)
    own_loss = model.loss_function

    def loss_function(logits: Any, labels: Any, vocab_size: int, *rest: Any, **named: Any) -> Any:
        if isinstance(logits, DeferredLogits):
            if can_fuse(logits, vocab_size):
                logits.has_fused_loss = True
                launch_options = getattr(own_loss, "keywords", {})
                return fused_causal_lm_loss(logits, labels, *rest, **{**launch_options, **named})
            logits = logits.compute("loss_function")
        return own_loss(logits, labels, vocab_size, *rest, **named)

    head = DeferringHead(modules_on(model, path)[-1], {})
    stand_in = with_head(model, path, head, Holder, loss_function=loss_function)
    return without_logits(own_forward(stand_in, *args, **kwargs))


def can_fuse(logits: DeferredLogits, vocab_size: int) -> bool:
    return logits.tensor is None and logits.shape[-1] == vocab_size


def without_logits(output: Any) -> Any:
    """Logits that went only into the loss become None, which keeps a tuple's positions."""
    if isinstance(output, DeferredLogits):
        is_spent = output.has_fused_loss and output.tensor is None
        return None if is_spent else output.compute("return")
    if type(output) is tuple:
        return tuple(without_logits(each) for each in output)
    if isinstance(output, dict) and any(isinstance(v, DeferredLogits) for v in output.values()):
        return type(output)(**{name: without_logits(each) for name, each in output.items()})
    return output
