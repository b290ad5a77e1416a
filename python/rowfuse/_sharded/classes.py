"""A rank's share of the classes, and the exchange by which the ranks learn of whole rows."""

from typing import Any, Final, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .layout import Layout

# The fields of a `ClassShard`, in an operator's schema.
SHARD_SCHEMA: Final = "str groups, SymInt first_class, SymInt classes"
# The kernels' peak for a row that has no finite logit.
_LEAST_PEAK: Final = torch.finfo(torch.float32).min


class ClassShard(NamedTuple):
    groups: str  # the names of the process groups that cut the classes, the innermost first
    first: int
    classes: int

    def native(self) -> dict[str, int]:
        return {"first": self.first, "classes": self.classes}


def class_shard(layout: Layout, axis: int, classes: int, width: int) -> ClassShard | None:
    """None if this rank has all the classes, as then do the others. It has `width` of them."""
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
    return ClassShard(",".join(names[::-1]), first, classes) if names else None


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
    shards = summary.contiguous()[None]
    names: list[Any] = shard.groups.split(",") if summary.numel() else []
    for name in names:
        group, own = torch._C._distributed_c10d._resolve_process_group(name), shards
        shards = own.new_empty((group.size() * len(own), *summary.shape))
        _all_gather(shards, own, group)
    peak = shards[:, 0].amax(0)
    gaps = shards[:, 0] - peak
    shards[:, 1].mul_(gaps.exp())
    sums = shards[:, 1:].sum(0)
    target_gap = sums[1] - peak
    # The target's term stays apart from the others, so that a confident row keeps its digits.
    log_sum = target_gap.expm1().add_(sums[0]).log1p_()
    return Rows(shards, peak, gaps, sums, target_gap, log_sum)


def check_is_first_order(chosen: str) -> None:
    """For the route of a backward."""
    if chosen == "torch":
        raise RuntimeError(
            "with classes that are sharded, the backward cannot be batched or differentiated: "
            "redistribute them to `Replicate()` first"
        )
