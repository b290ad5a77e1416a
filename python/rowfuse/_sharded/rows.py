"""Norms, `glu` and `rope` of `DTensor`s. A row needs no other, so no rank needs another."""

from collections.abc import Callable, Sequence
from typing import Any, Final

from torch import Tensor

from .._settings import RopeSettings
from .layout import Layout, broadcast_axes, row_axes

# Of [B, heads, S, D], and the order in which `rope` stores them.
_HEAD_AXES: Final = (0, 1, 2, None)
_BY_TOKEN: Final = (0, 2, 1, 3)


def row_wise(function: Callable[..., Tensor], row_dims: int, x: Tensor, *others: Any) -> Tensor:
    """`function` of the local tensors. Its result is like x, and the `others` broadcast to x."""
    axes = row_axes(x, row_dims)
    operands = [(it, () if it is None else broadcast_axes(it, x, axes)) for it in (x, *others)]
    layout = Layout(*(each for each in operands if each[0] is None or each[0].shape == x.shape))
    [y] = layout.watched(function(*(layout.local(*each) for each in operands)))
    result: Tensor = layout.spread(y, axes, x.shape)
    return result


def norm(
    run: Callable[..., Any],
    centred: bool,
    shape: Sequence[int],
    options: tuple[Any, ...],
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """The norm and the sum. `run` is that of `_norm_call.py`, and `options` its other arguments."""
    eps, offset, rounding, *launch_options = options
    row_dims = len(shape)

    def function(x: Tensor, weight: Any, bias: Any, residual: Any) -> Any:
        given = centred, x, shape, weight, bias, eps, residual
        return run(*given, offset, rounding, False, *launch_options)

    if residual is None:
        return row_wise(function, row_dims, x, weight, bias, None), None
    axes = row_axes(x, row_dims)
    layout = Layout((x, axes), (residual, axes))
    # The backward reads their sum, and so either may change.
    local_x, local_residual = (layout.local(each, axes, is_saved=False) for each in (x, residual))
    y, total = function(local_x, layout.local(weight), layout.local(bias), local_residual)
    total = layout.spread(total, axes, x.shape)
    layout.note_saved(total)
    return layout.spread(layout.watched(y)[0], axes, x.shape), total


def rope(
    function: Callable[..., Any],
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    settings: RopeSettings,
) -> tuple[Tensor, Tensor | None]:
    """`function` takes the same arguments, with local tensors."""
    layout = Layout((q, _HEAD_AXES))
    if k is not None and (Layout((k, _HEAD_AXES)).cuts != layout.cuts or len(k) != len(q)):
        # As where there are fewer heads of keys than ranks.
        q_out, _ = rope(function, q, None, cos, sin, q_weight, None, settings)
        return q_out, rope(function, k, None, cos, sin, k_weight, None, settings)[0]
    table_axes = (0 if len(cos) == len(q) else None, 2, None)
    local_q, local_k = (
        layout.local(it, _HEAD_AXES, is_saved=q_weight is not None) for it in (q, k)
    )
    tables = [layout.local(each, table_axes) for each in (cos, sin)]
    weights = [layout.local(each) for each in (q_weight, k_weight)]

    def rotate(q: Tensor, k: Tensor | None, *weights: Tensor | None) -> Any:
        return function(q, k, *tables, *weights, settings._replace(heads=q.size(1)))

    if local_k is None or (local_q.size(1) and local_k.size(1)):
        outputs = rotate(local_q, local_k, *weights)
    else:
        # A launch needs heads of both.
        pairs = zip((local_q, local_k), weights, strict=True)
        outputs = [rotate(heads, None, weight, None)[0] for heads, weight in pairs]
    outputs = layout.watched(*outputs[: 1 if k is None else 2])
    q_out = layout.spread(outputs[0], _HEAD_AXES, q.shape, _BY_TOKEN)
    return q_out, None if k is None else layout.spread(outputs[1], _HEAD_AXES, k.shape, _BY_TOKEN)
