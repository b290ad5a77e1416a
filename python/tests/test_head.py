"""`linear_cross_entropy` and its module."""

import pytest
import torch
import torch.nn.functional as F
from support import (
    DEVICE,
    assert_near,
    assert_near_in_norm,
    every_dtype,
    exact,
    indices,
    loss_formula,
    needs_gpu,
    normal,
)
from torch.utils.checkpoint import checkpoint

import rowfuse
from rowfuse._ops.head import products

TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}
CLASSES = 37


def operands(dtype=torch.float32, tokens=7, classes=CLASSES):
    x, bias = normal(tokens, 8, dtype=dtype, grad=True), normal(classes, dtype=dtype, grad=True)
    weight, target = normal(classes, 8, dtype=dtype, grad=True), indices(classes, tokens)
    target[1::3] = -100
    return (x, weight, bias), target


def fused(tensors, target, **keywords):
    x, weight, bias = tensors
    return rowfuse.linear_cross_entropy(x, weight, target, linear_bias=bias, **keywords)


def formula(tensors, target, logit_scale=1.0, chunk_rows=None, skip_ignored=False, **keywords):
    return loss_formula(F.linear(*tensors) * logit_scale, target, **keywords)


def assert_is_the_formula(tensors, target, tolerance, function=fused, upstream=1.0, **keywords):
    references = [exact(each) for each in tensors]
    loss, expected = function(tensors, target, **keywords), formula(references, target, **keywords)
    assert_near_in_norm(loss, expected, tolerance)
    for each in (loss, expected):
        (each * upstream).sum().backward()
    for tensor, reference in zip(tensors, references, strict=True):
        if tensor is not None and tensor.requires_grad:
            assert_near_in_norm(tensor.grad, reference.grad, tolerance)
    return loss


@every_dtype
@pytest.mark.parametrize("chunk_rows", [None, 3])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("has_options", [False, True])
def test_it_is_the_loss_of_the_linear_layer(dtype, chunk_rows, reduction, has_options):
    tensors, target = operands(dtype)
    keywords = {"chunk_rows": chunk_rows, "reduction": reduction}
    if has_options:
        keywords |= {"weight": 50 * normal(CLASSES).abs(), "label_smoothing": 0.1, "z_loss": 0.1}
        keywords |= {"softcap": 3.0, "logit_scale": 0.7, "upstream": 0.3}
        target = target.int()
    else:
        tensors = *tensors[:2], None
    if reduction == "none":
        keywords["upstream"] = normal(len(target))
    assert assert_is_the_formula(tensors, target, TOLERANCES[dtype], **keywords).dtype == dtype


def test_each_row_has_its_own_upstream_gradient():
    x, weight = torch.tensor([[1.0], [2.0]], device=DEVICE), normal(2, 1).zero_().requires_grad_()
    loss = rowfuse.linear_cross_entropy(x, weight, indices(1, 2), reduction="none")
    loss.backward(torch.tensor([0.0, 3.0], device=DEVICE))
    assert_near(weight.grad, torch.tensor([[-3.0], [3.0]], device=DEVICE))


@pytest.mark.parametrize(
    ("keywords", "expected"), [({"logit_scale": 0.25}, 1.313262), ({"softcap": 2}, 2.063836)]
)
def test_the_transform_of_the_logits(keywords, expected):
    x, weight = torch.ones(1, 1, device=DEVICE), torch.tensor([[4.0], [0.0]], device=DEVICE)
    loss = rowfuse.linear_cross_entropy(x, weight, indices(1, 1) + 1, **keywords)
    assert loss.item() == pytest.approx(expected)


@pytest.mark.parametrize("chunk_rows", [None, 2])
def test_a_large_odd_vocabulary(chunk_rows):
    tensors, target = operands(torch.bfloat16, tokens=3, classes=50257)
    assert_is_the_formula(tensors, target, 3e-2, chunk_rows=chunk_rows)


@pytest.mark.parametrize("shape", [(8,), (2, 3, 8)])
def test_any_leading_dimensions(shape):
    x, weight, target = normal(*shape[::-1]), normal(5, 8), indices(5, *shape[:-1] or (1,))
    x, target = x.permute(*reversed(range(x.dim()))), target.reshape(shape[:-1])
    expected = loss_formula(F.linear(x, weight).view(-1, 5), target.view(-1), reduction="none")
    found = rowfuse.linear_cross_entropy(x, weight, target, reduction="none", ignore_index=None)
    assert_near(found, expected.view(target.shape))


