"""A swapped loss behaves as PyTorch's does: at a bad label, and when the logits change."""

import subprocess
import sys
from functools import cache

import pytest
import torch
import transformers
from models import (
    VOCABULARY,
    assert_same_results,
    assert_same_run,
    gradients,
    optional,
    patched_copy,
    tiny_model,
)
from support import DEVICE, assert_near, every_dtype, exact, indices, needs_gpu, normal
from torch import nn
from transformers.loss.loss_utils import ForCausalLMLoss

import rowfuse


def causal_lm_loss(*arguments):
    return patched_loss()(*arguments)


@cache
def patched_loss():
    return patched_copy(tiny_model("llama"), parts="loss").loss_function


def test_a_loss_type_that_is_set_later():
    original = tiny_model("llama")
    patched = patched_copy(original, fused_head=True)
    original.loss_type = patched.loss_type = "ForMaskedLM"
    assert_same_run(original, patched, 2e-5)


@pytest.mark.parametrize("name", ["cross_entropy", "fixed_cross_entropy"])
def test_a_function_of_the_loss_that_is_replaced_later(name, monkeypatch):
    original = tiny_model("llama")
    patched = patched_copy(original, fused_head=True)
    home = nn.functional if name == "cross_entropy" else transformers.loss.loss_utils
    monkeypatch.setattr(home, name, lambda logits, *_, **__: logits.square().mean())
    assert_same_run(original, patched, 2e-5)
    assert "replaced" in rowfuse.report(patched).unfused["loss_function"]


@pytest.mark.parametrize(
    "count", [20, 2.5, torch.tensor(20), torch.tensor([20])], ids=["int", "float", "0-d", "1-d"]
)
def test_the_trainers_count_of_tokens(count):
    original, shifted = tiny_model("llama"), indices(VOCABULARY, 2, 7)
    keywords = {"num_items_in_batch": count, "shift_labels": shifted}
    assert_same_run(original, patched_copy(original), 2e-5, **keywords)


@pytest.mark.parametrize("count", [None, 0, torch.tensor(0)])
def test_a_batch_with_no_label(count):
    logits, labels = normal(2, 3, 8, grad=True), indices(1, 2, 3) - 100
    losses = (each(logits, labels, 8, count) for each in (causal_lm_loss, ForCausalLMLoss))
    results = ((loss, *torch.autograd.grad(loss, logits)) for loss in losses)
    torch.testing.assert_close(*results, equal_nan=True)


@pytest.mark.parametrize("count", [None, 20])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 4e-2), (torch.half, 5e-3)]
)
def test_the_logits_may_change_before_the_backward(count, dtype, tolerance):
    original, tokens, results = tiny_model("llama").to(dtype), indices(VOCABULARY, 2, 7), []
    for model in (patched_copy(original), original):
        output = model(tokens, labels=tokens, num_items_in_batch=count)
        output.logits.div_(0.1)
        results.append([gradients(model, 3 * output.loss + 1e-3 * output.logits.mean())])
    assert_same_results(*results, tolerance)


@every_dtype
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_loss_module_through_several_backwards(dtype, reduction):
    original = nn.CrossEntropyLoss(normal(8).abs(), reduction=reduction, label_smoothing=0.1)
    patched, leaf, target = (
        patched_copy(original),
        normal(3, 8, dtype=dtype, grad=True),
        indices(8, 3),
    )
    assert isinstance(patched, rowfuse.CrossEntropyLoss)
    reference, logits = exact(leaf), leaf.clone()
    loss, expected = patched(logits, target), original.double()(reference, target)
    assert loss.dtype == dtype
    assert_near(loss, expected)
    (gradient,) = torch.autograd.grad(expected.sum(), reference)
    for scale, is_last in ((1, False), (2, False), (4, True)):
        (found,) = torch.autograd.grad(scale * loss.sum(), leaf, retain_graph=not is_last)
        assert_near(found, scale * gradient)
        found.zero_()
        logits.detach().mul_(2)


@pytest.mark.fallback
def test_a_double_backward():
    logits, labels, results = normal(2, 3, 8, grad=True), indices(8, 2, 3), []
    for function in (causal_lm_loss, ForCausalLMLoss):
        (first,) = torch.autograd.grad(function(logits, labels, 8, 5), logits, create_graph=True)
        results.append(torch.autograd.grad(first.square().sum(), logits))
    assert_same_results(*results, 2e-5)


@pytest.mark.parametrize("is_changed", [False, True])
def test_compiled_autograd(is_changed):
    leaf, labels = normal(2, 3, 8, grad=True), indices(8, 2, 3)
    (expected,) = torch.autograd.grad(ForCausalLMLoss(leaf, labels, 8), leaf)
    logits = leaf.clone()
    loss = causal_lm_loss(logits, labels, 8)
    if is_changed:
        logits.detach().zero_()
    torch.compiler.reset()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    assert_near(leaf.grad, expected)


