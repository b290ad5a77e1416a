"""The head's three matrix products, over chunks of tokens. They are PyTorch's."""

from collections.abc import Callable, Sequence
from typing import Final, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._sharded.classes import ClassShard
from .chunks import rows_per_chunk

# cuBLAS has fast kernels only for rows that start at a multiple of 16 bytes, and is fastest at 128.
_ALIGNED_COLUMNS: Final = 64

# The gradients of the input, the weight and the bias. One that is not wanted is None.
Gradients = list[Tensor | None]


class Head(NamedTuple):
    """`linear(input, weight, bias) * logit_scale`, with one row of `input` for each token."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype  # of the products' operands, and so of the logits
    logit_scale: float
    chunk_rows: int | None
    # The fields of a `ClassShard`, if the weight has only some of the classes.
    groups: str = ""
    first_class: int = 0
    classes: int = 0

    def shard(self) -> ClassShard | None:
        return ClassShard(self.groups, self.first_class, self.classes) if self.groups else None

    def tensors(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.input, self.weight, self.bias

    def whole_logits(self) -> Tensor:
        """For the calls that go to PyTorch's own code."""
        bias = None if self.bias is None else self.bias.to(self.dtype)
        logits = F.linear(self.input.to(self.dtype), self.weight.to(self.dtype), bias)
        return logits if self.logit_scale == 1 else logits * self.logit_scale

    def rows_per_chunk(self, sums_dweight: bool) -> int:
        tokens, width = self.input.shape
        return self.chunk_rows or rows_per_chunk(tokens, width, sums_dweight)


def new_gradients(head: Head, wanted: Sequence[bool], wide: bool = False) -> Gradients:
    """Room for `sweep`. It is f32 where chunks add to it, and everywhere if `wide`."""
    has_chunks = head.input.shape[0] > head.rows_per_chunk(wanted[1])
    return [
        tensor.new_empty(tensor.shape, dtype=torch.float32 if wide or is_sum else tensor.dtype)
        if tensor is not None and is_wanted
        else None
        for tensor, is_wanted, is_sum in zip(
            head.tensors(), wanted, (False, has_chunks, True), strict=True
        )
    ]


def sweep(
    head: Head,
    visit: Callable[[slice, Tensor], None],
    gradients: Sequence[Tensor | None] = (None, None, None),
) -> None:
    """Gives `visit` the rows and the logits of each chunk. If there are `gradients` to fill, it
    must overwrite the logits with their own gradient."""
    dinput, dweight, dbias = gradients
    tokens, classes, scale = len(head.input), len(head.weight), head.logit_scale
    if dbias is not None:
        dbias.zero_()
    if tokens == 0:
        if dweight is not None:
            dweight.zero_()
        return

    weight = head.weight.to(head.dtype)
    bias = None if head.bias is None else head.bias.to(head.dtype)
    step = min(head.rows_per_chunk(dweight is not None), tokens)
    buffer = weight.new_empty(step, classes + -classes % _ALIGNED_COLUMNS)
    for start in range(0, tokens, step):
        rows = slice(start, start + step)
        input = head.input[rows].to(head.dtype)
        logits = buffer[: len(input), :classes]
        if bias is None:
            _multiply(logits, input, weight.t(), scale)
        else:
            torch.addmm(bias, input, weight.t(), beta=scale, alpha=scale, out=logits)
        visit(rows, logits)
        if dinput is not None:
            _multiply(dinput[rows], logits, weight, scale)
        if dweight is not None:
            _multiply(dweight, logits.t(), input, scale, adds=start > 0)
        if dbias is not None:
            dbias.add_(logits.sum(0, dtype=torch.float32), alpha=scale)


def late_gradients(
    head: Head, wanted: Sequence[bool], visit: Callable[[slice, Tensor], None]
) -> list[Tensor]:
    """The wanted gradients, each in its tensor's dtype, from logits that are computed again."""
    gradients = new_gradients(head, wanted)
    sweep(head, visit, gradients)
    pairs = zip(gradients, head.tensors(), strict=True)
    return [each.to(of.dtype) for each, of in pairs if each is not None and of is not None]


def _multiply(out: Tensor, left: Tensor, right: Tensor, scale: float, adds: bool = False) -> None:
    """`out` has the operands' dtype, or f32. Unless this `adds`, what it held is never read."""
    beta = float(adds)
    if out.dtype == left.dtype:
        torch.addmm(out, left, right, beta=beta, alpha=scale, out=out)
    elif out.is_cuda and out.dtype == torch.float32:
        torch.addmm(out, left, right, beta=beta, alpha=scale, out_dtype=out.dtype, out=out)
    elif out.dtype == torch.float32:
        torch.addmm(out, left.float(), right.float(), beta=beta, alpha=scale, out=out)
    else:
        # Autocast gave a 16-bit tensor another dtype. Only sums add, and those are f32.
        wide = torch.empty_like(out, dtype=torch.float32)
        _multiply(wide, left, right, scale)
        out.copy_(wide)
