"""What is measured: an operation, a shape and its data."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

# RMSNorm forward, backward, and forward to FP8 without and with the transposed copy; LayerNorm
# forward with no weight or bias; the mean cross-entropy with its gradient.
KINDS = ("fwd", "bwd", "fp8", "fp8_t", "ln_fwd", "ce")
SUITES = ("training", "widths", "schedules", "layernorm", "llama", "decode")


@dataclass(frozen=True)
class Cell:
    suite: str
    kind: str
    rows: int
    columns: int
    eps: float = 1e-5
    dtype: torch.dtype = torch.bfloat16
    weight_dtype: torch.dtype = torch.bfloat16

    @property
    def stores_rstd(self) -> bool:
        return self.suite == "training"

    @property
    def useful_bytes(self) -> int:
        """The traffic that no implementation can avoid."""
        elements = self.rows * self.columns
        matrix = elements * self.dtype.itemsize
        weight = self.columns * self.weight_dtype.itemsize
        rstd = 4 * self.rows * self.stores_rstd
        return {
            "fwd": 2 * matrix + weight + rstd,
            "bwd": 3 * matrix + 2 * weight + rstd,
            "fp8": matrix + elements + weight + rstd,
            "fp8_t": matrix + 2 * elements + weight + rstd,
            "ln_fwd": 2 * matrix,
            "ce": 2 * matrix,
        }[self.kind]

    def __str__(self) -> str:
        return f"{self.suite} {self.kind} {dtype_name(self.dtype)} {self.rows}x{self.columns}"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def parse_shape(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*([1-9]\d*)\s*[xX]\s*([1-9]\d*)\s*", text)
    if not match:
        raise ValueError(f"{text!r} is not a shape such as 8192x4096")
    return int(match[1]), int(match[2])


def parse_cell(text: str) -> Cell:
    """`KIND:MxN`, with the other settings of the first standard cell of that kind."""
    kind, _, shape = text.strip().partition(":")
    if kind not in KINDS:
        raise ValueError(f"{text!r} does not start with one of {', '.join(KINDS)} and a colon")
    rows, columns = parse_shape(shape)
    model = next(cell for cell in standard_cells() if cell.kind == kind)
    return replace(model, rows=rows, columns=columns)


def standard_cells() -> Iterator[Cell]:
    training = (
        "4096x1024 8192x2048 8192x4096 8192x8192 16384x4096 "
        "4096x12288 2048x16384 1024x32768 256x65536 29x17389"
    )
    for kind in ("fwd", "bwd"):
        for shape in training.split():
            yield Cell("training", kind, *parse_shape(shape))
    yield Cell("training", "fp8", 8192, 4096)
    yield Cell("training", "fp8_t", 8192, 4096)
    for columns in (256 << doublings for doublings in range(11)):
        rows = min(32768, 2**31 // columns)
        yield Cell("widths", "fwd", rows, columns, 1e-6, weight_dtype=torch.float32)
    for dtype in (torch.float32, torch.bfloat16):
        yield Cell("schedules", "fwd", 262144, 1024, dtype=dtype, weight_dtype=dtype)
        yield Cell("schedules", "fwd", 65536, 8192, dtype=dtype, weight_dtype=dtype)
    yield Cell("layernorm", "ln_fwd", 1048576, 512, 1e-3)
    yield Cell("llama", "ce", 128, 128256)
    yield Cell("llama", "ce", 1024, 128256)
    for shape in ("1x4096", "32x4096", "128x8192"):
        yield Cell("decode", "fwd", *parse_shape(shape), 1e-6)


class Inputs:
    """One call's operands. Those that the cell's kind does not use are not set."""

    def __init__(self, cell: Cell, device: str) -> None:
        self.cell = cell
        self.x = self._matrix(device)
        self.weight = torch.randn(cell.columns, dtype=cell.weight_dtype, device=device)
        if cell.kind == "bwd":
            self.dy = self._matrix(device)
        elif cell.kind in ("fp8", "fp8_t"):
            self.scale = torch.ones(1, device=device)
        elif cell.kind == "ce":
            self.target = torch.randint(cell.columns, (cell.rows,), device=device)
            # An implementation may overwrite these, so `x` keeps the original.
            self.logits = self.x.clone()

    def restore(self) -> None:
        if self.cell.kind == "ce":
            self.logits.copy_(self.x)

    def _matrix(self, device: str) -> Tensor:
        cell = self.cell
        matrix = torch.empty(cell.rows, cell.columns, dtype=cell.dtype, device=device)
        if cell.suite == "layernorm":
            return matrix.uniform_(-50000, 50000)
        if cell.suite == "schedules":
            return matrix.uniform_()
        return matrix.normal_(std=0.1 if cell.suite == "training" else 1.0)
