"""`log_probs`. The classes are the last dimension of the logits."""

from collections.abc import Sequence
from typing import Any, Final, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.class_shards import WHOLE, ClassShard, cut, exchange, new_summary, refuse_second_order
from .._core.launch import kernel
from .._core.operator import Tensors
from .._core.sharding import share_a_mesh
from .._core.tensors import accumulator, check_is_float, check_shape, dense_like, per_row
from .cross_entropy.settings import checked_ignore_index, positive
from .targets import TargetOperator, stop_at_bad

# The kernel's names for the fields of a summary.
_FIELDS: Final = ("peak", "others", "log_prob", "entropy", "log_sum", "top_logit", "is_top1")
# Below this, a probability is 0 in f32. A bound keeps it from being multiplied by an infinity.
_LEAST_LOG: Final = -200.0


class LogProbs(NamedTuple):
    """One value for each row. An ignored row has 0, 0 and False."""

    log_prob: Tensor
    entropy: Tensor
    is_top1: Tensor


class LogProbSettings(NamedTuple):
    temperature: float
    softcap: float | None
    ignore_index: int
    shard: ClassShard = WHOLE


def _fields(settings: LogProbSettings) -> dict[str, Any]:
    definition = dict(zip(settings._fields[:3], settings[:3], strict=True))
    return {"definition": definition, **settings.shard.native()}


FORWARD: Final = kernel(
    "LogProbs", "logits targets -> log_prob entropy is_top1 peak log_sum others top_logit", _fields
)
BACKWARD: Final = kernel(
    "LogProbsBackward",
    "logits targets log_prob entropy peak log_sum dlog_prob dentropy -> gradient",
    _fields,
)


def log_probs(
    logits: Tensor,
    target: Tensor,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
) -> LogProbs:
    """Each target's log-probability, its row's entropy in nats, and whether it is the top class.

    The classes are the last dimension. Both floats are float32 and carry gradients. The softcap
    comes before the temperature, and a tie for the top goes to the first class. A target that is
    out of range raises an `IndexError`, as in `cross_entropy`.
    """
    settings = checked_settings(temperature, softcap, ignore_index)
    check_is_float("logits", logits)
    if logits.dim() == 0 or logits.shape[-1] == 0:
        raise ValueError("`logits` has no classes")
    check_shape("target", target, logits.shape[:-1])
    if target.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"`target` has dtype {target.dtype}, but must be int64 or int32")
    log_prob, entropy, is_top1 = _LOG_PROBS(settings, logits, target)
    return LogProbs(log_prob, entropy, is_top1.bool())


def checked_settings(
    temperature: float, softcap: float | None, ignore_index: int
) -> LogProbSettings:
    cap = None if softcap is None else positive("softcap", softcap)
    ignored = checked_ignore_index(ignore_index)
    return LogProbSettings(positive("temperature", temperature), cap, ignored)


def in_torch(settings: LogProbSettings, logits: Tensor, target: Tensor) -> Tensors:
    temperature, softcap, ignore_index, shard = settings
    if shard.groups:
        refuse_second_order()
    scores = logits.to(accumulator(logits.dtype))
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    logs = torch.log_softmax(scores / temperature, -1)
    rows, labels = logs.reshape(-1, logs.shape[-1]), target.reshape(-1).long()
    losses = F.nll_loss(rows, labels, ignore_index=ignore_index, reduction="none")
    log_prob, is_ignored = 0 - losses.reshape(target.shape), target == ignore_index
    entropy = (-(logs.exp() * logs.clamp(min=-1000)).sum(-1)).masked_fill(is_ignored, 0)
    return log_prob, entropy, ~is_ignored & (logits.argmax(-1) == target) & ~log_prob.isnan()


