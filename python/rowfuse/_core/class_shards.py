"""Logits whose rows or classes are sharded, and the exchange that tells of whole rows."""

from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from .sharding import Axes, Layout, local_route

# The kernels' peak for a row that has no finite logit.
_LEAST_PEAK: Final = torch.finfo(torch.float32).min
_DISAGREEMENT: Final = (
    "the ranks disagree on the number of classes: give `DTensor.from_local` the `shape` and "
    "`stride` of uneven shards"
)


class ClassShard(NamedTuple):
    groups: str  # the names of the process groups that cut the classes, the innermost first
    first: int
    classes: int

    def native(self) -> dict[str, Any]:
        return {"shard": {"first": self.first, "classes": self.classes}} if self.groups else {}


# Of a rank that has all the classes.
WHOLE: Final = ClassShard("", 0, 0)
_AGREED: Final[set[ClassShard]] = set()


def class_shard(layout: Layout, axis: int, classes: int, width: int) -> ClassShard:
    """`WHOLE` if this rank has all the classes, as then do the others. It has `width` of them."""
    mesh, names, first, count = layout.mesh, [], 0, classes
    for index, cut in enumerate(layout.cuts):
        if cut == axis and mesh.size(index) > 1:
            # As `torch.chunk` cuts them.
            step = -(-count // mesh.size(index))
            start = min(step * mesh.get_local_rank(index), count)
            first, count = first + start, min(step, count - start)
            names.append(mesh.get_group(index).group_name)
    if count != width:
        raise ValueError(
            f"this rank has {width} of {classes} classes, but a `DTensor`'s shard would have "
            f"{count}: cut them as `torch.chunk` does"
        )
    return ClassShard(",".join(names[::-1]), first, classes) if names else WHOLE


def new_summary(like: Tensor, fields: int, rows: int, has_classes: bool) -> Tensor:
    """Room for some values of each row. The first three are its peak, the sum of the terms other
    than the target's, and the target's logit. With no classes no kernel runs, so it is filled."""
    summary = like.new_empty((fields, rows), dtype=torch.float32)
    if not has_classes:
        summary.zero_()[0] = _LEAST_PEAK
    return summary


def _all_gather(out: Tensor, own: Tensor, group: Any) -> None:
    # Newer versions of PyTorch have renamed it. Its functional form crashes gloo on a GPU.
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    gather(out, own, group)


class Rows(NamedTuple):
    """What the summaries of all shards say of some rows."""

    shards: Tensor  # [shards, fields, rows], in the order of the classes
    peak: Tensor
    gaps: Tensor  # each shard's peak, less the row's
    sums: Tensor  # of the fields after the first, over the shards
    target_gap: Tensor  # the target's logit, less the peak
    log_sum: Tensor  # the log-sum-exp, less the peak


def exchange(summary: Tensor, shard: ClassShard) -> Rows:
    """The one collective. Every rank then does the same arithmetic, and so gets the same bits."""
    count = summary.new_full((1, summary.shape[1]), shard.classes, dtype=torch.int32)
    shards = torch.cat([summary, count.view(torch.float32)])[None]
    names: list[Any] = shard.groups.split(",") if summary.numel() else []
    for name in names:
        group, own = torch._C._distributed_c10d._resolve_process_group(name), shards
        shards = own.new_empty((group.size() * len(own), *own.shape[1:]))
        _all_gather(shards, own, group)
    if names:
        _check_agreement(shards[:, -1, 0].view(torch.int32), shard)
    shards = shards[:, :-1]
    peak = shards[:, 0].amax(0)
    gaps = shards[:, 0] - peak
    shards[:, 1].mul_(gaps.exp())
    sums = shards[:, 1:].sum(0)
    target_gap = sums[1] - peak
    # The target's term stays apart from the others, so that a confident row keeps its digits.
    log_sum = target_gap.expm1().add_(sums[0]).log1p_()
    return Rows(shards, peak, gaps, sums, target_gap, log_sum)


def _check_agreement(counts: Tensor, shard: ClassShard) -> None:
    """Of the ranks' numbers of classes. The host waits for the answer once for each layout."""
    agree = (counts == shard.classes).all()
    if shard in _AGREED and counts.is_cuda:
        torch._assert_async(agree, _DISAGREEMENT)
    elif agree.item():
        _AGREED.add(shard)
    else:
        raise ValueError(_DISAGREEMENT)


def refuse_second_order() -> NoReturn:
    raise RuntimeError(
        "with classes that are sharded, the backward cannot be batched or differentiated: "
        "redistribute them to `Replicate()` first"
    )


def total_weight(target: Tensor, class_weights: Tensor | None, ignore_index: int) -> Tensor:
    """What a mean divides by."""
    counts = target.long() != ignore_index
    if class_weights is None:
        return counts.sum().float()
    # A bad target makes the loss NaN, whichever weight it gets here.
    weights = class_weights[target.clamp(0, len(class_weights) - 1)]
    return weights.where(counts, 0.0).sum(dtype=torch.float32)


class Targets:
    """This rank's targets, and the way from its rows' results to those of all rows."""

    def __init__(self, layout: Layout, target: Tensor, axes: Axes) -> None:
        self._layout, self._axes, self._shape = layout, axes, target.shape
        self.local: Tensor = layout.local(target, axes)

    def spread(self, results: Sequence[Tensor]) -> list[Tensor]:
        """Of results with one value for each row, the first two of which may have gradients."""
        results = [*self._layout.watched(*results[:2]), *results[2:]]
        shaped = (each.reshape(self.local.shape) for each in results)
        return [self._layout.spread(each, self._axes, self._shape) for each in shaped]

    def loss(
        self,
        loss_of: Callable[[str, Tensor | None], Tensor],
        reduction: str,
        ignore_index: int,
        class_weights: Tensor | None,
        divisor: Tensor | None = None,
    ) -> Tensor:
        """`loss_of` gives that of this rank's rows, for a reduction and a sum's divisor."""
        layout = self._layout
        if reduction == "none":
            return self.spread([loss_of(reduction, None)])[0]
        if reduction == "mean" and layout.cuts_any(self._axes):
            # Ranks count different numbers of targets, so a mean of their means would be wrong.
            count = total_weight(self.local, class_weights, ignore_index)
            reduction, divisor = "sum", layout.total(count, self._axes).to_local()
        [loss] = layout.watched(loss_of(reduction, divisor))
        total: Tensor = layout.total(loss, self._axes)
        return total


def cut(
    logits: Tensor, target: Tensor, class_dim: int
) -> tuple[Tensor, Targets, Layout, ClassShard]:
    """This rank's logits, and what goes with them."""
    axes: list[int | None] = list(range(logits.dim()))
    target_axes = axes[:class_dim] + axes[class_dim + 1 :]
    if local_route(logits) == "torch":
        axes[class_dim] = None
    layout = Layout((logits, axes))
    local = layout.local(logits, axes)
    shard = class_shard(layout, class_dim, logits.shape[class_dim], local.shape[class_dim])
    return local, Targets(layout, target, target_axes), layout, shard
