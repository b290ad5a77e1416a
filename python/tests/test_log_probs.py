import math

import pytest
import torch
from support import DEVICE
from torch.testing import assert_close

import rowfuse


def reference(logits, target, temperature=1.0, softcap=None):
    scores = logits.double() if softcap is None else softcap * torch.tanh(logits.double() / softcap)
    policy = torch.distributions.Categorical(logits=scores / temperature)
    kept = target != -100
    log_prob = policy.log_prob(target.clamp(min=0)) * kept
    return log_prob.float(), (policy.entropy() * kept).float(), logits.argmax(-1) == target


def batch(classes, dtype=torch.float32):
    logits = (3 * torch.randn(2, 4, classes, device=DEVICE)).to(dtype).requires_grad_()
    target = torch.randint(classes, (2, 3), device=DEVICE)
    target[0, 1], target[1, 2] = -100, logits[1, 2].argmax()
    return logits, target


def results(function, logits, target, **options):
    log_prob, entropy, is_top1 = function(logits[:, :-1], target, **options)
    weights = torch.arange(6.0, device=DEVICE).view(2, 3) - 2
    [gradient] = torch.autograd.grad((weights * log_prob).sum() + 0.5 * entropy.sum(), logits)
    return log_prob, entropy, is_top1, gradient


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("options", [{}, {"temperature": 0.7, "softcap": 4.0}])
@pytest.mark.parametrize("classes", [1, 77, 1024])
def test_results_and_gradient(classes, options, dtype):
    case = batch(classes, dtype)
    assert_close(results(rowfuse.log_probs, *case, **options), results(reference, *case, **options))


@pytest.mark.fallback
def test_compiled_and_in_pytorch():
    logits, target = batch(77)
    expected = results(reference, logits, target, temperature=2.0)
    compiled = torch.compile(rowfuse.log_probs, backend="aot_eager", fullgraph=True)
    assert_close(results(compiled, logits, target, temperature=2.0), expected)
    in_f64 = results(rowfuse.log_probs, logits.double(), target, temperature=2.0)
    assert_close(in_f64, expected, check_dtype=False, rtol=1e-5, atol=1e-5)


@pytest.mark.fallback
def test_a_second_derivative():
    logits, target = batch(9)

    def curvature(function):
        entropy = function(logits[:, :-1], target)[1].sum()
        [slope] = torch.autograd.grad(entropy, logits, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), logits)

    assert_close(curvature(rowfuse.log_probs), curvature(reference))


def test_masked_logits_and_a_confident_row():
    logits = torch.tensor([[math.log(3), 0, -math.inf], [17, 0, -math.inf]], device=DEVICE)
    found = rowfuse.log_probs(logits.requires_grad_(), torch.tensor([1, 0], device=DEVICE))
    [gradient] = torch.autograd.grad(found.entropy[0] + found.log_prob[1], logits)
    assert found.entropy[0].item() == pytest.approx(0.562335, rel=1e-5)
    assert found.log_prob[1].item() == pytest.approx(-4.14e-8, rel=1e-3, abs=0)
    expected = [-0.205990, 0.205990, 0, 4.14e-8, -4.14e-8, 0]
    assert gradient.flatten().tolist() == pytest.approx(expected, rel=1e-3, abs=0)


def test_bad_arguments_are_named():
    logits, target = batch(5)
    with pytest.raises(ValueError, match="`target` has shape"):
        rowfuse.log_probs(logits, target)
    with pytest.raises(ValueError, match="`temperature` is 0"):
        rowfuse.log_probs(logits[:, 1:], target, temperature=0)
    with pytest.raises(TypeError, match="`target` has dtype"):
        rowfuse.log_probs(logits[:, 1:], target.float())
