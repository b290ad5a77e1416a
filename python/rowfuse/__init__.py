"""Row-wise transformer kernels for PyTorch, written in Rust."""

from ._core.tuning import autotune as autotune
from ._modules import (
    CrossEntropyLoss as CrossEntropyLoss,
    LayerNorm as LayerNorm,
    LinearCrossEntropyLoss as LinearCrossEntropyLoss,
    RMSNorm as RMSNorm,
)
from ._native import VERSION as _VERSION
from ._ops.cross_entropy import cross_entropy as cross_entropy
from ._ops.divergence import divergence as divergence, linear_divergence as linear_divergence
from ._ops.experts import experts as experts
from ._ops.fp8 import Fp8Output as Fp8Output
from ._ops.glu import glu as glu, glu_fp8 as glu_fp8
from ._ops.head import (
    linear_cross_entropy as linear_cross_entropy,
    linear_log_probs as linear_log_probs,
)
from ._ops.linear import linear as linear
from ._ops.linear_glu import linear_glu as linear_glu
from ._ops.log_probs import LogProbs as LogProbs, log_probs as log_probs
from ._ops.norm import (
    layer_norm as layer_norm,
    layer_norm_fp8 as layer_norm_fp8,
    rms_norm as rms_norm,
    rms_norm_fp8 as rms_norm_fp8,
)
from ._ops.rope import rope as rope
from ._patch import (
    patch as patch,
    register_norm as register_norm,
    report as report,
    unpatch as unpatch,
)

__version__ = _VERSION
__all__ = [name for name in dir() if name == "__version__" or not name.startswith("_")]
