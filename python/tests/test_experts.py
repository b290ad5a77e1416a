"""`experts` against its formula in f64, on the kernels and in PyTorch."""

import math

import pytest
import torch
from support import (
    DEVICE,
    assert_near_in_norm,
    checked_operators,
    exact,
    glu_formula,
    indices,
    needs_gpu,
    normal,
    stops_at_a_bad_target,
)

import rowfuse

pytestmark = pytest.mark.usefixtures("own_products")

BF16 = torch.bfloat16
# Tokens, choices, experts, H and I.
SIZE = (900, 3, 7, 328, 200) if DEVICE == "cuda" else (40, 2, 3, 16, 72)
GPT_OSS = {"activation": "clamped", "limit": 1.5, "transposed": True, "interleaved": True}


def formula(
    x,
    chosen,
    weights,
    gate_up,
    down,
    gate_up_bias=None,
    down_bias=None,
    transposed=False,
    interleaved=False,
    **gate,
):
    y = torch.zeros_like(x)
    for expert in range(len(down)):
        both = x @ (gate_up[expert] if transposed else gate_up[expert].t())
        both = both if gate_up_bias is None else both + gate_up_bias[expert]
        # Both ways must clamp the same values.
        both = both + (both.detach().to(BF16) - both.detach() if "limit" in gate else 0)
        sides = (both[:, ::2], both[:, 1::2]) if interleaved else both.chunk(2, 1)
        own = glu_formula(*sides, **gate) @ (down[expert] if transposed else down[expert].t())
        own = own if down_bias is None else own + down_bias[expert]
        y = y + own * (weights * (chosen == expert)).sum(1, keepdim=True)
    return y


def operands(size=SIZE, dtype=BF16, transposed=False, has_biases=False):
    """One expert has no token, and some are elsewhere."""
    tokens, choices, count, width, gates = size
    chosen = indices(count + 1, tokens, choices)
    shapes = [(2 * gates, width), (width, gates)]
    stacks = [normal(count, *it[:: -1 if transposed else 1]) / it[1] ** 0.5 for it in shapes]
    biases = [normal(count, it[0]) for it in shapes] if has_biases else []
    floats = [
        it.to(dtype).requires_grad_()
        for it in (normal(tokens, width), normal(tokens, choices), *stacks, *biases)
    ]
    return floats[0], chosen.masked_fill(chosen == 1, 0), *floats[1:]


def run(x, chosen, weights, gate_up, down, gate_up_bias=None, down_bias=None, **options):
    return rowfuse.experts(
        x, chosen, weights, gate_up, down, gate_up_bias=gate_up_bias, down_bias=down_bias, **options
    )


def with_gradients(function, tensors, dy, **options):
    y = function(*tensors, **options)
    return y.detach(), *torch.autograd.grad(
        y, [it for it in tensors if it.requires_grad], dy.to(y.dtype)
    )


def assert_follows_the_formula(tensors, tolerance, function=run, **options):
    dy, references = (
        normal(*tensors[0].shape, dtype=BF16),
        [exact(it) if it.is_floating_point() else it for it in tensors],
    )
    found = with_gradients(function, tensors, dy, **options)
    for ours, right in zip(found, with_gradients(formula, references, dy, **options), strict=True):
        assert_near_in_norm(ours, right, tolerance)
    return found


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (BF16, {}),
        (BF16, GPT_OSS),
        (torch.float16, {"activation": "gelu", "transposed": True}),
        pytest.param(
            torch.float16, {"activation": "gelu_tanh", "interleaved": True}, marks=needs_gpu
        ),
        pytest.param(
            torch.float32, {"transposed": True, "interleaved": True}, marks=pytest.mark.fallback
        ),
    ],
    ids=str,
)
def test_it_follows_the_formula(dtype, options):
    tensors = operands(SIZE, dtype, options.get("transposed", False), has_biases=bool(options))
    found = assert_follows_the_formula(tensors, max(torch.finfo(dtype).eps, 1e-6), **options)
    assert all(it[1].eq(0).all() for it in found[3:])


def test_f32_parameters_under_autocast_get_f32_gradients_and_frozen_ones_none():
    x, chosen, weights, gate_up, down = operands((9, 2, 2, 8, 8), torch.float32)
    tensors = x.detach(), chosen.int(), weights, gate_up.detach(), down
    found = assert_follows_the_formula(tensors, 0.02, torch.autocast(DEVICE, BF16)(run))
    assert [it.dtype for it in found] == [BF16, torch.float32, torch.float32]


def constant_experts(width, dtype):
    """Three that map ones to ones, twos and threes."""
    gate_up = torch.tensor([32.0, 1 / 32], device=DEVICE).repeat_interleave(width)[:, None] / width
    down = torch.tensor([1.0, 2.0, 3.0], device=DEVICE)[:, None, None] / width
    return [
        it.expand(3, -1 if it is gate_up else width, width).to(dtype).clone().requires_grad_()
        for it in (gate_up, down)
    ]


