"""`patch(fp8=True)`: which linears it takes, and that each recipe runs its products in FP8."""

import copy
import pickle
from collections import Counter

import pytest
import torch
from models import (
    VOCABULARY,
    assert_same_results,
    fused_parts,
    optional,
    patched_copy,
    tiny_model,
)
from support import DEVICE, indices, nodes, normal
from torch import nn

import rowfuse
from rowfuse._ops import scaled
from rowfuse._patch import fp8

BF16 = torch.bfloat16
# FP8 leaves a few percent in each product, and a wrong operand leaves all of them.
TOLERANCE = 0.15
SIZES = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32}


@pytest.fixture
def launches(own_products, monkeypatch):
    """Lets linears of any size gain. Gives the count of each kernel's launches."""
    counts = Counter()

    def counting(name, kernel):
        return lambda *operands: (counts.update([name.strip("_").lower()]), kernel(*operands))[1]

    for name in "_CAST", "_UNGATE", "_PRODUCT":
        monkeypatch.setattr(scaled, name, counting(name, getattr(scaled, name)))
    monkeypatch.setattr(scaled, "WORK_PER_BYTE", 0)
    monkeypatch.setattr(scaled, "LEAST_WORK", 0)
    monkeypatch.setattr(fp8, "LEAST_WIDTH", 8)
    return counts


def model_of(family="llama", dtype=BF16, **changes):
    model = tiny_model(family, **SIZES | changes)
    for each in model.parameters():
        # Attention that is nearly one-hot would magnify every rounding.
        each.data.mul_(0.4 if each.dim() > 1 else 1)
    return model.to(dtype).train()


def step(model, tokens, autocast=False):
    torch.manual_seed(1)
    model.zero_grad()
    with torch.autocast(DEVICE, BF16, enabled=autocast):
        loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    return [loss, *(each.grad for each in model.parameters() if each.requires_grad)]


def compare(original, patched, tolerance=TOLERANCE):
    tokens = indices(VOCABULARY, 2, 7)
    found, expected = (step(each, tokens) for each in (patched, original))
    assert_same_results(found, expected, tolerance)
    return found


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_every_product_of_a_layer_is_in_fp8(family, launches):
    original = model_of(family)
    patched = patched_copy(original, fp8=True, fused_head=True)
    compare(original, patched)
    # Of five casts for each of four groups, the gate's backward spares two. An output projection
    # that saves its input in FP8 spares a third.
    assert launches["product"] == 12
    assert launches["ungate"] == 1
    assert launches["cast"] in (17, 18)
    report = rowfuse.report(patched)
    assert not report.unfused
    assert fused_parts(patched)["fp8"] == (7 if family == "llama" else 4)
    assert report["lm_head"] == "Linear"
    assert type(patched.lm_head) is nn.Linear


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_norm_makes_the_same_factor_in_every_recipe(launches):
    original, tokens = model_of(hidden_size=128, intermediate_size=64), indices(VOCABULARY, 1, 5)
    patched = patched_copy(original, fp8=True)
    with torch.no_grad():
        logits = patched(tokens).logits
    assert launches["cast"] == 6
    assert_same_results([logits], [original(tokens).logits], TOLERANCE)
    patched.gradient_checkpointing_enable({"use_reentrant": False})
    assert torch.equal(patched(tokens).logits, logits)
    compare(original, patched)
    peft = optional("peft")
    untrained = peft.get_peft_model(patched, peft.LoraConfig(target_modules="all-linear"))
    assert torch.equal(untrained(tokens).logits, logits)


def test_batch_invariance_holds_across_the_rule_of_gain(launches, monkeypatch):
    monkeypatch.setattr(scaled, "LEAST_WORK", 4 * 16 * 8)
    model, x = nn.Sequential(nn.Linear(16, 8)).to(DEVICE, BF16), normal(8, 16, dtype=BF16)
    rowfuse.patch(model, fp8=True)
    assert not torch.equal(model(x)[:2], model(x[:2]))
    rowfuse.patch(model, fp8=True, batch_invariant=True)
    assert torch.equal(model(x)[:2], model(x[:2]))


