"""What attention calls in place of its rotary helper, and of the norms that come just before."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..._core.routing import route
from ..._core.sharding import has_kernels
from ..._ops.norm import F32_EPS, NormSettings
from ..._ops.rope import rope
from ..norms.operands import operands
from .rotary_probe import Rotation, widened

# The weights of q and k, and the settings that their norms share.
_Norms = tuple[Tensor | None, Tensor | None, NormSettings]


class DeferredNorm:
    """`norm(x)`, for code that was shown only to transpose it and give it to the rotary helper."""

    def __init__(self, norm: nn.Module, x: Tensor, swaps: tuple[tuple[int, int], ...] = ()) -> None:
        self.norm, self.x, self.swaps = norm, x, swaps

    def transpose(self, one: int, other: int) -> "DeferredNorm":
        return DeferredNorm(self.norm, self.x, (*self.swaps, (one, other)))

    def arranged(self, tensor: Tensor) -> Tensor:
        for one, other in self.swaps:
            tensor = tensor.transpose(one, other)
        return tensor


def _computed(value: Any) -> Any:
    return value.arranged(value.norm(value.x)) if isinstance(value, DeferredNorm) else value


def make_helper(
    own: Callable[..., Any], rotation: Rotation, is_viewed: bool, options: dict[str, Any]
) -> Callable[..., Any]:
    """`own`, by the kernel wherever the call is like those of the probes."""
    interleaved, tables, may_be_partial, gives_contiguous, pairs = rotation
    dtypes = dict(pairs)
    invariant, margin = options["batch_invariant"], options["sm_margin"]
    no_norms = None, None, (False, 1, F32_EPS, 0.0, False, invariant, margin)

    def result_dtype(q: Any, k: Any, cos: Any, sin: Any) -> Any:
        """None if the call is not covered."""
        for each in (q, k, cos, sin):
            if not isinstance(each, Tensor):
                return None
        if cos.requires_grad or sin.requires_grad:
            return None
        ours, theirs, table = q.shape, k.shape, cos.shape
        if len(ours) != 4 or len(theirs) != 4 or len(table) != 3 or sin.shape != table:
            return None
        batches, _, tokens, size = ours
        width = 2 * table[2] if tables == "twice" else table[2]
        if (
            (theirs[0], theirs[2], theirs[3]) != (batches, tokens, size)
            or (table[0] != 1 and table[0] != batches)
            or table[1] != tokens
            or width % 2
            or not (width == size or (may_be_partial and 0 < width < size))
            or k.dtype is not q.dtype
            or sin.dtype is not cos.dtype
        ):
            return None
        return dtypes.get((q.dtype, cos.dtype))

    def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, norms: _Norms) -> Any:
        """None if the tensors are not for the kernels."""
        if tables != "whole":
            cos, sin = widened(cos, tables), widened(sin, tables)
        results = _by_kernel(q, k, cos, sin, interleaved, norms)
        if results is None or not is_viewed:
            return results
        # Ours lie in memory by token, which a `view` that expects them by head would refuse.
        return tuple(
            result.contiguous() if gives_contiguous or given.stride(1) > given.stride(2) else result
            for given, result in zip((q, k), results, strict=True)
        )

    def helper(*args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 4:
            return own(*args, **kwargs)
        q, k, cos, sin = args
        if isinstance(q, DeferredNorm) and isinstance(k, DeferredNorm):
            raw_q, raw_k = q.arranged(q.x), k.arranged(k.x)
            is_covered = result_dtype(raw_q, raw_k, cos, sin) is raw_q.dtype
            norms = _fusable_norms(q.norm, k.norm, raw_q) if is_covered else None
            if norms and (results := rotate(raw_q, raw_k, cos, sin, norms)):
                return results
        q, k = _computed(q), _computed(k)
        dtype = result_dtype(q, k, cos, sin)
        if dtype is None:
            return own(q, k, cos, sin)
        heads = (q, k) if dtype is q.dtype else (q.to(dtype), k.to(dtype))
        return rotate(*heads, cos, sin, no_norms) or own(q, k, cos, sin)

    return helper


def _fusable_norms(q_norm: nn.Module, k_norm: nn.Module, q: Tensor) -> _Norms | None:
    """None unless the kernel of `rope` can do the work of both."""
    of_q, of_k = operands(q_norm, q.dtype), operands(k_norm, q.dtype)
    if of_q is None or of_k is None or of_q[2] != of_k[2]:
        return None
    for weight, bias, (centred, *_) in (of_q, of_k):
        if centred or bias is not None or weight.size(0) != q.size(3):
            return None
    return (of_q[0], of_k[0], of_q[2]) if of_q[0].dtype is of_k[0].dtype else None


def _by_kernel(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, norms: _Norms
) -> tuple[Tensor, Tensor] | None:
    q_weight, k_weight, fields = norms
    if not has_kernels(q, k, constants=(cos, sin)):
        return None
    if q_weight is not None and route(q, q_weight, k_weight) == "torch":
        return None
    _, _, eps, weight_offset, is_llama, batch_invariant, sm_margin = fields
    return rope(
        q,
        k,
        cos,
        sin,
        interleaved=interleaved,
        q_weight=q_weight,
        k_weight=k_weight,
        eps=eps,
        rounding="llama" if is_llama else "single",
        weight_offset=weight_offset,
        batch_invariant=batch_invariant,
        sm_margin=sm_margin,
    )
