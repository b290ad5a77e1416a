"""Linears of one input as one autograd node, with their adapters and the norm or gate before them.

The backward makes the norm's or the gate's result again. The products are ours where that is
faster, with the gate in their epilogues, and PyTorch's elsewhere.
"""

from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from typing import Any, Final, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C import _is_any_autocast_enabled

from .._core.autograd import gradients, keeps_graph, node, save, saved, wanted_now
from .._core.cards import PACKET, in_packets
from .._core.interception import Obstacles
from .._core.routing import backward_route
from .._core.tensors import dense_like
from . import glu, joined, norm
from .glu import GluSettings
from .head import product_dtype as product_dtype
from .linear import LinearSettings
from .norm import NormSettings


class Adapter(NamedTuple):
    """It adds `scale * linear(linear(dropout(x), a), b, bias)`."""

    a: Tensor
    b: Tensor
    bias: Tensor | None
    scale: float
    dropout: float


class Gate:
    """Asks a projection for the gated product of its result: with that of the only other one, or of
    its own halves. It may get none."""

    settings: GluSettings
    product: Tensor


class Projection(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    adapters: Sequence[Adapter] = ()
    gate: Gate | None = None
    options: LinearSettings = LinearSettings()


class _Bundle(NamedTuple):
    """Adapters whose first products are one."""

    scale: float
    dropout: float
    # Each one's projection, and the place of its `a`, `b` and bias among the parameters.
    members: list[tuple[int, int]]


class _Plan:
    # The forward leaves here what the products need.
    operands: Any = None
    # The place of the projection that is a gate, and its request.
    gate: tuple[int, Gate] | None = None
    options = LinearSettings()

    def __init__(self, lead: Any, dtype: torch.dtype, size: int, *flags: bool) -> None:
        self.lead, self.dtype, self.size = lead, dtype, size
        self.is_checkpointed, self.may_be_last, self.copies_input = flags
        self.bundles: list[_Bundle] = []


# A norm has x, the residual, its weight and its bias. A gate has two inputs, or one that is packed,
# and then their product if that is known.
_INPUTS: Final = 4
# How many tensors are saved for either, before the weights.
_KEPT: Final = 6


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
    plan = _Plan(lead, dtype, len(projections), *flags, copies_input)
    tensors, bundles, x = [*inputs], plan.bundles, inputs[0]
    for each in projections:
        tensors += each[:2]
    for index, each in enumerate(projections):
        plan.options = each[4]
        if each[3] is not None:
            plan.gate = index, each[3]
        for a, b, bias, scale, dropout in each[2]:
            if dropout or not bundles or bundles[-1][:2] != (scale, 0):
                bundles.append(_Bundle(scale, dropout, []))
            bundles[-1].members.append((index, len(tensors) - _INPUTS))
            tensors += a, b, bias
    if not obstacles.allows_a_node(tuple(tensors)) or not x.ndim:
        return None
    if x.dtype is not dtype:
        if type(lead) is GluSettings or product_dtype(x) is not dtype:
            return None
        tensors[0] = x if lead else x.to(dtype)
    elif lead is None and bundles and _peft_would_copy(x, projections) and not _is_attentions(x):
        tensors[0] = x.clone()
    # Without autocast, PEFT takes an adapter's products in f32, whose range f16 lacks.
    if bundles and dtype is torch.float16 and product_dtype(tensors[-2]) is not dtype:
        return None
    results: Sequence[Tensor] = _record(plan, *tensors)
    if plan.operands is not None:
        # The second forward of a checkpoint stops once it has saved its last tensor. So if this
        # node is the last, the products are never made.
        with torch.no_grad():
            for result, product in zip(results, _products(plan), strict=False):
                result.data = product
    return results


def _peft_would_copy(x: Tensor, projections: Sequence[Projection]) -> bool:
    """Then the caller is free to overwrite x before the backward."""
    adapters = (adapter for each in projections for adapter in each.adapters)
    return torch.is_grad_enabled() and all(it.dropout or it.a.dtype != x.dtype for it in adapters)


def _is_attentions(x: Tensor) -> bool:
    """Attention's backward reads its result, so nobody overwrites that."""
    return x._base is not None and "Attention" in type(x._base.grad_fn).__name__


def _forward(
    ctx: Any, plan: _Plan, x: Any, second: Any, weight: Any, bias: Any, *others: Any
) -> Any:
    lead, dtype, needed = plan.lead, plan.dtype, ctx.needs_input_grad
    passed: Any = ()
    ctx.plan, ctx.parameters, ctx.shape, ctx.dtype = plan, others, x.shape[:-1], x.dtype
    ctx.materialize_grads = False
    # Only the gradient of a weight reads x, and a bias's does not.
    first, needs_x = x, True in needed[1 + _INPUTS :: 1 if plan.bundles else 2]
    if type(lead) is NormSettings:
        x, total, mean, rstd = norm.forward(lead, x, weight, bias, second, True in needed, dtype)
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
    if not plan.size:
        results = [x]
    elif plan.may_be_last:
        # The graph must not hold the operands if the forward stops here.
        ctx.plan = copy(plan)
        plan.operands = x, kept, cast, low_ranks
        shapes, strides = [(*ctx.shape, it.shape[0]) for it in cast[::2]], (0,) * first.ndim
        results = [first.new_empty_strided(shape, strides, dtype=dtype) for shape in shapes]
    else:
        plan.operands = x, kept, cast, low_ranks
        results = _products(plan)
    if not (needed[1] or needed[2]):
        learns = needed[3] or needed[4]
        ctx.mark_non_differentiable(
            *passed, *() if learns else _constants(plan, needed[5:], results)
        )
    return *results, *passed


def _constants(plan: _Plan, needed: Sequence[bool], results: list[Tensor]) -> list[Tensor]:
    learning = {index for index in range(plan.size) if any(needed[2 * index : 2 * index + 2])}
    for bundle in plan.bundles:
        learning |= {index for index, place in bundle.members if any(needed[place : place + 3])}
    return [each for index, each in enumerate(results) if index not in learning]


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2) if tensor.ndim > 1 else tensor[None]


