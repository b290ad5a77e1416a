"""The form in which every implementation is checked and timed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .cells import Cell, Inputs

# By kind: y; dx and dweight; y, amax and transposed; loss and gradient.
Outputs = dict[str, Tensor]


@dataclass(frozen=True)
class Job:
    """One call on one set of inputs. Only `run` is timed."""

    run: Callable[[], Outputs]
    # Each way in which it does other work than the cell asks for.
    notes: Sequence[str] = ()
    # Such a call cannot be captured in a graph.
    waits_on_host: bool = False
    # It gives the loss of each row, and the gradient of their sum.
    unreduced: bool = False


@dataclass(frozen=True)
class Implementation:
    name: str
    kinds: Sequence[str]
    prepare: Callable[[Cell, Inputs], Job]


def rms_norm_job(cell: Cell, inputs: Inputs, norm: Callable[[Tensor, Tensor], Tensor]) -> Job:
    """The forward of a differentiable `norm(x, weight)`, or its backward alone."""
    # Autograd makes the forward keep rstd.
    x = inputs.x.detach().requires_grad_(cell.stores_rstd)
    weight = inputs.weight.detach().requires_grad_(cell.stores_rstd)
    if cell.kind == "fwd":
        return Job(lambda: {"y": norm(x, weight)})
    y = norm(x, weight)

    def backward() -> Outputs:
        dx, dweight = torch.autograd.grad(y, (x, weight), inputs.dy, retain_graph=True)
        return {"dx": dx, "dweight": dweight}

    return Job(backward)


def loss_job(inputs: Inputs, mean_loss: Callable[[Tensor, Tensor], Tensor]) -> Job:
    """The forward and backward of a differentiable `mean_loss(logits, target)`."""
    # Autograd would launch a kernel to make the upstream 1, or to convert it.
    ones = {dtype: inputs.x.new_ones((), dtype=dtype) for dtype in (torch.float32, inputs.x.dtype)}

    def run() -> Outputs:
        logits = inputs.logits.detach().requires_grad_()
        loss = mean_loss(logits, inputs.target)
        (gradient,) = torch.autograd.grad(loss, logits, ones[loss.dtype])
        return {"loss": loss.detach(), "gradient": gradient}

    return Job(run)


def weight_like_x(inputs: Inputs) -> tuple[Tensor, list[str]]:
    """For a kernel that takes one dtype. The conversion is not timed."""
    if inputs.weight.dtype == inputs.x.dtype:
        return inputs.weight, []
    return inputs.weight.to(inputs.x.dtype), ["weight converted to x's dtype in advance"]


def neutral_affine(inputs: Inputs, dtype: torch.dtype) -> tuple[Tensor, Tensor, list[str]]:
    """For a LayerNorm that must have a weight and a bias."""
    weight = torch.ones_like(inputs.weight, dtype=dtype)
    return weight, torch.zeros_like(weight), ["reads a weight of 1 and a bias of 0"]
