"""Checks and allocations that the operations share."""

import reprlib
import textwrap
from collections.abc import Sequence
from typing import Any, Final

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .routing import needs_gradient, route

F32_MAX: Final = torch.finfo(torch.float32).max


def check_is_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"`{name}` must be a tensor, not {type(value).__name__}")


def check_is_float(name: str, value: Tensor) -> None:
    if not isinstance(value, Tensor) or not value.is_floating_point():
        check_is_tensor(name, value)
        raise TypeError(f"`{name}` has dtype {value.dtype}, but must be floating-point")


def check_shape(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    check_is_tensor(name, tensor)
    if tensor.shape != shape:
        raise ValueError(f"`{name}` has shape {list(tensor.shape)}, but must have {list(shape)}")


def check_broadcasts(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    check_is_tensor(name, tensor)
    sizes = tensor.shape
    fits = len(sizes) <= len(shape)
    for dim in range(-len(sizes), 0):
        fits = fits and (sizes[dim] == 1 or sizes[dim] == shape[dim])
    if not fits:
        raise ValueError(f"`{name}` has shape {list(sizes)}, but must broadcast to {list(shape)}")


def check_scalar(name: str, tensor: Tensor, dtype: torch.dtype) -> None:
    check_is_tensor(name, tensor)
    if tensor.dtype != dtype:
        raise TypeError(f"`{name}` has dtype {tensor.dtype}, but must have {dtype}")
    if tensor.numel() != 1:
        raise ValueError(f"`{name}` has {tensor.numel()} elements, but must have one")


def companion(name: str, tensor: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A weight, bias or residual, checked, and in a type that the kernels take."""
    if not isinstance(tensor, Tensor) or tensor.shape != shape:
        check_shape(name, tensor, shape)
    return in_kernel_type(name, tensor, dtype)


def in_kernel_type(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """In `dtype` or at least f32."""
    if tensor.dtype is dtype:
        return tensor
    check_is_float(name, tensor)
    return converted(name, tensor, accumulator(dtype))


def converted(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.dtype is dtype:
        return tensor
    check_has_memory(name, tensor)
    return tensor.to(dtype)


def check_has_memory(name: str, tensor: Tensor) -> None:
    """For a tensor that PyTorch is about to copy: it would read freed storage, and crash."""
    if route(tensor) != "direct" or tensor.layout != torch.strided:
        return
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise ValueError(f"`{name}` has no memory: its storage was freed")


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The type in which sums over `dtype` are taken."""
    return torch.promote_types(dtype, torch.float32)


def dense_like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def per_row(tensor: Tensor, row_dims: int) -> Tensor:
    """Room for one f32 for each row."""
    return tensor.new_empty(tensor.shape[:-row_dims], dtype=torch.float32)


def check_number(name: str, value: object, whole: bool = False) -> None:
    """Takes what PyTorch takes for a number, which includes NumPy's scalars and tensors."""
    if isinstance(value, int) or (not whole and isinstance(value, float)):
        return
    kind = "an integer" if whole else "a number"
    if any(size != 1 for size in getattr(value, "shape", ())):
        raise TypeError(f"`{name}` must be {kind}, not {brief(value)}")
    if not hasattr(value, "__index__" if whole else "__float__"):
        raise TypeError(f"`{name}` must be {kind}, not {type(value).__name__}")
    if isinstance(value, Tensor) and (needs_gradient(value) or unpack_dual(value)[1] is not None):
        raise TypeError(
            f"`{name}` is a tensor that needs a gradient, but is read as a constant: "
            "detach it, or apply it to the input yourself"
        )


def number(name: str, value: Any) -> float:
    if type(value) is not float:
        check_number(name, value)
    return float(value)


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"`{name}` is {brief(value)}, but must be one of {choices}")


def check_sm_margin(sm_margin: int) -> None:
    if not isinstance(sm_margin, int) or sm_margin < 0:
        raise ValueError(f"`sm_margin` is {brief(sm_margin)}, but must count multiprocessors")


def brief(value: Any) -> str:
    """An argument, for a message of one line."""
    if getattr(value, "ndim", 0):
        return f"a tensor of shape {list(value.shape)}"
    return textwrap.shorten(reprlib.repr(value), 60, placeholder=" ...")


def memory_order(x: Tensor) -> list[int] | None:
    """The dimensions from the widest stride to the last dimension, or None if they are in order."""
    if 0 in x.stride():
        # An expanded dimension has no say in the order of PyTorch's results.
        x = torch.empty_like(torch.empty_strided(x.shape, x.stride(), device="meta"))
    order: list[int] = []
    # Compiled code cannot call `sorted` on symbolic strides.
    for dim in range(x.dim() - 1):
        order.insert(len([each for each in order if x.stride(each) >= x.stride(dim)]), dim)
    return None if order == list(range(len(order))) else [*order, len(order)]


def is_in_rows(x: Tensor) -> bool:
    """Whether PyTorch's elementwise result for it would be contiguous, as a kernel's is."""
    return x.is_contiguous() or (x.stride(-1) == 1 and memory_order(x) is None)