def _first_products(bundle: _Bundle, x: Any, parameters: Sequence[Any], cast: list[Any]) -> Any:
    """The dropout's mask, all the `a` as one matrix, their scaled product, and then each `b`."""
    scale, dropout, members = bundle
    # The numbers are drawn in the order in which x lies in memory.
    x, mask = torch.native_dropout(x, dropout, True) if dropout else (x, None)
    x, mask = _as_rows(x), None if mask is None else _as_rows(mask)
    each_a = [parameters[place] for _, place in members]
    a = (torch.cat(each_a) if len(each_a) > 1 else each_a[0]).to(x.dtype)
    low_rank = x.new_empty(x.size(0), a.size(0)).addmm_(x, a.t(), beta=0, alpha=scale)
    for index, place in members:
        if (bias := parameters[place + 2]) is not None:
            own = cast[2 * index + 1]
            cast[2 * index + 1] = (scale * bias if own is None else own + scale * bias).to(x.dtype)
    return mask, a, low_rank, *(parameters[place + 1].to(x.dtype) for _, place in members)


def _by_bundle(plan: _Plan, low_ranks: Sequence[Any]) -> list[tuple[Any, ...]]:
    """For each, itself, the mask, `a`, each member's part of the product with its `b`, and the product."""
    found, start = [], 0
    for bundle in plan.bundles:
        mask, a, low_rank, *each_b = low_ranks[start : (start := start + 3 + len(bundle.members))]
        parts = low_rank.split([b.size(1) for b in each_b], 1) if each_b[1:] else [low_rank]
        found.append(
            (bundle, mask, a, list(zip(bundle.members, parts, each_b, strict=True)), low_rank)
        )
    return found