class Steps:
    """A forward over any chunks of the rows: `visit` each, and then `finish`."""

    def __init__(self, settings: LogProbSettings, like: Tensor, width: int) -> None:
        """`like` has a row for each target, and this rank has `width` classes."""
        self._settings, self._width, self._shape = settings, width, like.shape[:-1]
        if settings.shard.groups:
            self._summary = new_summary(like, len(_FIELDS), self._shape.numel(), width > 0)
            if not width:
                self._summary[_FIELDS.index("top_logit")] = -torch.inf
            self._outputs = dict(zip(_FIELDS, self._summary.unbind(), strict=True))
            self._outputs["is_top1"] = self._outputs["is_top1"].view(torch.int32)
        else:
            names = "log_prob", "entropy", "is_top1", "peak", "log_sum"
            self._outputs = dict(zip(names, new_outputs(like), strict=True))

    def visit(self, logits: Tensor, target: Tensor, rows: slice | None = None) -> None:
        if self._width:
            outputs = {key: it if rows is None else it[rows] for key, it in self._outputs.items()}
            FORWARD(self._settings, logits, target, **outputs)

    def finish(self, target: Tensor, with_statistics: bool) -> Tensors:
        """The three results, and the statistics."""
        _, _, ignore_index, shard = self._settings
        outputs = self._merged() if shard.groups else [*self._outputs.values()]
        stop_at_bad(target, shard.classes or self._width, ignore_index)
        return finished(outputs, with_statistics)

    def _merged(self) -> Tensors:
        rows = exchange(self._summary, self._settings.shard)
        entropies, log_sums, top_logits, claims = rows.shards[:, 3:].unbind(1)
        log_prob = rows.target_gap - rows.log_sum
        # The entropy of the choice of a shard, and the expected entropy within it.
        log_shares = (rows.gaps + log_sums).sub_(rows.log_sum).clamp_(min=_LEAST_LOG)
        entropy = (entropies - log_shares).mul_(log_shares.exp()).sum(0)
        # Of several shards with the top logit, `argmax` gives the first.
        is_top1 = claims.view(torch.int32).gather(0, top_logits.argmax(0, keepdim=True))[0]
        is_top1.masked_fill_(log_prob.isnan(), 0)
        # Autograd would forbid a write to a view.
        floats = [each.view(self._shape).clone() for each in (log_prob, entropy)]
        return *floats, *(each.view(self._shape) for each in (is_top1, rows.peak, rows.log_sum))


def new_outputs(like: Tensor) -> Tensors:
    log_prob, entropy, peak, log_sum = (per_row(like, 1) for _ in range(4))
    return log_prob, entropy, torch.empty_like(peak, dtype=torch.int32), peak, log_sum


def finished(outputs: Tensors, with_statistics: bool) -> Tensors:
    log_prob, entropy, is_top1, peak, log_sum = outputs
    # A copy, so that the caller may write to the results.
    saved = torch.stack([log_prob, entropy, peak, log_sum]) if with_statistics else None
    return log_prob, entropy, is_top1, saved


class LogProbOperator(TargetOperator):
    """What the head's log-probabilities have in common with those of logits."""

    results, statistics = ("log_prob", "entropy", "is_top1"), ("saved",)

    def constants(self, needed: Sequence[bool], results: Tensors) -> Tensors:
        return results[2:3]

    def fake_forward(self, _settings: Any, _with: bool, like: Tensor, *_others: Any) -> Tensors:
        saved = like.new_empty((4, *like.shape[:-1]), dtype=torch.float32)
        return *new_outputs(like)[:3], saved


class LogProbsOfLogits(LogProbOperator):
    name, settings_type, inputs = "log_probs", LogProbSettings, ("logits", "target")

    def forward(self, settings: LogProbSettings, with_statistics: bool, *inputs: Any) -> Tensors:
        logits, target = inputs
        steps = Steps(settings, logits, logits.shape[-1])
        steps.visit(logits, target)
        return steps.finish(target, with_statistics)

    def backward(self, settings: LogProbSettings, _needed: Any, *tensors: Any) -> Tensors:
        logits, target, saved, dlog_prob, dentropy, _ = tensors
        gradient = dense_like(logits)
        if logits.shape[-1]:
            BACKWARD(settings, logits, target, *saved.unbind(), dlog_prob, dentropy, gradient)
        return gradient, None

    def in_torch(self, settings: LogProbSettings, logits: Tensor, target: Tensor) -> Tensors:
        return in_torch(settings, logits, target)

    def on_shards(self, settings: LogProbSettings, logits: Tensor, target: Tensor) -> Any:
        if not share_a_mesh(logits, constants=[target]):
            return None
        local, targets, _, shard = cut(logits, target, logits.dim() - 1)
        return targets.spread(self(settings._replace(shard=shard), local, targets.local))


_LOG_PROBS: Final = LogProbsOfLogits()
