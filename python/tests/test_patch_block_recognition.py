"""Blocks are known by what they do. One that differs in any way is left alone, or runs itself."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from models import assert_same_results, assert_same_run, gradients, randomised, tiny_model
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
    assert compare(original, patched, normal(2, 3, WIDTH, grad=True))["Mlp"] == 1


def usual(self, x):
    return self.c(self.act(self.a(x)) * self.b(x))


def catching(self, x):
    try:
        return self.c(self.act(self.a(x)) * self.b(x))
    except RuntimeError:
        return x


class Scaled(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(1.0001 * x)


@pytest.mark.parametrize(
    ("forward", "act", "reason"),
    [
        (lambda self, x: self.c(self.act(self.a(x).clamp(max=1e9)) * self.b(x)), nn.SiLU, "clamp"),
        (lambda self, x: self.c(self.act(self.a(x)) * self.b(x) * 1.001), nn.SiLU, "is not"),
        (lambda self, x: self.c(self.act(self.a(x) * self.b(x))), nn.SiLU, "is not"),
        (lambda self, x: self.c(self.act(self.a(x)) * self.b(x).detach()), nn.SiLU, "detach"),
        (lambda self, x: self.c(F.dropout(self.act(self.a(x)) * self.b(x))), nn.SiLU, "dropout"),
        (lambda self, x: self.c(self.a(x)) if x.size(0) > 9999 else x, nn.SiLU, "branches"),
        (lambda self, x: usual(self, x) if torch.is_grad_enabled() else x, nn.SiLU, "is_grad"),
        (lambda self, x: self.c(self.a(x)) if self.a is self.b else x, nn.SiLU, "one object"),
        (catching, nn.SiLU, "exceptions"),
        (usual, nn.ReLU, "relu"),
        (usual, Scaled, "neither"),
        (usual, lambda: nn.SiLU(inplace=True), "silu_"),
    ],
)
def test_an_mlp_that_is_nearly_ours(forward, act, reason):
    report = rowfuse.patch(mlp(forward, act=act()))
    assert report.blocks == {}
    assert reason in report.blocks.left_alone[""]


def test_a_branch_that_is_taken_later():
    def forward(self, x):
        product = self.act(self.a(x)) * self.b(x)
        return self.c(product * 2 if self.training or self.config.doubles else product)

    original = mlp(forward, config=type("Config", (), {"doubles": False})())
    (patched, _), x = patch(original), normal(3, WIDTH)
    for training, doubles in ((False, False), (True, False), (False, True), (False, False)):
        for each in (original, patched):
            each.train(training).config.doubles = doubles
        assert compare(original, patched, x)["Mlp"] == (not training and not doubles)


def layer(forward, norm=nn.RMSNorm):
    norms = {"n": norm(WIDTH, 1e-5), "m": norm(WIDTH, 1e-5)}
    return block("Layer", forward, f=linear(), g=linear(), **norms)


def post_norm(self, x):
    x = self.n(x + self.f(x))
    return (self.m(self.g(x) + x),)


def with_a_flag(self, x, skip=None, **more):
    x = x + self.f(self.n(x))
    return x if skip is not None or more.get("stop") else x + self.g(self.m(x))


def in_place(self, x):
    x += self.f(self.n(x))
    return x


@pytest.mark.parametrize("norm", [nn.RMSNorm, nn.LayerNorm])
def test_ways_to_write_a_layer(norm):
    x = normal(2, 3, WIDTH, grad=True)
    patched, _ = patch(original := layer(post_norm, norm))
    assert compare(original, patched, x)["AddBackward0"] == 0
    patched, _ = patch(original := layer(with_a_flag, norm))
    for named in ({}, {"skip": x}, {"stop": True}, {"stop": False}, {"stop": 1}):
        assert compare(original, patched, x, **named)["AddBackward0"] == 1
    compare(original, patched, x.transpose(0, 1))


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda self, x: x + self.f(self.n(x)) + self.g(self.m(x)), "chain"),
        (lambda self, x: x * 0.5 + self.f(self.n(x)), "chain"),
        (lambda self, x: x - self.f(self.n(x)), "sub"),
        (lambda self, x: (x + self.f(y := self.n(x)), y), "returns more"),
        (in_place, "in place"),
    ],
)
def test_a_layer_that_is_nearly_ours(forward, reason):
    report = rowfuse.patch(layer(forward))
    assert report.blocks == {}
    assert reason in report.blocks.left_alone[""]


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


def changing_the_input(self, x, cos, sin):
    q = self.qn(self.q(x).view(2, 3, 2, 8)).transpose(1, 2)
    k = self.kn(self.k(x).view(2, 3, 2, 8)).transpose(1, 2)
    x.mul_(2)
    q, k = rotary(q, k, cos, sin)
    return q * k


@pytest.mark.parametrize(("forward", "lone_norms"), [(normed, 0), (reusing, 2), (scaling, 2)])
def test_the_norms_join_the_rotation_only_if_nothing_else_sees_them(forward, lone_norms):
    patched, _ = patch(original := attention(forward))
    found = compare(original, patched, normal(2, 3, WIDTH), normal(1, 3, 8), normal(1, 3, 8))
    assert (found["Rope"], found["Norm"]) == (1, lone_norms)


def test_a_write_before_the_rotation_keeps_the_norms_in_their_place():
    assert "norms of q and k" in str(rowfuse.patch(attention(normed)))
    assert "norms of q and k" not in str(rowfuse.patch(attention(changing_the_input)))


def viewing(self, x, cos, sin):
    q, k = rotary(self.q(x).view(1, 2, 3, 16), self.k(x).view(1, 2, 3, 16), cos, sin)
    return q.view(6, 16) * k.view(6, 16)


def test_a_view_of_the_rotated_heads():
    patched, _ = patch(original := attention(viewing))
    inputs = normal(2, 3, WIDTH), normal(1, 3, 16), normal(1, 3, 16)
    assert compare(original, patched, *inputs)["Rope"] == 1


def test_a_graph_module_is_not_swapped():
    assert rowfuse.patch(torch.fx.symbolic_trace(mlp(usual))).blocks == {}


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
    assert report.blocks == {}
    assert "`rotary` is left alone" in report.blocks.left_alone[""]


def gated_norm(name):
    from transformers.models.mamba2.modeling_mamba2 import MambaRMSNormGated
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNormGated
    from transformers.models.zamba2.modeling_zamba2 import Zamba2RMSNormGated

    kinds = {"after": Qwen3_5RMSNormGated, "first": MambaRMSNormGated}
    return randomised(Zamba2RMSNormGated(32, 8) if name == "groups" else kinds[name](32))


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
    assert [found[name] for name in ("GatedNorm", "Rope", "Mlp", "Norm")] == [1, 1, 2, 2]
    assert_same_run(original, patched, 1e-4)
