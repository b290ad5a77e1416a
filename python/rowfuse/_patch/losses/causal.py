"""What stands in for Transformers' next-token loss."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._routing import needs_gradient, route
from ..._settings import LossSettings
from .labels import checked_loss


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
    rows = logits.reshape(-1, vocab_size)
    target = shift_labels.reshape(-1).to(logits.device)
    chosen = route(rows, target)
    if chosen == "torch":
        rows = rows.float()
    reduction = "mean" if num_items_in_batch is None else "sum"
    settings = LossSettings(reduction, ignore_index, 0.0, 0.0, None, batch_invariant, sm_margin)
    if num_items_in_batch is None:
        return checked_loss(rows, target, None, settings)

    count = num_items_in_batch
    if isinstance(count, Tensor):
        count = count.to(logits.device)
    writes_early = chosen == "direct" and needs_gradient(rows) and rows.dtype is not torch.float16
    if not writes_early or (isinstance(count, Tensor) and count.numel() != 1):
        return checked_loss(rows, target, None, settings) / count
    # As a weight on every class, the divisor is in the gradient that the forward writes.
    weight = rows.new_ones(vocab_size, dtype=torch.float32)
    weight /= count.reshape(()) if isinstance(count, Tensor) else count
    loss = checked_loss(rows, target, weight, settings)
    # A count of 0 must give 0 / 0, though no row then reads its infinite weight.
    loss = torch.add(loss, weight[0].detach(), alpha=0)
    return loss.reshape(count.shape) if isinstance(count, Tensor) and count.dim() else loss
