"""PyTorch's own operators, and what `torch.compile` makes of the formulas."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cells import Cell, Inputs
from ..job import Job, Outputs, loss_job, rms_norm_job, weight_like_x

E4M3_MAX = 448.0


def eager(cell: Cell, inputs: Inputs) -> Job:
    shape = [cell.columns]
    if cell.kind == "ce":
        return loss_job(inputs, F.cross_entropy)
    if cell.kind == "ln_fwd":
        return Job(lambda: {"y": F.layer_norm(inputs.x, shape, eps=cell.eps)})
    if cell.kind == "bwd":
        return rms_norm_job(cell, inputs, lambda x, w: F.rms_norm(x, shape, w, cell.eps))
    weight, notes = weight_like_x(inputs)
    return Job(lambda: {"y": F.rms_norm(inputs.x, shape, weight, cell.eps)}, notes)


def compiled(mode: str, cell: Cell, inputs: Inputs) -> Job:
    if cell.kind == "ce":
        return loss_job(inputs, _compile(_cross_entropy, mode))
    if cell.kind == "ln_fwd":
        return Job(lambda: {"y": _compile(_layer_norm, mode)(inputs.x, cell.eps)})
    if cell.kind == "bwd":
        norm = _compile(_rms_norm, mode)
        return rms_norm_job(cell, inputs, lambda x, w: norm(x, w, cell.eps, False)["y"])
    operands = inputs.x, inputs.weight, cell.eps
    if cell.kind == "fwd":
        return Job(lambda: _compile(_rms_norm, mode)(*operands, cell.stores_rstd))
    return Job(lambda: _compile(_rms_norm_fp8, mode)(*operands, inputs.scale, cell.kind == "fp8_t"))


@cache
def _compile(function: Callable[..., Any], mode: str) -> Callable[..., Any]:
    from torch._dynamo import config as dynamo
    from torch._functorch import config as functorch

    # Every cell gets code of its own, with eps as a constant.
    dynamo.recompile_limit = dynamo.accumulated_recompile_limit = 10_000
    dynamo.specialize_float = True
    # A backward runs many times, so it may not reuse the memory of what the forward saved.
    functorch.donated_buffer = False
    return torch.compile(function, fullgraph=True, dynamic=False, mode=mode)


def _normalise(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    x = x.float()
    rstd = torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    return x * rstd, rstd


def _rms_norm(x: Tensor, weight: Tensor, eps: float, stores_rstd: bool) -> Outputs:
    unit, rstd = _normalise(x, eps)
    y = (unit * weight).to(x.dtype)
    return {"y": y, "rstd": rstd} if stores_rstd else {"y": y}


def _rms_norm_fp8(x: Tensor, weight: Tensor, eps: float, scale: Tensor, transpose: bool) -> Outputs:
    unit, rstd = _normalise(x, eps)
    exact = unit * weight
    y = torch.clamp(exact * scale, -E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)
    outputs = {"y": y, "rstd": rstd, "amax": exact.abs().amax()}
    if transpose:
        outputs["transposed"] = y.T.contiguous()
    return outputs


def _layer_norm(x: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return _normalise(wide - wide.mean(-1, keepdim=True), eps)[0].to(x.dtype)


def _cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), target)