@pytest.fixture
def multiplied(monkeypatch):
    """The shape of each matrix product's result."""
    shapes, multiply = [], products._multiply

    def spy(out, *arguments, **keywords):
        shapes.append(tuple(out.shape))
        multiply(out, *arguments, **keywords)

    monkeypatch.setattr(products, "_multiply", spy)
    return shapes


@every_dtype
@pytest.mark.parametrize("trained", [0, 1, 2])
def test_only_the_products_that_are_needed(dtype, trained, multiplied):
    (x, weight, _), target = operands(dtype, tokens=6)
    x.requires_grad_(trained > 0), weight.requires_grad_(trained > 1)
    loss = rowfuse.linear_cross_entropy(x, weight, target, chunk_rows=3)
    if trained:
        (loss * 3).backward()
    assert multiplied == 2 * [(3, CLASSES), (3, 8), (CLASSES, 8)][: trained + 1]


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_ignored_rows_can_be_skipped(reduction, multiplied):
    (x, weight, _), target = operands()
    assert_is_the_formula((x, weight, None), target, 1e-5, reduction=reduction, skip_ignored=True)
    assert multiplied[0] == (5, CLASSES)


def test_dweight_is_summed_in_f32():
    # In bf16, a sum of 300 halves would stop at 128.
    x, weight = normal(300, 1, dtype=torch.bfloat16).fill_(1), normal(2, 1, dtype=torch.bfloat16)
    weight.zero_().requires_grad_()
    rowfuse.linear_cross_entropy(
        x, weight, indices(1, 300), reduction="sum", chunk_rows=1
    ).backward()
    assert weight.grad.flatten().tolist() == [-150, 150]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("input_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_autocast(dtype, input_dtype, reduction):
    (x, *others), target = operands()
    tensors = x.detach().to(input_dtype).requires_grad_(), *others
    function = torch.autocast(DEVICE, dtype)(fused)
    loss = assert_is_the_formula(tensors, target, 2e-2, function, reduction=reduction, chunk_rows=4)
    assert loss.dtype == torch.float32


def test_a_loss_scale_keeps_the_gradients_of_f16_tensors_under_bf16_autocast():
    tensors, target = operands(torch.float16)
    with torch.autocast(DEVICE, torch.bfloat16):
        loss = fused(tensors, target, reduction="sum", divisor=2**24)
    (loss * 2**24).backward()
    references = [*map(exact, tensors)]
    formula(references, target, reduction="sum").backward()
    for found, expected in zip(tensors, references, strict=True):
        assert_near_in_norm(found.grad, expected.grad, 2e-2)


def test_a_loss_scale_keeps_small_f16_gradients():
    # Each class but the target has a gradient of about 1e-9, which is 0 in f16.
    x, weight = normal(2, 8).abs(), (normal(1000, 8) / 100).requires_grad_()
    target, reference = indices(1, 2), exact(weight)
    keywords = {"weight": torch.full((1000,), 1e-6, device=DEVICE), "reduction": "sum"}
    with torch.autocast(DEVICE, torch.float16):
        (rowfuse.linear_cross_entropy(x, weight, target, **keywords) * 2**16).backward()
    (formula((x.double(), reference), target, **keywords) * 2**16).backward()
    assert_near_in_norm(weight.grad[1:], reference.grad[1:], 2e-3)


@every_dtype
@pytest.mark.parametrize(("tokens", "skip_ignored"), [(0, False), (4, False), (4, True)])
def test_no_target_gives_nan_with_a_gradient_of_zeros(dtype, tokens, skip_ignored):
    tensors, target = operands(dtype, tokens)
    loss = fused(tensors, target.fill_(-100), skip_ignored=skip_ignored)
    assert loss.isnan()
    assert not any(each.any() for each in torch.autograd.grad(loss, tensors))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(use_reentrant):
    def checkpointed(tensors, target):
        return checkpoint(lambda *each: fused(each, target), *tensors, use_reentrant=use_reentrant)

    assert_is_the_formula(*operands(), 1e-5, checkpointed, upstream=3.0)


@pytest.mark.parametrize(("dtype", "reduction"), [(torch.bfloat16, "mean"), (torch.float, "none")])
def test_compiling(dtype, reduction):
    torch.compiler.reset()
    compiled = torch.compile(fused, fullgraph=True, backend="aot_eager")
    keywords = {"reduction": reduction, "upstream": 3.0, "skip_ignored": True}
    for tokens in (7, 5):
        assert_is_the_formula(*operands(dtype, tokens), TOLERANCES[dtype], compiled, **keywords)


@pytest.mark.fallback
def test_what_goes_to_pytorch():
    assert_is_the_formula(*operands(torch.float64), 1e-12, softcap=2.0, logit_scale=0.5)
    tensors, target = operands()
    soft = normal(7, CLASSES).softmax(1)
    assert_near(fused(tensors, soft), F.cross_entropy(F.linear(*tensors), soft))
    seconds = []
    for function in (fused, formula):
        (first,) = torch.autograd.grad(function(tensors, target), tensors[0], create_graph=True)
        seconds += torch.autograd.grad(first.square().sum(), tensors[1])
    assert_near(*seconds)


def test_the_module():
    keywords = {"weight": normal(CLASSES).abs(), "reduction": "sum", "ignore_index": 3}
    keywords |= {"label_smoothing": 0.1, "z_loss": 0.1, "softcap": 2.0, "logit_scale": 3.0}
    module = rowfuse.LinearCrossEntropyLoss(8, CLASSES, bias=True, device=DEVICE, **keywords)
    assert list(module.state_dict()) == ["weight", "linear.weight", "linear.bias"]
    tensors, target = (normal(7, 8), *module.parameters()), torch.arange(7, device=DEVICE)
    assert_is_the_formula(
        tensors, target, 1e-5, lambda *_, **__: module(tensors[0], target), **keywords
    )


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("input", [1.0], TypeError),
        ("input", torch.zeros(3, 8, dtype=torch.int32), TypeError),
        ("linear_weight", torch.zeros(8, 5), ValueError),
        ("linear_weight", torch.zeros(5, 8).half(), TypeError),
        ("linear_bias", torch.zeros(8), ValueError),
        ("target", torch.zeros(4).long(), ValueError),
        ("target", torch.zeros(3).bool(), TypeError),
        ("weight", torch.zeros(8), ValueError),
        ("reduction", "max", ValueError),
        ("softcap", 0, ValueError),
        ("logit_scale", float("nan"), ValueError),
        ("chunk_rows", 0, ValueError),
        ("chunk_rows", 1.5, TypeError),
    ],
)
def test_a_bad_argument_is_named(name, value, error):
    arguments = {"input": normal(3, 8), "linear_weight": normal(5, 8), "target": indices(5, 3)}
    arguments[name] = value.to(DEVICE) if torch.is_tensor(value) else value
    with pytest.raises(error, match=f"`{name}`"):
        rowfuse.linear_cross_entropy(**arguments)


