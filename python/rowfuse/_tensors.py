"""Checks and allocations that the operations share."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._routing import route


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


def like_if(is_needed: bool, tensor: Tensor | None) -> Tensor | None:
    """Room for the gradient of an optional tensor."""
    return dense_like(tensor) if is_needed and tensor is not None else None


def per_row(tensor: Tensor, row_dims: int) -> Tensor:
    """Room for one f32 for each row."""
    return tensor.new_empty(tensor.shape[:-row_dims], dtype=torch.float32)


def or_empty(tensor: Tensor | None, like: Tensor) -> Tensor:
    """An operator cannot return None, so an empty tensor stands for an absent output."""
    return like.new_empty(0) if tensor is None else tensor
