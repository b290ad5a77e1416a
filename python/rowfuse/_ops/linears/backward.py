"""The backward of a node of linears."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C import _is_any_autocast_enabled

from ..._core.autograd import gradients, keeps_graph, saved, wanted_now
from ..._core.cards import PACKET, in_packets
from ..._core.routing import backward_route
from ..._core.tensors import dense_like
from .. import glu, joined, norm
from ..glu import GluSettings
from ..linear import LinearSettings
from ..norm import NormSettings
from .plan import INPUTS, KEPT, as_rows, by_bundle


def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
    if _is_any_autocast_enabled():
        # The forward's dtypes hold, whatever is set where `backward()` is called.
        with torch._C._DisableAutocast():
            return backward(ctx, *upstream)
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
    kept, tensors = tensors[:KEPT], tensors[KEPT:]
    is_direct = backward_route(*given) != "torch" and not torch.compiler.is_compiling()
    by_route = _gradients if is_direct else _gradients_in_torch
    bundles = by_bundle(plan, tensors[plan.size :])
    return None, *by_route(ctx, needed, kept, tensors[: plan.size], bundles, dys, dsum)


def _product(left: Tensor, right: Tensor, like: Tensor) -> Tensor:
    """An f32 parameter's gradient is written as such, and needs no cast."""
    is_wider = like.dtype is torch.float32 and left.dtype is not torch.float32 and left.is_cuda
    return torch.mm(left, right, out_dtype=torch.float32) if is_wider else left.mm(right)


def _input_gradient(
    options: LinearSettings | None, dys: Any, weights: Any, low_rank: Any, adapters: Any
) -> Any:
    """By our product, which takes `low_rank`, if there are `options`. The adapters are added."""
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
        return glu.parts(as_rows(tensors[0]), gate.order)
    return as_rows(tensors[0]), as_rows(tensors[1])


def _gradients(
    ctx: Any, needed: Any, kept: Any, weights: Any, bundles: Any, upstream: Any, dsum: Any
) -> list[Tensor | None]:
    lead, parameters = ctx.plan.lead, ctx.parameters
    of_inputs: Any = [None] * INPUTS
    needs_dx, wanted = any(needed[:INPUTS]), needed[INPUTS:]
    if not weights:
        return [*norm.backward(lead, kept[:5], upstream[0], dsum, needed, ctx.dtype)]
    dys: Any = [None if each is None else as_rows(each) for each in upstream]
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
            of_inputs = norm.backward(lead, kept[:5], dx, dsum, needed[:INPUTS], ctx.dtype)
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
    x = as_rows(x) if needs_x else x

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

    inputs = [kept[0], None, *kept[1:3]] if type(lead) is NormSettings else kept[:INPUTS]
    x = inputs[0]
    if x is None:
        x = weights[0].new_zeros(*ctx.shape, weights[0].size(1))
    wanted = any(needed[:2]), *needed[1:]
    found = gradients(in_torch, [x, *inputs[1:INPUTS], *ctx.parameters], upstream, wanted)
    if type(lead) is NormSettings:
        found[0] = found[1] = dsum if found[0] is None else found[0] + (0 if dsum is None else dsum)
    return [each if is_needed else None for each, is_needed in zip(found, needed, strict=True)]
