"""The `torch.library` operators, and what is built on them."""

import pytest
import torch
from support import DEVICE, checked_operators, indices, needs_gpu, normal
from torch.fx.experimental.proxy_tensor import make_fx

import rowfuse

operators = torch.ops.rowfuse
pytestmark = pytest.mark.usefixtures("fresh_compiler")


def norm(centred, extras):
    x = normal(3, 2, 16).transpose(0, 1).requires_grad_()
    shapes = (16,), (16,), (2, 3, 16)
    weight, bias, residual = (normal(*shape, grad=True) if extras else None for shape in shapes)
    function = rowfuse.layer_norm if centred else rowfuse.rms_norm
    return function(x, (16,), weight, bias=bias, residual=residual)


def loss(reduction):
    logits, target, weight = normal(4, 9, grad=True), indices(9, 4), normal(9).abs()
    options = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 2.0}
    return rowfuse.cross_entropy(logits, target, weight, reduction=reduction, **options)


def fp8(extras):
    residual, scale, amax = (normal(*s).abs() if extras else None for s in ((4, 16), (), ()))
    options = {"residual": residual, "scale": scale, "amax": amax, "transposed": extras}
    return rowfuse.rms_norm_fp8(normal(4, 16), (16,), normal(16), **options)


@pytest.mark.parametrize(
    ("call", "names"),
    [
        (lambda: norm(False, False), ["norm", "norm_backward"]),
        (lambda: norm(True, True), ["norm", "norm_backward"]),
        (lambda: loss("mean"), ["cross_entropy", "cross_entropy_backward"]),
        (lambda: loss("none"), ["cross_entropy", "cross_entropy_backward"]),
        (lambda: fp8(False), ["norm_fp8"]),
        (lambda: fp8(True), ["norm_fp8"]),
    ],
)
def test_opcheck(call, names):
    assert checked_operators(call) == names


class Network(torch.nn.Module):
    """Calls every operation."""

    def __init__(self):
        super().__init__()
        self.first = rowfuse.RMSNorm(16, weight_offset=1.0, device=DEVICE)
        self.second = rowfuse.LayerNorm(16, device=DEVICE)
        self.loss = rowfuse.CrossEntropyLoss(z_loss=0.01)
        self.register_buffer("amax", torch.zeros((), device=DEVICE))
        self.register_buffer("bad_target", torch.zeros((), dtype=torch.int32, device=DEVICE))

    def forward(self, x, target):
        y, total = self.second(self.first(x), x)
        y = rowfuse.rms_norm(y * total, (16,), inplace=True)
        fp8 = rowfuse.rms_norm_fp8(x, (16,), amax=self.amax)
        return self.loss(y, target, self.bad_target), fp8.data.float() * fp8.scale_inv


def step(network, call, x, target):
    network.amax.zero_()
    loss, rounded = call(x, target)
    gradients = torch.autograd.grad(loss, [x, *network.parameters()])
    return [each.detach().clone() for each in (loss, rounded, network.amax, *gradients)]


def batch(rows):
    return normal(rows, 16, grad=True), indices(16, rows)


def test_one_graph_for_any_number_of_rows():
    network = Network()
    compiled = torch.compile(network, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, stance in ((3, "default"), (7, "fail_on_recompile")):
        data = batch(rows)
        with torch.compiler.set_stance(stance):
            found = step(network, compiled, *data)
        torch.testing.assert_close(found, step(network, network, *data))
    assert network.bad_target.item() == 0
    x, target = batch(5)
    assert compiled(x, target + 16)[0].isnan()
    assert network.bad_target.item() == 1


def test_inductor():
    network = Network()
    # On a GPU this mode also replays the compiled code from CUDA graphs, from the third call on.
    compiled = torch.compile(network, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        data = batch(4)
        torch.testing.assert_close(step(network, compiled, *data), step(network, network, *data))


@pytest.mark.parametrize(
    "trace",
    [
        lambda module, x: make_fx(module)(x),
        lambda module, x: torch.export.export(module, (x,)).module(),
    ],
    ids=["make_fx", "export"],
)
def test_a_trace_holds_the_operator(trace):
    module = rowfuse.RMSNorm(16, device=DEVICE)
    traced, x = trace(module, normal(4, 16)), normal(4, 16)
    assert operators.norm.default in [node.target for node in traced.graph.nodes]
    assert torch.equal(traced(x), module(x))


@needs_gpu
def test_cuda_graph_of_a_training_step():
    network, stream, graph = Network(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    x, target = batch(4)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(network, network, x, target)
    with torch.cuda.graph(graph, stream=stream):
        captured = step(network, network, x, target)
    for _ in range(2):
        data = batch(4)
        x.detach().copy_(data[0].detach())
        target.copy_(data[1])
        graph.replay()
        torch.testing.assert_close(captured, step(network, network, *data))


@needs_gpu
def test_the_current_stream_is_used():
    x, stream = torch.ones(4, 16, device=DEVICE), torch.cuda.Stream()
    rowfuse.rms_norm(x, (16,), eps=0.0)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        # A launch on any other stream would run during this wait, and see the ones.
        torch.cuda._sleep(100_000_000)
        y = rowfuse.rms_norm(x.fill_(-2.0), (16,), eps=0.0)
    stream.synchronize()
    torch.testing.assert_close(y, torch.full_like(y, -1.0))


@pytest.mark.skipif(DEVICE != "cuda" or torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_current():
    x = normal(4, 16)
    y = rowfuse.rms_norm(x.to("cuda:1"), (16,))
    assert torch.cuda.current_device() == 0
    torch.testing.assert_close(y, rowfuse.rms_norm(x, (16,)).to("cuda:1"))
