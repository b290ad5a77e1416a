"""The head on our own products, with the softmax in the epilogue."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import (
    DEVICE,
    assert_near_in_norm,
    checked_operators,
    exact,
    indices,
    loss_formula,
    needs_gpu,
    normal,
    stops_at_a_bad_target,
)

import rowfuse
from rowfuse._ops.log_probs import LogProbSettings, in_torch

pytestmark = pytest.mark.usefixtures("own_products")

BF16 = torch.bfloat16
# Tokens, width and classes, with several chunks, tiles and steps of each.
SIZE = (2100, 328, 5003) if DEVICE == "cuda" else (90, 8, 203)
CHUNK = 640 if DEVICE == "cuda" else 64


def operands(size=SIZE, spread=2.0, dtype=BF16):
    tokens, width, classes = size
    weight = (normal(classes, width) * spread / width**0.5).to(dtype).requires_grad_()
    target = indices(classes, tokens)
    target[::5] = -100
    return (
        normal(tokens, width, dtype=dtype, grad=True),
        weight,
        normal(classes, dtype=dtype, grad=True),
        target,
    )


def results(function, tensors, upstream):
    """The results that are floats, and then the gradients."""
    found = [it for it in function(*tensors) if it.is_floating_point()]
    gradients = torch.autograd.grad(
        found, tensors, [it.to(of.dtype) for it, of in zip(upstream, found, strict=True)]
    )
    return [*found, *gradients]


def assert_as_good_as_unfused(function, formula, tensors, upstream):
    """`formula` takes logits. The margin is for the chance that few values have."""

    def unfused(*tensors):
        return formula(F.linear(*tensors).to(torch.promote_types(tensors[0].dtype, torch.float32)))

    expected = results(unfused, [exact(it) for it in tensors], upstream)
    found, theirs = (results(each, tensors, upstream) for each in (function, unfused))
    for ours, their, right in zip(found, theirs, expected, strict=True):
        bound = (their.to(ours.dtype).double() - right).norm() / right.norm()
        assert_near_in_norm(ours, right, 1.25 * bound + 1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"chunk_rows": CHUNK},
        {"reduction": "none", "softcap": 3.0, "z_loss": 0.01, "logit_scale": 0.5, "weight": True},
        {"reduction": "sum", "label_smoothing": 0.2, "logit_scale": 0.5, "weight": True},
    ],
    ids=["usual", "every-term", "smoothed"],
)
def test_the_loss_and_its_gradients_are_as_good_as_unfused(options, own_products):
    *tensors, target = operands()
    if "weight" in options:
        options = options | {"weight": normal(SIZE[2]).abs()}
    else:
        del tensors[2]
    definition = {
        key: it for key, it in options.items() if key not in ("chunk_rows", "logit_scale")
    }

    def formula(logits):
        own = definition | (
            {"weight": options["weight"].to(logits.dtype)} if "weight" in options else {}
        )
        return [loss_formula(logits * options.get("logit_scale", 1.0), target, **own)]

    def function(x, weight, bias=None):
        return [rowfuse.linear_cross_entropy(x, weight, target, linear_bias=bias, **options)]

    is_per_token = options.get("reduction") == "none"
    upstream = normal(SIZE[0], dtype=BF16) if is_per_token else torch.ones((), device=DEVICE)
    assert_as_good_as_unfused(function, formula, tensors, [upstream])
    assert own_products == {"loss": 1 + is_per_token}


@pytest.mark.parametrize(
    "options", [{"chunk_rows": CHUNK}, {"temperature": 0.7, "softcap": 4.0}], ids=str
)
def test_log_probabilities_and_their_gradients_are_as_good_as_unfused(options, own_products):
    *tensors, target = operands()
    target[1::5] = F.linear(*map(exact, tensors)).argmax(1)[1::5]
    settings = LogProbSettings(options.get("temperature", 1.0), options.get("softcap"), -100)

    def function(x, weight, bias):
        found = rowfuse.linear_log_probs(x, weight, target, linear_bias=bias, **options)
        assert found.is_top1.equal(in_torch(settings, F.linear(*map(exact, tensors)), target)[2])
        return found

    upstream = [normal(SIZE[0]) for _ in range(2)]
    assert_as_good_as_unfused(
        function, lambda logits: in_torch(settings, logits, target), tensors, upstream
    )
    assert own_products == {"log_probs": 1, "log_probs_backward": 1}


def of_logits(rows):
    """An input and a weight whose product is these rows of logits."""
    logits = torch.tensor(rows, device=DEVICE)
    x = torch.eye(len(rows), 8, device=DEVICE).to(BF16)
    return x.requires_grad_(), F.pad(logits.t(), (0, 8 - len(rows))).to(BF16).requires_grad_()


@pytest.mark.parametrize("softcap", [None, 30.0])
def test_the_top_class_is_the_first_with_the_largest_logit_before_the_cap(softcap, own_products):
    rows = normal(8, 300)
    tops = [[17, 17], [9.5, 9.5], [23, 23], [41, 41], [300, 600], [600, 300], [700, 704], [8, 8]]
    rows[:, [10, 270]] = torch.tensor(tops, device=DEVICE)
    x, weight = of_logits(rows.tolist())
    for place in 10, 270:
        target = torch.full((8,), place, device=DEVICE)
        found = rowfuse.linear_log_probs(x, weight, target, softcap=softcap)
        assert found.is_top1.equal(rows.argmax(1) == place)
    assert own_products == {"log_probs": 2}


def test_any_distance_between_the_target_and_the_top_is_right():
    """From a confident row to one whose terms need the product again, at any height."""
    rows = [[17.0, 0], [0, 60], [0, 70], [-1000, 24], [2.0**40, 2.0**40], [-(2.0**100), 2.0**100]]
    (x, weight), target = of_logits(rows), torch.zeros(6, dtype=torch.long, device=DEVICE)
    with torch.autocast(DEVICE, BF16):
        loss = rowfuse.linear_cross_entropy(x, weight, target, reduction="none")
    loss.sum().backward()
    expected = [4.14e-8, 60, 70, 1024, math.log(2), 2.0**101]
    assert loss.tolist() == pytest.approx(expected, rel=1e-3, abs=0)
    assert weight.grad[1, :6].tolist() == pytest.approx([4.14e-8, 1, 1, 1, 0.5, 1], rel=8e-3, abs=0)
    assert weight.grad[0].tolist() == pytest.approx((-weight.grad[1]).tolist(), rel=8e-3, abs=0)


@pytest.mark.parametrize("top", [2.0**17, 2.0**18, 2.0**40])
@pytest.mark.parametrize("z_loss", [0.0, 1e-4])
def test_a_target_with_a_huge_logit_is_right(top, z_loss):
    (x, weight), target = of_logits([[top, 0]]), torch.zeros(1, dtype=torch.long, device=DEVICE)
    with torch.autocast(DEVICE, BF16):
        loss = rowfuse.linear_cross_entropy(x, weight, target, z_loss=z_loss)
    loss.backward()
    assert loss.item() == pytest.approx(z_loss * top**2, rel=1e-5)
    assert weight.grad[:, 0].tolist() == pytest.approx([2 * z_loss * top, 0], rel=8e-3)
    assert x.grad[0, 0].item() == pytest.approx(2 * z_loss * top**2, rel=8e-3)


@pytest.mark.parametrize("mask", [-math.inf, torch.finfo(BF16).min])
def test_masked_logits_count_for_nothing(mask):
    x, weight = normal(2, 8, dtype=BF16), torch.zeros(400, 8, dtype=BF16, device=DEVICE)
    bias = torch.tensor([mask] * 398 + [0, 0], dtype=BF16, device=DEVICE, requires_grad=True)
    target = torch.tensor([399, 3], device=DEVICE)
    loss = rowfuse.linear_cross_entropy(x, weight, target, linear_bias=bias, reduction="none")
    assert loss.tolist() == pytest.approx([math.log(2), -mask], rel=4e-3)
    expected = torch.zeros_like(bias)
    expected[3], expected[398] = -1, 1
    torch.testing.assert_close(
        torch.autograd.grad(loss, bias, torch.ones_like(loss))[0], expected, atol=4e-3, rtol=4e-3
    )
    found = rowfuse.linear_log_probs(x, weight, target, linear_bias=bias, temperature=1.3)
    assert found.entropy.tolist() == pytest.approx([math.log(2)] * 2, rel=1e-5)
    assert found.is_top1.tolist() == [False, False]
    assert torch.autograd.grad(found.entropy.sum(), bias)[0].abs().max() < 1e-5


@pytest.mark.parametrize("tokens", [0, 70])
def test_with_no_token_that_counts_the_gradients_are_zeros(tokens):
    x, weight, bias, target = operands((tokens, 8, 20))
    with torch.no_grad():
        x.fill_(math.nan)
    loss = rowfuse.linear_cross_entropy(
        x, weight, target.fill_(-100), linear_bias=bias, chunk_rows=64
    )
    assert loss.isnan()
    assert all(it.eq(0).all() for it in torch.autograd.grad(loss, (x, weight, bias)))


def test_f32_weights_under_autocast_get_sums_in_f32():
    x, weight, _, target = operands(dtype=torch.float32)
    with torch.autocast(DEVICE, BF16):
        loss = rowfuse.linear_cross_entropy(
            x, weight, target, reduction="sum", divisor=7, chunk_rows=CHUNK
        )
    references = [exact(it.to(BF16)) for it in (x, weight)]
    expected = F.cross_entropy(F.linear(*references), target, reduction="sum") / 7
    assert_near_in_norm(loss, expected, 1e-5)
    for found, right in zip(
        *(torch.autograd.grad(*it) for it in ((loss, (x, weight)), (expected, references))),
        strict=True,
    ):
        assert_near_in_norm(found, right, 2.5e-3)


@pytest.mark.parametrize("bad", [20, -1, 2**32 + 1])
def test_a_bad_target_stops_the_program_or_sets_the_flag(bad):
    x, weight, _, target = operands((3, 8, 20))
    target[1], flag = bad, torch.zeros((), dtype=torch.int32, device=DEVICE)
    loss = rowfuse.linear_cross_entropy(x, weight, target, reduction="none", bad_target=flag)
    assert (flag.item(), loss.isnan().tolist()) == (1, [False, True, False])
    for function in rowfuse.linear_cross_entropy, rowfuse.linear_log_probs:
        with stops_at_a_bad_target():
            function(x, weight, target)


@needs_gpu
def test_the_operators_are_sound():
    x, weight, bias, target = operands((5, 8, 20))
    for call in (
        lambda: rowfuse.linear_cross_entropy(x, weight, target, linear_bias=bias),
        lambda: rowfuse.linear_log_probs(x, weight, target, linear_bias=bias),
    ):
        assert checked_operators(call)


@pytest.mark.usefixtures("fresh_compiler")
def test_it_compiles_whole(own_products):
    x, weight, _, target = operands((5, 8, 20))
    compiled = torch.compile(rowfuse.linear_cross_entropy, fullgraph=True, backend="aot_eager")
    found, expected = (
        torch.autograd.grad(it(x, weight, target), weight)[0]
        for it in (compiled, rowfuse.linear_cross_entropy)
    )
    assert found.equal(expected)
    assert own_products == {"loss": 2}


@needs_gpu
def test_a_graph_follows_other_targets():
    x, weight, _, target = operands()

    def step():
        loss = rowfuse.linear_cross_entropy(x, weight, target, chunk_rows=CHUNK)
        return loss.detach(), *torch.autograd.grad(loss, (x, weight))

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    for kept in 1.0, 0.4, 0.01:
        target.copy_(
            indices(SIZE[2], SIZE[0]).where(torch.rand(SIZE[0], device=DEVICE) < kept, -100)
        )
        graph.replay()
        assert all(map(torch.equal, captured, step()))
