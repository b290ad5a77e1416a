"""Plain linear layers inside a larger autograd node."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, Final

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._C import _is_any_autocast_enabled
from torch._C._autograd import _top_saved_tensors_default_hooks
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from ..._core.autograd import wanted_now
from ..._core.routing import backward_route, route
from ..kernels import direct_apply
from ..plain import is_plain
from . import leading_norm
from .leading_norm import INPUTS, SAVED, Normed

_LINEAR_FORWARD: Final = nn.Linear.forward
_PLAIN_TENSORS: Final = (nn.Parameter, Tensor)


def can_share_a_node(x: Tensor) -> bool:
    """Whether linears may be recorded by us, with nothing else that expects to see them."""
    is_direct = torch.is_grad_enabled() and not torch.compiler.is_compiling()
    return is_direct and route(x) == "direct" and is_undisturbed(x)


def is_undisturbed(x: Tensor) -> bool:
    """The rest of `can_share_a_node`, for what a recorded kernel has just made."""
    # Checkpointing keeps nothing anyway, skips the last product of plain linears, and needs the
    # same tensors saved twice even if a hook has gone in between.
    if _top_saved_tensors_default_hooks(True) is not None:
        return False
    if _is_any_autocast_enabled() and torch.get_autocast_dtype(x.device.type) is not x.dtype:
        return False
    if torch._C._len_torch_function_stack() and not all(
        isinstance(mode, DeviceContext) for mode in _get_current_function_mode_stack()
    ):
        return False
    return x.numel() > 0 and F.linear is torch._C._nn.linear


def parameters_of(module: nn.Module, names: Sequence[str], dtype: torch.dtype) -> list[Any] | None:
    """The weight and bias of each of those children in turn, if all are plain linears."""
    found: list[Any] = []
    for name in names:
        child: Any = module._modules[name]
        if type(child) is not nn.Linear or not is_plain(child):
            return None
        held: dict[str, Any] = child._parameters
        weight: Any = held.get("weight")
        bias = held.get("bias", False)
        if type(weight) not in _PLAIN_TENSORS or weight.dtype is not dtype:
            return None
        if weight.layout is not torch.strided or weight.dim() != 2 or not weight.numel():
            return None
        if bias is not None and (type(bias) not in _PLAIN_TENSORS or bias.dtype is not dtype):
            return None
        found += weight, bias
    return found if nn.Linear.forward is _LINEAR_FORWARD else None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Not a view, which autograd would forbid the caller to write to."""
    y = F.linear(x, weight, bias)
    return y.detach() if y._is_view() else y


def as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.size(-1))


def input_gradient(dys: Sequence[Tensor | None], weights: Sequence[Tensor], in_place: bool) -> Any:
    """The sum over linears of one input. Each product adds itself, which saves a pass."""
    dx = None
    for dy, weight in zip(dys, weights, strict=True):
        if dy is not None and dx is None:
            dx = dy.mm(weight)
        elif dy is not None and dx is not None:
            dx = dx.addmm_(dy, weight) if in_place else dx.addmm(dy, weight)
    return dx


def parameter_gradients(
    dys: Sequence[Tensor | None], x: Any, needed: Sequence[bool]
) -> list[Tensor | None]:
    """Of each weight and bias in turn."""
    found: list[Tensor | None] = []
    for index, dy in enumerate(dys):
        found.append(dy.t().mm(x) if dy is not None and needed[2 * index] else None)
        found.append(dy.sum(0) if dy is not None and needed[2 * index + 1] else None)
    return found


def without_autocast(backward: Callable[..., Any]) -> Callable[..., Any]:
    """The forward ran in one dtype, whatever is set where `backward()` is called."""

    @wraps(backward)
    def wrapper(*arguments: Any) -> Any:
        if not _is_any_autocast_enabled():
            return backward(*arguments)
        with torch._C._DisableAutocast():
            return backward(*arguments)

    return wrapper


class RowfuseProjections(torch.autograd.Function):
    """Several linears of one input. A leading norm's result and sum follow their results."""

    @staticmethod
    def forward(ctx: Any, normed: Normed | None, *tensors: Any) -> tuple[Tensor, ...]:
        weights, biases = tensors[INPUTS::2], tensors[INPUTS + 1 :: 2]
        x, kept = leading_norm.begin(ctx, normed, tensors[0])
        outputs = [linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]
        if normed is not None:
            ctx.save_for_backward(*kept, *weights)
            return *outputs, *normed.outputs[:2]
        leading, needed = leading_norm.split(ctx.needs_input_grad)
        ctx.save_for_backward(x if any(needed[::2]) else None, *kept[1:], *weights)
        if not any(leading):
            frozen = (not (a or b) for a, b in zip(needed[::2], needed[1::2], strict=True))
            ctx.mark_non_differentiable(*(y for y, no in zip(outputs, frozen, strict=True) if no))
        return tuple(outputs)

    @staticmethod
    @without_autocast
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, (leading, needed) = ctx.saved_tensors, leading_norm.split(wanted_now(ctx))
        weights = saved[SAVED:]
        dnormed, dsum = upstream[len(weights) :] or (None, None)
        dys = [None if each is None else as_rows(each) for each in upstream[: len(weights)]]
        given = [each for each in dys if each is not None]
        if given and any(leading):
            dx = input_gradient(dys, weights, backward_route(*given) == "direct")
            dnormed = leading_norm.total_of(dnormed, dx.view(ctx.shape))
        x = as_rows(leading_norm.restore(ctx, saved)) if any(needed[::2]) else None
        of_linears = parameter_gradients(dys, x, needed)
        return None, *leading_norm.gradients(ctx, saved, leading, dnormed, dsum), *of_linears


project: Final = direct_apply(RowfuseProjections)
