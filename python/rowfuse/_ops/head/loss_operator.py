"""The head's loss as an operator, and its gradient.

For a sum, the forward also computes the gradients while it has each chunk's logits, and the
backward only scales them. Otherwise the backward computes the logits again.
"""

from collections.abc import Sequence
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor

from ..._core.class_shards import ClassShard, refuse_second_order
from ..._core.operator import Operator, Tensors
from ..._core.routing import backward_route
from ..._core.tensors import accumulator, per_row
from ..cross_entropy.operator import in_torch, is_covered, new_loss
from ..cross_entropy.settings import FORWARD, Launch, LossSettings
from ..cross_entropy.shards import ShardLoss, new_merged
from ..rescale import rescaled
from ..targets import TargetOperator, stop_at_bad
from . import epilogue
from .products import (
    HEAD_INPUTS,
    Gradients,
    Head,
    HeadSettings,
    early_gradients,
    fake_gradients,
    in_own_dtypes,
    late_gradients,
    sweep,
)

# A quarter of the largest f16.
_F16_SCALE: Final = 2.0**14
# With that quarter, z-loss overflows only past four times this log-sum-exp.
_LARGE_LSE: Final = 128.0


class Call(NamedTuple):
    head: HeadSettings
    loss: LossSettings  # The kernels take a mean as a sum with a divisor.
    shard: ClassShard
    early: int  # a bit for each of the head's tensors whose gradient the forward computes
    is_in_epilogue: bool


class LinearCrossEntropy(TargetOperator):
    name, settings_type = "linear_cross_entropy", Call
    inputs, results = (*HEAD_INPUTS, "target", "class_weights", "divisor"), ("loss",)
    # The early gradients lack the factor. The last two are what a shard knows of the whole rows.
    statistics = *(f"early_{name}" for name in HEAD_INPUTS), "factor", "peak", "sums"

    def takes(self, call: Call, _input: Tensor, weight: Tensor, *others: Any) -> bool:
        # A rank with none of the classes must still join the others.
        has_work = weight.numel() != 0 or call.shard.groups != ""
        return has_work and is_covered(call.loss, others[3], others[4])

    def forward(self, call: Call, _with_statistics: bool, *inputs: Any) -> Tensors:
        head, (target, class_weights, divisor) = _head(call, inputs), inputs[5:]
        settings, gradients = call.loss, _early_gradients(call, head)
        if call.is_in_epilogue:
            loss = epilogue.loss(head, settings, inputs[5:], gradients)
            return loss, *gradients, loss.new_ones(()) if call.early else None, None, None
        losses, merged = per_row(head.input, 1), [None, None]
        # The kernel divides by this, and the factor makes up the difference.
        applied = losses.new_ones(()) if divisor is None else divisor.where(divisor != 0, 1.0)
        if call.early and call.head.dtype == torch.float16:
            applied = 1 / _f16_scale(losses, class_weights, settings.z_loss)
        if call.shard.groups:
            steps = ShardLoss(call.shard, len(head.weight), class_weights, settings)
            losses, *merged = _sweep_shard(head, steps, target, gradients, applied)
            stop_at_bad(target, call.shard.classes, settings.ignore_index)
            loss = losses if settings.reduction == "none" else losses.sum()
            loss = loss if divisor is None else loss / divisor
        else:
            stop_at_bad(target, len(head.weight), settings.ignore_index)
            launch = Launch(settings._replace(reduction="none"), 1.0 if call.early else None)

            def visit(rows: slice, logits: Tensor) -> None:
                outputs = losses[rows], None, logits if call.early else None
                FORWARD(launch, logits, target[rows], class_weights, applied, None, *outputs)

            sweep(head, visit, gradients)
            loss = losses
            if settings.reduction == "sum":
                loss = losses.sum() * (applied if divisor is None else applied / divisor)
        return loss, *gradients, _share(applied, divisor) if call.early else None, *merged

    def fake_forward(self, call: Call, _with_statistics: bool, *inputs: Any) -> Tensors:
        head = _head(call, inputs)
        factor = new_loss(head.input, "sum") if call.early else None
        merged = new_merged(head.input)[1:] if call.shard.groups else (None, None)
        loss = new_loss(head.input, call.loss.reduction)
        return loss, *_early_gradients(call, head), factor, *merged

    def gradients(
        self, settings: Any, needed: Sequence[bool], saved: Tensors, upstream: Tensors
    ) -> Tensors:
        early, factor = saved[8:13], saved[13]
        is_lacking = any(needed[place] and early[place] is None for place in range(5))
        if is_lacking or backward_route(upstream[0], *saved[:5]) == "torch":
            return Operator.gradients(self, settings, needed, saved, upstream)
        factor = upstream[0] * factor
        return [
            rescaled(early[place], factor, saved[place].dtype) if is_needed else None
            for place, is_needed in enumerate(needed)
        ]

    def backward(self, call: Call, needed: Sequence[bool], *tensors: Any) -> Tensors:
        head, (target, class_weights, divisor) = _head(call, tensors), tensors[5:8]
        peak, sums, upstream = tensors[-3:]
        if call.is_in_epilogue:
            found = epilogue.new_gradients(head, needed)
            epilogue.loss(head, call.loss, tensors[5:8], found, upstream.contiguous())
            return *in_own_dtypes(head, found), None, None, None
        upstream, losses = _share(upstream, divisor).contiguous(), per_row(head.input, 1)
        launch = Launch(call.loss._replace(reduction="none"))
        steps = ShardLoss(call.shard, len(head.weight), class_weights, call.loss)

        def visit(rows: slice, logits: Tensor) -> None:
            own = {"gradient": logits, "upstream": upstream[rows] if upstream.dim() else upstream}
            if call.shard.groups:
                steps.write_gradient(logits, target[rows], peak[rows], sums[:, rows], **own)
            else:
                FORWARD(launch, logits, target[rows], class_weights, loss=losses[rows], **own)

        return *late_gradients(head, needed[:5], visit), None, None, None

    def fake_backward(self, _call: Call, needed: Sequence[bool], *tensors: Any) -> Tensors:
        return fake_gradients(needed, tensors)

    def in_torch(self, call: Call, *inputs: Any) -> Tensors:
        if call.shard.groups:
            refuse_second_order()
        logits, (target, class_weights, divisor) = _head(call, inputs).whole_logits(), inputs[5:]
        loss = in_torch(call.loss, logits.to(accumulator(logits.dtype)), target, class_weights)
        return (loss if divisor is None else loss / divisor,)


