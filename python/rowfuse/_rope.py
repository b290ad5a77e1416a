"""`rope`: the rotary embedding of queries and keys, with the norm that may come before it."""

from collections.abc import Sequence
from typing import Any, Final, overload

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import _fallback, _native
from ._fusion import Fusion, Tensors
from ._launch import Launcher, launcher
from ._routing import SIMULATE, needs_gradient, route
from ._settings import RopeSettings, Rounding, checked_norm_numbers, is_usual_eps
from ._sharded import rows as sharded
from ._sharded.layout import share_a_mesh
from ._tensors import accumulator, check_is_float, companion, converted, like_if


@overload
def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = ...,
    q_weight: Tensor | None = ...,
    k_weight: Tensor | None = ...,
    eps: float | None = ...,
    rounding: Rounding = ...,
    weight_offset: float = ...,
    batch_invariant: bool = ...,
    sm_margin: int = ...,
) -> tuple[Tensor, Tensor]: ...
@overload
def rope(
    q: Tensor,
    k: None,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = ...,
    q_weight: Tensor | None = ...,
    k_weight: None = ...,
    eps: float | None = ...,
    rounding: Rounding = ...,
    weight_offset: float = ...,
    batch_invariant: bool = ...,
    sm_margin: int = ...,
) -> tuple[Tensor, None]: ...
def rope(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float | None = None,
    rounding: Rounding = "single",
    weight_offset: float = 0.0,
    batch_invariant: bool = False,
    sm_margin: int = 0,
) -> tuple[Tensor, Tensor | None]:
    """`q` and `k`, with each pair (a, b) of columns turned to `(a cos - b sin, b cos + a sin)`.

    Each result has its input's shape and dtype, and lies in memory as `[B, S, heads, D]`.

    Args:
        q: `[B, heads, S, D]`, with any strides. So is `k`, which may have other heads or be None.
        cos: `[B or 1, S, R]`, as is `sin`: one entry for each of the first R columns. The other
            columns pass through.
        interleaved: Pairs are neighbours, not columns i and i + R/2.
        q_weight: With it, each head of `q` goes through `rms_norm` first, with `eps`, `rounding`
            and `weight_offset`. `k_weight` does the same for `k`.
    """
    check_is_float("q", q)
    numbers = checked_norm_numbers(q.dtype, eps, weight_offset, rounding, sm_margin)
    shared = bool(interleaved), *numbers, bool(batch_invariant), sm_margin
    if q.dim() == 4 and (done := shortcut((q, k, cos, sin, q_weight, k_weight), shared)):
        return done
    cos, sin = _checked_tables(cos, sin)
    q_weight = _checked_heads("q", q, q_weight, cos.shape)
    if k is not None:
        k_weight = _checked_heads("k", k, k_weight, cos.shape)
    elif k_weight is not None:
        raise ValueError("`k_weight` is given, but `k` is None")
    if k is None or _share_a_launch(q, k, q_weight, k_weight):
        return _rotate(q, k, cos, sin, q_weight, k_weight, RopeSettings(q.size(1), *shared))
    return (
        _rotate(q, None, cos, sin, q_weight, None, RopeSettings(q.size(1), *shared))[0],
        _rotate(k, None, cos, sin, k_weight, None, RopeSettings(k.size(1), *shared))[0],
    )


def shortcut(inputs: tuple[Any, ...], shared: tuple[Any, ...]) -> tuple[Tensor, Tensor] | None:
    """The results of a plain call, or None. `shared` is the settings that follow the heads."""
    q = inputs[0]
    if is_dynamo_compiling() or type(q) is not Tensor or not (q.is_cuda or SIMULATE):
        return None
    settings = RopeSettings(q.size(1), *shared)
    # While `torch.jit` traces, a size is a tensor.
    if type(settings.heads) is not int or not is_usual_eps(settings.eps):
        return None
    if not (found := _native.rope_shortcut(launcher("Rope", settings), inputs)):
        return None
    outputs, is_recorded = found
    results: tuple[Tensor, Tensor] = (
        _ROPE.record(settings, inputs, outputs) if is_recorded else outputs[:2]
    )
    return results


