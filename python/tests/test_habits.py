"""What PyTorch's own operators allow or refuse, every operation of ours does too."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_near, indices, needs_gpu, nodes, normal
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import rowfuse
from rowfuse._ops.cross_entropy import LossSettings, stand_in_loss


def constant(*shape):
    return torch.arange(1, torch.Size(shape).numel() + 1, device=DEVICE).view(shape).sin()


def labels():
    return torch.tensor([1, 0, 7], device=DEVICE)


def rope(x, **options):
    q, table = x[None, None], constant(1, 3, 128)
    return rowfuse.rope(q, None, table, table, **options)[0]


def head(function, x, **options):
    return function(x, constant(9, 128), labels(), **options)


# Each takes a matrix of 3 x 128, whose values its backward reads.
CALLS = {
    "rms_norm": lambda x: rowfuse.rms_norm(x, (128,), constant(128)),
    "layer_norm": lambda x: rowfuse.layer_norm(x, (128,)),
    "gated": lambda x: rowfuse.rms_norm(x, (128,), gate=x, groups=2),
    "modulated": lambda x: rowfuse.layer_norm(x, (128,), modulation=(constant(128), None)),
    "glu": lambda x: rowfuse.glu(x, x),
    "rope": lambda x: rope(x, q_weight=constant(128)),
    "cross_entropy": lambda x: rowfuse.cross_entropy(x, labels(), reduction="none"),
    "log_prob": lambda x: rowfuse.log_probs(x, labels()).log_prob,
    "entropy": lambda x: rowfuse.log_probs(x, labels()).entropy,
    "head": lambda x: head(rowfuse.linear_cross_entropy, x, reduction="none"),
    "head's log_prob": lambda x: head(rowfuse.linear_log_probs, x).log_prob,
}
FP8_CALLS = {
    "rows": lambda x: rowfuse.rms_norm_fp8(x, (128,)),
    "one scale": lambda x: rowfuse.layer_norm_fp8(x, (128,), scale=constant(2)[1], transposed=True),
    "blocks": lambda x: rowfuse.rms_norm_fp8(x, (128,), block=128),
    "glu": lambda x: rowfuse.glu_fp8(x, x),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
every_fp8_call = pytest.mark.parametrize("call", FP8_CALLS.values(), ids=FP8_CALLS)


def gradient(function, x):
    y = function(x)
    return torch.autograd.grad(y, x, constant(*y.shape))[0]


def with_aliasing_hooks(function, x):
    with saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
        return function(x)


def checkpointed(function, x):
    return checkpoint(function, x, use_reentrant=False)


@every_call
def test_a_result_may_be_masked_in_place(call):
    x = normal(3, 128, grad=True)
    assert_close(gradient(lambda x: call(x).mul_(0.5), x), gradient(lambda x: call(x) * 0.5, x))


@every_call
@pytest.mark.parametrize("run", [checkpointed, with_aliasing_hooks])
def test_hooks_do_not_hide_a_write_to_what_was_saved(call, run):
    def block(x, writes):
        x = x * 1
        y = call(x)
        x = x.add_(1) if writes else x + 1
        return y.sum() + x.square().sum()

    x, harmless = normal(3, 128, grad=True), partial(block, writes=False)
    assert_close(gradient(partial(run, harmless), x), gradient(harmless, x))
    with pytest.raises(RuntimeError, match="inplace"):
        gradient(partial(run, partial(block, writes=True)), x)


def test_a_step_under_offloading_is_no_error():
    module, x = rowfuse.RMSNorm(8, device=DEVICE), normal(3, 8, grad=True)
    with save_on_cpu():
        y = module(x)
    with torch.no_grad():
        module.weight.mul_(1)
    assert_close(gradient(lambda _: y, x), gradient(module, x))


@pytest.mark.parametrize("name", ["input", "residual"])
def test_a_norm_in_place_under_hooks(name):
    def block(x, is_needed=False, inplace=True):
        written = x.exp() if is_needed else x * 2
        tensors = {"input": x + 1, "residual": x + 2, name: written}
        y, total = rowfuse.rms_norm(normalized_shape=(8,), inplace=inplace, **tensors)
        assert (y is tensors["input"]) == inplace
        return y * total

    x = normal(3, 8, grad=True)
    expected = gradient(partial(block, inplace=False), x)
    assert_close(gradient(partial(checkpointed, block), x), expected)
    for run in (checkpointed, with_aliasing_hooks):
        with pytest.raises(RuntimeError, match="inplace"):
            gradient(partial(run, partial(block, is_needed=True)), x)


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize("history", ["leaves", "apart", "shared"])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_backward_through_q_and_later_through_k(normed, history, order):
    leaves, table = [normal(1, heads, 3, 8, grad=True) for heads in (4, 2)], normal(1, 3, 8)
    weights = [normal(8, grad=True) if normed else None for _ in range(2)]

    def results():
        q, k = leaves if history == "leaves" else (each.sin() for each in leaves)
        if history == "shared":
            q, k = (each.sin() for each in (torch.cat(leaves, 1) + 1).split([4, 2], 1))
            sources.extend([q, k])
        return rowfuse.rope(q, k, table, table, q_weight=weights[0], k_weight=weights[1])

    sources = []
    joint, apart = results(), results()
    assert nodes(torch.cat(apart, 1))["Rope"] == (2 if history == "apart" else 1)
    inputs = [
        [leaf] + ([weight] if normed else []) for leaf, weight in zip(leaves, weights, strict=True)
    ]
    wanted = inputs[0] + inputs[1]
    expected = torch.autograd.grad(sum(each.square().sum() for each in joint), wanted)
    if history == "shared":
        # Only a backward that stops short of where they meet can be followed by another.
        found = [
            torch.autograd.grad(apart[side].square().sum(), sources[2 + side]) for side in order
        ]
        again = results()
        expected = torch.autograd.grad(sum(each.square().sum() for each in again), sources[4:])
        assert_close([each[0] for each in found], [expected[side] for side in order])
        return
    apart[order[0]].square().sum().backward()
    assert all(each.grad is None for each in inputs[order[1]])
    with pytest.raises(RuntimeError, match="a second time"):
        apart[order[0]].square().sum().backward()
    apart[order[1]].square().sum().backward()
    assert_close([each.grad for each in wanted], expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("upstream", [1.0, 0.25])
@pytest.mark.parametrize("write", [torch.Tensor.detach, lambda it: it.data], ids=["detach", "data"])
def test_the_stand_ins_logits_may_change(dtype, reduction, upstream, write):
    leaf = normal(3, 9, dtype=dtype, grad=True)
    expected = F.cross_entropy(leaf.double(), labels(), reduction=reduction).sum() * upstream
    [expected], logits = torch.autograd.grad(expected, leaf), leaf * 1
    loss = stand_in_loss(logits, labels(), None, LossSettings(reduction, -100, 0.0, 0.0, None))
    write(logits).mul_(2)
    for keeps in (True, False):
        assert_near(
            torch.autograd.grad(loss.sum() * upstream, leaf, retain_graph=keeps)[0], expected
        )


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    ("dtype", "reduction"),
    [(torch.float32, "mean"), (torch.float16, "sum"), (torch.float32, "none")],
)
def test_the_stand_ins_logits_may_change_after_compiled_code(dtype, reduction):
    def model(leaf):
        logits, settings = leaf * 2, LossSettings(reduction, -100, 0.0, 0.0, None)
        return stand_in_loss(logits, target, None, settings), logits

    leaf, target = normal(3, 9, dtype=dtype, grad=True), labels()
    expected = F.cross_entropy(leaf.double() * 2, target, reduction=reduction).sum() / 4
    [expected] = torch.autograd.grad(expected, leaf)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for write in (lambda it: it.data, torch.Tensor.detach):
        loss, logits = compiled(leaf)
        write(logits).mul_(2)
        assert_near(torch.autograd.grad(loss.sum() / 4, leaf)[0], expected)


@pytest.mark.fallback
def test_the_stand_ins_second_derivative_needs_the_logits():
    def second(loss):
        [first] = torch.autograd.grad(loss, logits, create_graph=True)
        return torch.autograd.grad(first.square().sum(), logits)

    logits, settings = normal(3, 9, grad=True), LossSettings("mean", -100, 0.0, 0.0, None)
    losses = [stand_in_loss(logits, labels(), None, settings) for _ in range(2)]
    assert_close(second(losses[0]), second(F.cross_entropy(logits, labels())))
    logits.data.mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        second(losses[1])


@pytest.mark.fallback
@every_fp8_call
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_backward_through_fp8_is_an_error(call, dtype):
    x = normal(3, 128, dtype=dtype, grad=True)
    for place in (0, 2):
        if (data := call(x)[place]) is not None:
            with pytest.raises(RuntimeError, match=r"FP8 result .* has no gradient"):
                (data.float().sum() + x.sum()).backward()


@pytest.mark.skipif(DEVICE == "cuda", reason="a failed assertion ends the use of a GPU")
@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_backward_through_fp8_is_an_error():
    def both(x):
        return FP8_CALLS["rows"](x).data.float(), 2 * x

    compiled, x = (
        torch.compile(both, fullgraph=True, backend="aot_eager"),
        normal(3, 128, grad=True),
    )
    compiled(x)[1].sum().backward()
    assert (x.grad == 2).all()
    with pytest.raises(RuntimeError, match="has no gradient"):
        compiled(x)[0].sum().backward()


NUMBERS = {
    "eps": [lambda x, **it: rowfuse.rms_norm(x, (128,), **it), rope],
    "weight_offset": [lambda x, **it: rowfuse.layer_norm_fp8(x, (128,), **it), rope],
    "limit": [lambda x, **it: rowfuse.glu(x, x, "clamped", **it)],
    "label_smoothing": [lambda x, **it: rowfuse.cross_entropy(x, labels(), **it)],
    "z_loss": [partial(head, rowfuse.linear_cross_entropy)],
    "temperature": [
        lambda x, **it: rowfuse.log_probs(x, labels(), **it),
        partial(head, rowfuse.linear_log_probs),
    ],
    "softcap": [
        lambda x, **it: rowfuse.cross_entropy(x, labels(), **it),
        partial(head, rowfuse.linear_log_probs),
    ],
    "logit_scale": [
        partial(head, rowfuse.linear_cross_entropy),
        partial(head, rowfuse.linear_log_probs),
    ],
}


@pytest.mark.parametrize("name", NUMBERS)
def test_a_tensor_for_a_number(name):
    x, learned = normal(3, 128), torch.tensor(0.5, device=DEVICE, requires_grad=True)
    for call in NUMBERS[name]:
        assert_close(call(x, **{name: learned.detach()}), call(x, **{name: 0.5}), rtol=0, atol=0)
        with pytest.raises(TypeError, match=f"`{name}` is a tensor that needs a gradient"):
            call(x, **{name: learned})
        with pytest.raises(TypeError, match=f"`{name}` must be a number, not a tensor of shape"):
            call(x, **{name: x})


@pytest.mark.parametrize(
    ("name", "slip"),
    [
        ("normalized_shape", lambda x: rowfuse.rms_norm(x, x[0], 1e-6)),
        ("normalized_shape", lambda x: rowfuse.layer_norm(x, x[0], x[0], 1e-6)),
        ("normalized_shape", lambda x: rowfuse.rms_norm_fp8(x, x[0].tolist())),
        ("weight", lambda x: rowfuse.rms_norm(x, (4096,), 1e-6)),
        ("bias", lambda x: rowfuse.layer_norm(x, (4096,), x[0], 1e-6)),
        ("eps", lambda x: rowfuse.rms_norm(x, (4096,), x[0], x[0])),
        ("rounding", lambda x: rowfuse.rms_norm(x, (4096,), rounding=x)),
        ("groups", lambda x: rowfuse.rms_norm(x, (4096,), groups=x)),
        ("activation", lambda x: rowfuse.glu(x, x, x)),
        ("sm_margin", lambda x: rowfuse.glu(x, x, sm_margin=x)),
        ("block", lambda x: rowfuse.glu_fp8(x, x, block=x)),
        ("reduction", lambda x: rowfuse.cross_entropy(x, labels(), reduction=x)),
    ],
)
def test_a_slip_gets_one_line(name, slip):
    with pytest.raises((TypeError, ValueError), match=f"^`{name}`[^\n]{{10,120}}$"):
        slip(normal(3, 4096))


@pytest.mark.fallback
@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
def test_jit_trace():
    x, y = normal(3, 128), normal(3, 128)
    for call in CALLS.values():
        assert_close(torch.jit.trace(call, x, check_trace=False)(y), call(y), rtol=1e-4, atol=1e-4)
    for call in FP8_CALLS.values():
        scales = torch.jit.trace(lambda x, call=call: call(x).scale_inv, x, check_trace=False)
        assert_close(scales(y), call(y).scale_inv)


def test_a_thread_that_outlives_the_main_one():
    script = """
