"""A call of a model's rotary function as `rope`, which absorbs the norms of the heads."""

from functools import cache
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any, Final

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled

from .._core.routing import DTYPES
from .._core.sharding import has_kernels
from .._ops import rope
from .._ops.rope import RopeSettings
from .chains import Normed
from .lazy import LAZY, Lazy, Several, View, force, is_private
from .norms import forward as norms
from .observing import Global, globals_hold, globals_of, in_fresh_thread, is_constant
from .rotary_probe import PAIR, TENSOR, Call, Rotation, prove
from .sites import Unproven

if TYPE_CHECKING:
    from .scope import Scope

# A function is worth a probe if its name, or that of one of its parameters, has one of these.
_HINTS: Final = "rotary", "rope", "cos"
_EPS: Final = torch.finfo(torch.float32).eps
# A nested function is made anew at each call, so its code is the key. The value keeps that alive.
_PROOFS: Final[dict[tuple[int, Call], tuple[Rotation | str, list[Global], object, CodeType]]] = {}


def may_be_a_rotation(function: object) -> bool:
    return type(function) is FunctionType and _is_hinted(function.__code__)


@cache
def _is_hinted(code: CodeType) -> bool:
    words = code.co_name, *code.co_varnames[: code.co_argcount]
    return any(hint in word.lower() for word in words for hint in _HINTS)


def proof(function: Any, call: Call) -> Rotation | str:
    """A string is why it is none of our rotations."""
    code, defaults = function.__code__, (function.__defaults__, function.__kwdefaults__)
    found, read, known_defaults, _ = _PROOFS.get((id(code), call), ("", [], None, None))
    if defaults != known_defaults or not globals_hold(read):
        try:
            read = globals_of(function)
            found = in_fresh_thread(prove, function, call)
        except Unproven as reason:
            found = f"`{code.co_name}` is left alone: {reason}"
        _PROOFS[id(code), call] = found, read, defaults, code
    return found


