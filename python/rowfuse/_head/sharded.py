"""A head of `DTensor`s, whose tokens or classes may be sharded."""

from torch import Tensor

from .._sharded.classes import class_shard
from .._sharded.layout import Layout, local_route, row_axes
from .._sharded.logits import Targets
from .call import flattened
from .products import Head


def local_head(head: Head, target: Tensor) -> tuple[Head, Targets, Layout]:
    """This rank's part of a head whose input still has its shape."""
    input_axes, class_axis = row_axes(head.input), head.input.dim()
    has_kernels = local_route(head.input) != "torch" and head.weight.numel() > 0
    weight_axes = [class_axis if has_kernels else None, None]
    # Where a dimension of the mesh cuts both, as under sequence parallelism, the input is gathered.
    layout = Layout((head.weight, weight_axes), (head.input, input_axes))
    weight = layout.local(head.weight, weight_axes)
    shard = class_shard(layout, class_axis, len(head.weight), len(weight))
    local = Head(
        layout.local(head.input, input_axes),
        weight,
        layout.local(head.bias, weight_axes[:1]),
        head.dtype,
        head.logit_scale,
        head.chunk_rows,
        *shard or ("", 0, 0),
    )
    return flattened(local), Targets(layout, target, input_axes[:-1]), layout
