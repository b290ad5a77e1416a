"""RMSNorm, LayerNorm and cross-entropy kernels for PyTorch, written in Rust."""

from ._fp8 import Fp8Output, rms_norm_fp8
from ._loss import cross_entropy
from ._modules import CrossEntropyLoss, LayerNorm, RMSNorm
from ._native import VERSION as __version__
from ._norm import layer_norm, rms_norm
from ._patch import patch, register_norm, unpatch

__all__ = [
    "CrossEntropyLoss",
    "Fp8Output",
    "LayerNorm",
    "RMSNorm",
    "__version__",
    "cross_entropy",
    "layer_norm",
    "patch",
    "register_norm",
    "rms_norm",
    "rms_norm_fp8",
    "unpatch",
]
