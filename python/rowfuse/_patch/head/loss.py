"""Transformers' next-token loss, of logits that were never computed."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._ops.cross_entropy import LossSettings
from ..._ops.head import head_loss
from ..._ops.head.call import checked_head
from .deferred import DeferredLogits
from .sharded import call_as


def fused_causal_lm_loss(
    logits: DeferredLogits,
    labels: Tensor,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    *,
    batch_invariant: bool = False,
    sm_margin: int = 0,
    **_model_arguments: Any,
) -> Tensor:
    if shift_labels is None:
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    count, divisor = num_items_in_batch, None
    if isinstance(count, Tensor):
        count = count.to(logits.device)
        divisor = count.reshape(()).float() if count.numel() == 1 else None
    elif count is not None:
        divisor = torch.full((), count, dtype=torch.float32, device=logits.device)
    reduction, softcap = "mean" if count is None else "sum", logits.transform.outer
    settings = LossSettings(reduction, ignore_index, 0.0, 0.0, softcap, batch_invariant, sm_margin)

    def loss_of(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        head = checked_head(input, weight, bias, logits.transform.logit_scale(), None)
        target = shift_labels.to(input.device)
        if target.numel() == input.shape[:-1].numel():
            target = target.reshape(input.shape[:-1])
        return head_loss(head, target, settings, divisor)

    loss = call_as(logits.head, logits.input, loss_of).float()
    if isinstance(count, Tensor) and count.dim():
        # As in Transformers, the loss has the count's shape.
        return loss / count if divisor is None else loss.expand(count.shape).clone()
    return loss