def _products(plan: _Plan) -> list[Tensor]:
    (x, kept, cast, low_ranks), plan.operands = plan.operands, None
    if x is None:
        x = glu.forward(plan.lead, kept[0], kept[1])
    bundles = _by_bundle(plan, low_ranks) if low_ranks else []
    if joined.is_faster(x, cast[::2]) and (pair := _as_one_adapter(bundles, cast[::2])):
        return _own_products(plan, x, cast[::2], cast[1::2], pair)
    # An adapter's result is written first, and the large product adds to it as it stores its own.
    sums: list[Any] = [None] * plan.size
    for *_, members, _ in bundles:
        for (index, _), part, b in members:
            bias, start = cast[2 * index + 1], sums[index]
            sums[index] = F.linear(part, b, bias) if start is None else start.addmm_(part, b.t())
    results = []
    for start, weight, bias in zip(sums, cast[::2], cast[1::2], strict=True):
        if start is None:
            y = F.linear(x, weight, bias)
        else:
            y = start.addmm_(_as_rows(x), weight.t()).view(*x.shape[:-1], -1)
        # Autograd would forbid the caller to write to a view.
        results.append(y.detach() if y._is_view() else y)
    return results


def _as_one_adapter(bundles: Any, weights: Sequence[Tensor]) -> joined.LowRank | None:
    """All their first products side by side, and a matrix with each `b` in its own rows and columns."""
    if not bundles:
        return joined.NO_LOW_RANK
    low_x = torch.cat([each[4] for each in bundles], 1) if bundles[1:] else bundles[0][4]
    if low_x.size(1) % PACKET:
        return None
    blocks: list[Any] = [None] * len(weights)
    for (index, _), _, b in (member for each in bundles for member in each[3]):
        blocks[index] = b if blocks[index] is None else torch.cat([blocks[index], b], 1)
    blocks = [
        weight[:, :0] if it is None else it for it, weight in zip(blocks, weights, strict=True)
    ]
    return low_x, torch.block_diag(*blocks) if blocks[1:] else in_packets(blocks[0])  # type: ignore[no-untyped-call]


def _own_products(plan: _Plan, x: Tensor, weights: Any, biases: Any, low_rank: Any) -> list[Tensor]:
    place, gate = plan.gate or (0, None)
    is_packed = gate is not None and gate.settings.order != ""
    if gate is None or len(weights) != 2 - is_packed or len(weights[0]) % (PACKET << is_packed):
        return joined.forward(plan.options, x, weights, biases, low_rank)
    results = [x.new_empty(*x.shape[:-1], len(weight)) for weight in weights]
    step = -1 if place or gate.settings.order == "up_first" else 1

    def pair(tensors: Any, dim: int) -> Any:
        if tensors[0] is None and len(tensors) == 1:
            return None, None
        return (tensors if tensors[1:] else tensors[0].tensor_split(2, dim))[::step]

    low_rank = low_rank[0], pair(low_rank[1:], 0)
    operands = pair(weights, 0), pair(biases, 0), low_rank, pair(results, -1)
    gate.product = joined.gated(gate.settings, x, *operands)
    return results


def _backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
    if _is_any_autocast_enabled():
        # The forward's dtypes hold, whatever is set where `backward()` is called.
        with torch._C._DisableAutocast():
            return _backward(ctx, *upstream)
    plan, needed = ctx.plan, wanted_now(ctx)[1:]
    count = plan.size or 1
    dys, dsums = upstream[:count], [each for each in upstream[count:] if each is not None]
    dsum = sum(dsums[1:], dsums[0]) if dsums else None
    if not (given := [each for each in dys if each is not None]):
        if not keeps_graph() and not hasattr(ctx, "unpacked"):
            # A backward through the residual alone would not free what the norm and linears saved.
            with suppress(RuntimeError):
                ctx.unpacked = saved(ctx)
        return None, dsum, dsum if needed[1] else None, *[None] * (len(needed) - 2)
    tensors = getattr(ctx, "unpacked", None) or saved(ctx)
    if len(given) < len(dys) and not keeps_graph():
        # With separate linears, a backward through one would not free what the others saved.
        ctx.unpacked = tensors
    kept, tensors = tensors[:_KEPT], tensors[_KEPT:]
    is_direct = backward_route(*given) != "torch" and not torch.compiler.is_compiling()
    by_route = _gradients if is_direct else _gradients_in_torch
    bundles = _by_bundle(plan, tensors[plan.size :])
    return None, *by_route(ctx, needed, kept, tensors[: plan.size], bundles, dys, dsum)


