"""The eager norms take part in autograd as PyTorch's own operators do."""

import subprocess
import sys
import weakref

import pytest
import torch
from support import DEVICE, assert_near, assert_same_gradients, exact, norm_formula, normal
from torch.nn.utils import parametrize
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import rowfuse

both_modules = pytest.mark.parametrize("kind", [rowfuse.RMSNorm, rowfuse.LayerNorm])


def compare(kind, run):
    """`run(module, x, dy)` must leave the formula's gradients."""
    module = kind(16, 1e-5, bias=True, device=DEVICE)
    torch.nn.init.normal_(module.weight)
    x, dy = normal(2, 3, 16, grad=True), normal(2, 3, 16)
    tensors = x, module.weight, module.bias
    references = [exact(each) for each in tensors]
    norm_formula(kind is rowfuse.LayerNorm, *references).backward(dy.double())
    run(module, x, dy)
    assert_same_gradients(tensors, references)


@both_modules
def test_a_plain_backward(kind):
    compare(kind, lambda module, x, dy: module(x).backward(dy))


@both_modules
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(kind, reentrant):
    compare(kind, lambda module, x, dy: checkpoint(module, x, use_reentrant=reentrant).backward(dy))


@both_modules
def test_the_backward_reads_what_the_saved_tensor_hooks_return(kind):
    def run(module, x, dy):
        temporary = x.clone()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: -t.detach(), torch.neg):
            y = module(temporary)
        temporary.detach().zero_()
        y.backward(dy)

    compare(kind, run)


@both_modules
def test_a_dispatch_mode_around_the_backward_alone_sees_the_operator(kind):
    seen = []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            seen.append(function)
            return function(*arguments, **keywords or {})

    def run(module, x, dy):
        y = module(x)
        with Watcher():
            y.backward(dy)

    compare(kind, run)
    assert torch.ops.rowfuse.norm_backward.default in seen


@both_modules
def test_compiled_autograd(kind):
    def run(module, x, dy):
        y = module(x)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            y.backward(dy)

    torch.compiler.reset()
    compare(kind, run)


@both_modules
def test_the_default_device_does_not_move_the_results(kind):
    def run(module, x, dy):
        with torch.device("meta"):
            module(x).backward(dy)

    compare(kind, run)


@both_modules
@pytest.mark.parametrize("changed", ["input", "weight"])
def test_a_change_before_the_backward_is_an_error(kind, changed):
    module, x = kind(16, device=DEVICE), normal(4, 16, grad=True)
    y = module(x)
    (x if changed == "input" else module.weight).detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@both_modules
def test_the_backward_frees_what_was_saved(kind):
    x = normal(4, 16, grad=True).clone()
    y, storage = kind(16, device=DEVICE)(x), weakref.ref(x.untyped_storage())
    del x
    assert storage() is not None
    y.sum().backward()
    assert storage() is None
    with pytest.raises(RuntimeError, match="a second time"):
        y.sum().backward()


@both_modules
def test_a_weight_that_is_computed_or_swapped(kind):
    module, x, weight = kind(16, 1e-5, device=DEVICE), normal(4, 16), normal(16)
    centred = kind is rowfuse.LayerNorm
    swapped = torch.func.functional_call(module, {"weight": weight}, x)
    assert_near(swapped, norm_formula(centred, x, weight))
    parametrize.register_parametrization(module, "weight", torch.nn.Tanh())
    assert_near(module(x), norm_formula(centred, x, torch.ones_like(weight).tanh()))


def test_the_allocator_of_a_device_that_is_not_current():
    # Without PyTorch's direct functions every device gets that allocator.
    script = f"""
import torch, torch.nn.functional as F, rowfuse
from torch._C._dynamo import guards
del guards._empty_strided_cpu, guards._empty_strided_cuda
shapes = (2, 3, 8), (8,), (2, 3, 8)
x, weight, dy = (torch.randn(shape, device="{DEVICE}", requires_grad=True) for shape in shapes)
results = (home.layer_norm(x, (8,), weight) for home in (rowfuse, F))
torch.testing.assert_close(*((y, *torch.autograd.grad(y, (x, weight), dy)) for y in results))
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_negated_input_and_gradient():
    x, dy = normal(3, 8, grad=True), normal(3, 8)
    reference = exact(x)
    y = rowfuse.rms_norm(torch._neg_view(x), (8,), eps=1e-5)
    expected = norm_formula(False, -reference)
    assert_near(y, expected)
    y.backward(torch._neg_view(dy))
    expected.backward(-dy.double())
    assert_near(x.grad, reference.grad)
