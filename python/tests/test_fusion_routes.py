"""What every fusion must do alike: on each route, frozen, compiled and exported."""

from functools import partial

import pytest
import torch
from support import DEVICE, Recorder, needs_gpu, normal
from torch.utils._pytree import tree_map_only

import rowfuse
from rowfuse._ops import glu


def rope(q, k, q_weight=None, k_weight=None, **options):
    angles = torch.arange(q.size(2) * 4, device=DEVICE).view(1, -1, 4).to(q.dtype)
    options |= {"q_weight": q_weight, "k_weight": k_weight, "eps": 1e-5}
    return torch.cat(rowfuse.rope(q, k, angles.cos(), angles.sin(), **options), 1)


def gated(x, gate, weight, **options):
    return rowfuse.rms_norm(x, (8,), weight, 1e-5, gate=gate, groups=2, **options)


def modulated(x, scale, shift, weight, bias, **options):
    return rowfuse.layer_norm(x, (8,), weight, bias, modulation=(scale, shift), **options)


# Each function and the shapes of its tensors. None stands for the tokens.
FUSIONS = {
    "glu": (rowfuse.glu, [(None, 8), (None, 8)]),
    "packed_glu": (
        lambda x: glu.apply(glu.GluSettings("clamped", 1.0, order="alternate"), x, None),
        [(None, 16)],
    ),
    "rope": (rope, [(2, 4, None, 8), (2, 2, None, 8)]),
    "normed rope": (rope, [(2, 4, None, 8), (2, 2, None, 8), (8,), (8,)]),
    "gated_norm": (gated, [(None, 8), (None, 8), (8,)]),
    "modulated_norm": (modulated, [(2, None, 8), (2, 1, 8), (2, 1, 8), (8,), (8,)]),
}
every_fusion = pytest.mark.parametrize("name", FUSIONS)


def case(name, tokens=3):
    function, shapes = FUSIONS[name]
    return function, [normal(*(size or tokens for size in shape), grad=True) for shape in shapes]


def step(function, tensors, **keywords):
    y = function(*tensors)
    wanted = [tensor for tensor in tensors if tensor.requires_grad]
    return y, *torch.autograd.grad(y.sin().sum(), wanted, **keywords)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, check_dtype=False)


@every_fusion
def test_the_operators(name):
    function, tensors = case(name)
    with Recorder() as recorder:
        found = step(function, tensors)
    torch.testing.assert_close(found, step(function, tensors), rtol=0, atol=0)
    forward, backward = recorder.calls
    assert backward[0].name() == f"rowfuse::{name.split()[-1]}_backward"
    torch.library.opcheck(*forward)
    checks = "test_schema", "test_faketensor"
    torch.library.opcheck(*tree_map_only(torch.Tensor, torch.detach, backward), test_utils=checks)


@every_fusion
def test_each_input_alone_may_need_a_gradient(name):
    function, tensors = case(name)
    y, *gradients = step(function, tensors)
    for learner, gradient in zip(tensors, gradients, strict=True):
        frozen = [tensor if tensor is learner else tensor.detach() for tensor in tensors]
        assert_close(step(function, frozen), (y, gradient))
    with torch.inference_mode():
        assert_close(function(*tensors), y)


@pytest.mark.fallback
@every_fusion
@pytest.mark.parametrize("frozen", [0, 1])
def test_double_backward(name, frozen):
    def penalty(*tensors):
        return sum(each.square().sum() for each in step(function, tensors, create_graph=True)[1:])

    function, tensors = case(name)
    tensors[0].requires_grad_(not frozen or len(tensors) == 1)
    exact = [tensor.detach().double().requires_grad_(tensor.requires_grad) for tensor in tensors]
    found, expected = (
        torch.autograd.grad(penalty(*each), [t for t in each if t.requires_grad])
        for each in (tensors, exact)
    )
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3, check_dtype=False)


