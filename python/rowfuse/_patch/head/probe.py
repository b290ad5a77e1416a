"""Shows that the fused loss is a model's own, without running its layers or reading its weights.

The forward runs twice on the CPU, with a made-up head and with every other child stubbed out: once
on real logits, and once on deferred ones. The logits are large, since small ones would hide a cap.
"""

import inspect
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any, Final

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..part import Unproven
from .deferred import DeferredLogits, Transform
from .forward import Holder, StandIn, can_fuse, with_head, without_logits

_LARGEST_LOGIT: Final = 100.0
# One token each, of width 1.
_HIDDEN_STATES: Final = (1.0, -0.3, 0.5)


class _StubOutput:
    """Whatever a model's layers return: hidden states first, and nothing else."""

    def __init__(self) -> None:
        self.last_hidden_state = torch.tensor(_HIDDEN_STATES).view(1, -1, 1)

    def __getitem__(self, index: int | slice) -> Any:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


class _Stub(StandIn):
    """Reads a module's settings, and never runs or changes it."""

    def __call__(self, *args: object, **kwargs: object) -> object:
        is_a_step = len(args) == 1 and isinstance(args[0], Tensor) and args[0].is_floating_point()
        return args[0] if is_a_step and not kwargs else _StubOutput()

    def __getattr__(self, name: str) -> Any:
        member = inspect.getattr_static(type(self._rowfuse_target), name, None)
        if isinstance(member, FunctionType):
            # In a real call, too, a method sees the module and not its stand-in.
            return member.__get__(_Stub(self._rowfuse_target, {}))
        value = getattr(self._rowfuse_target, name)
        return _Stub(value, {}) if isinstance(value, nn.Module) else value

    def __setattr__(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)


class _StubHolder(Holder, _Stub):
    """Runs its own forward, on stubs."""


class _StubHead(StandIn):
    def __call__(self, input: Any) -> Any:
        # The real layers may give a bare tensor.
        return self.project(input[0] if isinstance(input, _StubOutput) else input)


class _NeverComputed(DeferredLogits):
    def compute(self, needed_by: str) -> Tensor:
        raise Unproven(f"the model's forward gives the logits to `{needed_by.strip('_')}`")


def prove(model: Any, path: str) -> Transform:
    """Returns what the model does to its logits before the loss."""
    from transformers.loss.loss_utils import ForCausalLMLoss

    head = nn.Linear(1, model.get_submodule(path).out_features, bias=False, device="meta")
    weight = torch.linspace(-_LARGEST_LOGIT, _LARGEST_LOGIT, head.out_features)
    head.weight = nn.Parameter(weight.unsqueeze(1), requires_grad=False)
    transforms = []

    def fused_loss(logits: Any, labels: Tensor, vocab_size: int, *rest: Any, **named: Any) -> Any:
        if not isinstance(logits, DeferredLogits) or not can_fuse(logits, vocab_size):
            raise Unproven("the loss is not taken over the head's classes")
        logits.has_fused_loss = True
        transforms.append(logits.transform)
        values, softcap = (
            head(logits.input) * logits.transform.logit_scale(),
            logits.transform.outer,
        )
        values = values if softcap is None else softcap * torch.tanh(values / softcap)
        return ForCausalLMLoss(values, labels, vocab_size, *rest, **named)

    def run(project: Callable[[Tensor], object], loss_function: Callable[..., Any]) -> Any:
        stub_head = _StubHead(head, {"project": project})
        stub = with_head(
            model, path, stub_head, _StubHolder, loss_function=loss_function, training=True
        )
        return type(model).forward(stub, **_arguments(model, head.out_features))

    try:
        output = without_logits(run(partial(_NeverComputed.of, head), fused_loss))
        if any(isinstance(each, DeferredLogits) for each in tree_leaves(output)):
            raise Unproven("the model returns the logits inside another object")
        found, expected = (_loss_of(each) for each in (output, run(head, ForCausalLMLoss)))
        is_same = torch.allclose(found, expected, rtol=1e-4)
    except Unproven:
        raise
    except Exception as error:
        message = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise Unproven(f"the model's forward fails on a probe ({message})") from None
    if not transforms:
        raise Unproven("the model's forward does not call `loss_function`")
    if not is_same:
        raise Unproven("the fused loss differs from the model's own on a probe")
    return transforms[0]


def _arguments(model: nn.Module, classes: int) -> dict[str, object]:
    labels = torch.linspace(0, classes - 1, len(_HIDDEN_STATES)).long().unsqueeze(0)
    arguments: dict[str, object] = {"input_ids": torch.zeros_like(labels), "labels": labels}
    if "output_router_logits" in inspect.signature(type(model).forward).parameters:
        # Stubs route nothing. A real call adds the routers' loss as it always did.
        arguments["output_router_logits"] = False
    return arguments


def _loss_of(output: Any) -> Any:
    return output["loss"] if isinstance(output, dict) else output[0]
