"""Adapters of PEFT's run in our node, and each of its options keeps its meaning."""

import copy

import pytest
import torch
from models import (
    VOCABULARY,
    assert_all_ran,
    assert_same_results,
    fused_parts,
    gradients,
    optional,
    patched_copy,
    randomised,
    tiny_model,
)
from support import DEVICE, indices, nodes, normal
from torch import nn

import rowfuse

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def config(**options):
    usual = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear", "init_lora_weights": False}
    return optional("peft").LoraConfig(**usual | options)


def adapted(model, **options):
    torch.manual_seed(2)
    return optional("peft").get_peft_model(model, config(**options)).train()


def pair(family="qwen3", dtype=torch.float32, **options):
    original = adapted(tiny_model(family, attention_bias=True).to(dtype), **options)
    return original, patched_copy(original)


def compare(original, patched, tolerance=2e-5, **keywords):
    """Returns the nodes in the history of the patched model's loss."""
    tokens, results, names = indices(VOCABULARY, 2, 7), [], []
    for model in (patched, original):
        torch.manual_seed(1)
        model.zero_grad()
        loss = model(tokens, labels=tokens, use_cache=False, **keywords).loss
        if loss.requires_grad:
            loss.backward()
        found = {name: it.grad for name, it in model.named_parameters() if it.grad is not None}
        names.append(list(found))
        results.append([loss, torch.cat([loss.new_zeros(1), *map(torch.flatten, found.values())])])
    assert names[0] == names[1]
    assert_same_results(*results, tolerance)
    return nodes(results[0][0])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_rslora": True, "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"up_proj": 5}},
        {"lora_dropout": 0.3},
        {"lora_bias": True, "bias": "all"},
        {"family": "phi3", "lora_dropout": 0.3},
    ],
    ids=str,
)
def test_an_option(options):
    original, patched = pair(**options)
    found = compare(original, patched)
    assert (found["Linears"], found["MmBackward0"]) == (4, 1)
    assert_all_ran(patched)


def test_adapters_that_are_added_after_the_patch_to_some_linears():
    model = tiny_model("llama")
    patched, original = (
        adapted(each, target_modules=["q_proj", "v_proj"]) for each in (patched_copy(model), model)
    )
    assert compare(original, patched)["Linears"] == 3


def test_several_adapters_and_merged_or_disabled_ones():
    original, patched = pair()
    models = original, patched
    for model in models:
        torch.manual_seed(3)
        model.add_adapter("other", config(r=2, target_modules=["q_proj", "down_proj"]))
        model.base_model.set_adapter(["default", "other"])
        model.base_model.model.model.layers[0].mlp.down_proj.scale_layer(0.5)
    assert compare(*models)["Linears"] == 4
    with original.disable_adapter(), patched.disable_adapter():
        compare(*models)
    for model in models:
        model.merge_adapter()
    compare(*models)
    with original.disable_adapter(), patched.disable_adapter():
        compare(*models)
    for model in models:
        model.eval()
    compare(*models, adapter_names=["other", "__base__"])


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_f32_adapters_on_a_bf16_base(autocast, reentrant):
    original, patched = pair(dtype=torch.bfloat16)
    if reentrant is not None:
        for model in (original, patched):
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
            model.enable_input_require_grads()
    # PyTorch 2.10 would cache the casts of a first forward, which have no gradient.
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast, cache_enabled=False):
        compare(original, patched, 6e-2)
    assert_all_ran(patched)


def test_no_input_is_copied_to_f32_and_a_frozen_weight_gets_no_product():
    _, model = pair(dtype=torch.bfloat16)
    tokens = indices(VOCABULARY, 2, 7)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        model.base_model.model.model(tokens).last_hidden_state.sum().backward()
    shapes = {name: [] for name in ("aten::_to_copy", "aten::mm")}
    for event in profile.events():
        shapes.get(event.name, []).append(event.input_shapes)
    assert not [each for each, *_ in shapes["aten::_to_copy"] if each in ([2, 7, 32], [2, 7, 48])]
    # A weight's gradient sums over the 14 tokens, and an adapter's has a side of its rank.
    of_weights = [(left[0], right[1]) for left, right, *_ in shapes["aten::mm"] if left[1] == 14]
    assert of_weights
    assert all(min(each) <= 12 for each in of_weights)


class Quantised(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, (self.weight * 8).round() / 8, self.bias)


