"""What stands in for Transformers' next-token loss."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..._core.sharding import has_kernels, is_dtensor
from ..._ops.cross_entropy import LossSettings, stand_in_loss


def causal_lm_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    *,
    batch_invariant: bool = False,
    sm_margin: int = 0,
    **_model_arguments: Any,
) -> Tensor:
    """Transformers' next-token loss in float32, without a float32 copy of the logits."""
    if shift_labels is None:
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    if is_dtensor(logits) and logits.shape[-1] == vocab_size:
        # To flatten a sharded sequence would be to gather it.
        rows, target = logits.movedim(-1, 1), shift_labels.reshape(logits.shape[:-1])
    else:
        rows, target = logits.reshape(-1, vocab_size), shift_labels.reshape(-1)
    target = target.to(logits.device)
    if not has_kernels(rows, constants=[target]):
        rows = rows.float()
    reduction = "mean" if num_items_in_batch is None else "sum"
    settings = LossSettings(reduction, ignore_index, 0.0, 0.0, None, batch_invariant, sm_margin)
    if num_items_in_batch is None:
        return stand_in_loss(rows, target, None, settings)

    count = num_items_in_batch
    if not isinstance(count, Tensor):
        return stand_in_loss(rows, target, None, settings, count)
    count = count.to(logits.device)
    if count.numel() != 1:
        return stand_in_loss(rows, target, None, settings) / count
    loss = stand_in_loss(rows, target, None, settings, count)
    return loss.reshape(count.shape) if count.dim() else loss
