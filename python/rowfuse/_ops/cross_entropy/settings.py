"""The definition of a loss, and its kernels."""

import math
from typing import Any, Final, NamedTuple

from ..._core.class_shards import WHOLE, ClassShard
from ..._core.launch import kernel, launch_options
from ..._core.tensors import check_choice, check_number, check_sm_margin, number


class LossSettings(NamedTuple):
    reduction: str
    ignore_index: int
    label_smoothing: float
    z_loss: float
    softcap: float | None
    batch_invariant: bool = False
    sm_margin: int = 0


class Launch(NamedTuple):
    loss: LossSettings
    # The upstream gradient for which a forward writes the gradient, and that its backward tests.
    expected: float | None = None
    shard: ClassShard = WHOLE

    @property
    def is_tuned(self) -> bool:
        """A backward gives an early gradient the same bits only under the default plan."""
        return self.expected is None


def _fields(launch: Launch) -> dict[str, Any]:
    definition = dict(zip(LossSettings._fields[:5], launch.loss[:5], strict=True))
    return {"loss_options": definition, **launch_options(launch.loss), **launch.shard.native()}


FORWARD: Final = kernel(
    "CrossEntropy",
    "logits targets class_weights divisor upstream -> loss lse:rows gradient:logits "
    "denominator:one bad_target others target_logit target_weight",
    lambda it: {"expected_upstream": it.expected} | _fields(it),
)
BACKWARD: Final = kernel(
    "CrossEntropyBackward",
    "logits targets class_weights divisor upstream lse others target_logit target_weight "
    "class_weight_sum -> gradient:logits upstream_seen",
    lambda it: {"held_upstream": it.expected} | _fields(it),
)


def checked_ignore_index(ignore_index: int) -> int:
    check_number("ignore_index", ignore_index, whole=True)
    if not -(2**63) <= (ignore_index := int(ignore_index)) < 2**63:
        raise ValueError(f"`ignore_index` is {ignore_index}, but must fit in 64 bits")
    return ignore_index


def positive(name: str, value: float) -> float:
    if not 0 < (value := number(name, value)) < math.inf:
        raise ValueError(f"`{name}` is {value}, but must be finite and positive")
    return value


def checked(settings: LossSettings) -> LossSettings:
    """With plain numbers."""
    reduction, ignore_index, smoothing, z_loss, softcap, batch_invariant, sm_margin = settings
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    check_sm_margin(sm_margin)
    if (smoothing := number("label_smoothing", smoothing)) > 1:
        raise ValueError(f"`label_smoothing` is {smoothing}, but must be from 0 to 1")
    if not 0 <= (z_loss := number("z_loss", z_loss)) < math.inf:
        raise ValueError(f"`z_loss` is {z_loss}, but must be finite and not negative")
    softcap = None if softcap is None else positive("softcap", softcap)
    ignored, invariant = checked_ignore_index(ignore_index), bool(batch_invariant)
    return LossSettings(reduction, ignored, smoothing, z_loss, softcap, invariant, sm_margin)