@pytest.mark.fallback
@every_fusion
def test_transforms_and_batched_gradients(name):
    function, tensors = case(name)
    y, *gradients = step(function, tensors)
    every = tuple(range(len(tensors)))
    found = torch.func.grad(lambda *tensors: function(*tensors).sin().sum(), every)(*tensors)
    assert_close(found, gradients)
    assert_close(torch.vmap(function)(*(tensor[None] for tensor in tensors))[0], y)
    batched = torch.autograd.grad(function(*tensors), tensors, y.cos()[None], is_grads_batched=True)
    assert_close([each[0] for each in batched], gradients)


@every_fusion
def test_a_lazy_negation_is_applied(name):
    function, tensors = case(name)
    lazy = [torch._neg_view(-tensor.detach()).requires_grad_() for tensor in tensors]
    assert_close(step(function, lazy), step(function, tensors))


@pytest.mark.parametrize("name", [name for name in FUSIONS if name != "packed_glu"])
def test_launch_options_reach_both_kernels(name):
    function, tensors = case(name)
    y = function(*tensors, batch_invariant=True, sm_margin=3)
    with Recorder() as recorder:
        found = torch.autograd.grad(y.sin().sum(), tensors)
    assert_close((y, *found), step(function, tensors))
    [(backward, arguments, _)] = recorder.calls
    given = dict(zip((each.name for each in backward._schema.arguments), arguments, strict=True))
    assert (given["batch_invariant"], given["sm_margin"]) == (True, 3)
    for call in (partial(function, *tensors), partial(function, *map(torch.detach, tensors))):
        with pytest.raises(ValueError, match="`sm_margin`"):
            call(sm_margin=100_000)
    with pytest.raises(ValueError, match="`sm_margin`"):
        backward(**given | {"sm_margin": 100_000})


class Everything(torch.nn.Module):
    def forward(self, *tensors):
        rest, results = list(tensors), []
        for function, shapes in FUSIONS.values():
            results.append(function(*rest[: len(shapes)]).flatten())
            rest = rest[len(shapes) :]
        x = tensors[0].detach().repeat(1, 16)
        for fp8 in rowfuse.layer_norm_fp8(x, (128,), block=128), rowfuse.glu_fp8(x, x):
            results.append((fp8.data.float() * fp8.scale_inv).flatten())
        return torch.cat(results)


def all_tensors(tokens):
    return [tensor for name in FUSIONS for tensor in case(name, tokens)[1]]


@pytest.mark.usefixtures("fresh_compiler")
def test_one_graph_for_any_number_of_tokens():
    backend = "inductor" if DEVICE == "cuda" else "aot_eager"
    compiled = torch.compile(Everything(), fullgraph=True, dynamic=True, backend=backend)
    for tokens, stance in ((5, "default"), (11, "fail_on_recompile")):
        tensors = all_tensors(tokens)
        with torch.compiler.set_stance(stance):
            found = step(compiled, tensors)
        assert_close(found, step(Everything(), tensors))


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_autograd_of_an_eager_forward():
    function, tensors = case("normed rope")
    _, *expected = step(function, tensors)
    loss = function(*tensors).sin().sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        loss.backward()
    assert_close([tensor.grad for tensor in tensors], expected)


def test_export():
    program, tensors = torch.export.export(Everything(), tuple(all_tensors(3))), all_tensors(3)
    held = {
        str(node.target) for part in program.graph_module.modules() for node in part.graph.nodes
    }
    names = {*(name.split()[-1] for name in FUSIONS), "norm_fp8", "glu_fp8"}
    assert {f"rowfuse.{name}.default" for name in names} <= held
    assert_close(step(program.module(), tensors), step(Everything(), tensors))


@needs_gpu
def test_cuda_graph():
    def detached_step():
        return [each.detach() for each in step(Everything(), tensors)]

    tensors, stream, graph = all_tensors(3), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        detached_step()
    with torch.cuda.graph(graph, stream=stream):
        captured = detached_step()
    for tensor in tensors:
        tensor.detach().normal_()
    graph.replay()
    assert_close(captured, detached_step())
