"""`linear_log_probs`."""

from torch import Tensor

from .._log_probs import LogProbs, check_definition, in_torch
from . import log_probs_autograd
from .call import checked_head, checked_indices, head_route, may_wait, with_ignored, without_ignored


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
    targets = checked_indices(target, input)
    definition = check_definition(temperature, softcap, ignore_index)
    if linear_weight.shape[0] == 0:
        raise ValueError("`linear_weight` has no classes")
    chosen, kept = head_route(head, targets), None
    if skip_ignored and may_wait(targets, chosen):
        head, targets, kept = without_ignored(head, targets, ignore_index)
    if chosen == "torch":
        results = list(in_torch(head.whole_logits(), targets, *definition))
    else:
        outputs = log_probs_autograd.linear_log_probs(*head, targets, *definition)
        results = [outputs[0], outputs[1], outputs[2].bool()]
    if kept is not None:
        results = [with_ignored(each, kept, target.numel()) for each in results]
    return LogProbs(*(each.reshape(target.shape) for each in results))
