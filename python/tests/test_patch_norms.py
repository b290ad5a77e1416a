"""A swapped norm behaves as its own class does, whatever is done to it."""

import copy
import itertools
import pickle
import subprocess
import sys

import pytest
import torch
import transformers
from models import (
    assert_same_results,
    assert_same_run,
    optional,
    patched_copy,
    randomised,
    tiny_config,
    tiny_model,
)
from support import DEVICE, DTYPES, assert_near, assert_near_in_norm, normal
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.llama4.modeling_llama4 import Llama4TextL2Norm
from transformers.models.olmo.modeling_olmo import OlmoLayerNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

import rowfuse


class RoundedThrice(nn.LayerNorm):
    def forward(self, x):
        standard = nn.functional.layer_norm(x.float(), self.normalized_shape, eps=self.eps)
        return standard.to(x.dtype) * self.weight + self.bias


WIDTH = 128
WEIGHTED = [LlamaRMSNorm, GemmaRMSNorm, Olmo2RMSNorm, T5LayerNorm, CohereLayerNorm]
KINDS = [*WEIGHTED, RoundedThrice, OlmoLayerNorm, Llama4TextL2Norm]


def pair(kind, dtype=torch.float32):
    original = randomised(kind(0.25) if kind is Llama4TextL2Norm else kind(WIDTH)).to(dtype)
    return original, patched_copy(original)


def assert_same(found, expected):
    assert (found.dtype, found.stride()) == (expected.dtype, expected.stride())
    assert_near_in_norm(found, expected, 1e-2)
    # Another order of roundings changes about a quarter of the values.
    assert torch.isclose(found, expected, rtol=1e-5, atol=1e-5).float().mean() > 0.98


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_kernels_give_the_classes_own_roundings(kind, dtype):
    original, patched = pair(kind, dtype)
    x = normal(8, WIDTH, dtype=dtype)
    assert_same(patched(x), original(x))


@pytest.mark.fallback
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("autocast", [False, True])
def test_every_mixture_of_dtypes_set_after_the_patch(kind, autocast):
    original, patched = pair(kind)
    for dtype, weight_dtype in itertools.product([*DTYPES, torch.float64], repeat=2):
        x = normal(8, WIDTH, dtype=dtype)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            assert_same(patched.to(weight_dtype)(x), original.to(weight_dtype)(x))


@pytest.mark.parametrize("kind", [LlamaRMSNorm, GemmaRMSNorm, nn.RMSNorm, nn.LayerNorm])
@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_dtype_under_cuda_autocast(kind, weight_dtype):
    norms = kind(8), patched_copy(kind(8))
    # `torch.autocast` would turn itself off where there is no GPU.
    torch.set_autocast_enabled("cuda", True)
    try:
        with FakeTensorMode(), torch.no_grad():
            x = torch.empty(2, 8, dtype=torch.bfloat16, device="cuda")
            vector = torch.empty(8, dtype=weight_dtype, device="cuda")
            state = dict.fromkeys(norms[0]._parameters, vector)
            expected, found = (torch.func.functional_call(norm, state, x).dtype for norm in norms)
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert found == expected


@pytest.mark.fallback
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("order", [(0, 2, 1, 3), (2, 0, 1, 3), (0, 3, 1, 2)])
def test_the_result_has_the_classes_own_layout(kind, order):
    original, patched = pair(kind)
    x = normal(*((2, 3, 4, WIDTH)[dim] for dim in order)).permute(
        [order.index(i) for i in range(4)]
    )
    assert_same(patched(x), original(x))


