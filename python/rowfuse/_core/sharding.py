"""How a mesh cuts one call, and the way from its `DTensor`s to local tensors and back.

Importing this does not import `torch.distributed.tensor`. Whoever has made a `DTensor` has.
"""

from collections.abc import Sequence
from typing import Any, Final

import torch
from torch import Tensor

from .autograd import node, save, saved
from .routing import Route, is_on_its_way, needs_gradient, route

# For each dimension of a tensor, the axis of the call that it runs along. A dimension that every
# rank needs whole has None.
Axes = Sequence[int | None]


def is_dtensor(value: object) -> bool:
    kind = type(value)
    return kind.__name__ == "DTensor" and kind.__module__.startswith("torch.distributed")


def share_a_mesh(leader: Any, *others: Any, constants: Sequence[Any] = ()) -> bool:
    """Whether all are None or `DTensor`s of one mesh, which has this rank.

    Only `constants` may be plain, and then count as replicated. Any other plain tensor might as
    well differ from rank to rank, so what that means is left to PyTorch.
    """
    if not is_dtensor(leader) or leader.device_mesh.get_coordinate() is None:
        return False
    for each in (*others, *(it for it in constants if type(it) is not Tensor or it.requires_grad)):
        if each is not None and not (is_dtensor(each) and each.device_mesh == leader.device_mesh):
            return False
    return True


def local_route(tensor: Any) -> Route:
    return route(tensor.to_local())


def has_kernels(leader: Tensor, *others: Tensor | None, constants: Sequence[Tensor] = ()) -> bool:
    """Whether a call runs the kernels, on the tensors or on their shards."""
    if route(leader, *others, *constants) != "torch":
        return True
    return share_a_mesh(leader, *others, constants=constants) and local_route(leader) != "torch"


def row_axes(tensor: Tensor, row_dims: int = 1) -> list[int | None]:
    """Each dimension is an axis, but for the last ones, which make a row."""
    return [*range(tensor.dim() - row_dims), *[None] * row_dims]


def broadcast_axes(tensor: Tensor, leader: Tensor, axes: Axes) -> list[int | None]:
    """Those of a tensor that broadcasts to `leader`, which has `axes`."""
    dims = range(-tensor.dim(), 0)
    return [axes[dim] if tensor.shape[dim] == leader.shape[dim] else None for dim in dims]


class Layout:
    """Each dimension of the mesh cuts one axis: the first that a `leader` has sharded there.

    Whatever else an operand has, a partial sum or a cut through a row, is redistributed.
    """

    def __init__(self, *leaders: tuple[Any, Axes]) -> None:
        from torch.distributed.tensor import Shard

        self.mesh = leaders[0][0].device_mesh
        self.cuts: list[int | None] = [None] * self.mesh.ndim
        self._saved: list[Tensor] = []
        for tensor, axes in leaders:
            for index, placement in enumerate(() if tensor is None else tensor.placements):
                # A strided shard is a subclass, and does not hold one stretch of its dimension.
                if self.cuts[index] is None and type(placement) is Shard:
                    self.cuts[index] = axes[placement.dim]

    def local(self, tensor: Any, axes: Axes | None = None, is_saved: bool = True) -> Any:
        """This rank's part, or with no `axes` the whole. Where other ranks use the same part, its
        gradient is a partial sum. `is_saved` says that the backward reads it."""
        from torch.distributed.tensor import DTensor, Partial, Replicate

        if tensor is None:
            return None
        placements = self._placements(axes or (), Replicate())
        if not is_dtensor(tensor):
            if all(each.is_replicate() for each in placements):
                return tensor
            tensor = DTensor.from_local(tensor, self.mesh, [Replicate()] * self.mesh.ndim)
        if tensor.placements != placements:
            tensor = tensor.redistribute(self.mesh, placements)
        if is_saved:
            self.note_saved(tensor)
        local = tensor.to_local(grad_placements=self._placements(axes or (), Partial()))
        return _wait(local) if is_on_its_way(local) else local

    def note_saved(self, tensor: Tensor) -> None:
        self._saved.append(tensor)

    def watched(self, *results: Tensor) -> tuple[Tensor, ...]:
        """The local results, whose backward fails if a tensor that it reads has been modified."""
        if torch.compiler.is_compiling() or not needs_gradient(*results):
            return results
        watched: tuple[Tensor, ...] = _watch(tuple(self._saved), *results)
        return watched

    def spread(self, local: Tensor, axes: Axes, shape: Sequence[int], order: Any = None) -> Any:
        """The `DTensor` of a result, which lies in memory with its dimensions in `order`."""
        from torch.distributed.tensor import DTensor, Replicate

        strides, step = [0] * len(shape), 1
        for dim in reversed(order or range(len(shape))):
            strides[dim], step = step, step * max(shape[dim], 1)
        return DTensor.from_local(
            local if order else local.contiguous(),
            self.mesh,
            self._placements(axes, Replicate()),
            shape=torch.Size(shape),
            stride=tuple(strides),
        )

    def cuts_any(self, axes: Axes) -> bool:
        return any(cut is not None and cut in axes for cut in self.cuts)

    def total(self, local: Tensor, axes: Axes) -> Any:
        """The sum of a scalar over the ranks that cut `axes`, as a replicated `DTensor`."""
        from torch.distributed.tensor import DTensor, Partial, Replicate

        parts = [Partial() if cut is not None and cut in axes else Replicate() for cut in self.cuts]
        total = DTensor.from_local(local, self.mesh, parts)
        if self.cuts_any(axes):
            return total.redistribute(self.mesh, [Replicate()] * self.mesh.ndim)
        return total

    def _placements(self, axes: Axes, if_absent: Any) -> tuple[Any, ...]:
        from torch.distributed.tensor import Replicate, Shard

        return tuple(
            Replicate() if cut is None else Shard(axes.index(cut)) if cut in axes else if_absent
            for cut in self.cuts
        )


def row_wise(operator: Any, settings: Any, row_dims: int, x: Tensor, *others: Any) -> Any:
    """`Operator.on_shards` where the one result is like x, and the `others` broadcast to x."""
    if not share_a_mesh(x, *others):
        return None
    axes = row_axes(x, row_dims)
    operands = [(it, () if it is None else broadcast_axes(it, x, axes)) for it in (x, *others)]
    layout = Layout(*(each for each in operands if each[0] is None or each[0].shape == x.shape))
    [y] = layout.watched(operator(settings, *(layout.local(*each) for each in operands))[0])
    return (layout.spread(y, axes, x.shape),)


def _watch_forward(ctx: Any, sharded: tuple[Tensor, ...], *results: Tensor) -> tuple[Tensor, ...]:
    save(ctx, *sharded)
    ctx.set_materialize_grads(False)
    aliases = tuple(each.detach() for each in results)
    pairs = zip(aliases, results, strict=True)
    ctx.mark_non_differentiable(*(alias for alias, of in pairs if not of.requires_grad))
    return aliases


def _watch_backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
    saved(ctx)
    return None, *upstream


# An in-place operation on a `DTensor` counts no version on its local tensor. So this saves the
# `DTensor`s too, for autograd to check.
_watch: Final = node("Watch", _watch_forward, _watch_backward)
# The result of a collective as a plain tensor, which can take the direct route.
_wait: Final = node("Wait", lambda _, it: it.trigger_wait().detach(), lambda _, gradient: gradient)
