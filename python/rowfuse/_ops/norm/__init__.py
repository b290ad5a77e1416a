"""RMSNorm and LayerNorm: plain, gated, modulated, and with an FP8 result."""

from .fp8 import layer_norm_fp8 as layer_norm_fp8, rms_norm_fp8 as rms_norm_fp8
from .functions import (
    is_widened_by_autocast as is_widened_by_autocast,
    layer_norm as layer_norm,
    rms_norm as rms_norm,
)
from .gated import gated_norm as gated_norm
from .modulated import is_a_modulation as is_a_modulation, modulated_norm as modulated_norm
from .plain import (
    USUAL_NORM as USUAL_NORM,
    apply as apply,
    backward as backward,
    forward as forward,
    forward_to_factor as forward_to_factor,
)
from .settings import (
    F32_EPS as F32_EPS,
    ROUNDINGS as ROUNDINGS,
    NormSettings as NormSettings,
    Rounding as Rounding,
)
