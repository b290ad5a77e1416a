"""With no `bad_target` to write to, a target out of range stops the program."""

import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
from support import DEVICE, Recorder, needs_gpu, normal, stops_at_a_bad_target

import rowfuse
from rowfuse._native import STOP


def identity():
    return torch.eye(4, device=DEVICE)


CALLS = {
    "cross_entropy": rowfuse.cross_entropy,
    "unreduced": lambda x, t: rowfuse.cross_entropy(x, t, reduction="none").sum(),
    "module": rowfuse.CrossEntropyLoss(),
    "log_probs": lambda x, t: rowfuse.log_probs(x, t).log_prob.sum(),
    "head": lambda x, t: rowfuse.linear_cross_entropy(x, identity(), t, weight=identity()[0] + 1),
    "head's log_probs": lambda x, t: rowfuse.linear_log_probs(x, identity(), t).entropy.sum(),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def targets(last):
    return torch.tensor([0, -100, last], device=DEVICE)


@every_call
@pytest.mark.parametrize("bad", [4, -1, 2**32 + 1])
@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, Recorder])
def test_it_is_reported_once(call, bad, mode):
    x = normal(3, 4, grad=True)
    with stops_at_a_bad_target(), mode():
        call(x, targets(bad))
    call(x, targets(3)).backward()
    torch.optim.SGD([x], 1.0).step()
    assert x.isfinite().all()


@pytest.mark.skipif(DEVICE == "cuda", reason="it would stop the GPU")
@pytest.mark.parametrize("name", [*CALLS, "own head", "experts"])
def test_a_kernel_can_stop_the_device_as_in_a_graph(name, monkeypatch, request):
    def in_halves(x, t):
        x = x.repeat(1, 2).bfloat16()
        if name == "own head":
            request.getfixturevalue("own_products")
            return rowfuse.linear_cross_entropy(x, x.new_ones(4, 8), t)
        weights = x.new_ones(4, 16, 8), x.new_ones(4, 8, 8)
        return rowfuse.experts(x, t.where(t >= 0, 4)[:, None], x[:, :1], *weights).sum()

    for module in "targets", "experts", "cross_entropy.operator", "head.epilogue":
        module = sys.modules[f"rowfuse._ops.{module}"]
        monkeypatch.setattr(module, "stopping_at_bad", lambda launch, *_: launch(STOP))
    call = CALLS.get(name, in_halves)
    assert call(normal(3, 4), targets(3)).isfinite()
    with pytest.raises(RuntimeError, match="is out of bounds"):
        call(normal(3, 4), targets(5))


@pytest.mark.fallback
@every_call
def test_in_pytorchs_code(call):
    with pytest.raises(IndexError), pytest.MonkeyPatch.context() as patch:  # noqa: PT012
        patch.setattr(sys.modules[__name__], "identity", lambda: torch.eye(4, dtype=torch.float64))
        call(torch.zeros(3, 4, dtype=torch.float64), targets(4).cpu())


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("name", ["cross_entropy", "log_probs", "head"])
def test_in_compiled_code(name):
    compiled, x = torch.compile(CALLS[name], fullgraph=True, backend="aot_eager"), normal(3, 4)
    assert compiled(x, targets(3)).isfinite()
    with stops_at_a_bad_target():
        compiled(x, targets(4))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    ("name", "is_compiled"),
    [*((name, False) for name in CALLS), ("cross_entropy", True), ("head", True)],
)
def test_the_backward_ends_with_a_check(name, is_compiled, monkeypatch):
    call, x, target = CALLS[name], normal(3, 4, grad=True), targets(3)
    call = torch.compile(call, fullgraph=True, backend="aot_eager") if is_compiled else call
    call(x, target).backward()
    if DEVICE == "cuda":
        target += 1
        torch.cuda._sleep(100_000_000)
    loss, x.grad = call(x, target), None

    def late_alarm():
        raise IndexError("out of bounds")

    if DEVICE != "cuda":
        # The simulator would have found a bad target at once.
        monkeypatch.setattr("rowfuse._ops.targets._ALARM.settle", late_alarm)
    with pytest.raises(IndexError, match="out of bounds"):
        loss.backward()
    assert x.grad is not None


@needs_gpu
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("kind", ["plain", "compiled", "scaled"])
def test_a_step_waits_for_a_loss_that_the_gpu_has_not_reached(kind):
    x, scaler = normal(3, 4, grad=True), torch.amp.GradScaler(enabled=kind == "scaled")
    optimiser = torch.optim.SGD([x], 1.0)

    def step():
        scaler.step(optimiser) if kind == "scaled" else optimiser.step()

    step = torch.compile(step, backend="eager") if kind == "compiled" else step

    def train(*batches):
        for target in batches:
            torch.cuda._sleep(100_000_000)
            scaler.scale(rowfuse.cross_entropy(x, target)).backward()
            step()
            scaler.update()

    good, bad = targets(3), targets(4)
    train(good)
    before = x.detach().clone()
    with pytest.raises(IndexError, match="out of bounds"):
        train(bad, good)
    assert torch.equal(x, before)


@needs_gpu
@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("target += 4; loss()", "IndexError"),
        (
            "graph = torch.cuda.CUDAGraph()\n"
            "with torch.cuda.graph(graph): loss()\n"
            "target += 4; graph.replay(); torch.cuda.synchronize()",
            "is out of bounds",
        ),
    ],
    ids=["at exit", "captured"],
)
def test_the_process_fails(ending, message):
    script = f"""
import torch, rowfuse
x, target = torch.zeros(1, 4).cuda(), torch.zeros(1).long().cuda()
loss = lambda: rowfuse.cross_entropy(x, target)
print(loss().item(), flush=True)
{ending}
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.startswith("1.386")
    assert done.returncode != 0
    assert message in done.stderr
