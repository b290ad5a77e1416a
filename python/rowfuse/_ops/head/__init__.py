"""The output projection fused with what reads its logits."""

from .call import checked_head as checked_head, product_dtype as product_dtype
from .log_probs import head_log_probs as head_log_probs, linear_log_probs as linear_log_probs
from .loss import head_loss as head_loss, linear_cross_entropy as linear_cross_entropy
from .products import Head as Head
