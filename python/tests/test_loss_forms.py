import pytest
import torch
import torch.nn.functional as F
from support import DEVICE
from torch.testing import assert_close

import rowfuse


def batch(classes=1031, dtype=torch.float32):
    logits = torch.randn(6, classes, device=DEVICE).to(dtype).requires_grad_()
    return logits, torch.tensor([3, -100, 0, 7, 1, 2], device=DEVICE)


def with_gradient(loss, logits):
    return loss, *torch.autograd.grad(loss.sum(), logits)


@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize("kind", [int, torch.int64, torch.int32, torch.float32, torch.float64])
def test_a_divisor(kind, reduction):
    logits, target = batch()
    divisor = 7 if kind is int else torch.tensor([7], dtype=kind, device=DEVICE)
    found = rowfuse.cross_entropy(logits, target, reduction=reduction, divisor=divisor)
    expected = F.cross_entropy(logits, target, reduction=reduction) / 7
    assert_close(with_gradient(found, logits), with_gradient(expected, logits))


def test_a_divisor_gets_its_own_gradient_and_a_mean_takes_none():
    logits, target = batch()
    divisor = torch.tensor(4.0, device=DEVICE, requires_grad=True)
    loss = rowfuse.cross_entropy(logits, target, reduction="sum", divisor=divisor)
    assert_close(torch.autograd.grad(loss, divisor)[0], -loss.detach() / 4)
    with pytest.raises(ValueError, match="a mean has its own `divisor`"):
        rowfuse.cross_entropy(logits, target, divisor=4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_last_upstream_gradient_is_expected_and_changes_no_bit(dtype):
    logits, target = batch(4099, dtype)

    def run(upstream):
        loss = rowfuse.cross_entropy(logits, target)
        expected, _ = loss.grad_fn.bet
        [gradient] = torch.autograd.grad(loss, logits, torch.full_like(loss, upstream))
        return expected, gradient.cpu()

    run(1.0)
    (lost, first), (won, second) = run(0.375), run(0.375)
    assert (lost, won) == (1.0, 0.375)
    assert torch.equal(first, second)
    reference = torch.autograd.grad(F.cross_entropy(logits.float(), target) * 0.375, logits)[0]
    assert_close(first, reference.cpu())
    run(float("nan"))
    assert run(1.0)[0] == 1.0


def test_a_confident_row_keeps_its_small_loss():
    logits = torch.tensor([[17.0, 0.0]], device=DEVICE, requires_grad=True)
    loss = rowfuse.cross_entropy(logits, torch.tensor([0], device=DEVICE))
    loss.backward()
    found = [loss.item(), *logits.grad[0].tolist()]
    assert found == pytest.approx([4.14e-8, -4.14e-8, 4.14e-8], rel=1e-3, abs=0)
