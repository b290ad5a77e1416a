"""All that a block saves is one entry of its checkpoint, which behaves as PyTorch's entries do."""

import gc
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from models import assert_same_results, patched_copy, randomised, tiny_model
from support import DEVICE, indices, normal
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import checkpoint as checkpointing
from torch.utils.checkpoint import CheckpointError, GraphExecGroup, set_checkpoint_early_stop

checkpoint = partial(checkpointing.checkpoint, use_reentrant=False)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(8, 8, device=DEVICE) for _ in range(3))
        self.norm = nn.LayerNorm(8, device=DEVICE)

    def forward(self, x, inside=torch.sin):
        x = self.norm(x)
        h = inside(self.c(F.silu(self.a(x)) * self.b(x)))
        return h.cos()


def twice(block, x):
    return checkpoint(lambda it: block(block(it.tanh()).exp(), torch.tanh), x)


def nested(block, x):
    return checkpoint(block, x, lambda it: checkpoint(block, it))


def with_a_backward_inside(block, x):
    def inside(h):
        return h * torch.autograd.grad(h.sin().sum(), h, create_graph=True)[0]

    return checkpoint(block, x, inside)


def with_hooks_inside(block, x):
    def inside(h):
        with torch.autograd.graph.save_on_cpu():
            return block(h)

    return checkpoint(block, x, inside)


@pytest.mark.fallback
@pytest.mark.parametrize("stops_early", [False, True])
@pytest.mark.parametrize(
    "run", [checkpoint, twice, nested, with_a_backward_inside, with_hooks_inside]
)
def test_two_backwards_and_a_second_derivative(run, stops_early):
    original, x, results = randomised(Block()), normal(3, 8, grad=True), []
    for block in (patched_copy(original), original):
        with set_checkpoint_early_stop(stops_early):
            loss = run(block, x).sum()
        once = torch.autograd.grad(loss, block.c.weight, retain_graph=True)
        [again] = torch.autograd.grad(loss, x, create_graph=True)
        results.append((*once, again, *torch.autograd.grad(again.square().sum(), block.a.weight)))
    assert_same_results(*results, 1e-4)


@pytest.mark.fallback
@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_autograd_whose_saved_tensors_have_no_history():
    original, x = randomised(Block()), normal(3, 8, grad=True)
    patched = patched_copy(original)
    expected = torch.autograd.grad(original(x).sum(), [x, *original.parameters()])
    loss = checkpoint(patched, x).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    assert_same_results([each.grad for each in (x, *patched.parameters())], expected, 2e-5)


def test_pytorchs_hooks_run_once_for_a_block(monkeypatch):
    block, seen = patched_copy(Block()), []
    monkeypatch.setitem(checkpointing._allowed_determinism_checks_to_fns, "default", seen.append)
    checkpoint(block, normal(3, 8, grad=True))
    assert len(seen) == 1


def test_only_the_second_forward_copies_a_norms_input(monkeypatch):
    model, copies, clone = patched_copy(tiny_model("llama").bfloat16()), [], torch.Tensor.clone
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    monkeypatch.setattr(torch.Tensor, "clone", lambda it: copies.append(it.shape) or clone(it))
    model.model.norm = nn.Identity()
    hidden = model.model(indices(9, 2, 7)).last_hidden_state
    assert hidden.shape not in copies
    hidden.sum().backward()
    assert copies.count(hidden.shape) == 1


def test_a_group_of_backwards_recomputes_once_and_an_access_each_time():
    block, x, calls = patched_copy(Block()), normal(3, 8, grad=True), []
    y = checkpoint(block, x, lambda it: calls.append(it) or it.sin())
    assert torch.equal(y.grad_fn._saved_self, y.grad_fn._saved_self)
    assert len(calls) == 3
    with GraphExecGroup():
        calls[0].backward(torch.autograd.grad(y.sum(), calls[0], retain_graph=True))
        assert len(calls) == 4
        with pytest.raises(CheckpointError, match="already unpacked"):
            y.sum().backward()


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (lambda it: it[:2].sin(), "different metadata"),
        (lambda it: it.half().sin(), "different metadata"),
        (lambda it: it, "different number"),
        (lambda it: it.sin().sin(), "more tensors"),
    ],
)
def test_a_second_forward_that_differs(second, message):
    block, turns = patched_copy(Block()), [second, torch.sin]
    with set_checkpoint_early_stop(False):
        y = checkpoint(block, normal(3, 8, grad=True), lambda it: turns.pop()(it))
    with pytest.raises(CheckpointError, match=message):
        y.sum().backward()
    assert torch._C._autograd._top_saved_tensors_default_hooks(True) is None


def test_a_branch_that_lives_on_keeps_only_its_own_tensors():
    branches, memories = [], []

    def inside(h):
        dropped, spent = h + 1, h + 2
        dropped.sin()
        branches.append(torch.ones_like(h, requires_grad=True).sin())
        memories.extend(StorageWeakRef(each.untyped_storage()) for each in (dropped, spent))
        return spent.sin()

    gc.disable()
    try:
        checkpoint(patched_copy(Block()), normal(3, 8, grad=True), inside).sum().backward()
        assert [each.expired() for each in memories] == [True] * 4
    finally:
        gc.enable()


@pytest.mark.parametrize("is_a_block", [False, True])
def test_an_input_that_is_restored_by_a_write_is_not_modified(is_a_block):
    def restore(kept):
        return torch.empty_like(kept).copy_(kept)

    original, x, results = randomised(Block()), normal(3, 8, grad=True), []
    for block in (patched_copy(original), original):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, restore):
            y = checkpoint(block if is_a_block else block.norm, x)
        results.append(torch.autograd.grad(y.sin().sum(), x))
    assert_same_results(*results, 1e-4)
