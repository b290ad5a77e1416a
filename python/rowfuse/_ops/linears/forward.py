"""The forward of a node of linears."""

from collections.abc import Sequence
from copy import copy
from typing import Any, Final

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core.autograd import node, save
from ..._core.cards import PACKET, in_packets
from ..._core.interception import Obstacles
from .. import glu, joined, norm, scaled
from ..fp8 import FP8_BLOCK
from ..glu import GluSettings
from ..head import product_dtype
from ..norm import NormSettings
from .backward import backward
from .plan import INPUTS, Bundle, Plan, Projection, as_rows, by_bundle, by_member, sides


def project(
    lead: NormSettings | GluSettings | None,
    inputs: tuple[Any, ...],
    projections: Sequence[Projection],
    dtype: torch.dtype,
    obstacles: Obstacles,
    copies_input: bool = False,
) -> Sequence[Tensor] | None:
    """Each projection's result in `dtype`, or None if the tensors are not for one node.

    A norm with no projection gives its own result. After a norm one more result follows: the sum
    with the residual, or else x itself, whose gradient the norm's backward adds in the same pass.
    With `copies_input`, the caller may overwrite a norm's x before the backward.
    """
    flags = obstacles.is_checkpointed, obstacles.is_second and type(lead) is not NormSettings
    # A checkpoint's first forward keeps nothing.
    copies_input = copies_input and not obstacles.drops_what_is_saved()
    plan = Plan(lead, dtype, len(projections), *flags, copies_input)
    tensors, bundles, x = [*inputs], plan.bundles, inputs[0]
    plan.adds = inputs[3] is not None and type(lead) is GluSettings
    for each in projections:
        tensors += each[:2]
    for index, each in enumerate(projections):
        plan.options = each[4]
        if each[3] is not None:
            plan.gate = index, each[3]
        for a, b, bias, scale, dropout in each[2]:
            if dropout or not bundles or bundles[-1][:2] != (scale, 0):
                bundles.append(Bundle(scale, dropout, []))
            bundles[-1].members.append((index, len(tensors) - INPUTS))
            tensors += a, b, bias
    if not obstacles.allows_a_node(tuple(tensors)) or not x.ndim:
        return None
    if x.dtype is not dtype:
        if type(lead) is GluSettings or product_dtype(x) is not dtype:
            return None
        tensors[0] = x if lead else x.to(dtype)
    elif lead is None and bundles and _peft_would_copy(x, projections) and not is_attentions(x):
        tensors[0] = x.clone()
    if dtype is torch.float16 and any(each.needs_more_range(dtype) for each in projections):
        return None
    if projections and projections[0].fp8 and not _choose_fp8(plan, projections, inputs):
        return None
    results: Sequence[Tensor] = _record(plan, *tensors)
    if plan.operands is not None:
        # The second forward of a checkpoint stops once it has saved its last tensor. So if this
        # node is the last, the products are never made.
        operands, plan.operands = plan.operands, None
        with torch.no_grad():
            for result, product in zip(results, _products(plan, *operands), strict=False):
                result.data = product
    return results


def _choose_fp8(plan: Plan, projections: Any, inputs: Any) -> bool:
    """False if their products in FP8 cannot be joined."""
    x, weights = inputs[0], [each.weight for each in projections]
    width = x.size(-1) // (2 if type(plan.lead) is GluSettings and inputs[1] is None else 1)
    if any(each.shape[1:] != (width,) for each in weights) or not joined.can_join(weights):
        return False
    rows = scaled.USUAL_TOKENS if projections[0].fp8.batch_invariant else x.shape[:-1].numel()
    reason = scaled.obstacle(x, plan.dtype, (rows, sum(map(len, weights)), width))
    plan.is_fp8 = not reason
    for each in projections:
        each.fp8.note("fp8", reason)
    return True


def _peft_would_copy(x: Tensor, projections: Sequence[Projection]) -> bool:
    """Then the caller is free to overwrite x before the backward."""
    adapters = (adapter for each in projections for adapter in each.adapters)
    return torch.is_grad_enabled() and all(it.dropout or it.a.dtype != x.dtype for it in adapters)


def is_attentions(x: Tensor) -> bool:
    """Attention's backward reads its result, so nobody overwrites that."""
    return x._base is not None and "Attention" in type(x._base.grad_fn).__name__


