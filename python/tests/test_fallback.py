"""What the kernels do not cover goes to PyTorch, and means the same."""

import math
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_near, exact, indices, loss_formula, norm_formula, normal
from torch.autograd import forward_ad

import rowfuse

pytestmark = pytest.mark.fallback

TARGET = [1, -100, 5]
FUNCTIONS = {
    "rms_norm": (
        # The weight is used twice, so the outer norm's input depends on its own weight.
        lambda x, w: rowfuse.rms_norm(x * w, (8,), w, 1e-5, weight_offset=1.0),
        lambda x, w: norm_formula(False, x * w, w, offset=1.0),
    ),
    "layer_norm": (
        lambda x, w: rowfuse.layer_norm(x, (8,), w, w.cos()),
        lambda x, w: norm_formula(True, x, w, w.cos()),
    ),
    "residual": (
        lambda x, w: torch.mul(*rowfuse.rms_norm(x, (8,), w, 1e-5, residual=x.sin())),
        lambda x, w: norm_formula(False, x + x.sin(), w) * (x + x.sin()),
    ),
    "cross_entropy": (
        lambda x, w: rowfuse.cross_entropy(x * w, target(), z_loss=0.1, softcap=2.0),
        lambda x, w: loss_formula(x * w, target(), z_loss=0.1, softcap=2.0),
    ),
}
every_function = pytest.mark.parametrize(("ours", "formula"), FUNCTIONS.values(), ids=FUNCTIONS)


def target():
    return torch.tensor(TARGET, device=DEVICE)


@every_function
def test_f64(ours, formula):
    x, weight = normal(3, 8).double(), normal(8).double()
    torch.testing.assert_close(ours(x, weight), formula(x, weight), rtol=1e-12, atol=1e-12)


@every_function
def test_double_backward(ours, formula):
    def second_derivatives(function, *inputs):
        first = torch.autograd.grad(function(*inputs).sin().sum(), inputs, create_graph=True)
        return first + torch.autograd.grad(sum(each.square().sum() for each in first), inputs)

    x, weight = normal(3, 8, grad=True), normal(8, grad=True)
    expected = second_derivatives(formula, exact(x), exact(weight))
    for found, wanted in zip(second_derivatives(ours, x, weight), expected, strict=True):
        assert_near(found, wanted)


@every_function
def test_forward_mode(ours, formula):
    x, tangent, weight = normal(3, 8), normal(3, 8), normal(8)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, tangent)
        found, expected = (forward_ad.unpack_dual(f(dual, weight)).tangent for f in (ours, formula))
    assert_near(found, expected)


@every_function
def test_function_transforms(ours, formula):
    x, weight = normal(2, 3, 8), normal(8)
    per_sample = (torch.vmap(torch.func.jacrev(f), (0, None))(x, weight) for f in (ours, formula))
    assert_near(*per_sample)


@every_function
def test_batched_gradients(ours, formula):
    inputs = normal(3, 8), normal(8)
    jacobian = torch.autograd.functional.jacobian
    assert_near(*(jacobian(f, inputs, vectorize=True)[0] for f in (ours, formula)))


@every_function
def test_a_tensor_subclass_keeps_its_type(ours, formula):
    class Tagged(torch.Tensor):
        pass

    x, weight = normal(3, 8), normal(8)
    found = ours(x.as_subclass(Tagged), weight)
    assert type(found) is Tagged
    assert_near(found.as_subclass(torch.Tensor), formula(x, weight))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_class_weights_with_z_loss_in_f64(reduction):
    x, options = normal(3, 8).double(), {"reduction": reduction, "z_loss": 0.1}
    weight = normal(8).abs()
    found = rowfuse.cross_entropy(x, target().int(), weight, **options)
    torch.testing.assert_close(found, loss_formula(x, target(), weight, **options))


def test_soft_targets():
    logits, soft = normal(4, 9), normal(4, 9).softmax(1)
    expected = F.cross_entropy(logits, soft)
    assert torch.equal(rowfuse.cross_entropy(logits, soft), expected)
    with_z_loss = expected + 0.1 * logits.logsumexp(1).square().mean()
    assert_near(rowfuse.cross_entropy(logits, soft, z_loss=0.1), with_z_loss)


def test_rows_of_no_width_and_meta_tensors():
    assert rowfuse.layer_norm(normal(3, 0), (0,)).shape == (3, 0)
    assert rowfuse.rms_norm(normal(3, 8).to("meta"), (8,)).is_meta
    assert rowfuse.cross_entropy(normal(3, 8).to("meta"), indices(8, 3).to("meta")).is_meta


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_nested_tensors(layout):
    parts = [normal(2, 8), normal(3, 8)]
    nested = torch.nested.nested_tensor(parts, layout=layout)
    found = rowfuse.layer_norm(nested, (8,), torch.ones_like(parts[0][0]), 0 * parts[0][0])
    assert_near(torch.cat(found.unbind()), norm_formula(True, torch.cat(parts)))


def test_cpu_tensors_without_the_simulator():
    script = """
import torch, torch.nn.functional as F, rowfuse
x, target = torch.randn(3, 8, requires_grad=True), torch.tensor([1, 2, 3])
for y in rowfuse.rms_norm(x, (8,)), rowfuse.cross_entropy(x, target):
    assert "Rowfuse" not in y.grad_fn.name()
assert torch.equal(rowfuse.rms_norm(x, (8,)), F.rms_norm(x, (8,)))
assert torch.equal(rowfuse.layer_norm(x, (8,)), F.layer_norm(x, (8,)))
assert torch.equal(rowfuse.cross_entropy(x, target), F.cross_entropy(x, target))
"""
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"ROWFUSE_SIM": "0"}, check=True
    )


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
@pytest.mark.parametrize("eps", [-0.5, -100.0, math.inf, math.nan, 1e39])
def test_any_eps_gives_pytorchs_result(name, eps):
    x, weight = (2 * normal(4, 8)).requires_grad_(), normal(8, grad=True)
    results = []
    for home in (rowfuse, F):
        y = getattr(home, name)(x, (8,), weight, eps=eps)
        results.append((y, *torch.autograd.grad(y.sum(), (x, weight))))
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


def test_a_negative_eps_in_fp8():
    x = 4 * normal(4, 32)
    data, scale_inv, _, _ = rowfuse.rms_norm_fp8(x, (32,), eps=-2.0)
    expected = F.rms_norm(x, (32,), eps=-2.0)
    torch.testing.assert_close(data.float() * scale_inv, expected, rtol=2**-4, atol=1e-3)


def test_negative_smoothing_is_left_to_pytorch():
    def outcome(home):
        try:
            return home.cross_entropy(logits, target(), label_smoothing=-0.1).item()
        except RuntimeError as error:
            return str(error)

    logits = normal(3, 8)
    assert outcome(rowfuse) == outcome(F)
