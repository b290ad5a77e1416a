"""The operands of the log-probabilities' kernels, for all who launch them."""

from typing import Any, Final

import torch
from torch import Tensor

from ._launch import operation
from ._native import Operation
from ._tensors import per_row

# By the kernels' names. `is_top1` is int32, and the last two serve only the backward.
OUTPUTS: Final = ("log_prob", "entropy", "is_top1", "peak", "log_sum")
SAVED: Final = ("log_prob", "entropy", "peak", "log_sum")
DEFINITION_SCHEMA: Final = "float temperature, float? softcap, int ignore_index"

Outputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


def launcher(name: str, *definition: Any, **settings: Any) -> Operation:
    fields = zip(("temperature", "softcap", "ignore_index"), definition, strict=True)
    return operation(name, definition=dict(fields), **settings)


def new_outputs(logits: Tensor, *_others: Any) -> Outputs:
    log_prob, entropy, peak, log_sum = (per_row(logits, 1) for _ in range(4))
    return log_prob, entropy, torch.empty_like(peak, dtype=torch.int32), peak, log_sum


def save(ctx: Any, inputs: tuple[Any, ...], output: Outputs) -> None:
    logits, target, *ctx.definition = inputs
    log_prob, entropy, is_top1, peak, log_sum = output
    ctx.mark_non_differentiable(is_top1, peak, log_sum)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(logits, target, log_prob, entropy, peak, log_sum)
