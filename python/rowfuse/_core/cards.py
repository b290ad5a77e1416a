"""What the GPU of a tensor can do, and what its products need of their operands."""

from functools import cache
from typing import Final

import torch
from torch import Tensor

from .. import _native
from .routing import SIMULATE

# The 16-bit values in 16 bytes. A product's rows start and end on multiples of that.
PACKET: Final = 8
HALVES: Final = torch.bfloat16, torch.float16


def has_products(tensor: Tensor) -> bool:
    """Whether its device runs the products that have row work in their epilogues."""
    is_simulated = SIMULATE and tensor.is_cpu
    return (tensor.is_cuda or is_simulated) and _is_hopper(tensor.get_device())


def _is_hopper(ordinal: int) -> bool:
    return _has_wgmma(ordinal)


@cache
def _has_wgmma(ordinal: int) -> bool:
    # Fake tensors may be on a GPU that this machine lacks.
    return (ordinal < 0 or torch.cuda.is_available()) and _native.has_wgmma(ordinal)


# `torch.compiler.assume_constant_result` sets this, but takes seconds to import the compiler.
vars(_is_hopper)["_dynamo_marked_constant"] = True


def is_in_packets(tensor: Tensor) -> bool:
    """Whether a product can read it as it lies, given that its rows are whole packets."""
    if tensor.data_ptr() % 16:
        return False
    if tensor.is_contiguous():
        return True
    rows = tensor.stride(0)
    return tensor.ndim == 2 and tensor.stride(1) == 1 and rows > 0 and rows % PACKET == 0


def in_packets(tensor: Tensor) -> Tensor:
    """Itself, or else a copy."""
    return tensor if is_in_packets(tensor) else tensor.clone(memory_format=torch.contiguous_format)
