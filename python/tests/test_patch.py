"""What `patch` tells the user, and the ways to choose, register and undo."""

import copy
import inspect
import json
import pickle
import runpy
from pathlib import Path

import pickled
import pytest
import torch
from models import (
    VOCABULARY,
    assert_all_ran,
    assert_same_run,
    fused_parts,
    patched_copy,
    tiny_model,
)
from support import DEVICE, assert_near, indices, nodes, normal
from torch import nn
from torch.nn.utils import parametrize

import rowfuse


def test_the_report_is_a_dict_that_explains_itself():
    model = tiny_model("llama")
    model.extra = nn.GroupNorm(2, 8)
    report = rowfuse.patch(model)
    assert isinstance(report, dict)
    assert json.loads(json.dumps(report)) == {
        "loss_function": "ForCausalLMLoss",
        "model.layers.0.input_layernorm": "LlamaRMSNorm",
        "model.layers.0.post_attention_layernorm": "LlamaRMSNorm",
        "model.norm": "LlamaRMSNorm",
    }
    assert report.left_alone == {"extra": "its forward uses `group_norm`"}
    assert rowfuse.report(model) == report
    assert rowfuse.report(model).left_alone == report.left_alone
    for each in (report, pickle.loads(pickle.dumps(report)), copy.deepcopy(report)):
        assert str(each).splitlines() == [
            "Swapped: 4",
            "  1 x ForCausalLMLoss: cross_entropy",
            '  3 x LlamaRMSNorm: rms_norm, rounding="llama"',
            "Left alone: 1",
            "  1 x GroupNorm: its forward uses `group_norm`",
            "Blocks fused: 3",
            "  1 x LlamaDecoderLayer: residual adds in the norms",
            "  1 x LlamaAttention: rope",
            '  1 x LlamaMLP: glu, activation="silu"',
            "Blocks left alone: 0",
        ]


def test_the_report_says_what_has_run():
    model, tokens = tiny_model("llama"), torch.arange(7, device=DEVICE)[None]
    assert rowfuse.patch(model, fused_head=True).fused == {}
    # The hooks that this leaves are idle in the other calls.
    model(tokens, labels=tokens, output_hidden_states=True, output_attentions=True)
    assert nodes(model(tokens, labels=tokens).loss)["Norm"] == 1
    assert_all_ran(model)
    model.model.layers[0].mlp.act_fn.register_forward_hook(lambda *_: None)
    model(tokens)
    report = rowfuse.report(model)
    assert (report.fused["lm_head"], report.fused["model.layers.0.mlp"]) == (2, 2)
    assert report.unfused.keys() == {"lm_head", "model.layers.0.mlp"}
    assert "fused in 2 calls\n    not fused in 1: a SiLUActivation has a hook" in str(report)


def test_the_report_counts_each_call_of_this_copy_once():
    model, tokens = patched_copy(tiny_model("llama")), indices(VOCABULARY, 2, 7)
    model(tokens)
    assert not rowfuse.report(copy.deepcopy(model)).fused
    layer = model.model.layers[0]
    for part in (layer.input_layernorm, layer.post_attention_layernorm, layer.mlp):
        part.register_forward_hook(lambda *_: None)
    model(tokens)
    report = rowfuse.report(model)
    assert report.fused["model.layers.0"] == 1
    assert "has a hook" in report.unfused["model.layers.0"]


@pytest.mark.parametrize("is_training", [False, True])
def test_inference_mode(is_training):
    original, tokens = tiny_model("qwen3").train(is_training), indices(VOCABULARY, 2, 7)
    patched = patched_copy(original, fused_head=True)
    with torch.inference_mode():
        assert_near(*(each(tokens, labels=tokens).loss for each in (patched, original)))
    assert fused_parts(patched).keys() >= {"norms", "loss", "mlp", "rope", "residual"}


def test_a_loss_that_is_left_alone_is_reported():
    model = tiny_model("llama")
    assert "loss_function" not in rowfuse.patch(model.model).left_alone
    model.loss_function = own = lambda **arguments: None
    assert "next-token loss" in rowfuse.patch(model).left_alone["loss_function"]
    assert model.loss_function is own
    assert "of its own" in rowfuse.patch(tiny_model("bart")).left_alone["loss_function"]


def test_a_newer_loss_with_an_argument_that_ours_lacks(monkeypatch):
    model = tiny_model("llama")
    newer = inspect.signature(lambda logits, labels, vocab_size, smoothing=0.0, **more: None)
    monkeypatch.setattr(model.loss_function, "__signature__", newer, raising=False)
    assert "`smoothing`" in rowfuse.patch(model).left_alone["loss_function"]