def finish():
    if DEVICE == "cuda":
        torch.cuda.synchronize()


@pytest.mark.parametrize("label", [8, -1, 2**40])
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("is_module", [False, True])
def test_a_bad_label_is_named_by_the_next_loss_and_then_forgotten(label, grad, is_module):
    module, logits = patched_copy(nn.CrossEntropyLoss()), normal(4, 8, grad=grad)

    def loss(labels):
        labels = torch.tensor(labels, device=DEVICE)
        return module(logits, labels) if is_module else causal_lm_loss(logits, labels, 8)

    def two_steps():
        loss([0, -100, label, 7])
        finish()
        loss([0, 1, 2, 3])

    with pytest.raises(IndexError, match=f"Target {label} is out of bounds: there are 8 classes"):
        two_steps()
    assert loss([0, -100, 2, 7]).isfinite()


@pytest.mark.parametrize("bad_step", [0, 2])
def test_a_bad_label_stops_the_trainer(bad_step, tmp_path):
    optional("accelerate")
    model, tokens = patched_copy(tiny_model("llama")), torch.randint(VOCABULARY, (3, 7))
    labels = tokens.clone()
    labels[bad_step, 4] = VOCABULARY
    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=1,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        save_strategy="no",
        use_cpu=DEVICE == "cpu",
    )
    data = [{"input_ids": a, "labels": b} for a, b in zip(tokens, labels, strict=True)]
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    with pytest.raises(IndexError, match=f"Target {VOCABULARY} is out of bounds"):
        trainer.train()
    assert trainer.state.global_step == bad_step
    assert all(parameter.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("way", ["compiled", pytest.param("captured", marks=needs_gpu)])
def test_a_bad_label_stops_a_graph(way):
    # On a GPU the stop is an assertion on the device, which no process survives.
    script = f"""
import torch
from transformers.loss.loss_utils import ForCausalLMLoss
import rowfuse
class Model(torch.nn.Module):
    loss_function = staticmethod(ForCausalLMLoss)
    def forward(self, *arguments):
        return self.loss_function(*arguments)
assert rowfuse.patch(causal_lm_loss := Model())
logits, labels = torch.randn(4, 8, device="{DEVICE}"), torch.arange(4, device="{DEVICE}")
if "{way}" == "compiled":
    compiled = torch.compile(causal_lm_loss, fullgraph=True, backend="aot_eager")
    run = lambda: compiled(logits, labels, 8)
else:
    causal_lm_loss(logits, labels, 8)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = causal_lm_loss(logits, labels, 8)
    run = lambda: (graph.replay(), loss)[1]
print("good", run().isfinite().item(), flush=True)
labels[2] = 8
print("bad", run().item())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "good True" in done.stdout, done.stderr
    assert done.returncode != 0
    assert "is out of bounds" in done.stdout + done.stderr


@needs_gpu
@pytest.mark.parametrize("is_counted", [False, True])
def test_the_host_waits_for_a_loss_and_not_for_what_follows_it(is_counted):
    logits, labels = normal(2, 7, 64, grad=True), indices(64, 2, 7)
    count = torch.tensor(12, device=DEVICE) if is_counted else None
    slept = torch.cuda.Event()

    def losses():
        return sum(causal_lm_loss(logits, labels, 64, count) for _ in range(3))

    # The first calls load kernels and allocate, which may wait.
    losses().backward()
    losses().backward()
    torch.optim.SGD([logits], lr=0.1).step()
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    torch.cuda._sleep(2_000_000_000)
    slept.record()
    loss = losses()
    assert not slept.query()
    torch.cuda._sleep(2_000_000_000)
    slept.record()
    loss.backward()
    torch.optim.SGD([logits], lr=0.1).step()
    assert not slept.query()
    torch.cuda.synchronize()


@needs_gpu
def test_a_cuda_graph_of_patched_parts():
    model = tiny_model("llama")
    rowfuse.patch(model)
    x, labels = normal(2, 7, 32), indices(VOCABULARY, 2, 7)
    count, parameters = torch.tensor(12, device=DEVICE), [model.model.norm.weight]

    def step():
        loss = model.loss_function(model.lm_head(model.model.norm(x)), labels, VOCABULARY, count)
        return loss.detach(), *torch.autograd.grad(loss, parameters)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    for _ in range(2):
        x.normal_()
        labels.random_(VOCABULARY)
        count += 1
        graph.replay()
        torch.testing.assert_close(captured, step())
