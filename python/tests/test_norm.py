import inspect

import pytest
import torch
import torch.nn.functional as F
from support import (
    DEVICE,
    assert_near,
    assert_same_gradients,
    every_dtype,
    exact,
    norm_formula,
    normal,
)

import rowfuse

both_norms = pytest.mark.parametrize("centred", [False, True], ids=["rms", "layer"])


def norm(centred, x, weight=None, bias=None, row_dims=1, **keywords):
    function = rowfuse.layer_norm if centred else rowfuse.rms_norm
    return function(x, x.shape[-row_dims:], weight, bias=bias, eps=1e-5, **keywords)


def compare(centred, x, weight=None, bias=None, dy=None, view=lambda x: x, row_dims=1, offset=0.0):
    """Checks the values, with and without autograd, and the gradients."""
    references = exact(x), exact(weight), exact(bias)
    expected = norm_formula(centred, view(references[0]), *references[1:], 1e-5, offset, row_dims)
    before = x.clone()
    with torch.no_grad():
        assert_near(norm(centred, view(x), weight, bias, row_dims, weight_offset=offset), expected)
    y = norm(centred, view(x), weight, bias, row_dims, weight_offset=offset)
    assert y.dtype == x.dtype
    assert_near(y, expected)
    dy = normal(*y.shape, dtype=y.dtype) if dy is None else dy
    dy_before = dy.clone()
    y.backward(dy)
    expected.backward(dy.double())
    assert_same_gradients((x, weight, bias), references)
    assert torch.equal(x, before)
    assert torch.equal(dy, dy_before)


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm", "cross_entropy"])
def test_the_arguments_are_those_of_the_namesake(name):
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind != p.KEYWORD_ONLY]

    assert positional(getattr(rowfuse, name)) == positional(getattr(F, name))


@both_norms
@every_dtype
@pytest.mark.parametrize("shape", [(7,), (5, 64), (2, 3, 333), (2, 1, 2, 4096), (0, 8), (3, 0, 8)])
def test_values_and_gradients(centred, dtype, shape):
    weight, bias = (normal(shape[-1], dtype=dtype, grad=True) for _ in range(2))
    compare(centred, normal(*shape, dtype=dtype, grad=True), weight, bias)


@both_norms
@pytest.mark.parametrize(
    ("dtype", "weight_dtype"),
    [
        (torch.bfloat16, torch.float32),
        (torch.float32, torch.bfloat16),
        (torch.half, torch.bfloat16),
    ],
)
def test_the_weight_may_have_another_dtype(centred, dtype, weight_dtype):
    compare(
        centred, normal(4, 40, dtype=dtype, grad=True), normal(40, dtype=weight_dtype, grad=True)
    )


@both_norms
@pytest.mark.parametrize("learned", ["x", "weight", "bias"])
def test_only_what_needs_a_gradient_gets_one(centred, learned):
    x = normal(4, 24, grad=learned == "x")
    compare(centred, x, normal(24, grad=learned == "weight"), normal(24, grad=learned == "bias"))


@both_norms
def test_no_weight(centred):
    compare(centred, normal(4, 24, grad=True))


@both_norms
def test_weight_offset(centred):
    x, weight = (normal(*s, dtype=torch.bfloat16, grad=True) for s in ((4, 24), (24,)))
    compare(centred, x, weight, offset=1.0)


@both_norms
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.transpose(1, 2)], ids=["dense", "view"])
def test_several_normalised_dimensions(centred, view):
    weight = normal(6, 6, grad=True)
    compare(centred, normal(3, 6, 6, grad=True), weight, view=view, row_dims=2)


VIEWS = {
    "columns": lambda x: x[..., 1:14],
    "every other column": lambda x: x[..., ::2],
    "every other row": lambda x: x[:, :, ::2],
    "heads": lambda x: x[:, :, 1:3],
    "three strides": lambda x: x[:, :2, :3],
    "swapped rows": lambda x: x[0].transpose(0, 1),
    "transposed": lambda x: x.transpose(2, 3),
    "repeated row": lambda x: x[0, 0, 0].expand(5, 16),
    "windows": lambda x: x.flatten()[:40].unfold(0, 16, 8),
}


@both_norms
@pytest.mark.parametrize("name", VIEWS)
def test_views(centred, name):
    x = normal(2, 3, 4, 16, grad=True)
    weight = normal(2 * VIEWS[name](x).shape[-1])[::2].requires_grad_()
    compare(centred, x, weight, view=VIEWS[name])


@both_norms
@pytest.mark.parametrize("shape", [(), (16,), (4, 1), (3, 1, 16), (4, 16)])
def test_broadcast_gradients(centred, shape):
    x, weight = normal(3, 4, 16, grad=True), normal(16, grad=True)
    compare(centred, x, weight, dy=normal(*shape).expand(3, 4, 16))


def test_operands_whose_strides_break_at_different_rows():
    # x has 8 slabs of 2 rows, and dy has 2 of 8.
    x, dy = normal(2, 4, 4, 16, grad=True), normal(2, 5, 2, 16)[:, :4]
    compare(False, x, normal(16, grad=True), dy=dy, view=lambda x: x[:, :, :2])


