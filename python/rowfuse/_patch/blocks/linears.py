"""Plain linear layers inside a larger autograd node."""

import threading
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, Final, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._C import _is_any_autocast_enabled
from torch._C._autograd import _top_saved_tensors_default_hooks
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from ..._norm_call import run
from ..._routing import backward_route, direct_apply, route
from ..._settings import NormFields
from ..norms.operands import Operands
from ..plain import is_plain

_LINEAR_FORWARD: Final = nn.Linear.forward
_PLAIN_TENSORS: Final = (nn.Parameter, Tensor)

# The input, None and None; or else the input, weight and bias of the norm that made it.
Kept = Sequence[Any]


class Origin(NamedTuple):
    """How a norm made `y`, which a backward can then make again."""

    y: Tensor
    version: int
    x: Tensor
    operands: Operands


class _Offer(threading.local):
    """A layer sets this while it calls the child that follows a norm."""

    origin: Origin | None = None


OFFER: Final = _Offer()


def can_share_a_node(x: Tensor) -> bool:
    """Whether linears may be recorded by us, with nothing else that expects to see them."""
    if not torch.is_grad_enabled() or torch.compiler.is_compiling() or route(x) != "direct":
        return False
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


def keep(ctx: Any, x: Tensor) -> Kept:
    """What to save so that `restore` can give `x`."""
    origin = OFFER.origin
    if origin is None or origin.y is not x or origin.version != x._version:
        ctx.norm = None
        return x, None, None
    weight, bias, ctx.norm = origin.operands
    return origin.x, weight, bias


def restore(norm: NormFields | None, kept: Kept) -> Any:
    x, weight, bias = kept
    if norm is None:
        return x
    centred, _, eps, offset, is_llama, invariant, margin = norm
    given = centred, x, weight.shape, weight, bias, eps, None, offset
    return run(*given, "llama" if is_llama else "single", False, invariant, margin)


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
    """Several linears of one input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        weights, biases = parameters[::2], parameters[1::2]
        kept = keep(ctx, x) if any(ctx.needs_input_grad[1::2]) else (None, None, None)
        ctx.save_for_backward(*kept, *weights)
        ctx.set_materialize_grads(False)
        ctx.shape = x.shape
        outputs = [linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]
        needed = ctx.needs_input_grad
        if not needed[0]:
            frozen = (not (a or b) for a, b in zip(needed[1::2], needed[2::2], strict=True))
            ctx.mark_non_differentiable(*(y for y, no in zip(outputs, frozen, strict=True) if no))
        return tuple(outputs)

    @staticmethod
    @without_autocast
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad
        given = [each for each in upstream if each is not None]
        dys = [None if each is None else as_rows(each) for each in upstream]
        dx = None
        if needed[0] and given:
            dx = input_gradient(dys, saved[3:], backward_route(*given) == "direct").view(ctx.shape)
        x = None if saved[0] is None else as_rows(restore(ctx.norm, saved[:3]))
        return dx, *parameter_gradients(dys, x, needed[1:])


project: Final = direct_apply(RowfuseProjections)
