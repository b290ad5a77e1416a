"""Our head, with the arguments and results of TRL's.

A row's gradient is its upstream gradient times a vector that the forward can make, while it has
the logits. So a frozen head takes two matrix products in place of three, whatever the loss. The
weight's gradient adds up the rows, so only a plain mean saves that product for a trained head.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._core import autograd
from .._core.routing import needs_gradient, route
from .._ops.head.call import product_dtype
from .._ops.head.products import (
    Gradients,
    Head,
    HeadSettings,
    late_gradients,
    new_gradients,
    rows_per_chunk,
    sweep,
)
from .._ops.log_probs import BACKWARD, FORWARD, LogProbSettings, log_probs
from .._ops.targets import settle_after_backward, stop_at_bad

PARAMETERS: Final = (
    *("hidden", "weight", "bias", "targets", "temperature", "chunk_size"),
    *("final_logit_softcapping", "logit_scale", "outputs", "support_ids", "score_ids"),
    "vocab_size",
)
RESULTS: Final = (
    *("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"),
    "score_log_probs",
)


class _Call(NamedTuple):
    head: HeadSettings
    definition: LogProbSettings
    asked: Sequence[str]
    # Which gradients the forward makes.
    early: Sequence[bool]


def score(own: Callable[..., Any], tally: Counter[str], is_mean: bool, *arguments: Any) -> Any:
    """`is_mean` says to expect one upstream gradient for all rows. The backward checks it."""
    hidden, weight, bias, targets, temperature, _, cap, scale, asked, *ids, classes = arguments
    reason = ""
    if any(each is not None for each in ids):
        reason = "TRL asked for the log-probabilities of a set of tokens"
    elif not (scale > 0 and temperature > 0 and (cap is None or cap > 0)):
        reason = "the logits' scale, cap or temperature is not positive"
    elif route(hidden, weight, bias, targets) == "torch":
        reason = "our kernels do not take its device or dtype"
    tally[reason] += 1
    if reason:
        return own(*arguments)

    if classes is not None:
        weight, bias = weight[:classes], None if bias is None else bias[:classes]
    # TRL scales the logits after it has rounded them.
    definition = LogProbSettings(temperature / scale, None if cap is None else cap / scale, -100)
    # A reference must have the chunks of its policy, to round as that does.
    chunk_rows = rows_per_chunk(len(hidden), hidden.shape[1], sums_dweight=False)
    settings = HeadSettings(product_dtype(hidden), 1.0, chunk_rows)
    # Without the loss scale, most of an f16 gradient would underflow.
    is_early = (is_mean or not needs_gradient(weight, bias)) and settings.dtype != torch.float16
    early = [is_early and needs_gradient(each) for each in (hidden, weight, bias, None, None)]
    call = _Call(settings, definition, asked, early)
    with torch.autocast(hidden.device.type, enabled=False):
        named = dict(zip(RESULTS, _record(hidden, weight, bias, targets, call), strict=False))
    return tuple(named.get(name) if name in ("log_probs", *asked) else None for name in RESULTS)


def _forward(
    ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, call: _Call
) -> tuple[Tensor, ...]:
    head, targets = Head(input, weight, bias, None, None, call.head), targets.contiguous()
    temperature, cap = call.definition[:2]
    statistics = input.new_empty((4, len(input)), dtype=torch.float32)
    squares, means, ones = (statistics.new_ones(len(input)) for _ in range(3))
    is_top1 = torch.empty_like(ones, dtype=torch.int32)

    def visit(rows: slice, logits: Tensor) -> None:
        log_prob, entropy, *others = statistics[:, rows]
        FORWARD(call.definition, logits, targets[rows], log_prob, entropy, is_top1[rows], *others)
        if "log_sum_sq_probs" in call.asked:
            # Squaring the probabilities halves the temperature, but for their sum.
            sharper = log_probs(logits, targets[rows], temperature=temperature / 2, softcap=cap)
            squares[rows] = 2 * log_prob - sharper.log_prob
        if "mean_logits" in call.asked:
            capped = logits if cap is None else (logits / cap).tanh_()
            means[rows] = capped.mean(-1, dtype=torch.float32) * ((cap or 1) / temperature)
        if any(call.early):
            _write_gradient(call, (targets, *statistics, ones, None), rows, logits)

    ctx.call, ctx.early = call, new_gradients(head, call.early, wide=True)
    sweep(head, visit, ctx.early)
    stop_at_bad(targets, len(weight), call.definition.ignore_index)
    autograd.save(ctx, input, weight, bias, targets, statistics)
    constants = squares, means, is_top1.bool()
    ctx.mark_non_differentiable(*constants)
    ctx.set_materialize_grads(False)
    return statistics[0].clone(), statistics[1].clone(), *constants


@once_differentiable
def _backward(ctx: Any, dlog_prob: Tensor | None, dentropy: Tensor | None, *_: object) -> Any:
    input, weight, bias, targets, statistics = autograd.saved(ctx)
    dlog_prob, dentropy = settle_after_backward([dlog_prob, dentropy])
    head = Head(input, weight, bias, None, None, ctx.call.head)
    # They are scaled where they lie, so a second backward must compute its own.
    early, ctx.early = ctx.early, []
    if dlog_prob is None and dentropy is None:
        return (None,) * 5
    if dlog_prob is not None and dentropy is None and _can_scale(early, dlog_prob):
        factors = dlog_prob[:, None], *[dlog_prob[:1]] * 4
        return tuple(
            None if gradient is None else gradient.mul_(factor).to(of.dtype)
            for gradient, factor, of in zip(early, factors, head.tensors(), strict=True)
        )
    del early
    upstream = [None if each is None else each.contiguous() for each in (dlog_prob, dentropy)]
    visit = partial(_write_gradient, ctx.call, (targets, *statistics, *upstream))
    return tuple(late_gradients(head, ctx.needs_input_grad, visit))


_record: Final = autograd.node("TrlHead", _forward, _backward)


def _can_scale(early: Gradients, upstream: Tensor) -> bool:
    if not len(upstream) or all(each is None for each in early):
        return False
    # This waits for the GPU, as TRL has just done for its metrics.
    return all(each is None for each in early[1:]) or bool((upstream == upstream[0]).all())


def _write_gradient(
    call: _Call, operands: Sequence[Tensor | None], rows: slice, logits: Tensor
) -> None:
    of_rows = (None if each is None else each[rows] for each in operands)
    BACKWARD(call.definition, logits, *of_rows, logits)
