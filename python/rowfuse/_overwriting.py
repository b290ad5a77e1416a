"""Writing over a caller's tensor: whether we may, and whether a tensor has been written."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch._C._autograd import CreationMeta, _get_creation_meta

from ._routing import direct_apply


def check_can_overwrite(input: Tensor, residual: Tensor | None) -> None:
    """A norm writes two tensors, and must not find the second refused after writing the first."""
    for name, tensor in (("input", input), ("residual", residual)):
        if tensor is None or tensor.layout != torch.strided or tensor.is_nested:
            continue
        if tensor._is_zerotensor():
            raise ValueError(f"`{name}` is autograd's zero tensor, which cannot be overwritten")
        strides = tensor.stride()
        if 0 in strides and tensor.numel():
            sizes = zip(tensor.shape, strides, strict=True)
            if any(size > 1 and stride == 0 for size, stride in sizes):
                raise ValueError(f"`{name}` overlaps itself, so it cannot be overwritten")
    if input is residual:
        raise ValueError("`input` overlaps `residual`, so they cannot both be overwritten")


def check_autograd_can_overwrite(name: str, tensor: Tensor, is_recorded: bool) -> None:
    """Raises what `tensor.copy_` would, if `is_recorded` says that its source needs a gradient."""
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        reason = "was made in inference mode"
    elif not is_recorded:
        return
    elif tensor.requires_grad and (tensor if tensor._base is None else tensor._base).is_leaf:
        reason = "is a leaf Variable that requires grad, or a view of one"
    elif tensor._is_view() and _get_creation_meta(tensor) != CreationMeta.DEFAULT:
        reason = "is a view whose changes autograd cannot follow, such as one of several chunks"
    else:
        return
    raise RuntimeError(f"`{name}` {reason}, so an in-place operation cannot overwrite it")


class _Region(NamedTuple):
    """Where a view lies in its storage, in bytes."""

    start: int
    item_size: int
    dimensions: tuple[tuple[int, int], ...]  # each a size and a stride

    @staticmethod
    def of(tensor: Tensor) -> "_Region":
        item = tensor.element_size()
        strides = (stride * item for stride in tensor.stride())
        dimensions = tuple(zip(tensor.shape, strides, strict=True))
        return _Region(int(tensor.storage_offset()) * item, item, dimensions)

    def extent(self, period: int) -> int:
        """The length of the interval that holds its addresses modulo `period`."""
        steps = ((size - 1) * stride for size, stride in self.dimensions if stride % period)
        return sum(steps) + self.item_size

    def is_apart_from(self, other: "_Region") -> bool:
        """True only if they share no byte. Chunks along an inner dimension are apart modulo the
        stride of the next one out."""
        strides = {stride for _, stride in self.dimensions + other.dimensions if stride}
        for period in (2**64, *strides):
            gap = (other.start - self.start) % period
            if self.extent(period) <= gap <= period - other.extent(period):
                return True
        return any(size == 0 for size, _ in self.dimensions + other.dimensions)


# For each storage, the versions that our latest run of writes made, and what each one wrote.
_OVERWRITES: WeakKeyDictionary[torch.UntypedStorage, dict[int, _Region]] = WeakKeyDictionary()


class Watch:
    """Autograd's version check, for a tensor that is saved through `unwatched`.

    All views of a tensor share one version, so autograd takes a write to one chunk for a write to
    all. This knows where our own writes went, and lets the caller choose what a change means.
    """

    def __init__(self, tensor: Tensor) -> None:
        # This shares the version counter, and keeps no memory alive.
        self._counter = tensor.detach()
        self._counter.data = tensor.new_empty(0)
        self._version = tensor._version

    def has_changed(self, tensor: Tensor) -> bool:
        if self._counter._version == self._version:
            return False
        ours, region = _OVERWRITES.get(tensor.untyped_storage(), {}), _Region.of(tensor)
        versions = range(self._version + 1, self._counter._version + 1)
        return not all(each in ours and region.is_apart_from(ours[each]) for each in versions)

    def note_overwrite(self, tensor: Tensor) -> None:
        ours = _OVERWRITES.setdefault(tensor.untyped_storage(), {})
        if self._counter._version not in ours:
            ours.clear()
        torch.autograd.graph.increment_version(self._counter)
        ours[self._counter._version] = _Region.of(tensor)


class RowfuseAlias(torch.autograd.Function):
    """The same memory and history, with a version counter of its own."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


unwatched = direct_apply(RowfuseAlias)
