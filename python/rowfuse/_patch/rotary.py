"""A call of a model's rotary function as `rope`, which absorbs the norms of the heads."""

from functools import cache, partial
from types import CodeType
from typing import Any, Final

import torch
from torch import Tensor

from .._core.observing import globals_hold, globals_of, in_fresh_thread
from .._core.routing import DTYPES
from .._core.sharding import has_kernels
from .._core.sites import Unproven
from .._integrations import transformers
from .._native import are_of_one_node, rotary_arguments, rotate_rows, up_to_its_norm
from .._ops import linears, rope
from .._ops.rope import RopeSettings
from .lazy import Lazy, Several, force, split
from .norms import forward as norms
from .rotary_probe import Call, Rotation, prove

# A nested function is made anew at each call, so its code is the key. The value keeps that alive.
_PROOFS: Final[dict[tuple[int, Any], tuple[Any, ...]]] = {}


@cache
def is_hinted(code: CodeType) -> bool:
    """Whether a function is worth a probe."""
    words = code.co_name, *code.co_varnames[: code.co_argcount]
    return any(hint in word.lower() for word in words for hint in ("rotary", "rope", "cos"))


def proof(function: Any, *call: Any) -> Rotation | str:
    """`call` has the fields of a `Call`. A string is why it is none of our rotations."""
    code, defaults = function.__code__, (function.__defaults__, function.__kwdefaults__)
    found: Rotation | str
    found, read, known_defaults, _ = _PROOFS.get((id(code), call), ("", [], None, None))
    if defaults != known_defaults or not globals_hold(read):
        try:
            read = globals_of(function)
            found = in_fresh_thread(prove, function, Call(*call))
        except Unproven as reason:
            found = f"`{code.co_name}` is left alone: {reason}"
        _PROOFS[id(code), call] = found, read, defaults, code
    return found


