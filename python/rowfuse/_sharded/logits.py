"""The loss and the log-probabilities of `DTensor`s, whose rows or classes may be sharded."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._settings import LossSettings
from . import log_probs_kernels, loss_kernels
from .classes import class_shard
from .layout import Axes, Layout, is_dtensor, local_route


def total_weight(target: Tensor, class_weights: Tensor | None, ignore_index: int) -> Tensor:
    """What a mean divides by."""
    counts = target.long() != ignore_index
    if class_weights is None:
        return counts.sum().float()
    # A bad target makes the loss NaN, whichever weight it gets here.
    weights = class_weights[target.clamp(0, len(class_weights) - 1)]
    return weights.where(counts, 0.0).sum(dtype=torch.float32)


def whole(tensor: Any) -> Any:
    """A plain tensor with all the values."""
    return tensor.full_tensor() if is_dtensor(tensor) else tensor


class Targets:
    """This rank's targets, and the way from its rows' results to those of all rows."""

    def __init__(self, layout: Layout, target: Tensor, axes: Axes) -> None:
        self._layout, self._axes, self._shape = layout, axes, target.shape
        self.local: Tensor = layout.local(target, axes)

    def spread(self, results: Sequence[Tensor]) -> list[Tensor]:
        """Of results with one value for each row, the first two of which may have gradients."""
        results = [*self._layout.watched(*results[:2]), *results[2:]]
        shaped = (each.reshape(self.local.shape) for each in results)
        return [self._layout.spread(each, self._axes, self._shape) for each in shaped]

    def loss(
        self,
        loss_of: Callable[[LossSettings, Tensor | None], Tensor],
        class_weights: Tensor | None,
        settings: LossSettings,
        divisor: Tensor | None = None,
    ) -> Tensor:
        """`loss_of` gives that of this rank's rows, with a divisor if the reduction is a sum."""
        layout = self._layout
        if settings.reduction == "none":
            return self.spread([loss_of(settings, None)])[0]
        if settings.reduction == "mean" and layout.cuts_any(self._axes):
            # Ranks count different numbers of targets, so a mean of their means would be wrong.
            count = total_weight(self.local, class_weights, settings.ignore_index)
            divisor = layout.total(count, self._axes).to_local()
            settings = settings._replace(reduction="sum")
        [loss] = layout.watched(loss_of(settings, divisor))
        total: Tensor = layout.total(loss, self._axes)
        return total


def _cut(logits: Tensor, target: Tensor, class_dim: int) -> tuple[Tensor, Targets, Layout]:
    axes: list[int | None] = list(range(logits.dim()))
    target_axes = axes[:class_dim] + axes[class_dim + 1 :]
    if local_route(logits) == "torch":
        axes[class_dim] = None
    layout = Layout((logits, axes))
    return layout.local(logits, axes), Targets(layout, target, target_axes), layout


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    settings: LossSettings,
    unsharded: Callable[..., Tensor],
) -> Tensor:
    """`unsharded` takes these four arguments and a `divisor`, and gives the loss of whole rows."""
    class_dim = min(1, input.dim() - 1)
    logits, targets, layout = _cut(input, target, class_dim)
    shard = class_shard(layout, class_dim, input.shape[class_dim], logits.shape[class_dim])
    weight = layout.local(weight)

    def loss_of(settings: LossSettings, divisor: Tensor | None) -> Tensor:
        if shard is None:
            return unsharded(logits, targets.local, weight, settings, divisor=divisor)
        rows = logits.movedim(class_dim, -1)
        return loss_kernels.cross_entropy(rows, targets.local, weight, divisor, shard, settings)

    return targets.loss(loss_of, weight, settings)


def log_probs(
    logits: Tensor, target: Tensor, definition: Sequence[Any], unsharded: Callable[..., Any]
) -> list[Tensor]:
    """`unsharded` takes the logits, the target and the fields of the definition."""
    local, targets, layout = _cut(logits, target, logits.dim() - 1)
    shard = class_shard(layout, logits.dim() - 1, logits.shape[-1], local.shape[-1])
    if shard is None:
        return targets.spread(unsharded(local, targets.local, *definition))
    outputs = log_probs_kernels.log_probs(local, targets.local, *shard, *definition)
    return targets.spread([outputs[0], outputs[1], outputs[2].bool()])
