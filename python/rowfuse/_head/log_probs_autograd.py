"""The head's log-probabilities as an operator. Its backward computes the logits again."""

from typing import Any, Final

import torch
from torch import Tensor

from .._launch import operation
from .._routing import backward_route
from .._tensors import per_row
from .operators import HEAD_FIELDS, fake_gradients, for_every_input, head_operator, load, save, spread
from .products import Head, late_gradients, sweep

_SETTINGS: Final = "float temperature, float? softcap, int ignore_index"
# What the forward writes for the backward, by the kernels' names.
_SAVED: Final = ("log_prob", "entropy", "peak", "log_sum")


def _definition(temperature: float, softcap: float | None, ignore_index: int) -> dict[str, object]:
    return {"temperature": temperature, "softcap": softcap, "ignore_index": ignore_index}


def _new_outputs(head: Head, *others: object) -> tuple[Tensor, ...]:
    is_top1 = head.input.new_empty(head.input.shape[0], dtype=torch.int32)
    return *(per_row(head.input, 1) for _ in _SAVED), is_top1


def _forward(head: Head, target: Tensor, *settings: Any) -> tuple[Tensor, ...]:
    outputs = _new_outputs(head)
    operands = dict(zip((*_SAVED, "is_top1"), outputs, strict=True), targets=target)
    launch = operation("LogProbs", definition=_definition(*settings))
    sweep(head, lambda rows, logits: launch(logits=logits, **_of_rows(operands, rows)))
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
    launch = operation("LogProbsBackward", definition=_definition(*settings))

    def visit(rows: slice, logits: Tensor) -> None:
        launch(logits=logits, gradient=logits, **_of_rows(operands, rows))

    return late_gradients(head, wanted, visit)


def _of_rows(operands: dict[str, Tensor], rows: slice) -> dict[str, Tensor]:
    return {name: each[rows] for name, each in operands.items()}


linear_log_probs: Final = head_operator(
    "linear_log_probs",
    f"Tensor target, {_SETTINGS}",
    "(Tensor, Tensor, Tensor, Tensor, Tensor)",
    _forward,
    _new_outputs,
)
linear_log_probs_backward: Final = head_operator(
    "linear_log_probs_backward",
    f"bool[] wanted, Tensor target, Tensor[] saved, Tensor? dlog_prob, Tensor? dentropy, {_SETTINGS}",
    "Tensor[]",
    _recompute,
    fake_gradients,
)


def _set_up(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    target, *ctx.settings = inputs[HEAD_FIELDS:]
    ctx.mark_non_differentiable(*output[2:])
    save(ctx, inputs, target, *output[: len(_SAVED)])


def _backward(
    ctx: Any, dlog_prob: Tensor | None, dentropy: Tensor | None, *_others: object
) -> tuple[Tensor | None, ...]:
    upstreams = [each for each in (dlog_prob, dentropy) if each is not None]
    if not upstreams:
        return for_every_input(ctx, [])
    head, wanted, (target, *saved) = load(ctx)
    if backward_route(*upstreams, *head.tensors) == "torch":
        TORCH
    found = linear_log_probs_backward(
        *head, wanted, target, saved, dlog_prob, dentropy, *ctx.settings
    )
    return for_every_input(ctx, spread(found, wanted))


linear_log_probs.register_autograd(_backward, setup_context=_set_up)