def _head(call: Call, inputs: Tensors) -> Head:
    return Head._make([*inputs[:5], call.head])


def _early_gradients(call: Call, head: Head) -> Gradients:
    wanted = [bool(call.early >> place & 1) for place in range(5)]
    return (epilogue.new_gradients if call.is_in_epilogue else early_gradients)(head, wanted)


def _f16_scale(like: Tensor, class_weights: Tensor | None, z_loss: float) -> Tensor:
    """The forward cannot know the loss scale, without which most of an f16 gradient would
    underflow. So it fills the format with a scale of its own."""
    largest = like.new_ones((), dtype=torch.float32)
    if class_weights is not None:
        largest = class_weights.abs().max().float().clamp(min=2.0**-64)
    return (_F16_SCALE / (largest + 2 * z_loss * _LARGE_LSE)).log2().floor().exp2()


def _sweep_shard(
    head: Head, steps: ShardLoss, target: Tensor, gradients: Gradients, divisor: Tensor
) -> Tensors:
    """The weight's gradient adds up a chunk's rows, so it needs them whole: an exchange for each
    chunk costs far less than its logits a second time. With no gradient, one serves all chunks."""
    summary, merged = steps.new_summary(target, len(target)), []
    has_gradients = any(each is not None for each in gradients)

    def visit(rows: slice, logits: Tensor) -> None:
        steps.summarise(logits, target[rows], summary[:, rows])
        if has_gradients:
            merged.append(steps.merge(summary[:, rows]))
            whole = merged[-1][1:]
            steps.write_gradient(logits, target[rows], *whole, gradient=logits, divisor=divisor)

    sweep(head, visit, gradients)
    if not merged:
        return steps.merge(summary)
    return [torch.cat(chunks, -1) for chunks in zip(*merged, strict=True)]


def _share(upstream: Tensor, divisor: Tensor | None) -> Tensor:
    """A mean over no target has a gradient of zeros."""
    return upstream if divisor is None else (upstream / divisor).where(divisor != 0, 0.0)


LINEAR_CROSS_ENTROPY: Final = LinearCrossEntropy()