import threading, torch
from test_habits import CALLS, FP8_CALLS, normal
def serve():
    threading.main_thread().join()
    for call in CALLS.values():
        call(normal(3, 128, grad=True)).sum().backward()
    for call in FP8_CALLS.values():
        call(normal(3, 128))
    print("served")
threading.Thread(target=serve).start()
"""
    command, folder = [sys.executable, "-c", script], os.path.dirname(__file__)
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert "served" in done.stdout, done.stderr


def replace_linear(_linear, monkeypatch):
    own = F.linear
    monkeypatch.setattr(F, "linear", lambda *operands: 2 * own(*operands))


@pytest.mark.parametrize(
    "change",
    [
        lambda it, _: it.register_forward_hook(lambda _module, _inputs, logits: 2 * logits),
        lambda it, _: it.register_full_backward_hook(lambda _module, dx, _dy: (2 * dx[0],)),
        lambda it, _: nn.utils.spectral_norm(it).eval(),
        lambda it, _: prune.l1_unstructured(it, "weight", 0.5),
        lambda it, _: parametrizations.weight_norm(it),
        lambda it, _: setattr(it, "forward", lambda x: F.linear(x.sin(), it.weight)),
        replace_linear,
    ],
)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_head_module_follows_changes_to_its_linear(change, reduction, monkeypatch):
    module = rowfuse.LinearCrossEntropyLoss(8, 9, device=DEVICE, reduction=reduction, logit_scale=3)
    change(module.linear, monkeypatch)
    x, target = normal(2, 3, 8, grad=True), indices(9, 2, 3)
    for _ in range(2):
        found = module(x, target)
        expected = F.cross_entropy(3 * module.linear(x).mT, target, reduction=reduction)
        pairs = [
            (it, torch.autograd.grad(it.sum(), [x, *module.parameters()]))
            for it in (found, expected)
        ]
        assert_close(*pairs, rtol=1e-4, atol=1e-4)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("has_hook", [False, True])
def test_the_head_module_compiles(has_hook):
    module, x = rowfuse.LinearCrossEntropyLoss(8, 9, device=DEVICE), normal(3, 8, grad=True)
    if has_hook:
        module.linear.register_forward_hook(lambda _module, _inputs, logits: 2 * logits)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert_close(*(gradient(lambda x, it=it: it(x, labels()), x) for it in (compiled, module)))


@needs_gpu
def test_the_f16_head_where_sums_in_f16_are_allowed():
    x, weight = (normal(rows, 16, dtype=torch.float16, grad=True) for rows in (3, 9))

    def gradients():
        loss = rowfuse.linear_cross_entropy(x, weight, labels(), chunk_rows=2)
        return torch.autograd.grad(loss, (x, weight))

    expected, flags = gradients(), torch.backends.cuda.matmul
    flags.allow_fp16_accumulation = True
    try:
        assert_close(gradients(), expected, rtol=0.02, atol=0.02)
        assert flags.allow_fp16_accumulation
    finally:
        flags.allow_fp16_accumulation = False
