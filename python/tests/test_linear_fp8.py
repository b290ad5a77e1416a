"""`linear(fp8=True)` and `experts(fp8=True)`."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_near_in_norm, exact, indices, nodes, normal

import rowfuse

pytestmark = pytest.mark.usefixtures("own_products")
BF16 = torch.bfloat16


def rounded(matrix, height):
    """What is left of it in FP8, with a scale for each 128 columns of so many rows."""
    rows, columns = matrix.shape
    blocks = F.pad(matrix.detach().double(), (0, -columns % 128, 0, -rows % height))
    blocks = blocks.unflatten(1, (-1, 128)).unflatten(0, (-1, height))
    scales = (blocks.abs().amax((1, 3), keepdim=True) / 448).log2().ceil().clamp(min=-126).exp2()
    blocks = (blocks / scales).to(torch.float8_e4m3fn).double() * scales
    return blocks.flatten(2).flatten(0, 1)[:rows, :columns]


def product(left, right):
    return rounded(left, 1) @ rounded(right, 128).t()


@pytest.mark.parametrize(
    ("tokens", "dtype"), [(1, BF16), (17, torch.float16), (131, BF16)], ids=str
)
def test_all_three_products_follow_the_recipe(tokens, dtype):
    x, weight, bias = (
        normal(*it, dtype=dtype, grad=True) for it in ((tokens, 136), (24, 136), (24,))
    )
    y, dy = rowfuse.linear(x[None], weight, bias, fp8=True), normal(tokens, 24, dtype=dtype)
    assert nodes(y)["LinearFp8"] == 1
    y.backward(dy[None])
    expected = product(x, weight) + bias, product(dy, weight.t()), product(dy.t(), x.t()), dy.sum(0)
    for found, reference in zip((y[0], x.grad, weight.grad, bias.grad), expected, strict=True):
        assert found.dtype is dtype
        # FP8 itself is off by ten times as much.
        assert_near_in_norm(found, reference, 3e-3)


def test_a_weight_is_never_stale():
    x, weight = (torch.ones(it, 128, dtype=BF16, device=DEVICE) for it in (17, 128))
    weight = torch.nn.Parameter(weight)
    assert rowfuse.linear(x, weight, fp8=True).unique().tolist() == [128]
    weight.data.mul_(2)
    assert rowfuse.linear(x, weight, fp8=True).unique().tolist() == [256]


@pytest.mark.parametrize("size", [0.0, 2.0**-100, 2.0**100])
def test_a_gradient_of_any_size_survives(size):
    x, weight = (torch.ones(it, 16, dtype=BF16, device=DEVICE, requires_grad=True) for it in (3, 8))
    y = rowfuse.linear(x, weight, fp8=True)
    y.backward(torch.full_like(y, size))
    assert (x.grad.unique().tolist(), weight.grad.unique().tolist()) == ([8 * size], [3 * size])


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_a_bad_value_stays_visible_and_in_its_row(bad):
    x, weight = normal(3, 16, dtype=BF16), normal(8, 16, dtype=BF16, grad=True)
    x[1, 5] = bad
    y = rowfuse.linear(x, weight, fp8=True)
    assert y.isfinite().sum(1).tolist() == [8, 0, 8]
    y.backward(torch.ones_like(y))
    assert not weight.grad[:, 5].isfinite().any()


@pytest.mark.parametrize("shape", [(0, 8, 16), (3, 0, 16), (3, 8, 0)], ids=str)
def test_an_empty_side(shape):
    tokens, outputs, inputs = shape
    x, weight = (normal(it, inputs, dtype=BF16, grad=True) for it in (tokens, outputs))
    y = rowfuse.linear(x, weight, fp8=True)
    y.sum().backward()
    assert y.shape == (tokens, outputs)
    assert not any(each.any() for each in (y, x.grad, weight.grad))


@pytest.mark.parametrize("learns", [False, True])
def test_the_input_is_saved_in_fp8_and_only_for_a_weight_that_learns(learns):
    x, weight, saved = (
        normal(32, 16, dtype=BF16, grad=True),
        normal(8, 16, dtype=BF16, grad=learns),
        [],
    )
    with torch.autograd.graph.saved_tensors_hooks(lambda it: saved.append(it) or it, lambda it: it):
        rowfuse.linear(x, weight, fp8=True)
    kept = [each.dtype for each in saved if each is not weight]
    assert kept == [torch.float8_e4m3fn, torch.float32] * learns


def test_autocast_and_strided_operands():
    x, weight = normal(16, 5, grad=True), normal(16, 8, grad=True)
    with torch.autocast(DEVICE, BF16):
        y = rowfuse.linear(x.t(), weight.t(), fp8=True)
    y.sum().backward()
    assert (y.dtype, weight.grad.dtype) == (BF16, torch.float32)
    assert_near_in_norm(y, product(x.t().to(BF16), weight.t().to(BF16)), 3e-3)


@pytest.mark.fallback
def test_what_the_kernels_cannot_take_is_not_rounded():
    for x, weight in (
        (normal(3, 16), normal(8, 16)),
        (normal(3, 9, dtype=BF16), normal(8, 9, dtype=BF16)),
    ):
        assert torch.equal(rowfuse.linear(x, weight, fp8=True), F.linear(x, weight))


def test_a_batched_backward_works_and_only_the_inputs_gradient_has_a_derivative():
    x, weight = normal(5, 16, dtype=BF16, grad=True), normal(8, 16, dtype=BF16, grad=True)
    y, dy = rowfuse.linear(x, weight, fp8=True), normal(2, 5, 8, dtype=BF16)
    found = torch.autograd.grad(y, weight, dy, retain_graph=True, is_grads_batched=True)[0]
    assert_near_in_norm(found, dy.mT.double() @ rounded(x.t(), 128).t(), 4e-3)
    with pytest.raises(RuntimeError, match="has no graph"):
        torch.autograd.grad(y.sum(), weight, create_graph=True)
    torch.autograd.grad(y.sum(), x, create_graph=True)[0].sum().backward()
    assert weight.grad.unique().tolist() == [5]


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_it_gives_the_same_bits():
    x, weight = normal(5, 16, dtype=BF16, grad=True), normal(8, 16, dtype=BF16, grad=True)

    def call(x, weight):
        return rowfuse.linear(x, weight, fp8=True)

    compiled = torch.compile(call, backend="aot_eager", fullgraph=True, dynamic=True)
    results = [
        (y := it(x, weight), *torch.autograd.grad(y, (x, weight), y)) for it in (call, compiled)
    ]
    assert all(map(torch.equal, *results))


@pytest.mark.fallback
@pytest.mark.parametrize("is_gpt_oss", [False, True])
def test_experts(is_gpt_oss):
    step = -1 if is_gpt_oss else 1
    shapes = (9, 24), (9, 2), (2, *(32, 24)[::step]), (2, *(24, 16)[::step])
    tensors = [(normal(*it, dtype=BF16) / 2).requires_grad_() for it in shapes]
    options, chosen = {"transposed": is_gpt_oss, "interleaved": is_gpt_oss}, indices(3, 9, 2)
    results = []
    for own, fp8 in (tensors, True), (tensors, False), ([*map(exact, tensors)], False):
        y = rowfuse.experts(own[0], chosen, *own[1:], fp8=fp8, **options)
        assert nodes(y)["Experts"] == (own is tensors)
        results.append([y, *torch.autograd.grad(y, own, tensors[0].detach().to(y.dtype))])
    for found, in_16_bits, expected in zip(*results, strict=True):
        assert_near_in_norm(found, expected, 0.12)
        assert not torch.equal(found, in_16_bits)