def _product(left: Tensor, right: Tensor, like: Tensor) -> Tensor:
    """An f32 parameter's gradient is written as such, and needs no cast."""
    is_wider = like.dtype is torch.float32 and left.dtype is not torch.float32 and left.is_cuda
    return torch.mm(left, right, out_dtype=torch.float32) if is_wider else left.mm(right)


def _input_gradient(
    options: LinearSettings | None, dys: Any, weights: Any, low_rank: Any, adapters: Any
) -> Any:
    """By our product if there are `options`. That takes `low_rank`, and the adapters are added to it."""
    dx: Any = joined.input_gradient(options, dys, weights, low_rank) if options else None
    for dlow_rank, a, mask in adapters:
        if mask is not None:
            dx = dlow_rank.mm(a).mul_(mask) if dx is None else dx.addcmul_(dlow_rank.mm(a), mask)
        else:
            dx = dlow_rank.mm(a) if dx is None else dx.addmm_(dlow_rank, a)
    for dy, weight in () if options else zip(dys, weights, strict=True):
        if dy is not None:
            dx = dy.mm(weight) if dx is None else dx.addmm_(dy, weight)
    return dx


def _sides(gate: GluSettings, tensors: Any) -> Sequence[Tensor]:
    """The gate and up as matrices, from the first two tensors or from the first that packs them."""
    if tensors[1] is None:
        return glu.parts(_as_rows(tensors[0]), gate.order)
    return _as_rows(tensors[0]), _as_rows(tensors[1])


def _gradients(
    ctx: Any, needed: Any, kept: Any, weights: Any, bundles: Any, upstream: Any, dsum: Any
) -> list[Tensor | None]:
    lead, parameters = ctx.plan.lead, ctx.parameters
    of_inputs: Any = [None] * _INPUTS
    needs_dx, wanted = any(needed[:_INPUTS]), needed[_INPUTS:]
    if not weights:
        return [*norm.backward(lead, kept[:5], upstream[0], dsum, needed, ctx.dtype)]
    dys: Any = [None if each is None else _as_rows(each) for each in upstream]
    found: list[Any] = [None] * len(parameters)

    is_own = all(it is not None for it in dys) and joined.is_faster(upstream[0], weights)
    dys = [*map(in_packets, dys)] if is_own else dys
    adapters, waiting_for_x = [], []
    for (scale, dropout, _), mask, a, members, _ in bundles:
        dparts = []
        for (index, place), part, b in members:
            dparts.append(torch.zeros_like(part) if (dy := dys[index]) is None else dy.mm(b))
            if dy is not None and wanted[place + 1]:
                found[place + 1] = _product(dy.t(), part, parameters[place + 1])
            if dy is not None and wanted[place + 2]:
                found[place + 2] = scale * dy.sum(0, dtype=parameters[place + 2].dtype)
        dlow_rank = (torch.cat(dparts, 1) if dparts[1:] else dparts[0]).mul_(scale / (1 - dropout))
        adapters.append((dlow_rank, a, mask))
        if any(wanted[place] for (_, place), _, _ in members):
            waiting_for_x.append((dlow_rank, mask, members))
    needs_x = waiting_for_x or any(wanted[: 2 * len(dys) : 2])
    options = ctx.plan.options if is_own else None
    low_rank = joined.NO_LOW_RANK
    if is_own and adapters and adapters[0][2] is None and len(adapters[0][1]) % PACKET == 0:
        dlow_rank, a, _ = adapters.pop(0)
        low_rank = dlow_rank, in_packets(a)
    is_ungated = is_own and needs_dx and type(lead) is GluSettings and not adapters and not dys[1:]
    dx: Any = None
    if needs_dx and not is_ungated:
        dx = _input_gradient(options, dys, weights, low_rank, adapters).view(*ctx.shape, -1)

    if type(lead) is NormSettings:
        x: Any = kept[5]
        if x is None and needs_x:
            x = norm.forward(lead, kept[0], kept[1], kept[2], None, False, ctx.plan.dtype)[0]
        if needs_dx:
            of_inputs = norm.backward(lead, kept[:5], dx, dsum, needed[:_INPUTS], ctx.dtype)
    elif is_ungated:
        x = dys[0].new_empty(len(dys[0]), weights[0].size(1)) if needs_x else None
        of_inputs[:2] = [it if it is None else dense_like(it) for it in kept[:2]]
        results = *_sides(lead, of_inputs), x
        joined.ungated(lead, dys[0], weights[0], _sides(lead, kept), low_rank, results)
    elif type(lead) is GluSettings:
        # The kernel writes the product over the product's gradient.
        x = dx if needs_dx else glu.forward(lead, kept[0], kept[1])
        if needs_dx:
            of_inputs[:2] = glu.backward(lead, kept[0], kept[1], dx, x if needs_x else None)
    else:
        x, of_inputs[0] = kept[0], dx
    x = _as_rows(x) if needs_x else x

    places = slice(0, 2 * len(dys), 2)
    if options and all(wanted[places]):
        is_wider = all(it.dtype is torch.float32 for it in parameters[places])
        dtype = torch.float32 if is_wider else x.dtype
        found[places] = joined.weight_gradients(options, dys, x, dtype)
    for index, dy in enumerate(dys):
        if dy is not None and wanted[2 * index] and found[2 * index] is None:
            found[2 * index] = _product(dy.t(), x, parameters[2 * index])
        if dy is not None and wanted[2 * index + 1]:
            found[2 * index + 1] = dy.sum(0)
    for dlow_rank, mask, members in waiting_for_x:
        da = _product(dlow_rank.t(), x if mask is None else x * mask, parameters[members[0][0][1]])
        each_da = da.split([part.size(1) for _, part, _ in members]) if members[1:] else [da]
        for ((index, place), _, _), each in zip(members, each_da, strict=True):
            found[place] = each if wanted[place] and dys[index] is not None else None
    return [*of_inputs, *found]


