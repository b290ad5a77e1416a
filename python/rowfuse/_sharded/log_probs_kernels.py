"""The log-probabilities on one rank's classes. They are the last dimension of the logits."""

from collections.abc import Sequence
from typing import Any, Final

import torch
from torch import Tensor

from .._log_probs_kernels import DEFINITION_SCHEMA, SAVED, Outputs, launcher, new_outputs, save
from .._operators import define, differentiate
from .._routing import backward_route
from .._tensors import dense_like
from .classes import SHARD_SCHEMA, ClassShard, check_is_first_order, exchange, new_summary

# The kernel's names for the fields of a summary.
_FIELDS: Final = ("peak", "others", "log_prob", "entropy", "log_sum", "top_logit", "is_top1")
# Below this, a probability is 0 in f32. A bound keeps it from being multiplied by an infinity.
_LEAST_LOG: Final = -200.0


class ShardLogProbs:
    """The three steps: `summarise`, `merge` and `write_gradient`."""

    def __init__(self, shard: ClassShard, width: int, definition: Sequence[Any]) -> None:
        self._shard, self._width, self._definition = shard, width, definition

    def new_summary(self, like: Tensor, rows: int) -> Tensor:
        summary = new_summary(like, len(_FIELDS), rows, self._width > 0)
        if not self._width:
            summary[_FIELDS.index("top_logit")] = -torch.inf
        return summary

    def summarise(self, logits: Tensor, target: Tensor, summary: Tensor) -> None:
        fields = dict(zip(_FIELDS, summary.unbind(), strict=True))
        fields["is_top1"] = fields["is_top1"].view(torch.int32)
        self._launch("LogProbs", logits=logits, targets=target, **fields)

    def merge(self, summary: Tensor) -> Outputs:
        rows = exchange(summary, self._shard)
        entropies, log_sums, top_logits, claims = rows.shards[:, 3:].unbind(1)
        log_prob = rows.target_gap - rows.log_sum
        # The entropy of the choice of a shard, and the expected entropy within it.
        log_shares = (rows.gaps + log_sums).sub_(rows.log_sum).clamp_(min=_LEAST_LOG)
        entropy = (entropies - log_shares).mul_(log_shares.exp()).sum(0)
        # Of several shards with the top logit, `argmax` gives the first.
        is_top1 = claims.view(torch.int32).gather(0, top_logits.argmax(0, keepdim=True))[0]
        return log_prob, entropy, is_top1.masked_fill_(log_prob.isnan(), 0), rows.peak, rows.log_sum

    def write_gradient(self, **operands: Tensor | None) -> None:
        self._launch("LogProbsBackward", **operands)

    def _launch(self, name: str, **operands: Tensor | None) -> None:
        if self._width:
            launcher(name, *self._definition, shard=self._shard.native())(1, **operands)


def _steps(logits: Tensor, fields: tuple[Any, ...]) -> ShardLogProbs:
    return ShardLogProbs(ClassShard(*fields[:3]), logits.shape[-1], fields[3:])


def _forward(logits: Tensor, target: Tensor, *fields: Any) -> tuple[Tensor, ...]:
    steps = _steps(logits, fields)
    summary = steps.new_summary(logits, target.numel())
    steps.summarise(logits, target, summary)
    return tuple(each.view(target.shape) for each in steps.merge(summary))


def _gradient(logits: Tensor, target: Tensor, saved: list[Tensor], *others: Any) -> Tensor:
    gradient = dense_like(logits)
    named = dict(zip((*SAVED, "dlog_prob", "dentropy"), (*saved, *others[:2]), strict=True))
    steps = _steps(logits, others[2:])
    steps.write_gradient(logits=logits, targets=target, gradient=gradient, **named)
    return gradient


def _backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
    logits, target, *saved = ctx.saved_tensors
    gradient = None
    if given := [each for each in upstream[:2] if each is not None]:
        check_is_first_order(backward_route(*given))
        gradient = _gradient_operator(logits, target, saved, *upstream[:2], *ctx.definition)
    return gradient, *[None] * (1 + len(ctx.definition))


_SETTINGS: Final = f"{SHARD_SCHEMA}, {DEFINITION_SCHEMA}"
log_probs: Final = define(
    "sharded_log_probs",
    _forward,
    new_outputs,
    schema=f"(Tensor logits, Tensor target, {_SETTINGS})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
)
differentiate("sharded_log_probs", save, _backward)
_gradient_operator: Final = define(
    "sharded_log_probs_backward",
    _gradient,
    lambda logits, *_others: dense_like(logits),
    schema="(Tensor logits, Tensor target, Tensor[] saved, Tensor? dlog_prob, Tensor? dentropy, "
    f"{_SETTINGS}) -> Tensor",
)
