"""FlashInfer, which has forwards only."""

import torch

from ..cells import Cell, Inputs
from ..job import Job, Outputs, neutral_affine, weight_like_x


def norm(dependent_launch: bool, cell: Cell, inputs: Inputs) -> Job:
    from flashinfer.norm import layernorm, rmsnorm, rmsnorm_quant

    x = inputs.x
    if cell.kind == "ln_fwd":
        ones, zeros, notes = neutral_affine(inputs, torch.float32)
        return Job(lambda: {"y": layernorm(x, ones, zeros, cell.eps)}, notes)
    weight, notes = weight_like_x(inputs)
    if cell.stores_rstd:
        notes.append("stores no rstd")
    if cell.kind == "fwd":
        return Job(lambda: {"y": rmsnorm(x, weight, cell.eps, enable_pdl=dependent_launch)}, notes)

    def quantise() -> Outputs:
        y = torch.empty_like(x, dtype=torch.float8_e4m3fn)
        rmsnorm_quant(y, x, weight, inputs.scale, cell.eps, dependent_launch)
        return {"y": y}

    return Job(quantise, [*notes, "finds no amax"])
