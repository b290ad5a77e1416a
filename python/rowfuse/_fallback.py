"""The operations in PyTorch's own operators, for the calls that the kernels do not cover."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ._settings import GatedNormSettings, GluSettings, LossSettings, NormSettings, RopeSettings
from ._tensors import accumulator

# The least dynamic scale, as in the kernels. It keeps a row of zeros from a division by zero.
SMALLEST_SCALE_INV = 1e-20
SMALLEST_BLOCK_MAX = 1e-4
_FRACTION = (1 << 23) - 1


def norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    settings: NormSettings,
) -> tuple[Tensor, Tensor | None]:
    total = None if residual is None else x + residual
    return normalise(x if total is None else total, weight, bias, x.dtype, settings), total


def normalise(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    settings: NormSettings,
) -> Tensor:
    """The norm in `dtype`: from the torch namesake alone, where that has the options."""
    shape = [x.size(dim) for dim in range(-settings.row_dims, 0)]
    one_dtype = all(tensor is None or tensor.dtype == dtype for tensor in (x, weight, bias))
    if one_dtype and not settings.weight_offset and not settings.llama_rounding:
        if settings.centred:
            return F.layer_norm(x, shape, weight, bias, settings.eps).to(dtype)
        if bias is None:
            return F.rms_norm(x, shape, weight, settings.eps).to(dtype)
    return unrounded_norm(x, weight, bias, dtype, settings).to(dtype)


def unrounded_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    settings: NormSettings,
) -> Tensor:
    wide = accumulator(dtype)
    standardise = F.layer_norm if settings.centred else F.rms_norm
    y: Tensor = standardise(x.to(wide), list(x.shape[-settings.row_dims :]), eps=settings.eps)
    if settings.llama_rounding:
        y = y.to(dtype).to(wide)
    if weight is not None:
        y = y * (weight.to(wide) + settings.weight_offset)
    return y if bias is None else y + bias


def gated_norm(
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor | None,
    dtype: torch.dtype,
    settings: GatedNormSettings,
) -> Tensor:
    wide = accumulator(x.dtype)
    y, factor = x.to(wide), 1.0 if gate is None else F.silu(gate.to(wide))
    if settings.gate_first:
        y = y * factor
    groups = y.flatten(-settings.row_dims).unflatten(-1, (settings.groups, -1))
    y = unrounded_norm(groups, None, None, dtype, NormSettings(False, 1, *settings[3:]))
    y = y.reshape(x.shape)
    if weight is not None:
        y = y * (weight.to(wide) + settings.weight_offset)
    return (y if settings.gate_first else y * factor).to(dtype)


def unrounded_glu(gate: Tensor, up: Tensor, settings: GluSettings) -> Tensor:
    wide = accumulator(gate.dtype)
    gate, up = gate.to(wide), up.to(wide)
    if settings.activation == "clamped":
        gate, up = gate.clamp(max=settings.limit), up.clamp(-settings.limit, settings.limit)
        return (up + 1) * (gate * torch.sigmoid(1.702 * gate))
    if settings.activation == "silu":
        return F.silu(gate) * up
    return F.gelu(gate, approximate="tanh" if settings.activation == "gelu_tanh" else "none") * up


def rotate(
    heads: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, settings: RopeSettings
) -> Tensor:
    """`rope` of q or k."""
    x = heads.transpose(1, 2).to(accumulator(heads.dtype))
    if weight is not None:
        x = unrounded_norm(x, weight, None, heads.dtype, NormSettings(False, 1, *settings[2:]))
    half = cos.size(-1) // 2
    turned, rest = x[..., : 2 * half], x[..., 2 * half :]
    if settings.interleaved:
        partners = torch.stack([-turned[..., 1::2], turned[..., ::2]], -1).flatten(-2)
    else:
        partners = torch.cat([-turned[..., half:], turned[..., :half]], -1)
    turned = turned * cos[:, :, None] + partners * sin[:, :, None]
    return torch.cat([turned, rest], -1).to(heads.dtype).contiguous().transpose(1, 2)


def quantise(
    y: Tensor, row_dims: int, scale: Tensor | None, amax: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """`y` in FP8, and the inverse of its scale."""
    y, largest = y.float(), torch.finfo(dtype).max
    magnitude = _magnitude(y, amax)
    if scale is None:
        row_max = magnitude.amax(list(range(-row_dims, 0)), keepdim=True)
        scale_inv = (row_max / largest).clamp(min=SMALLEST_SCALE_INV)
        y = y / scale_inv
    else:
        scale_inv = scale.reshape(()).reciprocal()
        y = y * scale.reshape(())
    return y.clamp(-largest, largest).to(dtype), scale_inv


def quantise_blocks(
    blocks: Tensor, amax: Tensor | None, dtype: torch.dtype, power_of_two: bool
) -> tuple[Tensor, Tensor]:
    """As `quantise`, with a scale for each block. The last dimension is the block."""
    blocks, largest = blocks.float(), torch.finfo(dtype).max
    block_max = _magnitude(blocks, amax).amax(-1, keepdim=True)
    scale_inv = block_max.clamp(min=SMALLEST_BLOCK_MAX) / largest
    if power_of_two:
        # Any bit of the fraction carries into the exponent.
        scale_inv = ((scale_inv.view(torch.int32) + _FRACTION) & ~_FRACTION).view(torch.float32)
    return (blocks / scale_inv).clamp(-largest, largest).to(dtype), scale_inv


def _magnitude(y: Tensor, amax: Tensor | None) -> Tensor:
    """`abs(y)` with 0 for NaN. It also raises `amax`."""
    magnitude = y.abs().masked_fill(y.isnan(), 0.0)
    if amax is not None and y.numel():
        amax.copy_(torch.maximum(amax, magnitude.max()))
    return magnitude


def cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None, settings: LossSettings
) -> Tensor:
    """The classes are dimension 1, or the only one."""
    reduction, ignore_index, label_smoothing, z_loss, softcap = settings[:5]
    if z_loss or softcap is not None or (weight is not None and weight.dtype != input.dtype):
        input = input.to(accumulator(input.dtype))
        weight = None if weight is None else weight.to(input.dtype)
    if softcap is not None:
        input = softcap * torch.tanh(input / softcap)
    if target.dtype == torch.int32:
        target = target.long()
    loss = F.cross_entropy(
        input, target, weight, None, ignore_index, None, reduction, label_smoothing
    )
    return loss + z_loss * _squared_lse(input, target, weight, settings) if z_loss else loss


def _squared_lse(
    input: Tensor, target: Tensor, weight: Tensor | None, settings: LossSettings
) -> Tensor:
    """The square of each valid row's log-sum-exp, reduced as the loss is."""
    squares = input.logsumexp(min(1, input.dim() - 1)).square()
    shares = torch.ones_like(squares)
    if not target.is_floating_point():
        valid = target != settings.ignore_index
        squares = squares.where(valid, 0.0)
        shares = valid if weight is None else valid * weight[target.long() * valid]
    if settings.reduction == "none":
        return squares
    return squares.sum() / shares.sum() if settings.reduction == "mean" else squares.sum()