@pytest.mark.parametrize("kind", ["dora", "quantised"])
def test_a_layer_that_runs_itself_keeps_the_fusions_around_it(kind):
    model = tiny_model("qwen3")
    for each in model.model.modules():
        if kind == "quantised" and isinstance(each, nn.Linear):
            each.__class__ = Quantised
    original = adapted(model, use_dora=kind == "dora")
    patched = patched_copy(original)
    found = compare(original, patched)
    assert (found["Glu"], found["Linears"]) == (1, 0)
    assert fused_parts(patched)["residual"] == fused_parts(patched)["rope"] == 1
    # The norms of q and k are in the rotation, and the first needs no gradient.
    assert found["Norm"] == 2


@pytest.mark.fallback
def test_a_second_derivative():
    tokens, results = indices(VOCABULARY, 2, 7), []
    for model in pair(lora_dropout=0.2, lora_bias=True)[::-1]:
        model.requires_grad_().set_attn_implementation("eager")
        torch.manual_seed(1)
        loss = model(tokens).logits.square().mean()
        first = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        results.append([gradients(model, sum(each.square().sum() for each in first))])
    assert_same_results(*results, 1e-4)


def test_a_hook_on_an_adapter():
    original, _ = pair()
    patched = copy.deepcopy(original)
    rowfuse.patch(patched)
    for model in (original, patched):
        layer = model.base_model.model.model.layers[0].mlp.down_proj
        layer.lora_A["default"].register_forward_hook(lambda module, args, result: 2 * result)
    compare(original, patched)


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.plain = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        y, z = x.sin(), x.cos()
        first, between, last = self.a(x), self.plain(y), self.b(z)
        return (last + between) * torch.randn_like(x) + first


def test_dropout_draws_its_numbers_in_the_models_order():
    original = adapted(randomised(Noisy()), target_modules=["a", "b"], lora_dropout=0.3)
    patched, x, results = copy.deepcopy(original), normal(2, 3, 8).transpose(0, 1), []
    rowfuse.patch(patched)
    for model in (patched, original):
        torch.manual_seed(1)
        results.append([model(x)])
    assert_same_results(*results, 2e-5)
    assert nodes(results[0][0])["Linears"] == 2


class Accumulating(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)

    def forward(self, x):
        x = x.sin()
        x += self.a(x)
        return x


@pytest.mark.parametrize(("dtype", "dropout"), [(torch.bfloat16, 0.0), (torch.float32, 0.3)])
def test_an_input_that_peft_copies_may_be_overwritten(dtype, dropout):
    base = randomised(Accumulating()).to(dtype)
    original = adapted(base, target_modules=["a"], lora_dropout=dropout)
    patched, x, results = copy.deepcopy(original), normal(6, 8, dtype=dtype), []
    rowfuse.patch(patched)
    for model in (patched, original):
        torch.manual_seed(1)
        learning = [each for each in model.parameters() if each.requires_grad]
        results.append(torch.autograd.grad(model(x).square().sum(), learning))
    assert_same_results(*results, 4e-2)
    assert rowfuse.report(patched).fused


def test_an_f32_adapter_on_an_f16_head_keeps_its_range():
    original = adapted(tiny_model("llama").half(), target_modules=["lm_head"])
    nn.init.normal_(original.lm_head.lora_B.default.weight, std=1e-6)
    patched, tokens, found = patched_copy(original, fused_head=True), indices(VOCABULARY, 8, 32), []
    for model in (patched, original):
        loss = model(tokens, labels=tokens).loss
        found.append(torch.autograd.grad(loss, model.lm_head.lora_A.default.weight))
    assert_same_results(*found, 1e-2)
    assert "more range than f16" in str(rowfuse.report(patched))


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = (nn.Linear(64, 64, bias=False) for _ in range(2))

    def forward(self, x):
        return torch.cat([self.a(x), self.b(x)], -1)


@pytest.mark.parametrize("is_on_our_products", [False, True])
def test_an_update_below_the_last_digit_survives_on_average(is_on_our_products, request):
    """PEFT adds it to a result that is already rounded, which mostly keeps its value."""
    launches = request.getfixturevalue("own_products") if is_on_our_products else None
    original = adapted(randomised(Pair()).bfloat16(), target_modules=["a", "b"], r=8)
    patched, x, shares = copy.deepcopy(original), normal(512, 64, dtype=torch.bfloat16), []
    rowfuse.patch(patched)

    def update(model, x):
        results = []
        for size in (1e-4, 0.0):
            for layer in (model.a, model.b):
                nn.init.constant_(layer.lora_B.default.weight, size)
            results.append(model(x).float())
        return (results[0] - results[1]).flatten()

    exact = update(copy.deepcopy(original).float(), x.float())
    for model in (patched, original):
        shares.append((update(model, x) @ exact / (exact @ exact)).item())
    assert shares[0] == pytest.approx(1, abs=0.15)
    assert shares[1] < 0.3
    assert launches is None or launches["joined"]