def rotate(scope: "Scope", function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`NotImplemented` if the function must run itself."""
    tensors, places = [], list[object]()
    for each in (*args, *kwargs.values()):
        if type(each) in LAZY or isinstance(each, Tensor):
            tensors.append(each)
            places.append(TENSOR)
        elif type(each) is tuple and [isinstance(it, Tensor) for it in each] == [True, True]:
            tensors += each
            places.append(PAIR)
        elif is_constant(each):
            places.append(each)
        else:
            return NotImplemented
    if len(tensors) not in (3, 4):
        return NotImplemented
    *heads, cos, sin = tensors
    cos, sin = force(cos), force(sin)
    unnormed = _before_their_norms(heads)
    heads = [raw for raw, _ in unnormed] if unnormed else [force(each) for each in heads]
    if heads[0].dim() not in (3, 4) or cos.dim() not in (2, 3, 4):
        return NotImplemented
    ranks = heads[0].dim(), cos.dim(), cos.dim() < 4 or cos.size(2) == 1
    rotation = proof(function, Call(tuple(places), tuple(kwargs), *ranks))
    if isinstance(rotation, str):
        scope.site.note("rope", rotation)
        return NotImplemented
    results = _by_kernel(scope, rotation, heads, cos, sin, [normed for _, normed in unnormed])
    if results is None and unnormed:
        results = _by_kernel(scope, rotation, [force(it) for it in tensors[:-2]], cos, sin, [])
    scope.site.note("rope", "" if results else "its tensors are not like those of the probes")
    return NotImplemented if not results else Several(*results) if results[1:] else results[0]


def _before_their_norms(heads: list[Any]) -> list[tuple[Tensor, Normed]]:
    """Each as it would be with no norm, and that norm. It is empty unless all have one."""
    chains = []
    for each in heads:
        views = []
        while type(each) is View and each.is_only_for(1) and each.operands[1] == "transpose":
            views.append(each)
            each = each.operands[0]
        if not is_private(each, Normed):
            return []
        chains.append((each, views))
    found = []
    for normed, views in chains:
        raw = force(normed.operands[0])
        for view in reversed(views):
            dims = view.operands[2]
            if -1 in dims or raw.ndim - 1 in dims:
                return []
            raw = raw.transpose(*dims)
        normed.views = views
        found.append((raw, normed))
    return found


def _by_kernel(
    scope: "Scope", rotation: Rotation, given: list[Tensor], cos: Any, sin: Any, normed: list[Any]
) -> list[Any] | None:
    site, dtype, weights = scope.site, given[0].dtype, list[Any]()
    # The dtype in which the model's function would get the heads.
    seen_dtype, settings = dtype, (_EPS, 0.0, False)
    for each, raw in zip(normed, given, strict=False):
        found = norms.operands(each.operands[1], raw, dtype)
        if isinstance(found, str) or not _joins(found, raw, rotation):
            return None
        if weights and (
            found.settings[2:5] != settings or found.weight.dtype is not weights[0].dtype
        ):  # type: ignore[union-attr]
            return None
        seen_dtype, settings = found.result_dtype(dtype), found.settings[2:5]
        weights.append(found.weight)
    result_dtype = rotation.dtypes.get((seen_dtype, cos.dtype))
    if result_dtype not in DTYPES or sin.dtype is not cos.dtype or sin.shape != cos.shape:
        return None
    if cos.requires_grad or sin.requires_grad or given[-1].dim() != given[0].dim():
        return None
    # Under autocast, the products that follow would round the results to the heads' dtype again.
    is_narrow = result_dtype is dtype or _is_autocasts(given[0])
    heads = [rotation.regrouped(rotation.standard_heads(each)) for each in given]
    cos, sin = rotation.standard_table(cos, False), rotation.standard_table(sin, True)
    if (normed and not is_narrow) or not _are_covered(heads[0], heads[-1], cos, rotation):
        return None
    if not has_kernels(*heads, *weights, constants=(cos, sin)):
        return None
    if not is_narrow:
        heads = [each.to(result_dtype) for each in heads]
    if cos.dtype is not heads[0].dtype:
        cos, sin = cos.float(), sin.float()
    for index, each in enumerate(normed):
        if not each.owns_input and norms.operands(each.operands[1], heads[index], dtype)[4]:
            heads[index] = norms.kept(heads[index], weights[index])

    q, k, q_weight, k_weight = *(*heads, None)[:2], *(*weights, None, None)[:2]
    options = *settings, site.batch_invariant, site.sm_margin
    rope_settings = RopeSettings(q.size(1), rotation.pairs == "neighbours", *options)
    results = rope.apply(rope_settings, q, k, cos, sin, q_weight, k_weight)
    for each in normed:
        each.ran()
        for view in each.views:
            view.is_absorbed = True
    return [
        _as_the_function_gives(rotation.own_heads(result), like, result_dtype, rotation)
        for result, like in zip(results, given, strict=False)
    ]


def _joins(found: norms.Operands, heads: Tensor, rotation: Rotation) -> bool:
    weight, bias, settings, *_ = found
    is_rms = weight is not None and bias is None and not settings.centred
    is_taken = is_rms and weight.dtype in (heads.dtype, torch.float32)  # type: ignore[union-attr]
    return is_taken and found.fits(heads) and rotation.pairs != "regrouped"


def _is_autocasts(heads: Tensor) -> bool:
    device = heads.device.type
    is_on = _is_any_autocast_enabled() and torch.is_autocast_enabled(device)
    return is_on and torch.get_autocast_dtype(device) is heads.dtype


def _are_covered(q: Tensor, k: Tensor, table: Tensor, rotation: Rotation) -> bool:
    if table.dim() != 3 or k.dtype is not q.dtype or not q.numel() or not k.numel():
        return False
    (batches, _, tokens, size), (table_batches, table_tokens, width) = q.shape, table.shape
    return (
        (k.size(0), k.size(2), k.size(3)) == (batches, tokens, size)
        and (table_batches == 1 or table_batches == batches)
        and table_tokens == tokens
        and width % 2 == 0
        and (width == size or (rotation.may_be_partial and 0 < width < size))
    )


def _as_the_function_gives(result: Tensor, like: Tensor, dtype: torch.dtype, how: Rotation) -> Any:
    """The kernel's results lie in memory by token, and a `view` may count on another order."""
    if how.is_contiguous:
        lies_alike = result.is_contiguous()
    else:
        lies_alike = like.stride() == result.stride() or _order(like) == _order(result)
    if lies_alike and result.dtype is dtype:
        return result
    return Restyled(result, dtype, None if how.is_contiguous else _order(like))


def _order(tensor: Tensor) -> list[int]:
    """Its dimensions, from the widest stride to the narrowest."""
    return sorted(range(tensor.dim()), key=lambda dim: -tensor.stride(dim))


class Restyled(Lazy):
    """A result in another dtype or order. Nobody has seen that result, so this need never hurry."""

    def __init__(self, *operands: Any) -> None:
        self.operands, self.claims = operands, {}

    def compute(self) -> Any:
        result, dtype, order = self.operands
        order = order or list(range(result.dim()))
        with torch.set_grad_enabled(result.requires_grad):
            dense = result.permute(order).to(dtype, memory_format=torch.contiguous_format)
            return dense.contiguous().permute([order.index(dim) for dim in range(len(order))])

    def like(self, with_dtype: bool) -> Any:
        return self.get() if with_dtype else self.operands[0]


def as_they_lie(arguments: Any) -> list[Any]:
    """For a function that takes heads in any order, and in either dtype."""
    return [each.operands[0] if is_private(each, Restyled) else each for each in arguments]
