"""Cross-entropy on one rank's classes."""

from typing import Any, Final, NamedTuple

import torch
from torch import Tensor

from ..._core.class_shards import ClassShard, exchange, new_summary, refuse_second_order
from ..._core.operator import Tensors
from ..._core.tensors import dense_like, per_row
from ..targets import TargetOperator, stop_at_bad
from .settings import BACKWARD, FORWARD, Launch, LossSettings

# The kernel's names for the fields of a summary. Smoothing adds the shard's share of its weight.
_FIELDS: Final = ("lse", "others", "target_logit", "target_weight", "loss")


class ShardLoss:
    """The three steps of unreduced losses: `summarise`, `merge` and `write_gradient`."""

    def __init__(
        self, shard: ClassShard, width: int, class_weights: Tensor | None, settings: LossSettings
    ) -> None:
        self._shard, self._width, self._settings = shard, width, settings
        self._all_weights = self._weights = class_weights
        if class_weights is not None:
            self._weights = class_weights[shard.first : shard.first + width]
        self._launch = Launch(settings._replace(reduction="none"), None, shard)

    def new_summary(self, like: Tensor, rows: int) -> Tensor:
        smoothing, fields = self._settings.label_smoothing, len(_FIELDS)
        summary = new_summary(like, fields + bool(smoothing), rows, self._width > 0)
        if smoothing:
            weight = self._width if self._weights is None else _sum(self._weights)
            summary[fields].fill_(weight * (smoothing / self._shard.classes))
        return summary

    def summarise(self, logits: Tensor, target: Tensor, summary: Tensor) -> None:
        if self._width:
            fields = dict(zip(_FIELDS, summary.unbind(), strict=False))
            FORWARD(self._launch, logits, target, self._weights, **fields)

    def merge(self, summary: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's loss, its peak, and the sums of the three fields after that."""
        rows = exchange(summary, self._shard)
        smoothing, z_loss = self._settings.label_smoothing, self._settings.z_loss
        losses = rows.log_sum - rows.target_gap
        if self._weights is not None:
            losses.mul_(rows.sums[2])
        if smoothing:
            # Each shard took its part of this term about its own peak, not the log-sum-exp.
            lacking = ((rows.log_sum - rows.gaps) * rows.shards[:, len(_FIELDS)]).sum(0)
            losses = lacking.add_(rows.sums[3]).add_(losses, alpha=1 - smoothing)
        if z_loss:
            lse = rows.peak + rows.log_sum
            losses.addcmul_(lse, lse, value=z_loss)
        return losses, rows.peak, rows.sums[:3]

    def write_gradient(
        self, logits: Tensor, target: Tensor, peak: Tensor, sums: Tensor, **operands: Tensor | None
    ) -> None:
        """`operands` has the `gradient`, and an `upstream` gradient or a `divisor`."""
        if not self._width:
            return
        if self._all_weights is not None and self._settings.label_smoothing:
            operands["class_weight_sum"] = _sum(self._all_weights)
        operands |= zip(_FIELDS[1:4], sums.unbind(), strict=False)
        BACKWARD(self._launch, logits, target, self._weights, lse=peak, **operands)


def _sum(class_weights: Tensor) -> Tensor:
    return class_weights.sum(dtype=torch.float32)


def new_merged(like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Tensors like those of `ShardLoss.merge`, for the rows of `like`."""
    losses = per_row(like, 1)
    return losses, losses.new_empty(losses.numel()), losses.new_empty(3, losses.numel())


class ShardCall(NamedTuple):
    loss: LossSettings
    shard: ClassShard
    stops: bool  # at a bad target


class ShardedCrossEntropy(TargetOperator):
    """The unreduced losses of the whole rows, on every rank."""

    name, settings_type = "sharded_cross_entropy", ShardCall
    inputs, results, statistics = ("logits", "target", "weight"), ("losses",), ("peak", "sums")

    def forward(self, call: ShardCall, _with_statistics: bool, *inputs: Any) -> Tensors:
        logits, target, weight = inputs
        steps = ShardLoss(call.shard, logits.shape[-1], weight, call.loss)
        summary = steps.new_summary(logits, target.numel())
        steps.summarise(logits, target, summary)
        losses, peak, sums = steps.merge(summary)
        if call.stops:
            stop_at_bad(target, call.shard.classes, call.loss.ignore_index)
        # Autograd would forbid a write to a view.
        return losses.view(logits.shape[:-1]).clone(), peak, sums

    def fake_forward(self, _call: ShardCall, _with: bool, logits: Tensor, *_others: Any) -> Tensors:
        return new_merged(logits)

    def backward(self, call: ShardCall, _needed: Any, *tensors: Any) -> Tensors:
        logits, target, weight, peak, sums, upstream = tensors
        gradient, steps = (
            dense_like(logits),
            ShardLoss(call.shard, logits.shape[-1], weight, call.loss),
        )
        steps.write_gradient(logits, target, peak, sums, gradient=gradient, upstream=upstream)
        return gradient, None, None

    def in_torch(self, *_arguments: Any) -> Tensors:
        refuse_second_order()


SHARDED_CROSS_ENTROPY: Final = ShardedCrossEntropy()
