"""A rewritten forward cannot tell its lazy values from eager ones, whatever it does with them."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from models import assert_same_results, fused_parts, patched_copy, randomised
from support import DEVICE, normal
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import rowfuse

WIDTH = 16
FORWARDS = {}


def case(*parts):
    """A forward, and the parts that must still run fused in it."""

    def register(forward):
        FORWARDS[forward.__name__] = forward, set(parts)
        return forward

    return register


def check(condition):
    """With `assert`, pytest would make a forward's code differ from its source."""
    assert condition


class Halved(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient / 2)


@case("residual", "mlp")
def the_usual(self, x, mode):
    x = x + self.a(self.n(x))
    h = self.m(x)
    return x + self.c(self.act(self.a(h)) * self.b(h))


@case("residual")
def branches_on_arguments(self, x, mode):
    h = self.a(self.n(x))
    if mode[0] in {"half", "damped"}:
        h = h * 0.5
    if mode[1] is None:
        h = h * 3
    x = x + h
    return x + self.b(self.m(x))


@case()
def writes_to_a_slice(self, x, mode):
    h = self.a(self.n(x + x))
    low, high = h[..., :6], h[..., 6:]
    low.mul_(2)
    return torch.cat([high, low], -1) + h


@case()
def adds_in_place(self, x, mode):
    x = self.c(x)
    x += self.a(self.n(x))
    x.add_(self.b(self.m(x)))
    return self.c(x)


@case()
def writes_to_a_term(self, x, mode):
    one, other = self.a(x), self.b(x)
    total = one + other
    other.data.mul_(2)
    return self.n(total) + other


@case()
def writes_through_a_function(self, x, mode):
    one = self.a(x)
    total = one + x
    F.relu(one, inplace=True)
    torch.mul(one.detach(), 2, out=self.b(x).detach())
    return self.n(total)


@case()
def writes_to_a_parameter(self, x, mode):
    h = self.a(self.n(x))
    self.a.bias.data[0] = 1.0
    return h + self.b(x)


@case()
def hooks_the_sum_afterwards(self, x, mode):
    x = x + self.a(x)
    h = self.b(self.n(x))
    x.register_hook(lambda gradient: 2 * gradient)
    return x + h


@case()
def hooks_the_activation_afterwards(self, x, mode):
    h = self.n(x)
    gate = self.act(self.a(h))
    y = self.c(gate * self.b(h))
    gate.register_hook(lambda gradient: 2 * gradient)
    h.register_hook(lambda gradient: 3 * gradient)
    return y


@case()
def gives_them_to_a_function(self, x, mode):
    h = Halved.apply(self.n(x + self.a(x)))
    return self.c(Halved.apply(self.act(self.a(h))) * self.b(h))


@case("mlp")
def changes_the_grad_mode(self, x, mode):
    h = self.a(self.n(x))
    with torch.no_grad():
        frozen = self.b(self.m(h))
    gate = self.a(h)
    torch.set_grad_enabled(False)
    constant = self.b(h)
    torch.set_grad_enabled(True)
    return self.c(self.act(gate) * constant) + frozen


@case()
def adds_a_branch_that_has_no_gradient(self, x, mode):
    y = self.c(self.m(x + self.a(x)))
    with torch.no_grad():
        frozen = self.b(self.n(y))
    return y + frozen


@case()
def detaches_a_norms_input_in_place(self, x, mode):
    y = self.c(self.m(x + self.a(x))) * 2
    h = self.b(self.n(y)).sin()
    y.detach_().requires_grad_()
    return y + h


def mlp_of(h, block):
    return block.c(block.act(block.a(h)) * block.b(h)) - h


@case("mlp")
def gives_them_first_to_a_helper(self, x, mode):
    return mlp_of(self.n(x), self) * mlp_of(h=self.m(x), block=self)


@case()
def gives_tanh_a_place_to_write(self, x, mode):
    h, out = self.b(self.n(x + self.a(x))), torch.empty_like(x)
    torch.tanh(x.detach(), out=out)
    return h + out


@case()
def enters_autocast(self, x, mode):
    wide = self.a(self.n(x))
    with torch.autocast(DEVICE, torch.bfloat16):
        narrow = self.b(x)
    check((wide.dtype, narrow.dtype) == (x.dtype, torch.bfloat16))
    return wide


@case()
def asks_what_they_are(self, x, mode):
    h = self.n(x + self.a(x))
    y = self.b(h)
    facts = h.shape, h.size(0), y.dim(), y.device, h.dtype
    check(facts == (x.shape, 3, 2, x.device, x.dtype))
    alias = y
    check(alias is y and type(y) is type(h) is torch.Tensor)
    return y if y.requires_grad and isinstance(h, torch.Tensor) else x


@case()
def keeps_them_in_closures_and_containers(self, x, mode):
    h, g = self.n(x), self.m(x)
    later, both = (lambda: self.a(h)), {"g": [self.b(g)]}
    for each in (self.a(g), self.c(x)):
        g = g + each
    return sum(each for each in (later(), *both["g"], g))


