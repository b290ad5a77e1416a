"""Liger's kernels in Triton, and its two sets in the CuTe DSL."""

from dataclasses import replace
from typing import Any

from ..cells import Cell, Inputs
from ..job import Job, loss_job, neutral_affine, rms_norm_job


def triton(cell: Cell, inputs: Inputs) -> Job:
    from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction
    from liger_kernel.ops.layer_norm import LigerLayerNormFunction
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    if cell.kind == "ce":
        job = loss_job(inputs, lambda x, t: LigerCrossEntropyFunction.apply(x, t, None)[0])
        return replace(job, waits_on_host=True)
    if cell.kind == "ln_fwd":
        ones, zeros, notes = neutral_affine(inputs, cell.dtype)
        operands = inputs.x, ones, zeros, cell.eps
        return Job(lambda: {"y": LigerLayerNormFunction.apply(*operands)}, notes)
    return _rms_norm(LigerRMSNormFunction, cell, inputs)


def cute(cell: Cell, inputs: Inputs) -> Job:
    """At widths that these kernels do not take, Liger turns to Triton by itself."""
    from liger_kernel.functional import layer_norm, rms_norm

    impl = "nvidia-cutedsl"
    if cell.kind == "ln_fwd":
        ones, zeros, notes = neutral_affine(inputs, cell.dtype)
        return Job(lambda: {"y": layer_norm(inputs.x, ones, zeros, cell.eps, impl=impl)}, notes)
    return rms_norm_job(cell, inputs, lambda x, w: rms_norm(x, w, cell.eps, impl=impl))


def cute_ops(cell: Cell, inputs: Inputs) -> Job:
    from liger_kernel.ops.cutedsl.ops.rms_norm import LigerRMSNormFunction

    return _rms_norm(LigerRMSNormFunction, cell, inputs)


def _rms_norm(function: Any, cell: Cell, inputs: Inputs) -> Job:
    offset, rounding, overwrite_dy = 0.0, "llama", False
    return rms_norm_job(
        cell, inputs, lambda x, w: function.apply(x, w, cell.eps, offset, rounding, overwrite_dy)
    )
