"""Sends a norm with a gate, groups or a modulation to its operation, if they go together."""

from collections.abc import Sequence

from torch import Tensor

from ._gated_norm import gated_norm
from ._modulated_norm import Modulation, modulated_norm
from ._norm_call import checked, kernels_take
from ._settings import Rounding
from ._tensors import check_has_memory, check_is_float


def run_fused(
    centred: bool,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    residual: Tensor | None,
    weight_offset: float,
    rounding: Rounding,
    inplace: bool,
    batch_invariant: bool,
    sm_margin: int,
    modulation: Modulation | None,
    gate: Tensor | None = None,
    gate_first: bool = False,
    groups: int = 1,
) -> Tensor | tuple[Tensor, Tensor]:
    check_is_float("input", input)
    if gate is not None:
        check_is_float("gate", gate)
    if inplace:
        raise ValueError("`inplace` cannot go with `gate`, `groups` or `modulation`")
    if gate is not None or groups != 1:
        for name, given in (("bias", bias), ("modulation", modulation)):
            if given is not None:
                raise ValueError(f"`{name}` cannot go with `gate` or `groups`")
    weight, bias, residual, settings = checked(
        centred,
        input,
        normalized_shape,
        weight,
        bias,
        eps,
        residual,
        weight_offset,
        rounding,
        batch_invariant,
        sm_margin,
    )
    x, is_taken = input, kernels_take(normalized_shape, settings.eps)
    if residual is not None:
        check_has_memory("input", input)
        check_has_memory("residual", residual)
        x = input + residual
    if modulation is None:
        y = gated_norm(x, gate, weight, gate_first, groups, input.dtype, settings, is_taken)
    else:
        y = modulated_norm(x, modulation, weight, bias, input.dtype, settings, is_taken)
    return y if residual is None else (y, x)
