"""Cross-entropy on one rank's classes. They are the last dimension of the logits."""

from typing import Any, Final

import torch
from torch import Tensor

from .._launch import operation
from .._operators import define, differentiate
from .._routing import backward_route
from .._settings import LOSS_SCHEMA, LossSettings
from .._tensors import dense_like, per_row
from .classes import SHARD_SCHEMA, ClassShard, check_is_first_order, exchange, new_summary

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
        self._native = {**settings._replace(reduction="none").native(), "shard": shard.native()}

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
            launch = operation("CrossEntropy", **self._native)
            launch(1, logits=logits, targets=target, class_weights=self._weights, **fields)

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
        launch = operation("CrossEntropyBackward", **self._native)
        launch(1, logits=logits, targets=target, class_weights=self._weights, lse=peak, **operands)


def _sum(class_weights: Tensor) -> Tensor:
    return class_weights.sum(dtype=torch.float32)


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    class_weights: Tensor | None,
    divisor: Tensor | None,
    shard: ClassShard,
    settings: LossSettings,
) -> Tensor:
    """The f32 loss of the whole rows, on every rank."""
    merged: tuple[Tensor, ...] = _operator(logits, target, class_weights, *shard, *settings)
    losses, _, sums = merged
    if settings.reduction == "none":
        return losses
    if settings.reduction == "mean":
        divisor = sums[2].sum()
    return losses.sum() if divisor is None else losses.sum() / divisor


def _steps(logits: Tensor, class_weights: Tensor | None, fields: tuple[Any, ...]) -> ShardLoss:
    shard, settings = ClassShard(*fields[:3]), LossSettings(*fields[3:])
    return ShardLoss(shard, logits.shape[-1], class_weights, settings)


def _forward(logits: Tensor, target: Tensor, class_weights: Tensor | None, *fields: Any) -> Any:
    steps = _steps(logits, class_weights, fields)
    summary = steps.new_summary(logits, target.numel())
    steps.summarise(logits, target, summary)
    losses, peak, sums = steps.merge(summary)
    return losses.view(logits.shape[:-1]), peak, sums


def new_merged(logits: Tensor, *_others: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Tensors like those of `ShardLoss.merge`."""
    losses = per_row(logits, 1)
    return losses, losses.new_empty(losses.numel()), losses.new_empty(3, losses.numel())


def _gradient(logits: Tensor, target: Tensor, class_weights: Tensor | None, *others: Any) -> Tensor:
    peak, sums, upstream = others[:3]
    gradient, steps = dense_like(logits), _steps(logits, class_weights, others[3:])
    steps.write_gradient(logits, target, peak, sums, gradient=gradient, upstream=upstream)
    return gradient


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:3], *output[1:])
    ctx.fields = inputs[3:]


def _backward(ctx: Any, upstream: Tensor | None, *_others: Any) -> tuple[Tensor | None, ...]:
    gradient = None
    if upstream is not None:
        check_is_first_order(backward_route(upstream))
        gradient = _gradient_operator(*ctx.saved_tensors, upstream, *ctx.fields)
    return gradient, *[None] * (2 + len(ctx.fields))


_TENSORS: Final = "Tensor logits, Tensor target, Tensor? class_weights"
_operator: Final = define(
    "sharded_cross_entropy",
    _forward,
    new_merged,
    schema=f"({_TENSORS}, {SHARD_SCHEMA}, {LOSS_SCHEMA}) -> (Tensor, Tensor, Tensor)",
)
differentiate("sharded_cross_entropy", _save, _backward)
_gradient_operator: Final = define(
    "sharded_cross_entropy_backward",
    _gradient,
    lambda logits, *_others: dense_like(logits),
    schema=f"({_TENSORS}, Tensor peak, Tensor sums, Tensor upstream, {SHARD_SCHEMA}, {LOSS_SCHEMA})"
    " -> Tensor",
)