@both_norms
def test_the_result_may_be_changed_in_place(centred):
    x = normal(4, 32, grad=True)
    reference = exact(x)
    norm(centred, x).relu_().sum().backward()
    norm_formula(centred, reference).relu().sum().backward()
    assert_near(x.grad, reference.grad)


@every_dtype
def test_the_default_eps_is_pytorchs(dtype):
    x = (3e-4 * normal(4, 32)).to(dtype)
    assert_near(rowfuse.rms_norm(x, (32,)), F.rms_norm(x, (32,)))


def test_rounding():
    x = torch.tensor([3.0, 4.0], dtype=torch.bfloat16, device=DEVICE)
    weight = torch.full_like(x, 3.0)
    assert rowfuse.rms_norm(x, (2,), weight, 0.0)[1] == 3.390625
    assert rowfuse.rms_norm(x, (2,), weight, 0.0, rounding="llama")[1] == 3.40625


@both_norms
@pytest.mark.parametrize("used", ["y", "sum", "both"])
@pytest.mark.parametrize(
    ("dtype", "sum_dtype"),
    [(torch.float32,) * 2, (torch.bfloat16,) * 2, (torch.bfloat16, torch.float32)],
)
def test_residual(centred, used, dtype, sum_dtype):
    x, weight = normal(2, 3, 40, dtype=dtype, grad=True), normal(40, dtype=dtype, grad=True)
    residual = normal(2, 3, 40, dtype=sum_dtype, grad=True)
    y, total = norm(centred, x, weight, residual=residual)
    assert (y.dtype, total.dtype) == (dtype, sum_dtype)
    assert torch.equal(total, x + residual)
    exact_total, exact_weight = exact(total), exact(weight)
    expected = norm_formula(centred, exact_total, exact_weight)
    assert_near(y, expected)

    chosen = {"y": slice(0, 1), "sum": slice(1, 2), "both": slice(0, 2)}[used]
    upstream = [torch.randn_like(y), torch.randn_like(total)][chosen]
    torch.autograd.backward([y, total][chosen], upstream)
    torch.autograd.backward([expected, exact_total][chosen], [each.double() for each in upstream])
    assert_same_gradients((x, residual, weight), (exact_total, exact_total, exact_weight))


@both_norms
def test_a_second_backward_adds_the_same_gradient(centred):
    x, weight, dy = normal(4, 32, grad=True), normal(32, grad=True), normal(4, 32)
    y = norm(centred, x, weight)
    y.backward(dy, retain_graph=True)
    once = x.grad.clone(), weight.grad.clone()
    y.backward(dy)
    assert torch.equal(x.grad, 2 * once[0])
    assert torch.equal(weight.grad, 2 * once[1])


@both_norms
@pytest.mark.parametrize("name", ["columns", "heads", "three strides", "transposed"])
def test_in_place_on_a_view_touches_nothing_else(centred, name):
    x, view = normal(2, 3, 4, 16), VIEWS[name]
    expected = x.double()
    view(expected).copy_(norm_formula(centred, view(x)))
    part = view(x)
    assert norm(centred, part, inplace=True) is part
    assert_near(x, expected)


@pytest.mark.parametrize("with_residual", [False, True])
@pytest.mark.parametrize("grad", [False, True])
def test_in_place_gives_the_same_results(with_residual, grad):
    leaves = normal(4, 32, grad=grad), normal(32, grad=grad), normal(4, 32, grad=grad)
    results = []
    for inplace in (False, True):
        x, residual = leaves[0].clone(), leaves[2].clone() if with_residual else None
        outputs = norm(False, x, leaves[1], residual=residual, inplace=inplace)
        outputs = outputs if with_residual else (outputs,)
        assert all((a is b) == inplace for a, b in zip(outputs, (x, residual), strict=False))
        if grad:
            loss = sum(output.sin().sum() for output in outputs)
            outputs += torch.autograd.grad(loss, leaves[: 2 + with_residual])
        results.append(outputs)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("overwritten", ["input", "residual"])
def test_autograd_sees_an_overwrite(overwritten):
    tensors = {"input": normal(4, 32), "residual": normal(4, 32)}
    product = normal(4, 32, grad=True) * tensors[overwritten]
    rowfuse.rms_norm(normalized_shape=(32,), inplace=True, **tensors)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_gives_pytorchs_dtype(name, dtype):
    x, weight = normal(4, 32, dtype=dtype, grad=True), normal(32, grad=True)
    with torch.autocast(DEVICE, torch.bfloat16):
        y = getattr(rowfuse, name)(x, (32,), weight, eps=1e-5)
        assert y.dtype == getattr(F, name)(x, (32,), weight).dtype
    references = exact(x), exact(weight)
    expected = norm_formula(name == "layer_norm", *references)
    assert_near(y, expected)
    y.sum().backward()
    expected.sum().backward()
    assert_same_gradients((x, weight), references)


def test_inference_mode():
    with torch.inference_mode():
        x = normal(4, 32)
        expected = norm_formula(False, x)
        assert_near(norm(False, x, inplace=True), expected)
