"""quack, written in the CuTe DSL."""

from functools import partial

import torch

from ..cells import Cell, Inputs
from ..job import Job, Outputs, loss_job, rms_norm_job


def public(cell: Cell, inputs: Inputs) -> Job:
    from quack.cross_entropy import cross_entropy
    from quack.rmsnorm import _rmsnorm_fwd, rmsnorm, rmsnorm_fwd

    if cell.kind == "ce":
        return loss_job(inputs, partial(cross_entropy, inplace_backward=True))
    if cell.kind == "bwd":
        return rms_norm_job(cell, inputs, partial(rmsnorm, eps=cell.eps))
    if cell.kind == "fwd":
        forward = partial(rmsnorm_fwd, eps=cell.eps, store_rstd=cell.stores_rstd)
        return Job(lambda: {"y": forward(inputs.x, inputs.weight)[0]})

    def layer_norm() -> Outputs:
        # The public LayerNorm insists on a weight.
        y = torch.empty_like(inputs.x)
        _rmsnorm_fwd(inputs.x, None, y, eps=cell.eps, is_layernorm=True)
        return {"y": y}

    return Job(layer_norm)


def one_pass(cell: Cell, inputs: Inputs) -> Job:
    from quack.cross_entropy import cross_entropy_fwd

    def run() -> Outputs:
        loss, gradient = cross_entropy_fwd(
            inputs.logits, inputs.target, return_dx=True, inplace_backward=True
        )
        return {"loss": loss, "gradient": gradient}

    return Job(run, ["in place, without autograd", "takes no mean"], unreduced=True)