def _checked_tables(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    check_is_float("cos", cos)
    check_is_float("sin", sin)
    shape = cos.shape
    if len(shape) not in (2, 3) or shape[-1] % 2:
        raise ValueError(f"`cos` has shape {list(shape)}, but must be [B or 1, S, R] with R even")
    if sin.shape != shape:
        raise ValueError(f"`sin` has shape {list(sin.shape)}, but `cos` has {list(shape)}")
    return (cos, sin) if len(shape) == 3 else (cos[None], sin[None])


def _checked_heads(
    name: str, heads: Tensor, weight: Tensor | None, table: Sequence[int]
) -> Tensor | None:
    """Their weight, in a type that the kernels take."""
    check_is_float(name, heads)
    shape = heads.shape
    if len(shape) != 4:
        raise ValueError(f"`{name}` has shape {list(shape)}, but must be [B, heads, S, D]")
    if (table[0] != 1 and table[0] != shape[0]) or table[1] != shape[2] or table[2] > shape[3]:
        raise ValueError(
            f"`cos` has shape {list(table)}, but `{name}` of shape {list(shape)} needs "
            f"[{shape[0]} or 1, {shape[2]}, at most {shape[3]}]"
        )
    return None if weight is None else companion(f"{name}_weight", weight, shape[3:], heads.dtype)


def _share_a_launch(q: Tensor, k: Tensor, q_weight: Tensor | None, k_weight: Tensor | None) -> bool:
    if q.dtype is not k.dtype or (q_weight is None) != (k_weight is None):
        return False
    ours, theirs = q.shape, k.shape
    return ours[0] == theirs[0] and ours[3] == theirs[3] and theirs[1] != 0


def _rotate(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    settings: RopeSettings,
) -> tuple[Tensor, Tensor | None]:
    if cos.dtype is not q.dtype or sin.dtype is not q.dtype:
        wide = accumulator(q.dtype)
        cos, sin = converted("cos", cos, wide), converted("sin", sin, wide)
    if q_weight is not None and k_weight is not None and q_weight.dtype is not k_weight.dtype:
        q_weight = converted("q_weight", q_weight, accumulator(q.dtype))
        k_weight = converted("k_weight", k_weight, q_weight.dtype)
    inputs = q, k, cos, sin, q_weight, k_weight
    is_taken = settings.heads != 0 and 0 not in cos.shape and is_usual_eps(settings.eps)
    chosen = route(*inputs) if is_taken and not needs_gradient(cos, sin) else "torch"
    if chosen == "torch":
        if share_a_mesh(q, k, q_weight, k_weight, constants=[cos, sin]):
            return sharded.rope(_rotate, *inputs, settings)
        return _in_torch(*inputs, settings)
    outputs = _ROPE.run(chosen, settings, *inputs)
    return outputs[0], outputs[1]


def _in_torch(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    settings: RopeSettings,
) -> tuple[Tensor, Tensor | None]:
    q_out = _fallback.rotate(q, cos, sin, q_weight, settings)
    return q_out, None if k is None else _fallback.rotate(k, cos, sin, k_weight, settings)


def _new_heads(like: Tensor) -> Tensor:
    """Not a view, which autograd would forbid the caller to write to."""
    _, heads, tokens, size = shape = like.shape
    return like.new_empty_strided(shape, (tokens * heads * size, size, heads * size, 1))


def _by_token(heads: Tensor | None) -> Tensor | None:
    return None if heads is None else heads.transpose(1, 2)


def _forward(
    launcher: Launcher,
    settings: RopeSettings,
    with_statistics: bool,
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
) -> Tensors:
    q_out, k_out, rstd = _new_heads(q), None if k is None else _new_heads(k), None
    if with_statistics and q_weight is not None:
        batch, heads, tokens, _ = q.shape
        heads += 0 if k is None else k.size(1)
        rstd = q.new_empty((batch, tokens, heads), dtype=torch.float32)
    launcher("Rope", settings)(
        1,
        q=_by_token(q),
        q_out=_by_token(q_out),
        k=_by_token(k),
        k_out=_by_token(k_out),
        cos=cos,
        sin=sin,
        q_weight=q_weight,
        k_weight=k_weight,
        rstd=rstd,
    )
    return q_out, k_out, rstd


def _kept(*inputs: Tensor | None) -> Tensors:
    """Only the norm's backward reads q and k."""
    return (None, None, *inputs[2:]) if inputs[4] is None else inputs


def _backward(
    launcher: Launcher,
    settings: RopeSettings,
    needed: Sequence[bool],
    q: Tensor | None,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    rstd: Tensor | None,
    dq_out: Tensor,
    dk_out: Tensor | None,
) -> Tensors:
    dq, dk = _new_heads(dq_out), None if dk_out is None else _new_heads(dk_out)
    weights_needed = needed[4] or needed[5]
    dq_weight, dk_weight = like_if(weights_needed, q_weight), like_if(weights_needed, k_weight)
    launcher("RopeBackward", settings)(
        1,
        dq_out=_by_token(dq_out),
        dq=_by_token(dq),
        dk_out=_by_token(dk_out),
        dk=_by_token(dk),
        cos=cos,
        sin=sin,
        q=_by_token(q),
        k=_by_token(k),
        rstd=rstd,
        q_weight=q_weight,
        k_weight=k_weight,
        dq_weight=dq_weight,
        dk_weight=dk_weight,
    )
    return dq, dk, None, None, dq_weight, dk_weight


_ROPE: Final = Fusion(
    "rope",
    RopeSettings,
    inputs=("q", "k", "cos", "sin", "q_weight", "k_weight"),
    results=("q_out", "k_out"),
    statistics=("rstd",),
    forward=_forward,
    backward=_backward,
    in_torch=_in_torch,
    kept=_kept,
    sources=((0, 4), (1, 5)),
)
