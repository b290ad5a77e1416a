import weakref

import pytest
import torch
from support import DEVICE, assert_follows, assert_near, every_dtype, norm_formula, normal

import rowfuse

BF16 = torch.bfloat16
both_pairings = pytest.mark.parametrize("interleaved", [False, True])
with_and_without_norm = pytest.mark.parametrize("normed", [False, True])


def turned(x, cos, sin, weight=None, interleaved=False, offset=0.0):
    if x is None:
        return None
    x = x.double() if weight is None else norm_formula(False, x, weight, offset=offset)
    cos, sin, half = cos.double()[:, None], sin.double()[:, None], cos.shape[-1] // 2
    columns = list(x.unbind(-1))
    for pair in range(half):
        a, b = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + half)
        columns[a] = x[..., a] * cos[..., a] - x[..., b] * sin[..., a]
        columns[b] = x[..., b] * cos[..., b] + x[..., a] * sin[..., b]
    return torch.stack(columns, -1)


def check(q, k, cos, sin, q_weight=None, k_weight=None, interleaved=False, offset=0.0):
    def function(q, k, cos, sin, q_weight, k_weight):
        keywords = {"interleaved": interleaved, "eps": 1e-5, "weight_offset": offset}
        return rowfuse.rope(q, k, cos, sin, q_weight=q_weight, k_weight=k_weight, **keywords)

    def formula(q, k, cos, sin, *weights):
        pairs = zip((q, k), weights, strict=True)
        return tuple(turned(x, cos, sin, w, interleaved, offset) for x, w in pairs)

    results = assert_follows(function, formula, q, k, cos, sin, q_weight, k_weight)
    for result, given in zip(results, (q, k), strict=False):
        assert result.dtype == given.dtype
        assert result.transpose(1, 2).is_contiguous()


def heads(count, size=16, dtype=torch.float32, batch=2, tokens=3, grad=True):
    return normal(batch, tokens, count, size, dtype=dtype).transpose(1, 2).requires_grad_(grad)


def tables(size=16, dtype=torch.float32, batch=1, tokens=3, grad=False):
    """No two entries are equal, so each column must find its own."""
    return [normal(batch, tokens, size, dtype=dtype, grad=grad) for _ in range(2)]


def weights(normed, size=16, dtype=torch.float32):
    return [normal(size, dtype=dtype, grad=True) if normed else None for _ in range(2)]


@every_dtype
@both_pairings
@with_and_without_norm
@pytest.mark.parametrize(("size", "rotated", "batch"), [(32, 32, 1), (48, 16, 2), (7, 6, 2)])
def test_values_and_gradients(dtype, interleaved, normed, size, rotated, batch):
    q, k = heads(3, size, dtype), heads(1, size, dtype)
    check(q, k, *tables(rotated, dtype, batch), *weights(normed, size, dtype), interleaved)


@pytest.mark.fallback
@both_pairings
@with_and_without_norm
@pytest.mark.parametrize("reason", ["f64", "tables that learn", "no rotation"])
def test_pytorch_means_the_same(interleaved, normed, reason):
    dtype = torch.float64 if reason == "f64" else torch.float32
    cos, sin = tables(0 if reason == "no rotation" else 12, grad=reason == "tables that learn")
    q, k = heads(3, dtype=dtype), heads(1, dtype=dtype)
    check(q, k, cos, sin, *weights(normed, dtype=dtype), interleaved, offset=1.0)


@pytest.mark.parametrize("other", [torch.float32, torch.float16])
def test_tables_and_weights_of_another_type(other):
    q, k = heads(2, dtype=BF16), heads(1, dtype=BF16)
    check(q, k, *tables(dtype=other), *weights(True, dtype=other), offset=1.0)
    q, k = heads(2, dtype=BF16), heads(1, dtype=BF16)
    check(q, k, *tables(dtype=BF16), *(normal(16, dtype=t, grad=True) for t in (BF16, other)))


@pytest.mark.parametrize(
    "operands",
    [
        lambda: (heads(2), None, *tables()),
        lambda: (heads(2), None, *tables(), normal(16, grad=True)),
        lambda: (heads(2), heads(1), *tables(), normal(16, grad=True), None),
        lambda: (heads(2), heads(1), *tables(), None, normal(16, grad=True)),
        lambda: (heads(2), heads(1, dtype=BF16), *tables()),
        lambda: (heads(2, 24), heads(1), *tables()),
        lambda: (heads(2), heads(1, batch=1), *tables()),
    ],
    ids=["q", "q normed", "q's weight", "k's weight", "two types", "two sizes", "two batches"],
)
def test_q_and_k_need_not_be_alike(operands):
    check(*operands())


