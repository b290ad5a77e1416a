"""`rms_norm_fp8`, `layer_norm_fp8` and `glu_fp8`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import _fallback, _glu
from ._fp8_forms import (
    Fp8Output,
    blocks_in_torch,
    by_row,
    check_block,
    check_format,
    new_block_scales,
)
from ._fp8_norm import run_fp8
from ._launch import Launcher, idle_launcher, launcher
from ._operators import define
from ._settings import Activation, BlockSettings, GluSettings, Rounding


def rms_norm_fp8(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    scale: Tensor | None = None,
    amax: Tensor | None = None,
    dtype: torch.dtype = torch.float8_e4m3fn,
    transposed: bool = False,
    block: int | None = None,
    power_of_two: bool = False,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    weight_offset: float = 0.0,
    rounding: Rounding = "single",
    batch_invariant: bool = False,
    sm_margin: int = 0,
) -> Fp8Output:
    """`rms_norm`, scaled and rounded to FP8 with saturation. Only `sum` carries a gradient.

    Args:
        scale: One float32 by which the norm is multiplied. Without it or `block`, each row gets
            its own.
        amax: One float32 that is raised, in place, to the norm's largest magnitude.
        dtype: `torch.float8_e4m3fn` or `torch.float8_e5m2`.
        transposed: Also returns the bytes as a contiguous (columns, rows) matrix.
        block: 128, for a scale for each 128 columns. `scale_inv` is then a column-major
            (rows, blocks) matrix, in a buffer whose rows are padded to a multiple of 4 with ones.
        power_of_two: Rounds each block's `scale_inv` up to a power of two.
    """
    norm = eps, residual, weight_offset, rounding, batch_invariant, sm_margin
    form = scale, amax, dtype, transposed, block, power_of_two
    return run_fp8(False, input, normalized_shape, weight, bias, norm, *form)


def layer_norm_fp8(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    scale: Tensor | None = None,
    amax: Tensor | None = None,
    dtype: torch.dtype = torch.float8_e4m3fn,
    transposed: bool = False,
    block: int | None = None,
    power_of_two: bool = False,
    residual: Tensor | None = None,
    weight_offset: float = 0.0,
    rounding: Rounding = "single",
    batch_invariant: bool = False,
    sm_margin: int = 0,
) -> Fp8Output:
    """`layer_norm`, with the further keywords and the result of `rms_norm_fp8`."""
    norm = eps, residual, weight_offset, rounding, batch_invariant, sm_margin
    form = scale, amax, dtype, transposed, block, power_of_two
    return run_fp8(True, input, normalized_shape, weight, bias, norm, *form)


def glu_fp8(
    gate: Tensor,
    up: Tensor,
    activation: Activation = "silu",
    *,
    limit: float | None = None,
    block: int = 128,
    power_of_two: bool = False,
    dtype: torch.dtype = torch.float8_e4m3fn,
    batch_invariant: bool = False,
    sm_margin: int = 0,
) -> Fp8Output:
    """`glu` in FP8, with a scale for each block as in `rms_norm_fp8`. It carries no gradient."""
    settings = _glu.checked_settings(activation, limit, batch_invariant, sm_margin)
    gate, up = _glu.checked_operands(gate, up)
    check_format(dtype)
    check_block(block, gate.size(-1) if gate.dim() else 1)
    chosen, power_of_two = _glu.choose_route(gate, up), bool(power_of_two)
    with torch.no_grad():
        if chosen == "torch":
            y = _fallback.unrounded_glu(gate, up, settings)
            data, scales = blocks_in_torch(y, 1, None, dtype, power_of_two)
        elif chosen == "operator":
            data, scales = _glu_operator(gate, up, dtype, power_of_two, *settings[:4])
        else:
            data, scales = _launch_glu(launcher, gate, up, dtype, power_of_two, *settings)
    return Fp8Output(data, by_row(scales, gate, 1), None, None)


def _launch_glu(
    launcher: Launcher,
    gate: Tensor,
    up: Tensor,
    dtype: torch.dtype,
    power_of_two: bool,
    *fields: Any,
) -> tuple[Tensor, Tensor]:
    data, scales = gate.new_empty(gate.shape, dtype=dtype), new_block_scales(gate, 1)
    launch = launcher("Glu", BlockSettings(GluSettings(*fields), power_of_two))
    launch(1, gate=gate, up=up, y=data, block_scale_inv=scales)
    return data, scales


_glu_operator = define(
    "glu_fp8",
    partial(_launch_glu, launcher),
    partial(_launch_glu, idle_launcher),
    schema="(Tensor gate, Tensor up, ScalarType dtype, bool power_of_two, str activation, "
    "float limit, bool batch_invariant, SymInt sm_margin) -> (Tensor, Tensor)",
)
