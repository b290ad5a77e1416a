"""The loss as an operator, whose backward computes the gradient, and in PyTorch's operators."""

from collections.abc import Sequence
from typing import Any, Final, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core import autograd
from ..._core.operator import Tensors
from ..._core.routing import needs_gradient
from ..._core.tensors import accumulator, per_row
from ..targets import TargetOperator, stopping_at_bad
from .settings import BACKWARD, FORWARD, Launch, LossSettings


class Call(NamedTuple):
    loss: LossSettings
    stops: bool  # at a bad target


def new_loss(logits: Tensor, reduction: str, dtype: torch.dtype = torch.float32) -> Tensor:
    """`dtype` is that of a reduced loss."""
    return per_row(logits, 1) if reduction == "none" else logits.new_empty((), dtype=dtype)


def launch_forward(
    launch: Launch, operands: Tensors, bad_target: Tensor | None, stops: bool
) -> Any:
    """`operands` are the kernel's, up to its `bad_target`."""
    if bad_target is not None or not stops:
        return FORWARD(launch, *operands, bad_target=bad_target)
    bounds = operands[0].shape[-1], launch.loss.ignore_index
    return stopping_at_bad(
        lambda it: FORWARD(launch, *operands, bad_target=it), operands[1], *bounds
    )


def is_covered(settings: LossSettings, target: Tensor, weight: Tensor | None) -> bool:
    """Whether a negative smoothing is an error or none is PyTorch's to say."""
    has_indices = target.dtype in (torch.int64, torch.int32)
    return has_indices and settings.label_smoothing >= 0 and not needs_gradient(weight)


class CrossEntropy(TargetOperator):
    name, settings_type = "cross_entropy", Call
    inputs, results, statistics = ("logits", "target", "weight"), ("loss",), ("lse",)

    def takes(self, call: Call, logits: Tensor, target: Tensor, weight: Tensor | None) -> bool:
        return logits.shape[-1] != 0 and is_covered(call.loss, target, weight)

    def forward(self, call: Call, with_statistics: bool, *inputs: Any) -> Any:
        operands = *inputs, None, None, new_loss(inputs[0], call.loss.reduction), with_statistics
        return launch_forward(Launch(call.loss), operands, None, call.stops)[:2]

    def backward(self, call: Call, _needed: Any, *tensors: Any) -> Tensors:
        logits, target, weight, lse, upstream = tensors
        operands = logits, target, weight, None, upstream, lse
        return BACKWARD(Launch(call.loss), *operands, gradient=True)[0], None, None

    def gradients_in_torch(
        self, settings: Any, needed: Sequence[bool], kept: Tensors, upstream: Tensors
    ) -> Tensors:
        logits, target, weight = kept

        def loss(logits: Tensor) -> Any:
            rows = logits.float().reshape(target.numel(), logits.shape[-1])
            flat = self.fall_back(settings, rows, target.flatten(), weight)[0]
            return flat.reshape(upstream[0].shape)

        return autograd.gradients(loss, [logits], upstream[0], needed)[0], None, None

    def in_torch(self, call: Call, logits: Tensor, target: Tensor, weight: Any) -> Tensors:
        """A soft target has its classes where PyTorch has them."""
        input = logits.movedim(-1, 1) if logits.dim() > 2 else logits
        return (in_torch(call.loss, input, target, weight),)


def in_torch(settings: LossSettings, input: Tensor, target: Tensor, weight: Any) -> Tensor:
    """The classes are dimension 1, or the only one."""
    reduction, ignore_index, label_smoothing, z_loss, softcap = settings[:5]
    if z_loss or softcap is not None or (weight is not None and weight.dtype != input.dtype):
        input = input.to(accumulator(input.dtype))
        weight = None if weight is None else weight.to(input.dtype)
    if softcap is not None:
        input = softcap * torch.tanh(input / softcap)
    if target.dtype == torch.int32:
        target = target.long()
    loss = F.cross_entropy(
        input, target, weight, None, ignore_index, None, reduction, label_smoothing
    )
    return loss + z_loss * _squared_lse(input, target, weight, settings) if z_loss else loss


def _squared_lse(
    input: Tensor, target: Tensor, weight: Tensor | None, settings: LossSettings
) -> Tensor:
    """The square of each valid row's log-sum-exp, reduced as the loss is."""
    squares = input.logsumexp(min(1, input.dim() - 1)).square()
    shares = torch.ones_like(squares)
    if not target.is_floating_point():
        valid = target != settings.ignore_index
        squares = squares.where(valid, 0.0)
        shares = valid if weight is None else valid * weight[target.long() * valid]
    if settings.reduction == "none":
        return squares
    return squares.sum() / shares.sum() if settings.reduction == "mean" else squares.sum()


CROSS_ENTROPY: Final = CrossEntropy()