@pytest.mark.parametrize("width", [64, 4096])
def test_the_default_chunk_is_bounded_and_saves_memory(width):
    most = products.rows_per_chunk(10**8, width, True)
    for tokens in range(1, 50_000, 97):
        rows = products.rows_per_chunk(tokens, width, True)
        assert 0 < rows <= min(tokens, 2 * most + width)
        # In 16-bit columns: a chunk with the f32 sum, against all the logits with the gradient.
        assert rows == tokens or rows + 2 * width <= tokens + width


@needs_gpu
def test_memory_grows_only_by_the_inputs_gradient():
    def peak(tokens):
        (x, weight, _), target = operands(torch.bfloat16, tokens, 50257)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        rowfuse.linear_cross_entropy(x, weight, target).backward()
        return torch.cuda.max_memory_allocated() - before

    assert peak(2**17) < peak(2**16) + 2**23


@needs_gpu
def test_a_cuda_graph():
    tensors, target = operands(torch.bfloat16)

    def step():
        loss = fused(tensors, target, chunk_rows=3, skip_ignored=is_capturing)
        return loss.detach(), *torch.autograd.grad(loss, tensors)

    stream, graph, is_capturing = torch.cuda.Stream(), torch.cuda.CUDAGraph(), False
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        is_capturing = True
        captured = step()
    is_capturing = False
    target.random_(CLASSES)
    graph.replay()
    torch.testing.assert_close(captured, step())
