"""For compiled code, a loss whose backward does not read the logits, so that they may change.

A compiler drops a `clone`, and does not see a write that comes after its graph has run.
"""

from collections.abc import Sequence
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor

from ..._core.operator import Operator, Tensors
from ..._core.tensors import dense_like
from ..rescale import rescaled
from ..targets import TargetOperator
from .operator import CROSS_ENTROPY, Call, launch_forward, new_loss
from .settings import Launch


class EarlyCrossEntropy(TargetOperator):
    """A reduced loss, whose forward writes the gradient for an upstream gradient of 1."""

    name, settings_type = "early_cross_entropy", Call
    inputs, results, statistics = CROSS_ENTROPY.inputs, ("loss",), ("early",)
    takes, in_torch = CROSS_ENTROPY.takes, CROSS_ENTROPY.in_torch

    def forward(self, call: Call, _with_statistics: bool, *inputs: Any) -> Tensors:
        operands = *inputs, None, None, new_loss(inputs[0], call.loss.reduction), None, True
        loss, _, early = launch_forward(Launch(call.loss, 1.0), operands, None, call.stops)[:3]
        return loss, early

    def gradients(
        self, settings: Any, needed: Sequence[bool], saved: Tensors, upstream: Tensors
    ) -> Tensors:
        if torch.is_grad_enabled():
            return CROSS_ENTROPY.gradients_in_torch(settings, needed, saved[:3], upstream)
        return rescaled(saved[3], upstream[0], saved[3].dtype), None, None


class _NoSettings(NamedTuple):
    pass


class Copy(Operator):
    name, settings_type, inputs = "copy", _NoSettings, ("x",)

    def forward(self, _settings: Any, _with_statistics: bool, x: Tensor) -> Tensors:
        return (dense_like(x).copy_(x),)

    def kept(self, _inputs: Tensors, _outputs: Tensors) -> Tensors:
        return (None,)

    def gradients(self, _settings: Any, _needed: Any, _saved: Any, upstream: Tensors) -> Tensors:
        return upstream

    def in_torch(self, _settings: Any, x: Tensor) -> Tensors:
        return (x.clone(),)


_EARLY: Final = EarlyCrossEntropy()
_COPY: Final = Copy()


def lasting_copy(logits: Tensor) -> Any:
    return _COPY(_NoSettings(), logits)[0]


def independent_loss(call: Call, logits: Tensor, target: Tensor, weight: Tensor | None) -> Any:
    # f16 comes with a loss scale, without which its gradient would underflow.
    if logits.dtype is torch.float16 or call.loss.reduction == "none":
        return CROSS_ENTROPY(call, lasting_copy(logits), target, weight)[0]
    return _EARLY(call, logits, target, weight)[0]
