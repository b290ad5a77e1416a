"""rowfuse, with its default plans."""

import torch

from ..cells import Cell, Inputs
from ..job import Job, Outputs, loss_job, rms_norm_job


def public(cell: Cell, inputs: Inputs) -> Job:
    import rowfuse

    shape = (cell.columns,)
    if cell.kind == "ce":
        return loss_job(inputs, rowfuse.cross_entropy)
    if cell.kind == "ln_fwd":
        return Job(lambda: {"y": rowfuse.layer_norm(inputs.x, shape, eps=cell.eps)})
    if cell.kind in ("fwd", "bwd"):
        return rms_norm_job(cell, inputs, lambda x, w: rowfuse.rms_norm(x, shape, w, cell.eps))
    amax = torch.zeros_like(inputs.scale)

    def quantise() -> Outputs:
        y, _, transposed, _ = rowfuse.rms_norm_fp8(
            inputs.x,
            shape,
            inputs.weight,
            cell.eps,
            scale=inputs.scale,
            amax=amax,
            transposed=cell.kind == "fp8_t",
        )
        return {"y": y, "amax": amax} | ({} if transposed is None else {"transposed": transposed})

    return Job(quantise, ["stores no rstd"])


def one_pass(cell: Cell, inputs: Inputs) -> Job:
    """The raw operation, as a Rust program calls it."""
    from rowfuse._ops.cross_entropy.settings import FORWARD, Launch, LossSettings

    settings = LossSettings("mean", -100, label_smoothing=0.0, z_loss=0.0, softcap=None)
    logits = inputs.logits

    def run() -> Outputs:
        loss = logits.new_empty((), dtype=torch.float32)
        FORWARD(Launch(settings, 1.0), logits, inputs.target, loss=loss, gradient=logits)
        return {"loss": loss, "gradient": logits}

    return Job(run, ["in place, without autograd"])
