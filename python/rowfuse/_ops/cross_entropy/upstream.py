"""Remembers the upstream gradient that a loss last got, so that its next forward can expect it.

Gradient accumulation and loss scaling give the same one step after step. The backward kernel
writes it to the host's memory, so nothing waits. A stale or wrong value costs only time.
"""

import ctypes
import math
import threading
from typing import Final

import torch
from torch import Tensor

# Losses of different vocabularies, types or reductions mostly get different ones of these.
_SLOTS: Final = 61
# They live as long as the process, since a queued kernel may write to them at any time.
_MEMORY: Final[dict[bool, Tensor]] = {}
_CREATING: Final = threading.Lock()


def expectation(logits: Tensor, reduction: str) -> tuple[float, int | None]:
    """The upstream gradient to expect, and the address where the backward reports another."""
    on_gpu = logits.is_cuda
    if on_gpu not in _MEMORY:
        if on_gpu and torch.cuda.is_current_stream_capturing():
            return 1.0, None
        with _CREATING:
            ones = torch.ones(_SLOTS, dtype=torch.float32, device="cpu", pin_memory=on_gpu)
            _MEMORY.setdefault(on_gpu, ones)
    slot = hash((logits.shape[-1], logits.dtype, reduction)) % _SLOTS
    address = _MEMORY[on_gpu].data_ptr() + 4 * slot
    last = ctypes.c_float.from_address(address).value
    return last if math.isfinite(last) else 1.0, address
