"""The backward of a node of linears."""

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
from .. import glu, joined, norm, scaled
from ..fp8 import FP8_BLOCK
from ..glu import GluSettings
from ..norm import NormSettings
from .plan import INPUTS, KEPT, as_rows, by_bundle, by_member, sides


def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
    if _is_any_autocast_enabled():
        # The forward's dtypes hold, whatever is set where `backward()` is called.
        with torch._C._DisableAutocast():
            return backward(ctx, *upstream)
    plan, needed = ctx.plan, wanted_now(ctx)[1:]
    count = plan.size or 1
    dys, dsums = upstream[:count], [each for each in upstream[count:] if each is not None]
    dsum = sum(dsums[1:], dsums[0]) if dsums else None
    given, daddend = [each for each in dys if each is not None], None
    if plan.adds and needed[3]:
        daddend, needed[3] = dys[0], False
    if not given or (plan.adds and True not in needed):
        if not keeps_graph() and not hasattr(ctx, "unpacked"):
            # A backward through the residual alone would not free what the norm and linears saved.
            with suppress(RuntimeError):
                ctx.unpacked = saved(ctx)
        return None, dsum, dsum if needed[1] else None, None, daddend, *[None] * (len(needed) - 4)
    tensors = getattr(ctx, "unpacked", None) or saved(ctx)
    if len(given) < len(dys) and not keeps_graph():
        # With separate linears, a backward through one would not free what the others saved.
        ctx.unpacked = tensors
    kept, tensors = tensors[:KEPT], tensors[KEPT:]
    is_direct = backward_route(*given) != "torch" and not torch.compiler.is_compiling()
    by_route = _gradients if is_direct else _gradients_in_torch
    bundles = by_bundle(plan, tensors[plan.size :])
    found = by_route(ctx, needed, kept, tensors[: plan.size], bundles, dys, dsum)
    if plan.adds:
        found[3] = daddend
    return None, *found


def _product(left: Tensor, right: Tensor, like: Tensor) -> Tensor:
    """An f32 parameter's gradient is written as such, and needs no cast."""
    is_wider = like.dtype is torch.float32 and left.dtype is not torch.float32 and left.is_cuda
    return torch.mm(left, right, out_dtype=torch.float32) if is_wider else left.mm(right)


def _input_gradient(dx: Any, dys: Any, weights: Any, adapters: Any) -> Any:
    """Adds the adapters' shares to what our product has found, or else finds it all."""
    pairs = zip(dys, weights, strict=True) if dx is None else ()
    for dlow_rank, a, mask in adapters:
        if mask is not None:
            dx = dlow_rank.mm(a).mul_(mask) if dx is None else dx.addcmul_(dlow_rank.mm(a), mask)
        else:
            dx = dlow_rank.mm(a) if dx is None else dx.addmm_(dlow_rank, a)
    for dy, weight in pairs:
        if dy is not None:
            dx = dy.mm(weight) if dx is None else dx.addmm_(dy, weight)
    return dx


def _ungated(
    gate: Any, dy: Tensor, weight: Tensor, inputs: Any, low_rank: Any, needs_x: bool
) -> tuple[Any, Any]:
    """The gradients of a gate's inputs and its product, from the epilogue of `dy @ weight`."""
    if inputs[1] is not None:
        *found, x = joined.ungated(gate, dy, weight, inputs, low_rank, (True, True, needs_x))
        return found, x
    found = [dense_like(inputs[0]), None]
    results = *sides(gate, found), needs_x
    return found, joined.ungated(gate, dy, weight, sides(gate, inputs), low_rank, results)[2]


