"""Blocks are known by what they do. One that differs in any way is left alone, or runs itself."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from models import (
    assert_same_results,
    assert_same_run,
    fused_parts,
    gradients,
    randomised,
    tiny_model,
)
from support import DEVICE, every_dtype, nodes, normal
from torch import nn

import rowfuse

WIDTH = 16


def block(name, forward, **members):
    module = type(name, (nn.Module,), {"forward": forward})()
    for key, value in members.items():
        setattr(module, key, value)
    return randomised(module)


def linear(inputs=WIDTH, outputs=WIDTH):
    return nn.Linear(inputs, outputs)


def compare(original, patched, *inputs, tolerance=2e-5, **named):
    """Returns the nodes in the history of the patched block's result."""
    results = []
    for module in (patched, original):
        torch.manual_seed(1)
        y = module(*inputs, **named)
        y = y[0] if isinstance(y, tuple) else y
        results.append((y, gradients(module, y.float().square().mean())))
    assert_same_results(*results, tolerance)
    return nodes(results[0][0])


def patch(original):
    patched = copy.deepcopy(original)
    return patched, rowfuse.patch(patched)


def mlp(forward, **members):
    linears = {"a": linear(WIDTH, 24), "b": linear(WIDTH, 24), "c": linear(24, WIDTH)}
    return block("Feed", forward, **linears | {"act": nn.SiLU()} | members)


def up_first(self, x):
    up, gate = torch.chunk(self.both(x), 2, -1)
    return self.c(up * F.gelu(gate, approximate="tanh"))


@pytest.mark.parametrize(
    "make",
    [
        lambda: mlp(lambda self, x: self.c(F.silu(self.a(x)) * self.b(x))),
        lambda: mlp(lambda self, x: self.c(self.a(x) * self.f(self.b(x))), f=F.gelu),
        lambda: block("Feed", up_first, both=linear(WIDTH, 24), c=linear(12, WIDTH)),
    ],
)
def test_ways_to_write_a_gated_mlp(make):
    patched, report = patch(original := make())
    assert report.blocks == {"": "Feed"}
    found = compare(original, patched, normal(2, 3, WIDTH, grad=True))
    assert (fused_parts(patched)["mlp"], found["MulBackward0"]) == (1, 0)