def _gradients_in_torch(
    ctx: Any, needed: Any, kept: Any, weights: Any, bundles: Any, upstream: Any, dsum: Any
) -> list[Tensor | None]:
    """For a backward that is differentiated, batched or traced."""
    plan, lead = ctx.plan, ctx.plan.lead

    def as_saved(parameter: Tensor, value: Tensor) -> Tensor:
        now = parameter.to(plan.dtype)
        return value.detach() + (now - now.detach())

    def in_torch(x: Any, second: Any, weight: Any, bias: Any, *parameters: Any) -> Any:
        if type(lead) is NormSettings:
            x = norm.apply(lead, x, weight, bias, None)[0]
        elif type(lead) is GluSettings:
            x = glu.apply(lead, x, second)
        x = x.to(plan.dtype)
        biases = [each if each is None else each.to(plan.dtype) for each in parameters[1::2]]
        ys = [
            F.linear(x, as_saved(parameters[2 * index], each), biases[index])
            for index, each in enumerate(weights)
        ]
        for (scale, dropout, _), mask, a, members, _ in bundles:
            dropped = x if mask is None else x * mask.view(x.shape) / (1 - dropout)
            each_a = a.split([b.size(1) for _, _, b in members])
            for ((index, place), _, b), own in zip(members, each_a, strict=True):
                y = F.linear(dropped, as_saved(parameters[place], own))
                y, bias = F.linear(y, as_saved(parameters[place + 1], b)), parameters[place + 2]
                ys[index] = ys[index] + scale * (y if bias is None else y + bias.to(plan.dtype))
        return ys or [x]

    inputs = [kept[0], None, *kept[1:3]] if type(lead) is NormSettings else kept[:_INPUTS]
    x = inputs[0]
    if x is None:
        x = weights[0].new_zeros(*ctx.shape, weights[0].size(1))
    wanted = any(needed[:2]), *needed[1:]
    found = gradients(in_torch, [x, *inputs[1:_INPUTS], *ctx.parameters], upstream, wanted)
    if type(lead) is NormSettings:
        found[0] = found[1] = dsum if found[0] is None else found[0] + (0 if dsum is None else dsum)
    return [each if is_needed else None for each, is_needed in zip(found, needed, strict=True)]


_record: Final = node("Linears", _forward, _backward)
