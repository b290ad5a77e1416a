"""The head's log-probabilities as an operator. Its backward computes the logits again."""

from collections.abc import Callable
from functools import partial
from typing import Any, Final

import torch
from torch import Tensor

from .. import _fallback
from .._log_probs import in_torch
from .._log_probs_kernels import DEFINITION_SCHEMA, OUTPUTS, SAVED, Outputs, launcher, new_outputs
from .._routing import backward_route
from .._sharded.classes import check_is_first_order
from .._sharded.log_probs_kernels import ShardLogProbs
from .operators import (
    HEAD_FIELDS,
    fake_gradients,
    for_every_input,
    head_operator,
    load,
    save,
    spread,
)
from .products import Head, late_gradients, sweep


def _forward(head: Head, target: Tensor, *settings: Any) -> Outputs:
    if shard := head.shard():
        steps = ShardLogProbs(shard, len(head.weight), settings)
        summary = steps.new_summary(head.input, len(target))
        sweep(head, lambda rows, logits: steps.summarise(logits, target[rows], summary[:, rows]))
        return steps.merge(summary)
    outputs = new_outputs(head.input)
    operands = dict(zip(OUTPUTS, outputs, strict=True), targets=target)
    launch = launcher("LogProbs", *settings)
    sweep(head, lambda rows, logits: launch(1, logits=logits, **_of_rows(operands, rows)))
    return outputs


def _recompute(
    head: Head,
    wanted: list[bool],
    target: Tensor,
    saved: list[Tensor],
    dlog_prob: Tensor | None,
    dentropy: Tensor | None,
    *settings: Any,
) -> list[Tensor]:
    operands = dict(zip(SAVED, saved, strict=True), targets=target)
    for name, upstream in (("dlog_prob", dlog_prob), ("dentropy", dentropy)):
        if upstream is not None:
            operands[name] = upstream.contiguous()
    launch: Callable[..., None] = partial(launcher("LogProbsBackward", *settings), 1)
    if shard := head.shard():
        launch = ShardLogProbs(shard, len(head.weight), settings).write_gradient

    def visit(rows: slice, logits: Tensor) -> None:
        launch(logits=logits, gradient=logits, **_of_rows(operands, rows))

    return late_gradients(head, wanted, visit)


def _of_rows(operands: dict[str, Tensor], rows: slice) -> dict[str, Tensor]:
    return {name: each[rows] for name, each in operands.items()}


linear_log_probs: Final = head_operator(
    "linear_log_probs",
    f"Tensor target, {DEFINITION_SCHEMA}",
    "(Tensor, Tensor, Tensor, Tensor, Tensor)",
    _forward,
    lambda head, *_others: new_outputs(head.input),
)
linear_log_probs_backward: Final = head_operator(
    "linear_log_probs_backward",
    f"bool[] wanted, Tensor target, Tensor[] saved, Tensor? dlog_prob, Tensor? dentropy, "
    f"{DEFINITION_SCHEMA}",
    "Tensor[]",
    _recompute,
    fake_gradients,
)


def _set_up(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    target, *ctx.settings = inputs[HEAD_FIELDS:]
    ctx.mark_non_differentiable(*output[2:])
    save(ctx, inputs, target, *output[:2], *output[3:])


def _backward(
    ctx: Any, dlog_prob: Tensor | None, dentropy: Tensor | None, *_others: object
) -> tuple[Tensor | None, ...]:
    given = {place: each for place, each in enumerate((dlog_prob, dentropy)) if each is not None}
    if not given:
        return for_every_input(ctx, [])
    head, wanted, (target, *saved) = load(ctx)
    chosen = backward_route(*given.values(), *head.tensors())
    if head.groups:
        check_is_first_order(chosen)
    if chosen == "torch":

        def used_outputs(*tensors: Any) -> Tensor:
            logits = Head(*tensors, *ctx.head_settings).whole_logits()
            outputs = in_torch(logits, target, *ctx.settings)
            return torch.stack([outputs[place] for place in given])

        upstream = torch.stack([*given.values()])
        return for_every_input(ctx, _fallback.gradients(used_outputs, head.tensors(), upstream))
    found = linear_log_probs_backward(
        *head, wanted, target, saved, dlog_prob, dentropy, *ctx.settings
    )
    return for_every_input(ctx, spread(found, wanted))


linear_log_probs.register_autograd(_backward, setup_context=_set_up)
