"""The gate in the epilogues of our products: `linear_glu`, and a patched model's linears."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from models import VOCABULARY, assert_all_ran, optional, patched_copy, tiny_model
from support import (
    DEVICE,
    assert_near_in_norm,
    checked_operators,
    exact,
    glu_formula,
    indices,
    needs_gpu,
    nodes,
    normal,
)
from torch.utils.checkpoint import checkpoint

import rowfuse

pytestmark = pytest.mark.usefixtures("own_products")

BF16 = torch.bfloat16
# Rows, width and gates.
SIZE = (1300, 328, 1000) if DEVICE == "cuda" else (70, 16, 72)


def operands(dtype, size=SIZE):
    rows, width, gates = size
    both = (normal(2 * gates, width) / width**0.5).to(dtype).requires_grad_()
    return (
        normal(1, rows, width, dtype=dtype, grad=True),
        both,
        normal(2 * gates, dtype=dtype, grad=True),
    )


def fused(x, both, bias, **options):
    gate_bias, up_bias = bias.chunk(2)
    return rowfuse.linear_glu(x, *both.chunk(2), gate_bias=gate_bias, up_bias=up_bias, **options)


@pytest.mark.parametrize(
    ("dtype", "activation"),
    [
        (BF16, "silu"),
        (torch.float16, "gelu"),
        pytest.param(torch.float32, "gelu_tanh", marks=pytest.mark.fallback),
    ],
    ids=str,
)
def test_it_follows_the_formula_with_packed_weights(dtype, activation, own_products):
    tensors, dy = operands(dtype), normal(1, SIZE[0], SIZE[2], dtype=dtype)
    references = [exact(it) for it in tensors]
    found, expected = (
        fused(*tensors, activation=activation),
        glu_formula(*F.linear(*references).chunk(2, -1), activation),
    )
    pairs = zip(
        torch.autograd.grad(found, tensors, dy),
        torch.autograd.grad(expected, references, dy.double()),
        strict=True,
    )
    for ours, right in (found, expected), *pairs:
        assert_near_in_norm(ours, right, max(0.6 * torch.finfo(dtype).eps, 1e-6))
    assert own_products["gated"] == (dtype is not torch.float32)


def test_weights_of_two_shapes_are_refused():
    x, both, _ = operands(BF16)
    with pytest.raises(ValueError, match="`up_weight` has shape"):
        rowfuse.linear_glu(x, both[:8], both[8:])


@needs_gpu
def test_the_operators_are_sound():
    tensors = operands(BF16)
    assert checked_operators(lambda: fused(*tensors)) == ["linear_glu", "linear_glu_backward"]


LORA = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear", "init_lora_weights": False}


@pytest.mark.parametrize(
    ("family", "recipe", "launches"),
    [
        ("qwen2", {}, {"joined": 7, "gated": 1, "ungated": 1}),
        ("phi3", {"lora": LORA}, {"joined": 5, "gated": 1, "ungated": 1}),
        (
            "llama",
            {
                "lora": LORA
                | {"target_modules": ["v_proj", "up_proj", "down_proj"], "lora_dropout": 0.2}
            },
            {"joined": 4, "gated": 1},
        ),
        (
            "llama",
            {"is_f32": True, "is_checkpointed": True},
            {"joined": 13, "gated": 1, "ungated": 1},
        ),
    ],
    ids=["biases", "packed-with-lora", "some-adapters-with-dropout", "autocast-checkpointed"],
)
def test_a_patched_layer_runs_on_our_products(family, recipe, launches, own_products):
    sizes = {"num_hidden_layers": 1, "hidden_size": 64, "head_dim": 64, "intermediate_size": 64}
    original = tiny_model(family, num_attention_heads=1, num_key_value_heads=1, **sizes).train()
    original = original if recipe.get("is_f32") else original.to(BF16)
    if recipe.get("is_checkpointed"):
        original.gradient_checkpointing_enable({"use_reentrant": False})
    if "lora" in recipe:
        # On a GPU, dropout draws other numbers for another dtype.
        config, is_wide = (
            optional("peft").LoraConfig(**recipe["lora"]),
            "lora_dropout" not in recipe["lora"],
        )
        original = optional("peft").get_peft_model(original, config, autocast_adapter_dtype=is_wide)
    tokens, patched, results = indices(VOCABULARY, 2, 7), patched_copy(original), []
    for model in patched, original:
        torch.manual_seed(1)
        with torch.autocast(DEVICE, BF16):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        results.append([loss, *(it.grad for it in model.parameters() if it.requires_grad)])
    for ours, theirs in zip(*results, strict=True):
        assert ours.dtype is theirs.dtype
        assert_near_in_norm(ours, theirs, 0.06)
    assert_all_ran(patched)
    assert own_products == launches


class Residual(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = tiny_model("llama", hidden_size=64, intermediate_size=64).model.layers[0].mlp
        self.norm = torch.nn.RMSNorm(64)

    def forward(self, x, residual):
        return residual + self.mlp(self.norm(x + x.flip(0)))


@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("learning", ["all", "residual", "others"])
@pytest.mark.parametrize("rows", [7, 1])
def test_a_residual_is_added_in_the_last_product(rows, learning, is_checkpointed):
    original = Residual().to(DEVICE, BF16).requires_grad_(learning != "residual")
    x = normal(7, 64, dtype=BF16, grad=learning != "residual")
    residual, results = normal(rows, 64, dtype=BF16, grad=learning != "others"), []
    dy, before = normal(7, 64, dtype=BF16), residual.detach().clone()
    for model in patched_copy(original), original:
        call = partial(checkpoint, model, use_reentrant=False) if is_checkpointed else model
        y, leaves = call(x, residual), [x, residual, *model.parameters()]
        assert ("AddBackward0" in nodes(y)) == (model is original or rows == 1)
        results.append([y, *torch.autograd.grad(y, [it for it in leaves if it.requires_grad], dy)])
    for ours, theirs in zip(*results, strict=True):
        assert_near_in_norm(ours, theirs, 0.02)
    assert torch.equal(residual, before)