def _ungated_in_fp8(ctx: Any, kept: Any, dx: Tensor, needs_x: bool) -> tuple[list[Any], Any]:
    """The gradients of a gate's inputs, and its product as the factor of a weight's gradient."""
    gate, is_packed = ctx.plan.lead, kept[1] is None
    found: Any = [dense_like(kept[0]), None] if is_packed else [dx, dense_like(kept[1])]
    operands = sides(gate, kept), as_rows(dx), sides(gate, found)
    place, request = ctx.earlier_gate or (0, None)
    is_in_order = not place and gate.order != "up_first"
    scalings = (
        request.scalings if request and request.is_only_reader and is_in_order else (None, None)
    )
    factors, x = scaled.ungated(gate, *operands, scalings, needs_x)
    if any(scalings):
        scaled.hand_on(found[: 2 - is_packed], factors)
    return found, x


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

    options, is_whole = ctx.plan.options, all(it is not None for it in dys)
    is_fp8 = is_whole and ctx.plan.is_fp8
    is_own = is_fp8 or (is_whole and joined.is_faster(upstream[0], weights))
    dys = [*map(in_packets, dys)] if is_own else dys
    adapters, waiting_for_x = [], []
    for (scale, dropout, members), mask, a, low_rank, each_b in bundles:
        dlow_rank, gain = torch.empty_like(low_rank), scale / (1 - dropout)
        parts = by_member(low_rank, each_b), by_member(dlow_rank, each_b)
        for (index, place), b, part, dpart in zip(members, each_b, *parts, strict=True):
            if (dy := dys[index]) is None:
                dpart.zero_()
                continue
            dpart.addmm_(dy, b, beta=0, alpha=gain)
            if wanted[place + 1]:
                found[place + 1] = _product(dy.t(), part, parameters[place + 1])
            if wanted[place + 2]:
                found[place + 2] = scale * dy.sum(0, dtype=parameters[place + 2].dtype)
        adapters.append((dlow_rank, a, mask))
        if any(wanted[place] for _, place in members):
            waiting_for_x.append((dlow_rank, mask, members, each_b))
    places = slice(0, 2 * len(dys), 2)
    needs_dw = any(wanted[places])
    needs_x = waiting_for_x or needs_dw
    low_rank = joined.NO_LOW_RANK
    if is_own and adapters and adapters[0][2] is None and adapters[0][1].size(0) % PACKET == 0:
        dlow_rank, a, _ = adapters.pop(0)
        low_rank = dlow_rank, in_packets(a)
    is_ungated = is_own and needs_dx and type(lead) is GluSettings and not adapters and not dys[1:]
    dx: Any = None
    if is_fp8:
        is_ungated, scalings = False, (needs_dx and "rows", needs_dw and "rows")
        straight, transposed = scaled.of_gradients(options, upstream, scalings)
        dx = scaled.input_gradient(options, straight, weights, low_rank) if needs_dx else None
        del straight
    elif is_own and needs_dx and not is_ungated:
        dx = joined.input_gradient(options, dys, weights, low_rank)
    if needs_dx and not is_ungated:
        dx = _input_gradient(dx, dys, weights, adapters).view(*ctx.shape, -1)

    if type(lead) is NormSettings:
        x: Any = kept[5]
        if x is None and needs_x:
            x = norm.forward(lead, kept[0], kept[1], kept[2], None, False, ctx.plan.dtype)[0]
        if needs_dx:
            of_inputs = norm.backward(lead, kept[:5], dx, dsum, needed[:INPUTS], ctx.dtype)
    elif is_ungated:
        of_inputs[:2], x = _ungated(lead, dys[0], weights[0], kept[:2], low_rank, bool(needs_x))
    elif lead and is_fp8 and needs_dx and not waiting_for_x and not dx.size(-1) % FP8_BLOCK:
        of_inputs[:2], x = _ungated_in_fp8(ctx, kept, dx, needs_dw)
    elif type(lead) is GluSettings:
        # The kernel writes the product over the product's gradient.
        x = dx if needs_dx else glu.forward(lead, kept[0], kept[1])
        if needs_dx:
            of_inputs[:2] = glu.backward(lead, kept[0], kept[1], dx, x if needs_x else None)
    else:
        x, of_inputs[0] = kept[0], dx
    x = as_rows(x) if isinstance(x, Tensor) else x

    if is_own and (all(wanted[places]) or (is_fp8 and needs_dw)):
        is_wider = all(it.dtype is torch.float32 for it in parameters[places])
        dtype = torch.float32 if is_wider else ctx.plan.dtype
        if is_fp8:
            factor = scaled.cast(options, [x], (None, "blocks"))[1] if isinstance(x, Tensor) else x
            every = scaled.weight_gradients(options, transposed, factor, map(len, weights), dtype)
            found[places] = [
                it if own else None for it, own in zip(every, wanted[places], strict=True)
            ]
        else:
            found[places] = joined.weight_gradients(options, dys, x, dtype)
    for index, dy in enumerate(dys):
        if dy is not None and wanted[2 * index] and found[2 * index] is None:
            found[2 * index] = _product(dy.t(), x, parameters[2 * index])
        if dy is not None and wanted[2 * index + 1]:
            found[2 * index + 1] = dy.sum(0)
    for dlow_rank, mask, members, each_b in waiting_for_x:
        da = _product(dlow_rank.t(), x if mask is None else x * mask, parameters[members[0][1]])
        for (index, place), each in zip(members, by_member(da, each_b, 0), strict=True):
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
        for (scale, dropout, members), mask, a, _, each_b in bundles:
            dropped = x if mask is None else x * mask.view(x.shape) / (1 - dropout)
            each_a = by_member(a, each_b, 0)
            for (index, place), own, b in zip(members, each_a, each_b, strict=True):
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
