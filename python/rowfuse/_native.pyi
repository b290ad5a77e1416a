from collections.abc import Sequence
from os import PathLike
from typing import Any, TypeAlias

from torch import Tensor

from ._norm_autograd import Saved
from ._settings import LossSettings, NormFields, NormSettings

VERSION: str

# x, weight, bias, residual, y, sum
_Operands: TypeAlias = tuple[
    Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor, Tensor | None
]

class Operation:
    def __init__(self, name: str, settings: str) -> None: ...
    def __call__(self, row_dims: int = 1, **tensors: Tensor | None) -> None: ...

class Tuning:
    def __init__(self, searches: bool, cache: str | PathLike[str] | None) -> None: ...

def set_tuning(tuning: Tuning | None) -> Tuning | None: ...
def is_watched() -> bool: ...
def norm_forward(
    settings: NormSettings, operands: _Operands, mean: Tensor | None, rstd: Tensor | None
) -> None: ...
def norm_shortcut(
    settings: NormFields,
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None] | None: ...
def norm_backward_shortcut(
    ctx: Any, dy: Tensor | None, dsum: Tensor | None
) -> tuple[Tensor | None, ...] | None: ...
def rope_shortcut(
    operation: Operation, inputs: tuple[Tensor | None, ...]
) -> tuple[tuple[Tensor, Tensor, Tensor | None], bool] | None: ...
def norm_forward_fp8(
    settings: NormSettings,
    operands: _Operands,
    scale: Tensor | None,
    scale_inv: Tensor,
    amax: Tensor | None,
    transposed: Tensor | None,
) -> None: ...
def norm_backward(
    settings: NormFields,
    saved: Saved,
    dy: Tensor,
    dsum: Tensor | None,
    weight_needed: bool,
    bias_needed: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]: ...
def cross_entropy(
    settings: LossSettings,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    loss: Tensor,
    lse: Tensor | None,
    gradient: Tensor | None,
    bad_target: Tensor | int | None,
    divisor: Tensor | None = None,
    expected_upstream: float | None = None,
    denominator: Tensor | None = None,
) -> None: ...
def cross_entropy_backward(
    settings: LossSettings,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    lse: Tensor,
    upstream: Tensor,
    gradient: Tensor,
    divisor: Tensor | None = None,
    expected: float | None = None,
    seen: int | None = None,
) -> None: ...
