"""Cross-entropy. But for `function.py`, the classes are the last dimension of the logits."""

from .function import (
    cross_entropy as cross_entropy,
    in_pytorchs_dtype as in_pytorchs_dtype,
    stand_in_loss as stand_in_loss,
)
from .settings import LossSettings as LossSettings
