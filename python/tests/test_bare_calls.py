"""The forms of the operations that `patch` builds on."""

import pytest
import torch
import torch.nn.functional as F
from support import (
    assert_near,
    assert_near_in_norm,
    checked_operators,
    exact,
    indices,
    norm_formula,
    normal,
)

from rowfuse._ops import norm
from rowfuse._ops.cross_entropy import LossSettings
from rowfuse._ops.head import checked_head, head_log_probs, head_loss, products
from rowfuse._ops.log_probs import LogProbSettings


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("width", [64, 37])
def test_a_16_bit_norm_of_f32_rounds_once(centred, dtype, width):
    # Past the largest f16, and for LayerNorm with digits that 16 bits would lose.
    x = (1e5 + (1e4 if centred else 1e5) * normal(2, 3, width)).requires_grad_()
    weight, bias, dy = (
        normal(width, grad=True),
        normal(width, grad=True),
        normal(2, 3, width, dtype=dtype),
    )
    settings, dsum = norm.NormSettings(centred, 1, 1e-5, 0.0, True), 1e-5 * normal(2, 3, width)
    y, total, mean, rstd = norm.forward(settings, x, weight, bias, None, True, dtype)
    references = [exact(each) for each in (x, weight, bias)]
    expected = norm_formula(centred, *references)
    assert (y.dtype, total) == (dtype, None)
    assert_near(y, expected)
    saved, needed = (x, weight, bias, mean, rstd), (True, False, True, True)
    dx, dresidual, *others = norm.backward(settings, saved, dy, dsum, needed, x.dtype)
    of_x, *of_others = torch.autograd.grad(expected, references, dy.double())
    assert (dx.dtype, dresidual) == (torch.float32, None)
    for found, reference in zip((dx, *others), (of_x + dsum, *of_others), strict=True):
        assert_near(found, reference)


def results(kind, head, target):
    if kind == "log_probs":
        log_prob, entropy, _ = head_log_probs(head, target, LogProbSettings(1.0, None, -100), True)
        return 0.5 * entropy - log_prob
    return head_loss(head, target, LossSettings(kind, -100, 0.0, 0.0, None))


def operands(dtype):
    target = indices(11, 2, 5)
    target[0, 0] = -100
    frozen = normal(11, 8, dtype=dtype), normal(11, dtype=dtype)
    learners = (
        normal(2, 5, 8, dtype=dtype, grad=True),
        normal(2, 5, 3, grad=True),
        normal(11, 3, grad=True),
    )
    return target, frozen, learners


@pytest.mark.parametrize("kind", ["mean", "none", "log_probs"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("chunk_rows", "has_bias"), [(None, False), (4, True)])
def test_a_head_with_an_adapter(kind, dtype, chunk_rows, has_bias, monkeypatch):
    target, (weight, bias), learners = operands(dtype)
    bias, written, multiply = bias if has_bias else None, [], products._multiply
    monkeypatch.setattr(
        products, "_multiply", lambda *a, **k: written.append(a[0].shape) or multiply(*a, **k)
    )
    found = results(
        kind, checked_head(learners[0], weight, bias, 0.5, chunk_rows, learners[1:]), target
    )

    x, low_input, low_weight = references = [exact(each) for each in learners]
    logits = 0.5 * (F.linear(x, exact(weight), exact(bias)) + low_input @ low_weight.t())
    expected = F.cross_entropy(logits.mT, target, reduction="mean" if kind == "mean" else "none")
    if kind == "log_probs":
        expected = expected - 0.5 * (logits.softmax(-1) * logits.log_softmax(-1)).sum(-1) * (
            target >= 0
        )
    ours = found, *torch.autograd.grad(found.sum() * 3, learners)
    theirs = expected, *torch.autograd.grad(expected.sum() * 3, references)
    for one, other in zip(ours, theirs, strict=True):
        assert_near_in_norm(one, other, max(1e-5, 3 * torch.finfo(dtype).eps))
    assert written
    assert weight.shape not in written


@pytest.mark.parametrize("kind", ["mean", "none", "log_probs"])
def test_the_operators_of_a_head_with_an_adapter(kind):
    target, (weight, bias), (x, *low_rank) = operands(torch.float32)
    names = checked_operators(
        lambda: results(kind, checked_head(x, weight, bias, 1, 4, low_rank), target)
    )
    assert len(names) == (1 if kind == "mean" else 2)