@with_and_without_norm
@pytest.mark.parametrize("layout", ["qkv buffer", "by head", "columns apart"])
def test_strides(normed, layout):
    if layout == "qkv buffer":
        q, k, _ = normal(2, 3, 5, 16).transpose(1, 2).split([3, 1, 1], 1)
    elif layout == "by head":
        q, k = normal(2, 3, 3, 16), normal(2, 2, 3, 16)
    else:
        q, k = normal(2, 3, 3, 32)[..., ::2], normal(2, 2, 16, 3).mT
    cos, sin = normal(1, 5, 32)[:, 1:4].expand(2, -1, -1).chunk(2, -1)
    check(q.requires_grad_(), k.requires_grad_(), cos, sin, *weights(normed))


@pytest.mark.fallback
@with_and_without_norm
@pytest.mark.parametrize(("batch", "tokens", "k_heads"), [(0, 3, 1), (2, 0, 1), (2, 3, 0)])
def test_empty(normed, batch, tokens, k_heads):
    q, k = (heads(count, batch=batch, tokens=tokens) for count in (2, k_heads))
    check(q, k, *tables(tokens=tokens), *weights(normed))


def test_partial_rotation():
    q = torch.tensor([[[[1.0, 2, 3, 4]]]], device=DEVICE)
    found, nothing = rowfuse.rope(q, None, q.new_zeros(1, 2), q.new_ones(1, 2))
    assert (found.flatten().tolist(), nothing) == ([-2, 1, 3, 4], None)


@pytest.mark.parametrize(("rounding", "value"), [("single", 3.390625), ("llama", 3.40625)])
def test_rounding_order(rounding, value):
    q = torch.tensor([[[[3, 4]]]], dtype=BF16, device=DEVICE)
    cos, sin, weight = q.new_ones(1, 1, 2), q.new_zeros(1, 1, 2), q.new_full((2,), 3)
    found, _ = rowfuse.rope(q, None, cos, sin, q_weight=weight, eps=0.0, rounding=rounding)
    assert found[0, 0, 0, 1].item() == value


def test_without_a_norm_the_inputs_are_not_kept():
    leaf, (cos, sin) = heads(2), tables()
    q = leaf * 2
    memory = weakref.ref(q.untyped_storage())
    result, _ = rowfuse.rope(q, None, cos, sin)
    del q
    assert memory() is None
    # A result is no view, so it may be written to.
    [gradient] = torch.autograd.grad(result.mul_(0.5).sum(), leaf)
    assert_near(gradient, torch.autograd.grad(turned(leaf, cos, sin).sum(), leaf)[0])


@pytest.mark.parametrize(
    ("error", "name", "call"),
    [
        (ValueError, "q", lambda q, t: rowfuse.rope(q[0], q, t, t)),
        (TypeError, "k", lambda q, t: rowfuse.rope(q, q.int(), t, t)),
        (ValueError, "k", lambda q, t: rowfuse.rope(q, q[:, :, :2], t, t)),
        (ValueError, "cos", lambda q, t: rowfuse.rope(q.transpose(1, 2), q, t, t)),
        (ValueError, "cos", lambda q, t: rowfuse.rope(q, q, t[..., :3], t[..., :3])),
        (ValueError, "cos", lambda q, t: rowfuse.rope(q[..., :8], q, t, t)),
        (ValueError, "cos", lambda q, t: rowfuse.rope(q, q, *tables(batch=3))),
        (ValueError, "sin", lambda q, t: rowfuse.rope(q, q, t, t[..., :8])),
        (ValueError, "q_weight", lambda q, t: rowfuse.rope(q, q, t, t, q_weight=normal(32))),
        (ValueError, "k_weight", lambda q, t: rowfuse.rope(q, None, t, t, k_weight=normal(16))),
        (ValueError, "rounding", lambda q, t: rowfuse.rope(q, q, t, t, rounding="twice")),
        (TypeError, "eps", lambda q, t: rowfuse.rope(q, q, t, t, eps="1e-6")),
    ],
)
def test_errors(error, name, call):
    with pytest.raises(error, match=f"`{name}`"):
        call(heads(2), tables()[0])
