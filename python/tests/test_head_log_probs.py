"""`linear_log_probs`, and the example of GRPO on it."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_near, assert_near_in_norm, every_dtype, exact, normal
from test_head import TOLERANCES, operands

import rowfuse


def fused(tensors, target, **keywords):
    x, weight, bias = tensors
    return rowfuse.linear_log_probs(x, weight, target, linear_bias=bias, **keywords)


def formula(tensors, target, logit_scale=1.0, softcap=None, temperature=1.0, **_):
    logits = F.linear(*tensors) * logit_scale
    logits = logits if softcap is None else softcap * (logits / softcap).tanh()
    logs, valid = (logits / temperature).log_softmax(-1), target != -100
    log_prob = logs.gather(-1, (target * valid).unsqueeze(-1)).squeeze(-1)
    return log_prob * valid, -(logs.exp() * logs).sum(-1) * valid, logs.argmax(-1) == target


def assert_is_the_formula(dtype, used, function=fused, **keywords):
    (x, *others), target = operands(dtype, tokens=6)
    tensors, target = (x.detach().view(2, 3, 8).requires_grad_(), *others), target.view(2, 3)
    references = [exact(each) for each in tensors]
    target[0, 0] = F.linear(*references)[0, 0].argmax()
    found, expected = function(tensors, target, **keywords), formula(references, target, **keywords)
    assert [each.dtype for each in found] == [torch.float32, torch.float32, torch.bool]
    assert torch.equal(found.is_top1, expected[2])
    upstream, tolerance = normal(2, 2, 3), 2 * TOLERANCES[dtype]
    for results in (found, expected):
        sum((results[i] * upstream[i]).sum() for i in used).backward()
    for ours, theirs in zip(found[:2], expected[:2], strict=True):
        assert_near_in_norm(ours, theirs, tolerance)
    for tensor, reference in zip(tensors, references, strict=True):
        assert_near_in_norm(tensor.grad, reference.grad, tolerance)


@every_dtype
@pytest.mark.parametrize("used", [[0], [1], [0, 1]], ids=["log_prob", "entropy", "both"])
@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"chunk_rows": 4, "logit_scale": 0.5, "softcap": 4.0, "temperature": 0.7},
        {"chunk_rows": 3, "skip_ignored": True},
    ],
    ids=["plain", "transformed", "skipping"],
)
def test_they_are_those_of_the_linear_layer(dtype, used, keywords):
    assert_is_the_formula(dtype, used, **keywords)


def test_compiling():
    torch.compiler.reset()
    compiled = torch.compile(fused, fullgraph=True, backend="aot_eager")
    assert_is_the_formula(torch.float32, [0, 1], compiled, chunk_rows=4)


def test_no_tokens():
    tensors, target = operands(tokens=0)
    found = fused(tensors, target)
    assert [each.shape for each in found] == 3 * [(0,)]
    assert not any(each.any() for each in torch.autograd.grad(found.log_prob.sum(), tensors))


@pytest.mark.fallback
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_double_backward(dtype):
    (tensors, target), seconds = operands(dtype), []
    for function in (fused, formula):
        log_prob, entropy, _ = function(tensors, target, temperature=2.0, logit_scale=0.5)
        total = (log_prob + entropy.square()).sum()
        (first,) = torch.autograd.grad(total, tensors[0], create_graph=True)
        seconds += torch.autograd.grad(first.square().sum(), tensors[1])
    assert_near(*seconds, torch.float32)


@pytest.mark.parametrize("name", ["temperature", "softcap", "chunk_rows"])
def test_a_bad_argument_is_named(name):
    with pytest.raises(ValueError, match=f"`{name}`"):
        fused(*operands(), **{name: 0})


def test_the_grpo_example_learns():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "grpo.py"))
    rewards = example["train"](10, DEVICE)
    assert rewards[0] < 0.7
    assert rewards[-1] > 0.85