def _forward(
    ctx: Any, plan: Plan, x: Any, second: Any, weight: Any, bias: Any, *others: Any
) -> Any:
    lead, dtype, needed = plan.lead, plan.dtype, ctx.needs_input_grad
    passed: Any = ()
    ctx.plan, ctx.parameters, ctx.shape, ctx.dtype = plan, others, x.shape[:-1], x.dtype
    ctx.materialize_grads = False
    # Only the gradient of a weight reads x, and a bias's does not.
    first, needs_x = x, True in needed[1 + INPUTS :: 1 if plan.bundles else 2]
    factor = None
    if plan.is_fp8:
        ctx.earlier_gate = getattr(getattr(x.grad_fn, "plan", None), "gate", None)
        if plan.gate:
            needs_dw = True in needed[1 + INPUTS :: 2][: plan.size]
            plan.gate[1].scalings = True in needed[1 : 1 + INPUTS] and "rows", needs_dw and "rows"
    if type(lead) is NormSettings:
        operands = lead, x, weight, bias, second, True in needed
        if plan.is_fp8 and _norm_makes_a_factor(lead, x, second, dtype):
            # Adapters read a copy in 16 bits, so that they leave the linears' own bits alone.
            factor, total, mean, rstd = norm.forward_to_factor(*operands)
            summed = first if total is None else total
            x = norm.forward(lead, summed, weight, bias, None, False)[0] if plan.bundles else None
        else:
            x, total, mean, rstd = norm.forward(*operands, dtype)
        passed = (first,) if total is None else (total,)
        if plan.copies_input and total is None and rstd is not None:
            # As a result, the copy has the history that a second derivative needs.
            passed = first, first.clone()
        # Under checkpointing the result lives only for one layer's backward. Beside an f32 sum it
        # is small, and slow to make again.
        is_kept = needs_x and (plan.is_checkpointed or passed[0].dtype is not dtype)
        kept = passed[-1], weight, bias, mean, rstd, x if is_kept else None
    elif lead is not None:
        x = glu.forward(lead, x, second) if plan.bundles and weight is None else weight
        kept = first, second, None, None, None, None
    else:
        kept = x if needs_x else None, None, None, None, None, None

    # A weight's cast is kept, so the original may change, as it may under autocast.
    cast = [
        it if it is None or it.dtype is dtype else it.to(dtype) for it in others[: 2 * plan.size]
    ]
    low_ranks: list[Any] = []
    for bundle in plan.bundles:
        low_ranks += _first_products(bundle, x, others, cast)
    save(ctx, *kept, *cast[::2], *low_ranks)
    factors = factor or x, kept, cast, low_ranks, bias if plan.adds else None
    if not plan.size:
        results = [x]
    elif plan.may_be_last:
        # The graph must not hold the operands if the forward stops here.
        ctx.plan, plan.operands = copy(plan), factors
        shapes, strides = [(*ctx.shape, it.shape[0]) for it in cast[::2]], (0,) * first.ndim
        results = [first.new_empty_strided(shape, strides, dtype=dtype) for shape in shapes]
    else:
        results = _products(plan, *factors)
    if not (needed[1] or needed[2]):
        learns = needed[3] or needed[4]
        ctx.mark_non_differentiable(
            *passed, *() if learns else _constants(plan, needed[5:], results)
        )
    return *results, *passed


def _norm_makes_a_factor(lead: Any, x: Tensor, residual: Any, dtype: torch.dtype) -> bool:
    is_narrow = x.dtype is dtype and (residual is None or residual.dtype is dtype)
    return is_narrow and lead.row_dims == 1 and not x.size(-1) % FP8_BLOCK


def _constants(plan: Plan, needed: Sequence[bool], results: list[Tensor]) -> list[Tensor]:
    learning = {index for index in range(plan.size) if any(needed[2 * index : 2 * index + 2])}
    for bundle in plan.bundles:
        learning |= {index for index, place in bundle.members if any(needed[place : place + 3])}
    return [each for index, each in enumerate(results) if index not in learning]


def _first_products(bundle: Bundle, x: Any, parameters: Sequence[Any], cast: list[Any]) -> Any:
    """The dropout's mask, all the `a` as one matrix, their scaled product, and then each `b`."""
    scale, dropout, members = bundle
    # The numbers are drawn in the order in which x lies in memory.
    x, mask = torch.native_dropout(x, dropout, True) if dropout else (x, None)
    x, mask = as_rows(x), None if mask is None else as_rows(mask)
    each_a = [parameters[place] for _, place in members]
    a = (torch.cat(each_a) if len(each_a) > 1 else each_a[0]).to(x.dtype)
    low_rank = x.new_empty(x.size(0), a.size(0)).addmm_(x, a.t(), beta=0, alpha=scale)
    for index, place in members:
        if (bias := parameters[place + 2]) is not None:
            own = cast[2 * index + 1]
            cast[2 * index + 1] = (scale * bias if own is None else own + scale * bias).to(x.dtype)
    return mask, a, low_rank, *(parameters[place + 1].to(x.dtype) for _, place in members)


