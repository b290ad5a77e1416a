"""Tensors whose memory does not hold their values: negated views, and autograd's zeros."""

import pytest
import torch
from support import DEVICE, assert_near, exact, indices, loss_formula, norm_formula, normal

import rowfuse

# Each takes a matrix, a vector and another matrix.
FUNCTIONS = {
    "rms_norm": (
        lambda x, w, r: rowfuse.rms_norm(x, (8,), w, 1e-5),
        lambda x, w, r: norm_formula(False, x, w),
    ),
    "layer_norm": (
        lambda x, w, r: torch.add(*rowfuse.layer_norm(x, (8,), w, w, residual=r)),
        lambda x, w, r: norm_formula(True, x + r, w, w) + x + r,
    ),
    "cross_entropy": (
        lambda x, w, r: rowfuse.cross_entropy(x, indices(1, 3), w.detach()),
        lambda x, w, r: loss_formula(x, indices(1, 3), w.detach()),
    ),
    "unreduced": (
        lambda x, w, r: rowfuse.cross_entropy(x, indices(1, 3), w.detach(), reduction="none"),
        lambda x, w, r: loss_formula(x, indices(1, 3), w.detach(), reduction="none"),
    ),
}
every_function = pytest.mark.parametrize(("ours", "formula"), FUNCTIONS.values(), ids=FUNCTIONS)


def compare(ours, formula):
    leaves = normal(3, 8, grad=True), normal(8, grad=True), normal(3, 8, grad=True)
    results = []
    for function, inputs in ((ours, leaves), (formula, [exact(each) for each in leaves])):
        y = function(*inputs)
        dy = torch.arange(1, y.numel() + 1, device=DEVICE).cos().view_as(y).to(y.dtype)
        results.append([y, *torch.autograd.grad(y, inputs, dy, materialize_grads=True)])
    for found, expected in zip(*results, strict=True):
        assert_near(found, expected)


def negated(tensor):
    """The same values."""
    return torch._neg_view(-tensor)


@every_function
@pytest.mark.parametrize("position", range(3))
def test_a_negated_operand(ours, formula, position):
    def on_a_view(*tensors):
        return ours(*(negated(t) if i == position else t for i, t in enumerate(tensors)))

    compare(on_a_view, formula)


@every_function
def test_hooks_that_return_negated_views(ours, formula):
    def hooked(*tensors):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, negated):
            return ours(*tensors)

    compare(hooked, formula)


@every_function
def test_a_gradient_that_is_the_zero_tensor(ours, formula):
    x = normal(3, 8, grad=True)
    y = ours(x, normal(8), normal(3, 8))
    torch.sgn(y).sum().backward()
    assert torch.equal(x.grad, torch.zeros_like(x))


@every_function
def test_an_input_that_is_the_zero_tensor(ours, formula):
    zeros, others = torch._efficientzerotensor(3, 8, device=DEVICE), (normal(8), normal(3, 8))
    assert_near(ours(zeros, *others), formula(0 * others[1], *others))
