"""The divergences of distillation, from logits or from hidden states."""

from .of_heads import linear_divergence as linear_divergence
from .of_logits import divergence as divergence