def rotate(scope: Any, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`NotImplemented` if the function must run itself."""
    if (found := rotary_arguments(args, kwargs)) is None:
        return NotImplemented
    (*given, cos, sin), of_ranks = found[0], partial(proof, function, found[1], tuple(kwargs))
    are_together, cos, sin = are_of_one_node(given), force(cos), force(sin)
    if are_together and given[1:] and (both := rotate_rows(scope, of_ranks, (*given, cos, sin))):
        scope.site.note("rope")
        return Several(*both)
    if not scope.run.has_met_a_hook:
        split(scope.pending)
    chains = [*map(up_to_its_norm, given)]
    heads = [*map(_without_its_norm, chains)] if all(chains) else [*map(force, given)]
    ranks = heads[0].ndim, cos.ndim, cos.ndim != 4 or cos.shape[2] == 1
    if isinstance(rotation := of_ranks(*ranks), str):
        scope.site.note("rope", rotation)
        return NotImplemented
    # Results of one node can share the next. Else a hook on an unused one would be given None.
    apply = rope.apart if scope.run.has_met_a_hook else rope.apply
    how = scope.site, rotation, cos, sin, rope.together if are_together else apply
    results = all(chains) and _by_kernel(*how, heads, chains)
    results = results or _by_kernel(*how, [*map(force, given)], [])
    scope.site.note("rope", "" if results else "its tensors are not like those of the probes")
    return NotImplemented if not results else Several(*results) if results[1:] else results[0]


def _without_its_norm(chain: list[Any]) -> Any:
    heads = force(chain[0].operands[0])
    for view in chain[1:]:
        heads = heads.transpose(*view.operands[2])
    return heads


def _by_kernel(
    site: Any, rotation: Rotation, cos: Any, sin: Any, apply: Any, given: Any, chains: Any
) -> list[Any] | None:
    if 0 in given[0].stride() + given[-1].stride():
        return None  # the tables would have a say in how the results of expanded heads lie
    dtype, weights, norm = given[0].dtype, list[Any](), (0.0, 0.0, False)
    # The dtype in which the model's function would get the heads.
    seen_dtype, heads = dtype, [*map(rotation.standard_heads, given)]
    for index, (normed, *views) in enumerate(chains):
        found = norms.operands(normed.operands[1], heads[index], dtype)
        if isinstance(found, str) or rotation.pairs == "regrouped" or (views and given[0].ndim < 4):
            return None
        weight, bias, settings, _, copies_input = found
        if weight is None or bias is not None or settings.centred or settings.row_dims != 1:
            return None
        own = settings[2:5], weight.dtype, found.result_dtype(dtype)
        is_alike = not weights or own == (norm, weights[0].dtype, seen_dtype)
        if not is_alike or weight.dtype not in (dtype, torch.float32):
            return None
        if copies_input and not normed.owns_input:
            heads[index] = norms.kept(heads[index], weight)
        (norm, _, seen_dtype), weights = own, [*weights, weight]
    result_dtype = rotation.dtypes.get((seen_dtype, cos.dtype))
    if result_dtype not in DTYPES or (sin.dtype, sin.shape) != (cos.dtype, cos.shape):
        return None
    cos, sin = rotation.standard_table(cos, False), rotation.standard_table(sin, True)
    # Under autocast, the products that follow would round the results to the heads' dtype again.
    is_narrow = result_dtype is dtype or linears.product_dtype(cos.float()) is dtype
    is_whole = rotation.may_be_partial or cos.shape[-1:] == heads[0].shape[-1:]
    if not is_whole or not rope.is_one_launch(heads[0], heads[-1], cos, sin):
        return None
    if (weights and not is_narrow) or not has_kernels(*heads, *weights, constants=(cos, sin)):
        return None
    if not is_narrow:
        heads = [each.to(result_dtype) for each in heads]
    if cos.dtype is not heads[0].dtype:
        cos, sin = cos.float(), sin.float()

    options = rotation.pairs == "neighbours", *norm, site.batch_invariant, site.sm_margin
    inputs = *(*heads, None)[:2], cos, sin, *(*weights, None, None)[:2]
    results = apply(RopeSettings(heads[0].shape[1], *options), *inputs)
    for index, (normed, *views) in enumerate(chains):
        if not norms.keeps_layout(normed.operands[1]):
            # Its result would have been contiguous before the transposes.
            turn = partial(torch.transpose, dim0=1, dim1=1 + len(views) % 2)
            given[index] = turn(torch.empty(turn(given[index]).shape, device="meta"))
        normed.ran()
        for view in views:
            view.is_absorbed = True
    return [
        _as_the_function_gives(rotation.own_heads(results[index]), like, result_dtype, rotation)
        for index, like in enumerate(given)
    ]


def _as_the_function_gives(result: Tensor, like: Tensor, dtype: Any, how: Rotation) -> Any:
    """The kernel's results lie in memory by token, and a `view` may count on another order."""
    if result.dtype is dtype and not how.is_contiguous and like.stride() == result.stride():
        return result
    order = list(range(like.ndim))
    order.sort(key=lambda dim: 0 if how.is_contiguous else -like.stride()[dim])
    lies_alike = result.dtype is dtype and result.permute(order).is_contiguous()
    return result if lies_alike else Restyled(result, dtype, order)


class Restyled(Lazy):
    """A result in another dtype or order. Nobody has seen that result, so this need never hurry."""

    def __init__(self, *operands: Any) -> None:
        self.operands = operands

    def compute(self) -> Any:
        result, dtype, order = self.operands
        with torch.set_grad_enabled(result.requires_grad):
            dense = result.permute(order).to(dtype, memory_format=torch.contiguous_format)
            return dense.contiguous().permute([order.index(dim) for dim in range(len(order))])

    def like(self, with_dtype: bool) -> Any:
        return self.get() if with_dtype else self.operands[0]


def as_they_lie(scope: Any, arguments: Any) -> Any:
    """For attention, which takes heads in any order, and in either dtype.

    Its result lies as they do. In another order the model would not copy that result, and a write
    by the user's code would reach the one that the backward reads.
    """
    spared = [it for it in arguments if type(it) is Restyled and it.is_only_for(1)]
    is_alike = all(it.operands[0].permute(it.operands[2]).is_contiguous() for it in spared)
    if not is_alike and not transformers.is_all_stock(scope.module, scope.run.obstacle):
        return arguments
    return [it.operands[0] if type(it) is Restyled and it in spared else it for it in arguments]