def test_choosing_the_parts():
    model = tiny_model("llama")
    with pytest.raises(ValueError, match="`parts` has 'norm'"):
        rowfuse.patch(model, parts=["loss", "norm"])
    with pytest.raises(ValueError, match="`sm_margin`"):
        rowfuse.patch(model, sm_margin=-1)
    with pytest.raises(TypeError, match="`model`"):
        rowfuse.patch(type(model))
    assert rowfuse.patch(model, parts=[]) == {}
    assert list(rowfuse.patch(model, parts="loss")) == ["loss_function"]
    assert len(rowfuse.patch(model, parts=["norms"])) == 3
    assert list(rowfuse.unpatch(model, parts="loss")) == ["loss_function"]


@pytest.mark.parametrize("family", ["llama", "gemma", "gpt2", "cohere"])
def test_unpatch_leaves_no_trace(family):
    original = tiny_model(family)
    original.more = nn.ModuleList([nn.CrossEntropyLoss(), nn.RMSNorm(8), rowfuse.LayerNorm(8)])
    original.more.requires_grad_(False)
    model = copy.deepcopy(original)
    swapped = rowfuse.patch(model, batch_invariant=True)
    model = pickle.loads(pickle.dumps(model))
    assert rowfuse.unpatch(model) == swapped
    for found, expected in zip(model.modules(), original.modules(), strict=True):
        assert type(found) is type(expected)
        assert vars(found).keys() == vars(expected).keys()
    assert model.loss_function is original.loss_function
    assert rowfuse.unpatch(model) == {}
    del original.more, model.more
    assert_same_run(original, model, 1e-6)


def test_a_new_model_of_a_patched_ones_class():
    original = tiny_model("llama")
    model = type(patched_copy(original, fused_head=True))(original.config)
    assert rowfuse.patch(model, fused_head=True)
    model = pickle.loads(pickle.dumps(model))
    rowfuse.unpatch(model)
    assert type(model) is type(original)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_unpatch_under_a_class_that_was_derived_later(family):
    original = tiny_model(family)
    model = patched_copy(original)
    for each in (original, model):
        norm = each.model.norm if family == "llama" else each.transformer.ln_f
        parametrize.register_parametrization(norm, "weight", nn.Tanh())
    assert_same_run(original, model, 2e-5)
    rowfuse.unpatch(model)
    assert "Rowfuse" not in repr(norm(normal(2, 32)).grad_fn)
    assert_same_run(original, model, 1e-6)


@pytest.fixture
def opaque():
    """A class that a probe cannot follow."""

    class Opaque(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain, self.tiny = nn.Parameter(torch.randn(16)), 0.25

        def forward(self, x):
            squares = torch.einsum("...i,...i", x, x)[..., None]
            return x * torch.rsqrt(squares / x.shape[-1] + self.tiny) * (1 + self.gain)

    return Opaque


def test_a_registered_class(opaque):
    norm, x = opaque().to(DEVICE), normal(3, 16)
    expected = norm(x)
    assert rowfuse.patch(norm).left_alone == {"": "its forward uses `einsum`"}
    rowfuse.register_norm(opaque, eps="tiny", weight="gain", weight_offset=1.0)
    assert rowfuse.patch(norm) == {"": "Opaque"}
    assert "Rowfuse" in repr(norm(x).grad_fn)
    assert_near(norm(x), expected)


@pytest.mark.parametrize(
    ("wrong", "reason"),
    [
        ({"weight_offset": 0.0}, "does not compute"),
        ({"centred": True}, "does not compute"),
        ({"weight": "weight"}, "no such tensor"),
        ({"eps": "eps"}, "no such number"),
    ],
)
def test_a_wrong_registration_is_not_believed(opaque, wrong, reason):
    rowfuse.register_norm(opaque, **{"eps": "tiny", "weight": "gain", "weight_offset": 1} | wrong)
    report = rowfuse.patch(opaque())
    assert report == {}
    assert reason in report.left_alone[""]


@pytest.mark.parametrize(
    "bad", [{"kind": int}, {"kind": nn.Bilinear}, {"eps": None}, {"weight": 1}, {"rounding": ""}]
)
def test_a_bad_argument_of_register_norm(opaque, bad):
    with pytest.raises((TypeError, ValueError), match=f"`{next(iter(bad))}`"):
        rowfuse.register_norm(**{"kind": opaque} | bad)


def test_a_pickle_of_the_first_release_can_be_upgraded():
    root = Path(__file__).parent
    upgraded = runpy.run_path(root.parents[1] / "scripts" / "upgrade_pickle.py")["upgraded"]
    model, tokens = upgraded(root / "data" / "patched-0.1.0.pt"), torch.arange(9)[None]
    assert [*map(type, model.modules())] == [*map(type, pickled.Model().modules())]
    assert model(tokens, tokens)[0].item() == pytest.approx(2.301649)
    report = rowfuse.patch(model, fused_head=True)
    assert (len(report), len(report.blocks)) == (5, 1)
