"""The head's log-probabilities as an operator. Its backward computes the logits again."""

from typing import Any, Final

import torch
from torch import Tensor

from .. import _fallback
from .._log_probs import Outputs, _launcher, _new_outputs, in_torch
from .._routing import backward_route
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

_SETTINGS: Final = "float temperature, float? softcap, int ignore_index"
# By the kernels' names.
_OUTPUTS: Final = ("log_prob", "entropy", "is_top1", "peak", "log_sum")
_SAVED: Final = ("log_prob", "entropy", "peak", "log_sum")


def _forward(head: Head, target: Tensor, *settings: Any) -> Outputs:
    outputs = _new_outputs(head.input)
    operands = dict(zip(_OUTPUTS, outputs, strict=True), targets=target)
    launch = _launcher("LogProbs", *settings)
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
    operands = dict(zip(_SAVED, saved, strict=True), targets=target)
    for name, upstream in (("dlog_prob", dlog_prob), ("dentropy", dentropy)):
        if upstream is not None:
            operands[name] = upstream.contiguous()
    launch = _launcher("LogProbsBackward", *settings)

    def visit(rows: slice, logits: Tensor) -> None:
        launch(1, logits=logits, gradient=logits, **_of_rows(operands, rows))

    return late_gradients(head, wanted, visit)


def _of_rows(operands: dict[str, Tensor], rows: slice) -> dict[str, Tensor]:
    return {name: each[rows] for name, each in operands.items()}


linear_log_probs: Final = head_operator(
    "linear_log_probs",
    f"Tensor target, {_SETTINGS}",
    "(Tensor, Tensor, Tensor, Tensor, Tensor)",
    _forward,
    lambda head, *_others: _new_outputs(head.input),
)
linear_log_probs_backward: Final = head_operator(
    "linear_log_probs_backward",
    f"bool[] wanted, Tensor target, Tensor[] saved, Tensor? dlog_prob, Tensor? dentropy, "
    f"{_SETTINGS}",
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
    if backward_route(*given.values(), *head.tensors()) == "torch":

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
