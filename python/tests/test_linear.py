"""Small integers make every sum exact, so the kernels must give PyTorch's very values."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE

import rowfuse


def integers(*shape, dtype=torch.bfloat16):
    return torch.randint(-2, 3, shape, device=DEVICE).to(dtype).requires_grad_()


def step(function, *inputs, dy=None):
    y = function(*inputs)
    if dy is None:
        dy = (torch.arange(y.numel(), device=DEVICE) % 3 - 1).to(y.dtype).view(y.shape)
    return y, *torch.autograd.grad(y, [each for each in inputs if each.requires_grad], dy)


def assert_as_pytorch(*inputs, function=rowfuse.linear, dy=None):
    found, expected = step(function, *inputs, dy=dy), step(F.linear, *inputs, dy=dy)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    return found[0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [(), (0,), (1,), (3, 7)])
def test_the_result_and_all_gradients(rows, dtype):
    inputs = [integers(*shape, dtype=dtype) for shape in ((*rows, 72), (40, 72), (40,))]
    assert "Rowfuse" in assert_as_pytorch(*inputs).grad_fn.name()


def test_a_side_of_zero():
    assert_as_pytorch(integers(3, 0), integers(8, 0), integers(8))
    assert_as_pytorch(integers(3, 8), integers(0, 8))


def test_any_strides():
    weight = integers(16, 24)
    assert_as_pytorch(integers(24, 8).t(), integers(24, 16).t())
    assert_as_pytorch(integers(5, 3, 24).transpose(0, 1), weight, integers(32)[::2])
    assert_as_pytorch(integers(5, 27)[:, 1:25], weight)
    assert_as_pytorch(integers(5, 32)[:, 1:25], weight)
    assert_as_pytorch(integers(5, 24), weight, dy=integers().detach().add(3).expand(5, 16))


def test_the_backward_copies_nothing():
    y = rowfuse.linear(x := integers(5, 24), weight := integers(16, 24))
    dy = torch.ones_like(y)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.autograd.grad(y, (x, weight), dy)
    names = {event.name for event in profile.events()}
    assert any("RowfuseLinear" in name for name in names)
    assert not names & {"aten::copy_", "aten::mm"}


def test_a_frozen_layer_does_not_keep_its_input():
    x, weight, shapes = integers(5, 24), integers(16, 24).detach(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda it: shapes.append(it.shape), id):
        rowfuse.linear(x, weight)
    assert shapes == [weight.shape]
    assert_as_pytorch(x, weight)
    assert_as_pytorch(x.detach(), integers(16, 24))


def test_the_result_may_be_changed_in_place():
    x, weight = integers(2, 3, 8), integers(8, 8)
    found = step(lambda *it: rowfuse.linear(*it).relu_(), x, weight)
    torch.testing.assert_close(found, step(lambda *it: F.linear(*it).relu(), x, weight))


def test_autocast_casts_as_for_pytorch():
    inputs = [integers(*shape, dtype=torch.float32) for shape in ((5, 24), (16, 24), (16,))]
    with torch.autocast(DEVICE, torch.bfloat16):
        assert assert_as_pytorch(*inputs).dtype is torch.bfloat16


def test_compiled(fresh_compiler):
    compiled = torch.compile(rowfuse.linear, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_as_pytorch(integers(2, 3, 24), integers(16, 24), integers(16), function=compiled)
    assert_as_pytorch(integers(5, 24), integers(16, 24).detach(), function=compiled)


@pytest.mark.fallback
def test_a_second_derivative():
    def curvature(function, x, weight):
        (dx,) = torch.autograd.grad(function(x, weight).square().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.sum(), (x, weight))

    inputs = integers(2, 8), integers(8, 8)
    torch.testing.assert_close(curvature(rowfuse.linear, *inputs), curvature(F.linear, *inputs))


@pytest.mark.fallback
def test_pytorch_has_what_the_kernels_do_not_take():
    for inputs in (
        (integers(2, 8, dtype=torch.float32), integers(8, 8, dtype=torch.float32)),
        (integers(2, 7), integers(8, 7)),
        (integers(2, 8), integers(8)),
        (integers(2, 8), integers(8, 8), integers(1, 8)),
    ):
        assert "Rowfuse" not in assert_as_pytorch(*inputs).grad_fn.name()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        rowfuse.linear(integers(2, 16), integers(8, 8))
    with pytest.raises(RuntimeError, match="dtype"):
        rowfuse.linear(integers(2, 8), integers(8, 8, dtype=torch.float16))


def test_bad_arguments_are_named():
    x = integers(8, 8)
    with pytest.raises(TypeError, match="`weight` must be a tensor"):
        rowfuse.linear(x, None)
    for margin in (-1, 10_000):
        with pytest.raises(ValueError, match="sm_margin"):
            rowfuse.linear(x, x, sm_margin=margin)


@pytest.mark.fallback
def test_a_batched_backward():
    x, weight, dy = integers(1, 5, 16), integers(8, 16), integers(2, 1, 5, 8).detach()
    found, expected = (
        torch.autograd.grad(function(x, weight), (x, weight), dy, is_grads_batched=True)
        for function in (rowfuse.linear, F.linear)
    )
    assert all(map(torch.equal, found, expected))
