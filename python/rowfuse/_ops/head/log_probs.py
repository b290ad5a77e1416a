"""`linear_log_probs`. Its backward computes the logits again."""

from collections.abc import Sequence
from typing import Any, Final, NamedTuple

from torch import Tensor

from ..._core.operator import Tensors
from ..._core.sharding import share_a_mesh
from ..log_probs import (
    BACKWARD,
    LogProbOperator,
    LogProbs,
    LogProbSettings,
    Steps,
    checked_settings,
    finished,
    in_torch,
    new_outputs,
)
from . import epilogue
from .call import (
    check_indices,
    checked_head,
    flattened,
    local_head,
    may_wait,
    with_ignored,
    without_ignored,
)
from .products import (
    HEAD_INPUTS,
    Head,
    HeadSettings,
    fake_gradients,
    in_own_dtypes,
    late_gradients,
    sweep,
)


def linear_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    chunk_rows: int | None = None,
    skip_ignored: bool = False,
) -> LogProbs:
    """The `log_probs` of `linear(input, linear_weight, linear_bias) * logit_scale`, holding the
    logits of only one chunk of tokens at a time. `linear_cross_entropy` explains the arguments."""
    head = checked_head(input, linear_weight, linear_bias, logit_scale, chunk_rows)
    settings = checked_settings(temperature, softcap, ignore_index)
    return head_log_probs(head, target, settings, skip_ignored)


def head_log_probs(
    head: Head, target: Tensor, settings: LogProbSettings, skip_ignored: bool = False
) -> LogProbs:
    check_indices(target, head.input)
    if head.weight.shape[0] == 0:
        raise ValueError("`linear_weight` has no classes")
    if share_a_mesh(*head.tensors(), constants=[target]):
        local, targets, _, shard = local_head(head, target)
        results = _of_rows(local, targets.local, settings._replace(shard=shard), skip_ignored)
        return LogProbs(*targets.spread(results))
    results = _of_rows(flattened(head), target, settings, skip_ignored)
    return LogProbs(*(each.reshape(target.shape) for each in results))


def _of_rows(
    head: Head, target: Tensor, settings: LogProbSettings, skip_ignored: bool
) -> list[Tensor]:
    targets, kept = target.reshape(-1).contiguous(), None
    is_in_epilogue = (
        epilogue.takes(head, settings.shard) and (settings.softcap or 0) <= epilogue.LARGEST_CAP
    )
    if skip_ignored and not is_in_epilogue and may_wait(head, targets):
        head, targets, kept = without_ignored(head, targets, settings.ignore_index)
    outputs = _LINEAR_LOG_PROBS(
        _Call(head.settings, settings, is_in_epilogue), *head.tensors(), targets
    )
    results = [outputs[0], outputs[1], outputs[2].bool()]
    return results if kept is None else [with_ignored(it, kept, target.numel()) for it in results]


class _Call(NamedTuple):
    head: HeadSettings
    definition: LogProbSettings
    is_in_epilogue: bool


class LinearLogProbs(LogProbOperator):
    name, settings_type, inputs = "linear_log_probs", _Call, (*HEAD_INPUTS, "target")

    def takes(self, call: _Call, _input: Tensor, weight: Tensor, *_others: Any) -> bool:
        # A rank with none of the classes must still join the others.
        return weight.numel() != 0 or call.definition.shard.groups != ""

    def forward(self, call: _Call, with_statistics: bool, *inputs: Any) -> Tensors:
        head, target = Head._make([*inputs[:5], call.head]), inputs[5]
        if call.is_in_epilogue:
            results = new_outputs(head.input)
            epilogue.log_probs(head, call.definition, target, results)
            return finished(results, with_statistics)
        steps = Steps(call.definition, head.input, len(head.weight))
        sweep(head, lambda rows, logits: steps.visit(logits, target[rows], rows))
        return steps.finish(target, with_statistics)

    def backward(self, call: _Call, needed: Sequence[bool], *tensors: Any) -> Tensors:
        head, (target, saved, *upstream, _) = Head._make([*tensors[:5], call.head]), tensors[5:]
        upstream = [None if each is None else each.contiguous() for each in upstream]
        if call.is_in_epilogue:
            found = epilogue.new_gradients(head, needed)
            epilogue.log_probs_backward(head, call.definition, (target, *saved, *upstream), found)
            return *in_own_dtypes(head, found), None

        def visit(rows: slice, logits: Tensor) -> None:
            operands = (None if it is None else it[rows] for it in (target, *saved, *upstream))
            if logits.shape[-1]:
                BACKWARD(call.definition, logits, *operands, logits)

        return *late_gradients(head, needed[:5], visit), None

    def fake_backward(self, _call: _Call, needed: Sequence[bool], *tensors: Any) -> Tensors:
        return fake_gradients(needed, tensors)

    def in_torch(self, call: _Call, *inputs: Any) -> Tensors:
        logits = Head._make([*inputs[:5], call.head]).whole_logits()
        return in_torch(call.definition, logits, inputs[5])


_LINEAR_LOG_PROBS: Final = LinearLogProbs()
