"""A norm is known by what it does. What merely resembles one is left alone, with the reason."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_near, assert_near_in_norm, normal
from torch import nn

import rowfuse
from rowfuse._patch import norms

WIDTH = 24
SEEN = []


def rms(x, eps, dim=-1):
    x = x.float()
    return x * torch.rsqrt(x.square().mean(dim, keepdim=True) + eps)


def module_of(formula, name="Mystery"):
    """`formula(self, x)` gives the result before it is rounded to the input's dtype."""

    def initialise(self):
        nn.Module.__init__(self)
        self.shift, self.gain = (nn.Parameter(torch.randn(WIDTH)) for _ in range(2))
        self.tiny, self.other, self.width, self.is_centred = 1e-5, 1e-5, WIDTH, False
        self.options = {"eps": 1e-5}

    def forward(self, x):
        return self.compute(x).to(x.dtype)

    members = {"__init__": initialise, "forward": forward, "compute": formula}
    return type(name, (nn.Module,), members)().to(DEVICE)


SAME = {
    "second attribute": lambda m, x: rms(x, m.other).mul(m.gain.float()).pow(1),
    "eps in the code": lambda m, x: F.rms_norm(x.float(), x.shape[-1:], m.gain.float(), 1e-3),
    "default eps": lambda m, x: F.rms_norm(x.float(), (m.width,)),
    "offset of two": lambda m, x: F.rms_norm(x.float(), (WIDTH,), 2 + m.gain.float(), m.tiny),
    "bias": lambda m, x: m.shift.float() + m.gain.float() * F.rms_norm(x.float(), [WIDTH], eps=0.1),
    "promotion": lambda m, x: rms(x, m.tiny) * m.gain.to(torch.promote_types(x.dtype, torch.float)),
    "variance": lambda m, x: (
        (x.float() - x.float().mean(-1, keepdim=True))
        / (x.float().var(-1, correction=0, keepdim=True) + m.tiny).sqrt()
    ),
}


@pytest.mark.parametrize("formula", SAME.values(), ids=SAME)
def test_any_spelling_of_our_formulas_is_swapped(formula):
    original = module_of(formula)
    patched = copy.deepcopy(original)
    assert rowfuse.patch(patched) == {"": "Mystery"}
    x, dy = (0.01 * normal(3, WIDTH)).requires_grad_(), normal(3, WIDTH)
    results = []
    for norm in (patched, original):
        norm.tiny, norm.other = 1e-3, 1e-4
        y, inputs = norm(x), (x, *norm.parameters())
        results.append((y, *torch.autograd.grad(y, inputs, dy, materialize_grads=True)))
    assert "Rowfuse" in repr(results[0][0].grad_fn)
    for found, expected in zip(*results, strict=True):
        assert_near(found, expected)


class Halved(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient / 2)


def remembering(m, x):
    m.calls = 1
    return rms(x, m.tiny)


def forgiving(m, x):
    try:
        x = x.clamp(max=1e30)
    except Exception:
        x = x.clone()
    return rms(x, m.tiny)


def without_gradient(m, x):
    with torch.no_grad():
        scale = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + m.tiny)
    return x * scale