@case("mlp")
def catches_an_error(self, x, mode):
    h = self.c(self.act(self.a(x)) * self.b(x))
    try:
        return self.a(self.n(x)[:, :3])
    except RuntimeError:
        return h


@case("mlp")
def broadcasts_and_uses_a_half_twice(self, x, mode):
    gate, up = self.a(x).chunk(2, -1)
    y = F.silu(gate) * up
    return self.c(torch.cat([y, F.gelu(up[:1]) * gate], -1))


def doubled(forward):
    @functools.wraps(forward)
    def wrapper(self, x, mode):
        return 2 * forward(self, x.sin(), mode)

    return wrapper


@case("mlp")
@doubled
def has_a_wrapper_that_does_work(self, x, mode):
    return self.c(self.act(self.a(x)) * self.b(x))


@pytest.mark.parametrize("name", FORWARDS)
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_forward_that(name, is_checkpointed):
    forward, parts = FORWARDS[name]
    original = type("Block", (nn.Module,), {"forward": forward})()
    original.a, original.b, original.c = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
    original.n, original.m, original.act = LlamaRMSNorm(WIDTH), LlamaRMSNorm(WIDTH), nn.SiLU()
    # In 16 bits these norms keep a copy of their input, which a forward may then overwrite.
    dtype = torch.bfloat16 if name.endswith("_in_place") else torch.float32
    patched = copy.deepcopy(randomised(original).to(dtype))
    assert rowfuse.patch(patched).blocks
    x, results = normal(3, WIDTH, dtype=dtype, grad=True), []
    for block in (patched, original):
        run = functools.partial(checkpoint, block, use_reentrant=False)
        y = (run if is_checkpointed else block)(x, ["half", None])
        inputs = x, *block.parameters()
        found = torch.autograd.grad(y.float().sin().sum(), inputs, materialize_grads=True)
        results.append((y, torch.cat([each.flatten() for each in found])))
    assert_same_results(*results, 4e-2 if dtype is torch.bfloat16 else 2e-5)
    assert fused_parts(patched).keys() >= parts


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.n = nn.LayerNorm(WIDTH)

    def forward(self, x):
        h = self.n(x + self.c(x))
        return F.silu(self.a(h)) * self.b(h)


class ReturnsItsSteps(Layer):
    def forward(self, x):
        h = self.n(x + x)
        gate = F.silu(self.a(h))
        branch = self.c(gate * self.b(h))
        return x + branch, branch, gate, h


@pytest.mark.parametrize("step", [1, 2, 3])
def test_a_result_is_not_absorbed_by_an_earlier_one(step):
    original, x, results = randomised(ReturnsItsSteps()), normal(3, WIDTH, grad=True), []
    for block in (patched_copy(original), original):
        steps = block(x)
        results.append((*steps, *torch.autograd.grad(steps[0].sin().sum(), steps[step])))
    assert_same_results(*results, 2e-5)


class TwoResults(Layer):
    def forward(self, x):
        h = self.a(self.n(x))
        return h, x + self.b.bias


class InPlace(Layer):
    def forward(self, x):
        x = x * 2
        x += self.c(F.silu(self.a(x)) * self.b(x))
        return [x]


@pytest.mark.parametrize(("kind", "step"), [(TwoResults, 1), (TwoResults, -1), (InPlace, 1)])
def test_a_backward_through_each_result_when_only_biases_learn(kind, step):
    original, results = randomised(kind()), []
    for name, each in original.named_parameters():
        each.requires_grad_(name.endswith("bias"))
    patched, x = patched_copy(original), normal(3, WIDTH)
    for block in (patched, original):
        leaf = x.clone().requires_grad_()
        for each in block(leaf)[::step]:
            each.sin().sum().backward()
        results.append((leaf.grad, block.a.bias.grad))
    assert_same_results(*results, 2e-5)
    assert fused_parts(patched).keys() & {"residual", "mlp"}


@pytest.mark.fallback
@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_nested_tensor():
    original = randomised(Layer())
    x = torch.nested.nested_tensor([normal(3, WIDTH), normal(1, WIDTH)])
    assert_same_results(patched_copy(original)(x).unbind(), original(x).unbind(), 2e-5)


class Modulated(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(32, elementwise_affine=False)

    def forward(self, x, scale, shift, is_offset):
        factor = scale
        if is_offset:
            factor = 1 + scale
        return self.norm(x) * factor + shift


@pytest.mark.parametrize("is_offset", [False, True])
def test_a_tiny_factor_keeps_its_digits(is_offset):
    original, patched = Modulated(), Modulated()
    rowfuse.patch(patched)
    x, scale, shift = normal(2, 5, 32, grad=True), 1e-7 * normal(2, 1, 32), normal(2, 1, 32)
    results = [
        torch.autograd.grad(model(x, scale, shift, is_offset).square().sum(), x)
        for model in (patched, original)
    ]
    assert_same_results(*results, 2e-5)
    assert [
        each.fused for each in rowfuse.report(patched).blocks.entries if each.part == "modulation"
    ] == [is_offset]
