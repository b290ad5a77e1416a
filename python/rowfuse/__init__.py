"""Row-wise transformer kernels for PyTorch, written in Rust."""

from ._fp8 import glu_fp8 as glu_fp8, layer_norm_fp8 as layer_norm_fp8, rms_norm_fp8 as rms_norm_fp8
from ._fp8_forms import Fp8Output as Fp8Output
from ._glu import glu as glu
from ._head.log_probs import linear_log_probs as linear_log_probs
from ._head.loss import linear_cross_entropy as linear_cross_entropy
from ._log_probs import LogProbs as LogProbs, log_probs as log_probs
from ._loss import cross_entropy as cross_entropy
from ._modules import (
    CrossEntropyLoss as CrossEntropyLoss,
    LayerNorm as LayerNorm,
    LinearCrossEntropyLoss as LinearCrossEntropyLoss,
    RMSNorm as RMSNorm,
)
from ._native import VERSION as _VERSION
from ._norm import layer_norm as layer_norm, rms_norm as rms_norm
from ._patch import patch as patch, register_norm as register_norm, unpatch as unpatch
from ._rope import rope as rope
from ._tuning import autotune as autotune

__version__ = _VERSION
__all__ = [name for name in dir() if name == "__version__" or not name.startswith("_")]