NO_MATCH = "none of our formulas"
DIFFERENT = {
    "eps outside the root": (
        lambda m, x: x / (x.float().square().mean(-1, keepdim=True).sqrt() + 1e-8),
        NO_MATCH,
    ),
    "unbiased": (
        lambda m, x: (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + m.tiny).sqrt(),
        NO_MATCH,
    ),
    "a slight scale": (lambda m, x: rms(x, m.tiny) * 1.0001, NO_MATCH),
    "squared weight": (lambda m, x: rms(x, m.tiny) * m.gain * m.gain, NO_MATCH),
    "dimension 2": (lambda m, x: rms(x, m.tiny, dim=2), "last dimensions"),
    "long inputs": (
        lambda m, x: rms(x, m.tiny) * (2 if x.dim() > 2 and x.shape[1] > 4096 else 1),
        "number of rows",
    ),
    "training": (lambda m, x: rms(x, m.tiny) * (1 if m.training else 2), "training"),
    "inference": (lambda m, x: rms(x, m.tiny) * (2 - torch.is_grad_enabled()), "no gradient"),
    "a far clamp": (lambda m, x: rms(x, m.tiny).clamp(-1e4, 1e4), "`clamp`"),
    "a hidden clamp": (forgiving, "`clamp`"),
    "dropout": (lambda m, x: F.dropout(rms(x, m.tiny), 0.0, m.training), "`dropout`"),
    "device": (lambda m, x: rms(x, m.tiny) * (2 if x.is_cuda else 1), "`is_cuda`"),
    "detached": (lambda m, x: rms(x, m.tiny) * m.gain.detach(), "`detach`"),
    "no gradient": (without_gradient, "grad"),
    "own gradient": (lambda m, x: Halved.apply(rms(x, m.tiny)), "gradient of its own"),
    "state": (remembering, "sets `calls`"),
    "global state": (lambda m, x: SEEN.append(1) or rms(x, m.tiny), "`SEEN`"),
    "mutable setting": (lambda m, x: rms(x, m.options["eps"]), "`options`"),
    "16-bit sums": (lambda m, x: x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 0.1), "rounds"),
}


@pytest.mark.parametrize(("formula", "reason"), DIFFERENT.values(), ids=DIFFERENT)
def test_a_lookalike_is_left_alone(formula, reason):
    norm = module_of(formula, "LlamaRMSNorm")
    kind, attributes = type(norm), set(vars(norm))
    report = rowfuse.patch(norm)
    assert report == {}
    assert reason in report.left_alone[""]
    assert (type(norm), set(vars(norm)), SEEN) == (kind, attributes, [])


@pytest.mark.fallback
def test_a_setting_that_changes_the_formula_later():
    def formula(m, x):
        x = x.float()
        return rms(x - x.mean(-1, keepdim=True) if m.is_centred else x, m.tiny)

    norm, x = module_of(formula, "Norm"), normal(3, WIDTH, grad=True)
    centred = copy.deepcopy(norm)
    centred.is_centred = True
    assert rowfuse.patch(norm)
    assert rowfuse.patch(centred)
    assert "Rowfuse" in repr(centred(x).grad_fn)
    norm.is_centred = True
    for each in (norm, centred):
        assert_near(each(x), F.layer_norm(x, (WIDTH,)))


@pytest.mark.fallback
def test_a_width_in_the_formula_holds_for_that_width_alone():
    original = module_of(
        lambda m, x: x * torch.rsqrt(x.float().square().sum(-1, keepdim=True) / m.width + m.tiny)
    )
    patched = copy.deepcopy(original)
    assert rowfuse.patch(patched)
    for width in (WIDTH, 64):
        x = normal(3, width)
        assert_near(patched(x), original(x))


@pytest.mark.fallback
def test_a_branch_on_autocast():
    original = module_of(
        lambda m, x: rms(x, 1.0 if torch.is_autocast_enabled(DEVICE) else 0), "Norm"
    )
    patched, x = copy.deepcopy(original), normal(3, WIDTH)
    assert rowfuse.patch(patched)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_near_in_norm(patched(x), original(x), 1e-6)


def test_a_subclass_that_calls_its_base():
    class Wide(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x)

    original = Wide((4, 6), device=DEVICE)
    nn.init.normal_(original.bias)
    patched, x = copy.deepcopy(original), normal(3, 4, 6)
    assert rowfuse.patch(patched) == {"": "Wide"}
    assert_near(patched(x), original(x))


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast(DEVICE, torch.bfloat16)]
)
def test_a_class_is_probed_once_whatever_the_mode_and_draws_no_random_number(mode, monkeypatch):
    norm, probed, recognise = module_of(SAME["bias"]), [], norms.recognise
    model = nn.Sequential(norm, copy.deepcopy(norm), copy.deepcopy(norm))
    monkeypatch.setattr(norms, "recognise", lambda each: probed.append(each) or recognise(each))
    state = torch.get_rng_state()
    with mode():
        assert len(rowfuse.patch(model)) == 3
    assert probed == [norm]
    assert torch.equal(torch.get_rng_state(), state)
