import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_near, every_dtype, exact, indices, loss_formula, normal
from torch.utils.checkpoint import checkpoint

import rowfuse

every_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])


def compare(logits, target, upstream=None, view=lambda x: x, **options):
    """Checks the loss, with and without autograd, and the gradient."""
    reference, before = exact(logits), logits.clone()
    expected = loss_formula(view(reference), target, **options)
    with torch.no_grad():
        assert_near(rowfuse.cross_entropy(view(logits), target, **options), expected)
    loss = rowfuse.cross_entropy(view(logits), target, **options)
    assert loss.dtype == logits.dtype
    assert_near(loss, expected)
    upstream = torch.ones_like(loss) if upstream is None else upstream
    loss.backward(upstream)
    expected.backward(upstream.double())
    assert_near(logits.grad, reference.grad)
    assert torch.equal(logits, before)


@every_dtype
@every_reduction
@pytest.mark.parametrize("classes", [10, 1001])
@pytest.mark.parametrize("unit_upstream", [True, False])
def test_values_and_gradients(dtype, reduction, classes, unit_upstream):
    target = indices(classes, 6)
    target[2] = -100
    upstream = None if unit_upstream else normal(*[6][: reduction == "none"], dtype=dtype)
    compare(normal(6, classes, dtype=dtype, grad=True), target, upstream, reduction=reduction)


def test_a_real_vocabulary():
    compare(normal(2, 50257, dtype=torch.bfloat16, grad=True), indices(50257, 2).int())


@every_reduction
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"ignore_index": 3},
        {"label_smoothing": 0.1},
        {"z_loss": 0.01},
        {"softcap": 1.5},
        {"ignore_index": 3, "label_smoothing": 0.1, "z_loss": 0.01, "softcap": 1.5},
    ],
    ids="+".join,
)
def test_options(reduction, weighted, options):
    target = indices(37, 8)
    target[1] = 3
    weight = normal(37).abs() if weighted else None
    compare(normal(8, 37, grad=True), target, weight=weight, reduction=reduction, **options)


@every_reduction
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x.permute(0, 3, 1, 2),
        lambda x: x[:, :-1, 0].transpose(1, 2),
        lambda x: x[0, 0, :, :7],
        lambda x: x[0, 0].t(),
    ],
    ids=["image", "classes last", "shifted tokens", "padded vocabulary", "transposed"],
)
def test_views_and_further_dimensions(reduction, view):
    logits = normal(2, 3, 4, 9, grad=True)
    batch, classes, *rest = view(logits).shape
    target = indices(classes, batch, *rest, 2)[..., 0]
    compare(logits, target, view=view, reduction=reduction)


@every_reduction
@pytest.mark.parametrize(
    ("shape", "target"), [((5,), 2), ((0, 5), []), ((2, 5), [-100, -100])], ids=str
)
def test_one_row_no_rows_and_no_valid_rows(reduction, shape, target):
    logits, target = normal(*shape, grad=True), torch.tensor(target, device=DEVICE).long()
    results = []
    for function in (rowfuse.cross_entropy, F.cross_entropy):
        loss = function(logits, target, reduction=reduction)
        results.append((loss, torch.autograd.grad(loss.sum(), logits)))
    torch.testing.assert_close(*results, equal_nan=True)


def test_the_deprecated_arguments():
    logits, target = normal(4, 9), indices(9, 4)
    with pytest.warns(UserWarning, match="deprecated"):
        loss = rowfuse.cross_entropy(logits, target, size_average=False)
    assert_near(loss, loss_formula(logits, target, reduction="sum"))


def test_later_backwards_neither_reuse_nor_change_the_first_gradient():
    logits, target = normal(4, 33, grad=True), indices(33, 4)
    reference = exact(logits)
    loss_formula(reference, target).backward()
    loss = rowfuse.cross_entropy(logits, target)
    total = 0.0
    for upstream in (1.0, 1.0, 3.0, 1.0):
        (upstream * loss).backward(retain_graph=True)
        total += upstream
        assert_near(logits.grad, total * reference.grad)


def test_the_forwards_gradient_becomes_grad_without_a_copy():
    logits = normal(4, 33, grad=True)
    loss = rowfuse.cross_entropy(logits, indices(33, 4))
    address = loss.grad_fn.saved_tensors[-1].data_ptr()
    loss.backward()
    assert logits.grad.data_ptr() == address


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    logits, target = normal(4, 33, grad=True), indices(33, 4)
    reference = exact(logits)
    checkpoint(rowfuse.cross_entropy, logits, target, use_reentrant=reentrant).backward()
    loss_formula(reference, target).backward()
    assert_near(logits.grad, reference.grad)


def test_a_loss_scale_keeps_an_f16_gradient_from_underflow():
    logits, target = normal(16, 512, dtype=torch.float16, grad=True), indices(512, 16)
    reference = exact(logits)
    with torch.autocast(DEVICE, torch.float16):
        loss = rowfuse.cross_entropy(logits, target)
    (65536 * loss).backward()
    (65536 * loss_formula(reference, target)).backward()
    torch.testing.assert_close(logits.grad.double(), reference.grad, rtol=1e-3, atol=0)


def test_autocast_gives_pytorchs_dtype():
    logits, target = normal(4, 33, dtype=torch.bfloat16), indices(33, 4)
    with torch.autocast(DEVICE, torch.bfloat16):
        loss = rowfuse.cross_entropy(logits, target)
        assert loss.dtype == F.cross_entropy(logits, target).dtype
    assert_near(loss, loss_formula(logits, target))


def test_in_place_writes_the_gradient_over_the_logits():
    leaf, target = normal(4, 33, grad=True), indices(33, 4)
    reference, logits = exact(leaf), leaf.clone()
    loss = rowfuse.cross_entropy(logits, target, inplace=True)
    assert torch.equal(logits, leaf)
    loss.backward(retain_graph=True)
    loss_formula(reference, target).backward()
    assert_near(leaf.grad, reference.grad)
    assert torch.equal(logits, leaf.grad)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_autograd_sees_that_the_logits_were_overwritten():
    # The backward of tanh reads its result.
    logits = normal(4, 33, grad=True).tanh()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        rowfuse.cross_entropy(logits, indices(33, 4), inplace=True).backward()


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(("value", "bad"), [(3, 0), (-100, 0), (4, 1), (-1, 1), (2**32 + 1, 1)])
def test_a_target_out_of_range(grad, value, bad):
    flag = torch.zeros((), dtype=torch.int32, device=DEVICE)
    target = torch.tensor([0, value], device=DEVICE)
    loss = rowfuse.cross_entropy(normal(2, 4, grad=grad), target, reduction="none", bad_target=flag)
    assert flag.item() == bad
    assert loss.isnan().tolist() == [False, bool(bad)]
