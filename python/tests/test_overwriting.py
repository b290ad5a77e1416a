"""In-place calls give the right gradient or an error, and an error changes nothing."""

import pytest
import torch
from support import DEVICE, assert_near, exact, indices, loss_formula, norm_formula, normal
from torch.utils.checkpoint import checkpoint

import rowfuse


def with_hooks(function, x):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
        return function(x)


@pytest.mark.parametrize(
    "run", [lambda function, x: checkpoint(function, x, use_reentrant=False), with_hooks]
)
def test_saved_tensor_hooks_do_not_hide_an_overwrite(run):
    def both_losses(x):
        z = x * 1
        return z.logsumexp(1).sum() + rowfuse.cross_entropy(z, indices(1, 1), inplace=True)

    x = torch.tensor([[1.0, 0.0]], device=DEVICE, requires_grad=True)
    run(both_losses, x).backward()
    assert x.grad[0].tolist() == pytest.approx([0.462117, 0.537883], abs=1e-5)


def sum_of_losses(loss, parts):
    targets = (torch.ones(part.shape[:-1], device=DEVICE).long() for part in parts)
    return sum(loss(part.movedim(-1, 1), each) for part, each in zip(parts, targets, strict=True))


def in_place(logits, target):
    return rowfuse.cross_entropy(logits, target, inplace=True)


@pytest.mark.parametrize(
    "split",
    [
        *(lambda z, dim=dim: z.chunk(3, dim) for dim in range(3)),
        lambda z: (z[:, ::2], z[:, 1::2]),
        lambda z: (z[0], z[1:, :2], z[1:, 2:]),
    ],
)
def test_losses_on_disjoint_parts_of_one_tensor(split):
    leaf = normal(3, 6, 12, grad=True)
    reference, logits = exact(leaf), leaf.clone()
    sum_of_losses(in_place, split(logits)).backward()
    sum_of_losses(loss_formula, split(reference)).backward()
    assert_near(leaf.grad, reference.grad)
    assert torch.equal(logits, leaf)


@pytest.mark.parametrize("split", [lambda z: (z, z), lambda z: (z[1:], z.flatten(0, 1))])
def test_a_loss_whose_logits_another_has_overwritten(split):
    loss = sum_of_losses(in_place, split(normal(3, 6, 12, grad=True).clone()))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_logits_that_the_caller_changed():
    logits = normal(3, 6, 12, grad=True).clone()
    loss = sum_of_losses(in_place, (logits[:1], logits[1:]))
    logits.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def made_in_inference_mode():
    with torch.inference_mode():
        return normal(4, 8)


def viewed_without_gradients():
    base = normal(4, 8, grad=True).clone()
    with torch.no_grad():
        return base[:]


@pytest.mark.parametrize("name", ["input", "residual"])
@pytest.mark.parametrize(
    ("refused", "grad"),
    [
        (lambda: normal(4, 8, grad=True), True),
        (lambda: normal(5, 8, grad=True)[1:], True),
        (lambda: normal(8, 8, grad=True).clone().chunk(2)[0], True),
        (viewed_without_gradients, True),
        (made_in_inference_mode, True),
        (lambda: normal(8).expand(4, 8), True),
        (lambda: normal(4, 1).expand(4, 8), False),
    ],
)
def test_a_norm_that_raises_has_written_nothing(name, refused, grad):
    tensors = {"input": normal(4, 8), "residual": normal(4, 8), name: refused()}
    before = {key: each.detach().clone() for key, each in tensors.items()}
    with pytest.raises((RuntimeError, ValueError), match=f"`{name}`"):
        rowfuse.rms_norm(
            normalized_shape=(8,), weight=normal(8, grad=grad), inplace=True, **tensors
        )
    assert all(torch.equal(tensors[key], before[key]) for key in tensors)


def test_an_inference_tensor_with_awkward_strides_is_written_whole():
    x, residual = normal(8, 4), made_in_inference_mode().t()
    total = x + residual
    rowfuse.rms_norm(x, (4,), eps=1e-5, residual=residual, inplace=True)
    assert torch.equal(residual, total)
    assert_near(x, norm_formula(False, total))