class Watched(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(16, 128), nn.Linear(16, 128), nn.Linear(128, 16)

    def forward(self, x):
        gate, up = self.gate(x), self.up(x)
        y = self.down(nn.functional.silu(gate) * up)
        return y, up


def test_a_hook_may_overwrite_the_gradient_of_a_gates_input(launches):
    model = Watched().to(DEVICE, BF16)
    rowfuse.patch(model, fp8=True)
    y, up = model(normal(3, 16, dtype=BF16))
    up.register_hook(lambda gradient: (gradient.data.zero_(), None)[1])
    y.sum().backward()
    assert launches["ungate"] == 1
    assert model.gate.weight.grad.any()
    assert not model.up.weight.grad.any()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_under_autocast(reentrant, launches):
    original = model_of(dtype=torch.float32, attention_bias=True, mlp_bias=True)
    # Its gradient is 0 but for rounding.
    original.model.layers[0].self_attn.k_proj.bias.requires_grad_(False)
    patched, tokens = patched_copy(original, fp8=True), indices(VOCABULARY, 2, 7)
    whole = step(patched, tokens, autocast=True)
    assert launches["product"] == 12
    assert_same_results(whole, step(original, tokens, autocast=True), TOLERANCE)
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_results(step(patched, tokens, autocast=True), whole, 1e-6)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(("rank", "dropout", "is_first"), [(8, 0.0, True), (3, 0.2, False)])
def test_lora_on_a_frozen_base(rank, dropout, is_first, launches):
    peft, base = optional("peft"), model_of()

    def adapted(model):
        torch.manual_seed(2)
        options = {"r": rank, "lora_dropout": dropout, "init_lora_weights": False}
        return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", **options))

    patched = adapted(patched_copy(base, fp8=True)) if is_first else None
    original = adapted(base)
    patched = patched or patched_copy(original, fp8=True)
    # PEFT drops values of an f32 copy, for which a GPU draws another mask.
    assert nodes(compare(patched_copy(original), patched)[0])["Linears"] == 4
    # No weight's gradient, and none for the embeddings.
    assert launches["product"] == 7
    assert not [name for name in rowfuse.report(patched).left_alone if "lora" in name]


def test_a_gradient_that_a_hook_has_changed_is_cast_again(launches):
    gradients, options = (
        [normal(3, 64, dtype=BF16) for _ in "gu"],
        rowfuse._ops.linear.LinearSettings(),
    )
    changes = {0: list, 1: lambda it: [it[0], it[1] * 2], 2: lambda it: [it[0], it[1].mul_(2)]}
    for place, change in changes.items():
        factors = scaled.cast(options, gradients, ("rows", None))
        scaled.hand_on(gradients, factors)
        found = scaled.of_gradients(options, change(gradients), ("rows", None))
        assert (found[0] is factors[0]) == (place == 0)


def test_experts_take_it(launches):
    original = model_of("qwen3_moe")
    patched = patched_copy(original, fp8=True)
    # The router's gradient is a difference of the experts' results.
    compare(original, patched, 2 * TOLERANCE)
    entries = {(it.name, it.part): it for it in rowfuse.report(patched).entries}
    assert entries["model.layers.0.mlp.experts", "fp8"].fused == 1
    rowfuse.unpatch(patched, parts="experts")
    assert "model.layers.0.mlp.experts" not in rowfuse.report(patched)


def test_the_report_says_what_stays_in_16_bits(own_products):
    block = nn.ModuleDict(
        {
            "gate": nn.Linear(256, 128),
            "shared": nn.Sequential(nn.Linear(256, 128), nn.Linear(128, 256)),
            "router": nn.Sequential(nn.Linear(256, 384)),
            "experts": nn.ModuleList(nn.Identity() for _ in range(128)),
        }
    )
    linears = {
        "wide": nn.Linear(256, 128),
        "ragged": nn.Linear(256, 130),
        "words": nn.Linear(256, 512),
        "classifier": nn.Linear(256, 1000),
    }
    model = nn.ModuleDict({"table": nn.Embedding(512, 8), "block": block, **linears}).to(
        DEVICE, BF16
    )
    assert not rowfuse.patch(model)
    assert list(rowfuse.patch(model, fp8=True)) == ["block.shared.0", "block.shared.1", "wide"]
    x = normal(4, 256, dtype=BF16)
    assert torch.equal(model["wide"](x), nn.functional.linear(x, *model["wide"].parameters()))
    report = rowfuse.report(model)
    assert report.unfused == {"wide": "it is too small to gain from FP8"}
    assert report.left_alone == {
        **dict.fromkeys(["block.gate", "block.router.0"], "a router stays in 16 bits"),
        "ragged": "it is too small or ragged to gain from FP8",
        **dict.fromkeys(["words", "classifier"], "a head stays in 16 bits"),
    }


@pytest.mark.parametrize(
    ("sizes", "gains"),
    [((8192, 3072, 2048), True), ((8192, 512, 2048), False), ((16, 24576, 4096), False)],
)
def test_the_rule_of_gain(sizes, gains, own_products):
    assert (not scaled.obstacle(normal(1), BF16, sizes)) == gains


def test_another_card_stays_in_16_bits(launches, monkeypatch):
    original = model_of()
    patched, usual = patched_copy(original, fp8=True), patched_copy(original)
    monkeypatch.setattr("rowfuse._core.cards._has_wgmma", lambda ordinal: False)
    tokens = indices(VOCABULARY, 2, 7)
    assert_same_results(step(patched, tokens), step(usual, tokens), 1e-2)
    assert not launches
    assert set(rowfuse.report(patched).unfused.values()) == {scaled.NO_FP8}


def test_copies_keep_it_and_unpatch_undoes_it(launches):
    model = nn.Sequential(nn.Linear(16, 8)).to(DEVICE, BF16)
    x, keys = normal(3, 16, dtype=BF16), list(model.state_dict())
    expected = model(x)
    rowfuse.patch(model, fp8=True)
    assert list(model.state_dict()) == keys
    for each in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert nodes(each(x))["LinearFp8"] == 1
    for each in torch.fx.symbolic_trace(model[0]), type(model[0])(16, 8).to(DEVICE, BF16):
        assert not nodes(each(x))["LinearFp8"]
    assert list(rowfuse.unpatch(model, parts="fp8")) == ["0"]
    assert type(model[0]) is nn.Linear
    assert torch.equal(model(x), expected)
    with pytest.raises(TypeError, match="`fp8` must be a bool"):
        rowfuse.patch(model, fp8="yes")


@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_layer(launches, monkeypatch):
    original = model_of()
    patched = patched_copy(original, fp8=True)
    patched.model.layers[0].mlp.compile(backend="aot_eager", fullgraph=True)
    compare(original, patched)
    assert launches["product"] >= 12