class Scaled(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(1.0001 * x)


@pytest.mark.parametrize("act", [nn.ReLU, Scaled, lambda: nn.SiLU(inplace=True)])
def test_an_activation_that_is_nearly_ours(act):
    original = mlp(lambda self, x: self.c(self.act(self.a(x)) * self.b(x)), act=act())
    patched, report = patch(original)
    assert "neither SiLU nor GELU" in report.blocks.left_alone[""]
    assert not compare(original, patched, normal(3, WIDTH))["Glu"]


def test_a_forward_whose_source_is_gone_or_has_changed(tmp_path):
    text = "def forward(self, x):\n    return self.c(self.act(self.a(x)) * self.b(x))\n"
    (tmp_path / "edited.py").write_text(text.replace("self.b", "self.a"))
    for name in ("<gone>", str(tmp_path / "edited.py")):
        exec(compile(text, name, "exec"), scope := {})
        assert "source" in rowfuse.patch(mlp(scope["forward"])).blocks.left_alone[""]


def layer(forward, norm=nn.RMSNorm):
    norms = {"n": norm(WIDTH, 1e-5), "m": norm(WIDTH, 1e-5)}
    return block("Layer", forward, f=linear(), g=linear(), **norms)


def post_norm(self, x):
    x = self.n(x + self.f(x))
    return (self.m(self.g(x) + x),)


def with_a_flag(self, x, skip=None, **more):
    x = x + self.f(self.n(x))
    if skip is not None or more["stop"]:
        return x
    return x + self.g(self.m(x))


@pytest.mark.parametrize("norm", [nn.RMSNorm, nn.LayerNorm])
def test_ways_to_write_a_layer(norm):
    x = normal(2, 3, WIDTH, grad=True)
    patched, _ = patch(original := layer(post_norm, norm))
    assert compare(original, patched, x)["AddBackward0"] == 0
    patched, _ = patch(original := layer(with_a_flag, norm))
    for named in ({"skip": x}, {"stop": True}, {"stop": False}, {"stop": 1}):
        assert compare(original, patched, x, **named)["AddBackward0"] == 1
    compare(original, patched, x.transpose(0, 1), stop=False)


def turn(x, cos, sin):
    a, b = x.chunk(2, -1)
    return x * cos.unsqueeze(1) + torch.cat((-b, a), -1) * sin.unsqueeze(1)


def rotary(q, k, cos, sin):
    return turn(q, cos, sin), turn(k, cos, sin)


def attention(forward):
    norms = {"qn": nn.RMSNorm(8, 1e-5), "kn": nn.RMSNorm(8, 1e-5)}
    return block("Attention", forward, q=linear(), k=linear(), **norms)


def normed(self, x, cos, sin):
    q = self.qn(self.q(x).view(2, 3, 2, 8)).transpose(1, 2)
    k = self.kn(self.k(x).view(2, 3, 2, 8)).transpose(1, 2)
    q, k = rotary(q, k, cos, sin)
    return q * k.exp()


def reusing(self, x, cos, sin):
    q = self.qn(self.q(x).view(2, 3, 2, 8)).transpose(1, 2)
    k = self.kn(self.k(x).view(2, 3, 2, 8)).transpose(1, 2)
    turned, k = rotary(q, k, cos, sin)
    return turned * k + q


def scaling(self, x, cos, sin):
    q = self.qn(self.q(x).view(2, 3, 2, 8)).transpose(1, 2) * 3
    k = self.kn(self.k(x).view(2, 3, 2, 8)).transpose(1, 2)
    q, k = rotary(q, k, cos, sin)
    return q * k


@pytest.mark.parametrize(("forward", "lone_norms"), [(normed, 0), (reusing, 2), (scaling, 2)])
def test_the_norms_join_the_rotation_only_if_nothing_else_sees_them(forward, lone_norms):
    patched, _ = patch(original := attention(forward))
    found = compare(original, patched, normal(2, 3, WIDTH), normal(1, 3, 8), normal(1, 3, 8))
    assert (fused_parts(patched)["rope"], found["Norm"]) == (1, lone_norms)


def viewing(self, x, cos, sin):
    q, k = rotary(self.q(x).view(1, 2, 3, 16), self.k(x).view(1, 2, 3, 16), cos, sin)
    return q.view(6, 16) * k.view(6, 16)


def test_a_view_of_the_rotated_heads():
    patched, _ = patch(original := attention(viewing))
    inputs = normal(2, 3, WIDTH), normal(1, 3, 16), normal(1, 3, 16)
    assert compare(original, patched, *inputs)["Rope"] == 1


def test_a_graph_module_is_not_swapped():
    assert (
        rowfuse.patch(
            torch.fx.symbolic_trace(mlp(lambda self, x: self.c(self.act(self.a(x)) * self.b(x))))
        ).blocks
        == {}
    )


def test_tables_that_learn():
    patched, _ = patch(original := attention(normed))
    inputs = normal(2, 3, WIDTH), normal(1, 3, 8, grad=True), normal(1, 3, 8)
    found = [torch.autograd.grad(each(*inputs).sum(), inputs[1]) for each in (patched, original)]
    assert_same_results(*found, 2e-5)


@pytest.mark.parametrize(
    "helper",
    [
        lambda q, k, cos, sin: (turn(q, cos, -sin), turn(k, cos, -sin)),
        lambda q, k, cos, sin: (turn(q, cos, sin), k),
        lambda q, k, cos, sin: (turn(q, cos, sin) * 1.001, turn(k, cos, sin)),
        lambda q, k, cos, sin: (turn(q.clamp(-1e9, 1e9), cos, sin), turn(k, cos, sin)),
        lambda q, k, cos, sin: (turn(q, cos, sin), turn(k.detach(), cos, sin)),
        lambda q, k, cos, sin: (
            turn(q * 2 if q.size(2) > 8192 else q, cos, sin),
            turn(k, cos, sin),
        ),
    ],
)
def test_a_rotation_that_is_nearly_ours(monkeypatch, helper):
    def forward(self, x, cos, sin):
        return rotary(self.q(x), self.k(x), cos, sin)

    monkeypatch.setitem(globals(), "rotary", helper)
    report = rowfuse.patch(attention(forward))
    assert "`<lambda>` is left alone" in report.blocks.left_alone[""]


def gated_norm(name):
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNormGated
    from transformers.models.zamba2.modeling_zamba2 import Zamba2RMSNormGated

    if name == "after":
        return randomised(Qwen3_5RMSNormGated(32))
    return randomised(Zamba2RMSNormGated(32, 8 if name == "groups" else 32))


@pytest.mark.fallback
@pytest.mark.parametrize("name", ["after", "first", "groups"])
@every_dtype
def test_a_gated_norm(name, dtype):
    patched, report = patch(original := gated_norm(name).to(dtype))
    assert report == {"": type(original).__name__}
    patched, tolerance = pickle.loads(pickle.dumps(patched)), max(2e-5, 2 * torch.finfo(dtype).eps)
    x, gate = normal(2, 3, 32, dtype=dtype), normal(2, 3, 64, dtype=dtype)[..., :32]
    for each in (original, patched):
        each.variance_epsilon = 0.3
    assert compare(original, patched, x, gate=gate, tolerance=tolerance)["GatedNorm"] == 1
    compare(original, patched, x.float(), gate, tolerance=tolerance)
    if name == "after":
        original.activation = patched.activation = "sigmoid"
    assert not compare(original, patched, x, gate if name == "after" else None)["GatedNorm"]
    assert rowfuse.unpatch(patched) == report
    assert type(patched) is type(original)


def test_a_gate_that_is_not_silu():
    norm = gated_norm("after")
    norm.activation = "sigmoid"
    assert rowfuse.patch(norm).left_alone == {"": "it computes none of our formulas"}


def test_qwen3_5():
    sizes = dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8)
    sizes |= dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2)
    kinds = ["linear_attention", "full_attention"]
    original = tiny_model("qwen3_5_text", num_hidden_layers=2, layer_types=kinds, **sizes)
    patched, report = patch(original)
    assert report.left_alone == report.blocks.left_alone == {}
    found = nodes(patched(torch.ones(1, 3, dtype=torch.long, device=DEVICE)).logits)
    assert [found[name] for name in ("GatedNorm", "Rope", "Glu")] == [1, 1, 0]
    assert_same_run(original, patched, 1e-4)