def zeros(shape: Sequence[int], like: Tensor, requires_grad: bool) -> Tensor:
    """A new leaf. Inside `vmap`, `requires_grad_` would be refused."""
    return torch.zeros(shape, dtype=like.dtype, device=like.device, requires_grad=requires_grad)


def gradients(
    function: Callable[..., Any],
    inputs: Sequence[Tensor | None],
    upstream: Tensor | Sequence[Tensor | None],
) -> list[Tensor | None]:
    """The gradients of `function(*inputs)`, themselves differentiable if grad mode is on.

    A function with several results has an upstream gradient, or None, for each.
    """
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep the derivatives partial when one input was computed from another.
        aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        output = function(*aliases)
    wanted = {i: each for i, each in enumerate(aliases) if each is not None and each.requires_grad}
    pairs = (
        [(output, upstream)] if isinstance(upstream, Tensor) else zip(output, upstream, strict=True)
    )
    used = [(result, each) for result, each in pairs if each is not None and result.requires_grad]
    results, upstreams = zip(*used, strict=True)
    found = torch.autograd.grad(
        results, list(wanted.values()), upstreams, create_graph=create_graph, allow_unused=True
    )
    by_position = dict(zip(wanted, found, strict=True))
    return [by_position.get(i) for i in range(len(inputs))]