@pytest.mark.parametrize("family", ["qwen3_5_text", "llama", "gemma3_text", "cohere", "gpt2"])
def test_initialising_after_a_patch_on_the_meta_device(family):
    states = []
    for is_patched in (False, True):
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(tiny_config(family))
            assert not is_patched or len(rowfuse.patch(model)) > 2
        for parameter in model.to_empty(device=DEVICE).parameters():
            parameter.detach().fill_(7.0)
        torch.manual_seed(0)
        model.init_weights()
        states.append(model.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_a_norm_gains_no_base_and_no_attribute(kind):
    # Programs choose initial values and weight decay by both.
    original, patched = pair(kind)
    assert type(patched).__mro__[1:] == kind.__mro__
    assert repr(patched) == repr(original)
    assert not [name for name in {*dir(patched)} - {*dir(original)} if name[0] != "_"]


@pytest.mark.parametrize("kind", [LlamaRMSNorm, CohereLayerNorm])
def test_the_input_may_be_overwritten_before_the_backward(kind):
    leaf, results = normal(3, WIDTH, dtype=torch.bfloat16, grad=True), []
    for norm in pair(kind, torch.bfloat16)[::-1]:
        y = norm(x := leaf.clone())
        x.mul_(0.5).add_(y)
        results.append(torch.autograd.grad(x.float().sin().sum(), (leaf, norm.weight)))
    assert_same_results(*results, 2e-2)


@pytest.mark.fallback
@pytest.mark.parametrize("kind", [nn.LayerNorm, RoundedThrice])
def test_a_function_of_pytorchs_that_is_replaced_later(kind, monkeypatch):
    (original, patched), x = pair(kind), normal(3, WIDTH)
    monkeypatch.setattr(nn.functional, "layer_norm", lambda x, *_, **__: x.tanh())
    assert torch.equal(patched(x), original(x))
    assert "replaced" in rowfuse.report(patched).unfused[""]


@pytest.mark.fallback
def test_the_classes_own_keyword_attribute_and_constructor():
    norm = patched_copy(LlamaRMSNorm(4)).to(DEVICE)
    norm.variance_epsilon = 3
    ones = torch.ones(2, 4, device=DEVICE)
    assert_near(norm(hidden_states=ones), 0.5 * ones)
    assert rowfuse.report(norm).fused == {"": 1}
    assert_near(type(norm)(4, 3).to(DEVICE)(ones), 0.5 * ones)
    with pytest.raises(TypeError, match="states"):
        norm(states=ones)


@pytest.mark.parametrize("kind", WEIGHTED)
@pytest.mark.parametrize("width_at_patch", [0, 17, WIDTH])
def test_a_weight_that_is_sharded_at_the_patch_or_narrowed_later(kind, width_at_patch):
    original = kind(WIDTH).to(DEVICE)
    original.weight.data = normal(width_at_patch)
    patched = patched_copy(original)
    for width in (WIDTH, 40):
        original.weight = patched.weight = nn.Parameter(normal(width))
        x = normal(8, width)
        assert_same(patched(x), original(x))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("is_removed", [False, True])
def test_accelerates_hooks(family, is_removed):
    hooks = optional("accelerate.hooks")

    class Doubling(hooks.ModelHook):
        def post_forward(self, module, output):
            return 2 * output

    original = tiny_model(family)
    patched = copy.deepcopy(original)
    names = list(rowfuse.patch(copy.deepcopy(original), parts="norms"))
    for model, name in itertools.product((original, patched), names):
        hooks.add_hook_to_module(model.get_submodule(name), Doubling())
        if is_removed:
            hooks.remove_hook_from_module(model.get_submodule(name))
    assert list(rowfuse.patch(patched, parts="norms")) == names
    assert_same_run(original, patched, 2e-5)
    norm, x = patched.get_submodule(names[0]), normal(2, 32)

    def uses_kernels():
        y = norm(x)
        node = y.grad_fn
        return "Rowfuse" in repr((node, node.next_functions))

    assert uses_kernels()
    rowfuse.unpatch(patched)
    assert not uses_kernels()
    assert_same_run(original, patched, 1e-6)
    rowfuse.patch(patched)
    hooks.remove_hook_from_module(norm)
    assert uses_kernels()


def test_a_model_that_is_offloaded_by_a_device_map(tmp_path):
    optional("accelerate")
    original = tiny_model("llama")
    original.save_pretrained(tmp_path)
    device = 0 if DEVICE == "cuda" else "cpu"
    device_map = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "lm_head"), device)
    device_map |= {"model.layers": "disk", "model.norm": "disk"}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map=device_map, offload_folder=tmp_path / "offload"
    )
    assert len(rowfuse.patch(model, sm_margin=100_000)) == 4
    assert model.model.norm.weight.is_meta
    tokens = torch.arange(7, device=DEVICE)[None]
    with pytest.raises(ValueError, match="`sm_margin`"):
        model(tokens)
    rowfuse.patch(model, sm_margin=0)
    assert_near_in_norm(model(tokens).logits, original(tokens).logits, 2e-5)


def test_pytorchs_hooks_stay_and_a_wrapped_forward_is_left_alone():
    model = nn.Sequential(nn.RMSNorm(8), LlamaRMSNorm(8), nn.LayerNorm(8)).to(DEVICE)
    for norm in model[:2]:
        norm.register_forward_hook(lambda module, inputs, output: output.exp())
    model[2].forward = lambda x, wrapped=model[2].forward: -wrapped(x)
    x = normal(3, 8)
    expected = model(x)
    report = rowfuse.patch(model)
    assert (list(report), list(report.left_alone)) == (["0", "1"], ["2"])
    assert type(model[0]) is rowfuse.RMSNorm
    assert_near(model(x), expected)


@pytest.mark.fallback
def test_a_forward_that_is_replaced_on_the_class_later(monkeypatch):
    _, patched = pair(LlamaRMSNorm)
    monkeypatch.setattr(LlamaRMSNorm, "forward", lambda self, x: -x)
    x = normal(2, WIDTH)
    assert torch.equal(patched(x), -x)


@pytest.mark.fallback
def test_tracing():
    original, patched = pair(LlamaRMSNorm)
    x = normal(8, WIDTH)
    assert_same(torch.fx.symbolic_trace(nn.Sequential(patched))(x), original(x))
    exported = torch.export.export(patched, (x,))
    assert torch.ops.rowfuse.norm.default in [node.target for node in exported.graph.nodes]
    assert_same(exported.module()(x), original(x))


def test_a_pickle_loads_in_another_process(tmp_path):
    original, patched = pair(GemmaRMSNorm)
    assert type(pickle.loads(pickle.dumps(patched))) is type(patched)
    x = normal(3, WIDTH)
    torch.save((patched, x, original(x)), tmp_path / "norm.pt")
    script = """
import sys, torch
norm, x, expected = torch.load(sys.argv[1], weights_only=False)
assert "Rowfuse" in repr(norm(x).grad_fn)
torch.testing.assert_close(norm(x), expected)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "norm.pt"], check=True)
