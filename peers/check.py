"""Compares a job's outputs, every row of them, with the formulas in f32."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from .cells import Cell, Inputs
from .job import Job, Outputs

# Rows are checked in blocks of about this size, so that the largest cells fit in memory.
BLOCK_ELEMENTS = 1 << 26

# A name, what was found and what was expected.
Pair = tuple[str, Tensor, Tensor]


class WrongResult(Exception):
    pass


def check(cell: Cell, inputs: Inputs, job: Job, outputs: Outputs) -> None:
    """Raises if the relative error of an output, in the 2-norm, is too large or NaN."""
    misses: dict[str, float] = defaultdict(float)
    sizes: dict[str, float] = defaultdict(float)
    with torch.no_grad():
        if cell.kind == "ce":
            pairs = _loss_pairs(cell, inputs, outputs, job.unreduced)
        elif cell.kind == "bwd":
            pairs = _backward_pairs(cell, inputs, outputs)
        else:
            pairs = _forward_pairs(cell, inputs, outputs)
        for name, found, expected in pairs:
            misses[name] += (found.float().reshape(expected.shape) - expected).norm().item() ** 2
            sizes[name] += expected.norm().item() ** 2
    for name, miss in misses.items():
        if not miss <= _tolerance(cell, name) ** 2 * sizes[name]:
            raise WrongResult(f"{name} is off by {miss**0.5:.2g} in {sizes[name] ** 0.5:.2g}")


def _tolerance(cell: Cell, name: str) -> float:
    if name in ("y", "transposed") and cell.kind.startswith("fp8"):
        return 4e-2
    if name.startswith("gradient"):
        # PyTorch rounds the log-probabilities to bf16 before it takes their exponential.
        return 4e-2
    return 1e-5 if cell.dtype == torch.float32 else 1e-2


def _blocks(cell: Cell) -> Iterator[slice]:
    rows = max(1, BLOCK_ELEMENTS // cell.columns)
    return (slice(start, start + rows) for start in range(0, cell.rows, rows))


def _rstd(x: Tensor, eps: float) -> Tensor:
    return (x.square().mean(1, keepdim=True) + eps).rsqrt()


def _forward_pairs(cell: Cell, inputs: Inputs, outputs: Outputs) -> Iterator[Pair]:
    largest = []
    for block in _blocks(cell):
        x = inputs.x[block].float()
        if cell.kind == "ln_fwd":
            x = x - x.mean(1, keepdim=True)
            y = x * _rstd(x, cell.eps)
        else:
            y = x * _rstd(x, cell.eps) * inputs.weight
        yield "y", outputs["y"][block], y
        if cell.kind == "fp8_t":
            bytes_in_order = outputs["transposed"].view(-1).view(cell.columns, cell.rows)
            yield "transposed", bytes_in_order[:, block], y.T
        if "amax" in outputs:
            largest.append(y.abs().max())
    if largest:
        yield "amax", outputs["amax"], torch.stack(largest).max()


def _backward_pairs(cell: Cell, inputs: Inputs, outputs: Outputs) -> Iterator[Pair]:
    dweight = torch.zeros_like(inputs.weight, dtype=torch.float32)
    for block in _blocks(cell):
        x, dy = inputs.x[block].float(), inputs.dy[block].float()
        rstd = _rstd(x, cell.eps)
        unit, scaled = x * rstd, dy * inputs.weight
        dx = rstd * (scaled - unit * (scaled * unit).mean(1, keepdim=True))
        yield "dx", outputs["dx"][block], dx
        dweight += (dy * unit).sum(0)
    yield "dweight", outputs["dweight"], dweight


def _loss_pairs(cell: Cell, inputs: Inputs, outputs: Outputs, unreduced: bool) -> Iterator[Pair]:
    losses = []
    for block in _blocks(cell):
        target = inputs.target[block, None]
        log_p = inputs.x[block].float().log_softmax(1)
        losses.append(-log_p.gather(1, target))
        found, p = outputs["gradient"][block].float() * (1 if unreduced else cell.rows), log_p.exp()
        # The target's entry dwarfs the others, and would hide their errors in one norm.
        yield "gradient at the target", found.gather(1, target), p.gather(1, target) - 1
        yield "gradient elsewhere", found.scatter(1, target, 0.0), p.scatter(1, target, 0.0)
    loss = torch.cat(losses)
    yield "loss", outputs["loss"], loss if unreduced else loss.mean()
