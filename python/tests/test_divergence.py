"""`divergence` and `linear_divergence`, against the formula in f64."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import (
    DEVICE,
    assert_follows,
    assert_near,
    assert_near_in_norm,
    checked_operators,
    every_dtype,
    exact,
    needs_gpu,
    nodes,
    normal,
)

import rowfuse

every_beta = pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
TOLERANCE = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def formula(student, teacher, beta=0.0, temperature=1.0, mask=None, **caps):
    def softmax(logits, cap):
        logits = logits.double() if cap is None else cap * (logits.double() / cap).tanh()
        return (logits / temperature).softmax(-1)

    def kl(a, b):
        return (a * (a / b).log()).sum(-1)

    q = softmax(student, caps.get("student_softcap"))
    p = softmax(teacher.detach(), caps.get("teacher_softcap"))
    m = beta * p + (1 - beta) * q
    values = {0: kl(p, q), 1: kl(q, p)}.get(beta, beta * kl(p, m) + (1 - beta) * kl(q, m))
    return values if mask is None else values * mask


def tensor(values, grad=False):
    return torch.tensor(values, device=DEVICE, requires_grad=grad)


def heads(dtype=torch.float32, shape=(2, 5), classes=75):
    """The student's input and weight, and the teacher's, which are wider."""
    sizes = (*shape, 8), (classes, 8), (*shape, 16), (classes, 16)
    return [(normal(*size) * 0.6).to(dtype).requires_grad_() for size in sizes]


def some_rows(*shape):
    return (torch.arange(math.prod(shape), device=DEVICE) % 3 != 1).view(shape)


def unfused(x, w, teacher_x, teacher_w, **options):
    return formula(x @ w.T, teacher_x @ teacher_w.T, **options)


def assert_heads_follow(function, reference, tensors, tolerance=1e-5, scale=3.0):
    references = [exact(each) for each in tensors]
    found, expected = function(*tensors), reference(*references)
    assert found.dtype == torch.float32
    assert_near_in_norm(found, expected, tolerance)
    upstream = scale * (1 + torch.rand_like(found))
    found.backward(upstream)
    expected.backward(upstream.double())
    for each, wanted in zip(tensors, references, strict=True):
        assert (each.grad is None) == (wanted.grad is None)
        if each.grad is not None:
            assert_near_in_norm(each.grad, wanted.grad, tolerance)


@every_beta
@every_dtype
@pytest.mark.parametrize("classes", [75, 1032])
def test_logits_follow_the_formula(beta, dtype, classes):
    options = {"beta": beta, "temperature": 0.7, "mask": some_rows(2, 3)}
    student, teacher = (normal(2, 3, classes, dtype=dtype, grad=True) for _ in "st")
    function = partial(rowfuse.divergence, **options)
    [found] = assert_follows(function, partial(formula, **options), student, teacher)
    assert found.dtype == torch.float32
    assert nodes(found)["Divergence"] == 1


@pytest.mark.parametrize(
    "dtypes", [(torch.bfloat16, torch.float32), (torch.float32, torch.float16)]
)
def test_softcaps_and_any_layout_or_dtype_of_either_side(dtypes):
    options = {"beta": 0.5, "student_softcap": 2.0, "teacher_softcap": 3.0}

    def of_views(function):
        return lambda s, t: function(s[:, 1:, 1:], t.permute(1, 0, 2)[..., ::2], **options)

    student, teacher = (
        normal(2, 4, 41, dtype=dtypes[0], grad=True),
        normal(3, 2, 80, dtype=dtypes[1]),
    )
    assert_follows(of_views(rowfuse.divergence), of_views(formula), student, teacher)


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.fallback)], ids=str
)
@pytest.mark.parametrize(
    ("beta", "value", "slope"),
    [(0, 0.130812, 0.125), (0.5, 0.033822, 0.031927), (1, 0.143841, 0.137327)],
)
def test_known_values_beside_masked_classes_and_a_masked_row_of_nan(dtype, beta, value, slope):
    student = tensor([[0, 0, -math.inf], [math.nan] * 3]).to(dtype).requires_grad_()
    teacher = tensor([[2 * math.log(3), 0, -math.inf], [math.nan] * 3]).to(dtype)
    found = rowfuse.divergence(student, teacher, beta=beta, temperature=2, mask=tensor([7, 0]))
    found.sum().backward()
    assert found.tolist() == [pytest.approx(value, abs=1e-6), 0]
    assert student.grad[0, :2].tolist() == pytest.approx([-slope, slope], abs=1e-6)
    assert student.grad.flatten()[2:].tolist() == [0] * 4


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.fallback)], ids=str
)
def test_a_class_that_only_one_side_has(dtype):
    student = tensor([[0, -math.inf], [0, 0]]).to(dtype)
    ln2, jsd = math.log(2), 0.75 * math.log(4 / 3)
    for beta, values in [(0, [math.inf, ln2]), (1, [ln2, math.inf]), (0.5, [jsd, jsd])]:
        found = rowfuse.divergence(student, student.flip(0), beta=beta)
        assert found.tolist() == pytest.approx(values)


@every_beta
def test_nearly_equal_distributions_keep_their_digits(beta):
    teacher = 3 * normal(4, 5000)
    student = teacher + 1e-3 * normal(4, 5000)
    expected = formula(student, teacher, beta)
    assert expected.max() < 1e-6
    found = rowfuse.divergence(student, teacher, beta=beta)
    torch.testing.assert_close(found.double(), expected, rtol=2e-3, atol=0)
    assert not rowfuse.divergence(teacher.bfloat16(), teacher.bfloat16(), beta=beta).any()


def test_a_beta_just_inside_either_end_is_no_kl():
    for beta in (1e-60, 1 - 1e-12):
        assert rowfuse.divergence(normal(3, 40), normal(3, 40), beta=beta).max() < 1e-5


@every_beta
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("chunk_rows", [None, 4])
def test_heads_follow_the_formula(beta, reduction, chunk_rows):
    options = {"beta": beta, "temperature": 1.5, "mask": some_rows(2, 5)}
    options |= {"student_softcap": 4.0, "teacher_softcap": 6.0}

    def fused(x, w, teacher_x, teacher_w, bias, teacher_bias):
        return rowfuse.linear_divergence(
            *(x, w, teacher_x, teacher_w),
            student_bias=bias,
            teacher_bias=teacher_bias,
            student_logit_scale=0.5,
            teacher_logit_scale=2,
            reduction=reduction,
            chunk_rows=chunk_rows,
            **options,
        )

    def reference(x, w, teacher_x, teacher_w, bias, teacher_bias):
        teacher = F.linear(teacher_x, teacher_w, teacher_bias) * 2
        values = formula(F.linear(x, w, bias) * 0.5, teacher, **options)
        return {"mean": values.sum() / 7, "sum": values.sum(), "none": values}[reduction]

    assert_heads_follow(fused, reference, [*heads(), *(normal(75, grad=True) for _ in "st")])


@pytest.mark.parametrize(
    ("beta", "reduction", "cap"), [(0.0, "mean", None), (0.3, "none", 4.0), (1.0, "sum", None)]
)
def test_heads_on_our_products(own_products, beta, reduction, cap):
    shape, classes = ((3, 700), 5003) if DEVICE == "cuda" else ((2, 51), 203)
    options = {"beta": beta, "temperature": 1.5, "mask": some_rows(*shape), "teacher_softcap": cap}

    def fused(x, w, teacher_x, teacher_w, bias):
        own = {"student_bias": bias, "teacher_logit_scale": 0.5, "chunk_rows": 64}
        return rowfuse.linear_divergence(
            x, w, teacher_x, teacher_w, reduction=reduction, **own, **options
        )

    def reference(x, w, teacher_x, teacher_w, bias):
        values = formula(F.linear(x, w, bias), teacher_x @ teacher_w.T * 0.5, **options)
        total = values.sum()
        return {"mean": total / options["mask"].sum(), "sum": total, "none": values}[reduction]

    bias = normal(classes, dtype=torch.bfloat16, grad=True)
    assert_heads_follow(fused, reference, [*heads(torch.bfloat16, shape, classes), bias], 6e-3)
    assert own_products == {"divergence": 2 if reduction == "none" else 1}


def test_our_products_serve_autocast_and_leave_what_they_cannot(own_products):
    cast = torch.autocast(DEVICE, torch.bfloat16)(rowfuse.linear_divergence)
    assert_heads_follow(cast, lambda *it: unfused(*it).mean(), heads(), 2e-2)
    x, w = heads(torch.bfloat16)[:2]
    assert rowfuse.linear_divergence(x, w, x, w) == 0
    assert own_products == {"divergence": 2}
    rowfuse.linear_divergence(x, w, x, w, teacher_softcap=100.0)
    rowfuse.linear_divergence(x, w, *heads()[2:])
    assert own_products == {"divergence": 2}


@every_dtype
@pytest.mark.parametrize("teacher_dtype", [torch.float32, torch.float16], ids=str)
def test_the_heads_may_differ_in_dtype(dtype, teacher_dtype):
    tensors = [*heads(dtype)[:2], *heads(teacher_dtype)[2:]]
    fused = partial(rowfuse.linear_divergence, chunk_rows=4)
    tolerance = max(TOLERANCE[dtype], TOLERANCE[teacher_dtype])
    assert_heads_follow(fused, lambda *it: unfused(*it).mean(), tensors, tolerance)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_with_a_loss_scale_and_a_large_divisor(dtype):
    fused = partial(rowfuse.linear_divergence, reduction="sum", divisor=tensor(10**7))
    cast, tensors = torch.autocast(DEVICE, dtype)(fused), heads()
    assert_heads_follow(
        cast, lambda *it: unfused(*it).sum() / 1e7, tensors, TOLERANCE[dtype], 2**16
    )
    assert cast(*tensors) == fused(*(each.to(dtype) for each in tensors))


@pytest.mark.parametrize(
    ("reduction", "frozen", "products"), [("mean", False, 4), ("sum", True, 3), ("none", False, 6)]
)
def test_the_number_of_products_and_the_size_of_a_chunk(monkeypatch, reduction, frozen, products):
    shapes, addmm = [], torch.addmm

    def noting(*operands, **options):
        shapes.append(options["out"].shape)
        return addmm(*operands, **options)

    monkeypatch.setattr(torch, "addmm", noting)
    tensors = heads()
    tensors[1].requires_grad_(not frozen)
    rowfuse.linear_divergence(*tensors, reduction=reduction, chunk_rows=5).sum().backward()
    assert len(shapes) == 2 * products
    assert {shape[0] for shape in shapes if shape[1] == 75} == {5}


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_nan_in_masked_hidden_states_reaches_nothing(reduction):
    tensors, mask = heads(), some_rows(2, 5)

    def fused(x, w, teacher_x, teacher_w):
        spoilt = torch.zeros(2, 5, 1, device=DEVICE).masked_fill(~mask[..., None], math.nan)
        inputs = x + spoilt, w, teacher_x + spoilt, teacher_w
        return rowfuse.linear_divergence(*inputs, mask=mask, reduction=reduction).sum()

    assert_heads_follow(fused, lambda *it: unfused(*it, mask=mask).sum(), tensors)


@pytest.mark.parametrize("tokens", [0, 3])
def test_a_mean_over_no_row_is_nan_with_a_gradient_of_zeros(tokens):
    tensors = heads(shape=(tokens,))
    found = rowfuse.linear_divergence(*tensors, mask=torch.zeros(tokens, device=DEVICE).bool())
    found.backward()
    assert found.isnan()
    assert not any(each.grad.any() for each in tensors[:2])


def test_a_reverse_kl_in_f16_with_a_class_that_the_teacher_masks():
    x, weight = normal(64, 8, dtype=torch.float16), normal(20, 8, dtype=torch.float16, grad=True)
    bias = torch.zeros_like(weight[:, 0]).detach()
    bias[3], reference = torch.finfo(bias.dtype).min, exact(weight)
    rowfuse.linear_divergence(x, weight, x, weight.detach(), teacher_bias=bias, beta=1).backward()
    logits = F.linear(x.double(), reference)
    own, taught = logits.log_softmax(1), (logits.detach() + bias).log_softmax(1)
    (own.exp() * (own - taught)).sum(1).mean().backward()
    assert_near_in_norm(weight.grad, reference.grad, 1e-2)


def test_a_divisor_may_be_a_number_or_need_a_gradient():
    tensors, divisor = heads(), tensor(4.0, grad=True)
    of = partial(rowfuse.linear_divergence, *tensors, reduction="sum")
    of(divisor=divisor).backward()
    assert_near(of(divisor=4), unfused(*tensors).sum() / 4)
    assert_near(divisor.grad, -unfused(*tensors).sum() / 16)


def test_the_teacher_may_have_run_in_inference_mode():
    x, w, teacher_x, teacher_w = heads()
    with torch.inference_mode():
        hidden, logits = teacher_x * 1, teacher_x @ teacher_w.T
    [expected] = torch.autograd.grad(unfused(x, w, teacher_x, teacher_w).mean(), x)
    for found in (
        rowfuse.linear_divergence(x, w, hidden, teacher_w),
        rowfuse.divergence(x @ w.T, logits).mean(),
    ):
        assert_near(torch.autograd.grad(found, x)[0], expected)


@pytest.mark.fallback
@every_beta
def test_a_second_derivative(beta):
    def penalty(function):
        def of(x, *others):
            loss = function(x, *others, beta=beta, mask=some_rows(2, 5)).sum()
            return torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()

        return of

    fused = partial(rowfuse.linear_divergence, reduction="sum")
    assert_heads_follow(penalty(fused), penalty(unfused), heads())


@pytest.mark.usefixtures("fresh_compiler")
def test_both_compile_whole_for_any_number_of_tokens():
    def total(of_heads, of_logits, x, w, teacher_x, teacher_w, mask):
        tensors, options = (x, w, teacher_x, teacher_w), {"beta": 0.5, "mask": mask}
        values = of_heads(*tensors, reduction="none", **options)
        values = values + of_logits(x @ w.T, teacher_x @ teacher_w.T, **options)
        return values.sum() + of_heads(*tensors, reduction="mean")

    def reference(*tensors, reduction, **options):
        values = unfused(*tensors, **options)
        return values.mean() if reduction == "mean" else values

    compiled = torch.compile(total, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 7):
        mask = some_rows(2, tokens)
        fused = partial(compiled, rowfuse.linear_divergence, rowfuse.divergence, mask=mask)
        with torch._dynamo.config.patch(error_on_recompile=True):
            expected = partial(total, reference, formula, mask=mask)
            assert_heads_follow(fused, expected, heads(shape=(2, tokens)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_operators_pass_opcheck(request, dtype):
    if dtype is torch.bfloat16:
        request.getfixturevalue("own_products")
    tensors, mask = heads(dtype, (3,), 9), some_rows(3)
    names = checked_operators(
        lambda: [
            rowfuse.divergence(normal(3, 9, grad=True), normal(3, 9), mask=mask),
            rowfuse.linear_divergence(*tensors, mask=mask),
            rowfuse.linear_divergence(*tensors, reduction="none"),
        ]
    )
    assert {"divergence_backward", "linear_divergence", "linear_divergence_backward"} <= {*names}


@needs_gpu
def test_nothing_waits_for_the_gpu():
    tensors, mask = heads(torch.bfloat16), some_rows(2, 5)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = rowfuse.linear_divergence(*tensors, mask=mask, chunk_rows=4)
        found.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_near_in_norm(found, unfused(*map(exact, tensors), mask=mask).sum() / 7, 2e-2)


def test_bad_arguments_are_named():
    x, w, teacher_x, teacher_w = tensors = heads()
    of_logits = partial(rowfuse.divergence, normal(4, 2))
    of_heads = partial(rowfuse.linear_divergence, *tensors)
    for message, call in {
        "student has 2 classes, but the teacher has 3": lambda: of_logits(normal(4, 3)),
        "`teacher` has shape": lambda: of_logits(normal(3, 2)),
        "`beta`": lambda: of_logits(normal(4, 2), beta=1.5),
        "`temperature`": lambda: of_heads(temperature=0),
        "`mask` has shape": lambda: of_heads(mask=some_rows(10)),
        "`mask` has dtype": lambda: of_heads(mask=normal(2, 5)),
        "`reduction`": lambda: of_heads(reduction="batchmean"),
        "`divisor`": lambda: of_heads(divisor=2),
        "`teacher_bias`": lambda: of_heads(teacher_bias=normal(3)),
        "`student_logit_scale`": lambda: of_heads(student_logit_scale=math.inf),
        "75 classes, .* 74": lambda: rowfuse.linear_divergence(x, w, teacher_x, teacher_w[1:]),
        "`teacher_weight`": lambda: rowfuse.linear_divergence(x, w, teacher_x, w),
        "`teacher_input`": lambda: rowfuse.linear_divergence(x, w, teacher_x[0], teacher_w),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