def _products(plan: Plan, x: Any, kept: Any, cast: Any, low_ranks: Any, addend: Any) -> Any:
    bundles, weights = by_bundle(plan, low_ranks) if low_ranks else [], cast[::2]
    if x is None and not plan.is_fp8:
        x = glu.forward(plan.lead, kept[0], kept[1])
    if plan.is_fp8:
        results = _in_fp8(plan, x, kept, cast, _as_one_adapter(bundles, weights))
    elif joined.is_faster(x, weights) and not sum([it[3].size(1) for it in bundles]) % PACKET:
        low_rank = _as_one_adapter(bundles, weights)
        return _own_products(plan, x, weights, cast[1::2], low_rank, addend)
    else:
        results = _by_cublas(x, cast, bundles)
    return results if addend is None else [results[0].add_(addend)]


def _by_cublas(x: Tensor, cast: Any, bundles: Any) -> list[Tensor]:
    # An adapter's result is written first, and the large product adds to it as it stores its own.
    sums: list[Any] = [None] * (len(cast) // 2)
    for (_, _, members), _, _, low_rank, each_b in bundles:
        for (index, _), part, b in zip(members, by_member(low_rank, each_b), each_b, strict=True):
            bias, start = cast[2 * index + 1], sums[index]
            sums[index] = F.linear(part, b, bias) if start is None else start.addmm_(part, b.t())
    results = []
    for start, weight, bias in zip(sums, cast[::2], cast[1::2], strict=True):
        if start is None:
            y = F.linear(x, weight, bias)
        else:
            y = start.addmm_(as_rows(x), weight.t()).view(*x.shape[:-1], -1)
        # Autograd would forbid the caller to write to a view.
        results.append(y.detach() if y._is_view() else y)
    return results


def _as_one_adapter(bundles: Any, weights: Sequence[Tensor]) -> joined.LowRank:
    """Their first products side by side, and a matrix with each `b` in its own rows and columns."""
    if not bundles:
        return joined.NO_LOW_RANK
    low_x = torch.cat([each[3] for each in bundles], 1) if bundles[1:] else bundles[0][3]
    blocks: list[Any] = [None] * len(weights)
    for (_, _, members), _, _, _, each_b in bundles:
        for (index, _), b in zip(members, each_b, strict=True):
            blocks[index] = b if blocks[index] is None else torch.cat([blocks[index], b], 1)
    blocks = [
        weight[:, :0] if it is None else it for it, weight in zip(blocks, weights, strict=True)
    ]
    low_weight = torch.block_diag(*blocks) if blocks[1:] else in_packets(blocks[0])
    if padding := -low_x.size(1) % PACKET:
        return F.pad(low_x, (0, padding)), F.pad(low_weight, (0, padding))
    return low_x, low_weight


def _in_fp8(plan: Plan, x: Any, kept: Any, cast: Any, low_rank: Any) -> list[Tensor]:
    """`x` may be a factor already, or None for a gated product that has not been made."""
    options, weights = plan.options, cast[::2]
    rows = (x if isinstance(x, Tensor) else kept[0]).shape[:-1]
    if x is None:
        x = scaled.gated(plan.lead, sides(plan.lead, kept), ("rows", None))[0]
    elif isinstance(x, Tensor):
        x = scaled.cast(options, [x], ("rows", None))[0]
    ys = [each.new_empty(*rows, len(each)) for each in weights]
    scaled.forward(options, x, ys, weights, joined.bias_of(weights, cast[1::2]), low_rank)
    return ys


def _own_products(
    plan: Plan, x: Tensor, weights: Any, biases: Any, low_rank: Any, addend: Any
) -> Any:
    place, gate = plan.gate or (0, None)
    is_packed = gate is not None and gate.settings.order != ""
    if gate is None or len(weights) != 2 - is_packed or weights[0].size(0) % (PACKET << is_packed):
        return joined.forward(plan.options, x, weights, biases, low_rank, addend)
    step = -1 if place or gate.settings.order == "up_first" else 1

    def pair(tensors: Any, dim: int) -> Any:
        if tensors[0] is None and len(tensors) == 1:
            return None, None
        return (tensors if tensors[1:] else tensors[0].tensor_split(2, dim))[::step]

    both = [x.new_empty(*x.shape[:-1], weights[0].size(0))] if is_packed else []
    operands = pair(weights, 0), pair(biases, 0), (low_rank[0], pair(low_rank[1:], 0))
    sides = pair(both or [True, True], -1)
    gate.product, *sides = joined.gated(gate.settings, x, *operands, sides)
    return both or sides[::step]


_record: Final = node("Linears", _forward, backward)
