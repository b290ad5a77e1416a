"""`linear_log_probs`."""

from torch import Tensor

from .._log_probs import LogProbs, check_definition, in_torch
from .._sharded.layout import share_a_mesh
from . import log_probs_autograd
from .call import (
    check_indices,
    checked_head,
    flattened,
    head_route,
    may_wait,
    with_ignored,
    without_ignored,
)
from .products import Head
from .sharded import local_head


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
    check_indices(target, input)
    definition = check_definition(temperature, softcap, ignore_index)
    if linear_weight.shape[0] == 0:
        raise ValueError("`linear_weight` has no classes")
    if share_a_mesh(*head.tensors(), constants=[target]):
        local, targets, _ = local_head(head, target)
        return LogProbs(*targets.spread(_of_rows(local, targets.local, definition, skip_ignored)))
    results = _of_rows(flattened(head), target, definition, skip_ignored)
    return LogProbs(*(each.reshape(target.shape) for each in results))


def _of_rows(
    head: Head, target: Tensor, definition: tuple[float, float | None, int], skip_ignored: bool
) -> list[Tensor]:
    targets = target.reshape(-1).contiguous()
    chosen, kept = head_route(head, targets), None
    if skip_ignored and may_wait(targets, chosen):
        head, targets, kept = without_ignored(head, targets, definition[2])
    if chosen == "torch":
        return list(in_torch(head.whole_logits(), targets, *definition))
    outputs = log_probs_autograd.linear_log_probs(*head, targets, *definition)
    results = [outputs[0], outputs[1], outputs[2].bool()]
    return results if kept is None else [with_ignored(it, kept, target.numel()) for it in results]