@pytest.mark.parametrize(
    ("width", "dtype"), [(8, BF16), pytest.param(1, torch.float32, marks=pytest.mark.fallback)]
)
def test_an_expert_twice_or_none_or_no_token(width, dtype):
    stacks, x = (
        constant_experts(width, dtype),
        torch.ones(3, width, dtype=dtype, device=DEVICE, requires_grad=True),
    )
    chosen = torch.tensor([[0, 2], [1, 1], [1, 3]], device=DEVICE)
    weights = torch.tensor([[0.5, 0.25]] * 3, device=DEVICE, requires_grad=True)
    y, dx, dweights, _, ddown = with_gradients(
        run, (x, chosen, weights, *stacks), torch.ones_like(x)
    )
    assert (y[:, 0].tolist(), dx[:, 0].tolist()) == ([1.25, 1.5, 1], [2.5, 3, 2])
    assert (dweights / width).tolist() == [[1, 3], [2, 2], [2, 0]]
    assert ddown[:, 0, 0].tolist() == [0.5, 1.25, 0.25]
    y, *gradients = with_gradients(run, (x[:0], chosen[:0], weights[:0], *stacks), x[:0])
    assert y.shape == (0, width)
    assert all(it.eq(0).all() for it in gradients)
    for bad in -1, 2**32 + 1:
        with stops_at_a_bad_target():
            run(x[:1], torch.tensor([[1, bad]], device=DEVICE), weights[:1], *stacks)


def test_a_backward_ends_by_naming_a_bad_index(monkeypatch):
    x, chosen, *others = operands((3, 1, 2, 8, 8))
    with pytest.raises(IndexError, match="Index 7 is out of bounds: there are 2 experts"):
        run(x, torch.full_like(chosen, 7), *others).sum().backward()
    # The simulator has found that one at once.
    checks = []
    monkeypatch.setattr("rowfuse._ops.targets._ALARM.settle", lambda: checks.append(True))
    run(x, chosen, *others).sum().backward()
    assert checks


def test_nan_keeps_to_its_own_token_and_expert():
    x, _, weights, gate_up, down = operands((3, 1, 3, 8, 8))
    chosen = torch.tensor([[0], [1], [1]], device=DEVICE)
    with torch.no_grad():
        x[1:], gate_up[1:], down[1:] = math.nan, math.nan, math.nan
    for found in with_gradients(run, (x, chosen, weights, gate_up, down), torch.ones_like(x)):
        assert found[0].isfinite().all()
        assert found[1].isnan().all()


@pytest.mark.parametrize(
    ("place", "change", "error", "message"),
    [
        (1, lambda it: it.float(), TypeError, "`indices` has dtype"),
        (1, lambda it: it[1:], ValueError, "`indices` has shape"),
        (3, lambda it: it[:, 1:], ValueError, "`gate_up` has shape"),
        (4, lambda it: it.half(), TypeError, "`down` has dtype"),
    ],
)
def test_a_bad_operand_is_named(place, change, error, message):
    tensors = [*operands((3, 1, 2, 8, 8))]
    tensors[place] = change(tensors[place])
    with pytest.raises(error, match=message):
        run(*tensors)


@pytest.mark.usefixtures("fresh_compiler")
def test_it_compiles_whole():
    tensors, dy = operands((5, 2, 1, 8, 8)), normal(5, 8)
    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    assert all(
        map(torch.equal, with_gradients(compiled, tensors, dy), with_gradients(run, tensors, dy))
    )


@needs_gpu
def test_the_operators_are_sound():
    tensors = operands((64, 1, 1, 8, 8))
    tensors[1].zero_()
    assert checked_operators(lambda: run(*tensors)) == ["experts", "experts_backward"]


@needs_gpu
def test_a_graph_follows_other_routes_to_the_same_bits():
    tensors, dy = operands(), normal(SIZE[0], SIZE[3])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = with_gradients(run, tensors, dy)
    for count in 1, 3, SIZE[2] + 1:
        tensors[1].copy_(indices(count, *tensors[1].shape))
        graph.replay()
        assert all(map(torch.equal, captured, with_gradients(run, tensors, dy)))


@needs_gpu
def test_experts_past_two_to_the_31_elements():
    x, chosen, weights, *last = operands((1, 1, 1, 2048, 2048))
    stacks = [
        torch.cat([it.new_zeros(256, *it.shape[1:]), it.detach()]).requires_grad_() for it in last
    ]
    found = with_gradients(run, (x, chosen.fill_(0) + 256, weights, *stacks), x.detach())
    expected = with_gradients(run, (x, chosen, weights, *last), x.detach())
    assert all(
        ours[-1:].equal(right) and not ours[:-1].any()
        for ours, right in zip(found, expected, strict=True)
    )
