"""Whole models give the same loss, outputs and gradients with and without the patch."""

import copy
import os

import pytest
import torch
import transformers
from models import (
    VOCABULARY,
    assert_all_ran,
    assert_same_results,
    assert_same_run,
    fused_parts,
    gradients,
    optional,
    patched_copy,
    randomised,
    tiny_model,
)
from support import DEVICE, assert_near, assert_near_in_norm, indices, normal

import rowfuse

FAMILIES = [
    *("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "phi3", "granite", "smollm3"),
    *("gemma", "gemma2", "gemma3_text", "gemma4_text", "deepseek_v2", "deepseek_v3", "gpt_oss"),
    *("olmo", "olmo2", "olmo3", "olmoe", "glm4", "glm4_moe", "llama4_text", "cohere", "cohere2"),
    *("helium", "nanochat", "exaone4", "ernie4_5", "gpt2", "gpt_neox", "opt", "phi", "starcoder2"),
]
both_precisions = pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 4e-2)], ids=["f32", "bf16"]
)


def fully_patched_copy(original):
    patched = copy.deepcopy(original)
    parameters = list(patched.parameters())
    report = rowfuse.patch(patched)
    assert report.left_alone == {}
    norms = {
        name: type(module).__name__
        for name, module in original.named_modules()
        if "Norm" in type(module).__name__ and not list(module.children())
    }
    assert norms
    assert {name: old for name, old in report.items() if name != "loss_function"} == norms
    for name in norms:
        norm = patched.get_submodule(name)
        assert isinstance(norm, type(original.get_submodule(name)))
    assert all(a is b for a, b in zip(parameters, patched.parameters(), strict=True))
    torch.testing.assert_close(patched.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert rowfuse.patch(patched) == {}
    return patched


@pytest.mark.parametrize("family", FAMILIES)
@both_precisions
def test_a_causal_model(family, dtype, tolerance):
    original = tiny_model(family).to(dtype)
    patched = fully_patched_copy(original)
    assert_same_run(original, patched, tolerance)
    assert_all_ran(patched)


def compare(original, call, tolerance, *parts):
    """`call(model)` gives an output, whose squares serve as the loss."""
    results, patched = [], fully_patched_copy(original)
    for model in (patched, original):
        output = call(model)
        results.append((output, gradients(model, output.float().square().mean())))
    assert_same_results(*results, tolerance)
    assert fused_parts(patched).keys() >= {"norms", *parts}


@both_precisions
def test_t5(dtype, tolerance):
    config = transformers.T5Config(
        vocab_size=VOCABULARY, d_model=32, d_kv=16, d_ff=48, num_layers=1, num_heads=2
    )
    model, tokens = randomised(transformers.T5Model(config)).to(dtype), indices(VOCABULARY, 2, 7)
    compare(model, lambda model: model(tokens, decoder_input_ids=tokens)[0], tolerance)


@both_precisions
def test_timms_vit(dtype, tolerance):
    sizes = {"img_size": 32, "embed_dim": 32, "depth": 1, "num_heads": 2, "num_classes": 8}
    model = randomised(optional("timm").create_model("vit_tiny_patch16_224", **sizes)).to(dtype)
    images = normal(2, 3, 32, 32, dtype=dtype)
    compare(model, lambda model: model(images), tolerance)


@both_precisions
def test_qwen_image(dtype, tolerance):
    model = optional("diffusers").QwenImageTransformer2DModel(
        in_channels=16,
        out_channels=4,
        num_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=16,
        axes_dims_rope=(8, 4, 4),
    )
    inputs = {
        "hidden_states": normal(1, 4, 16, dtype=dtype),
        "encoder_hidden_states": normal(1, 3, 16, dtype=dtype),
        "timestep": torch.ones(1, device=DEVICE),
        "img_shapes": [(1, 2, 2)],
    }
    compare(randomised(model).to(dtype), lambda model: model(**inputs).sample, tolerance)


@both_precisions
def test_wan(dtype, tolerance):
    model = optional("diffusers").WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=12,
        in_channels=4,
        out_channels=4,
        text_dim=16,
        ffn_dim=32,
        num_layers=1,
        rope_max_seq_len=32,
    )
    video, text = normal(1, 4, 2, 4, 4, dtype=dtype), normal(1, 3, 16, dtype=dtype)
    step = torch.ones(1, device=DEVICE)
    model = randomised(model).to(dtype)
    compare(model, lambda it: it(video, step, text).sample, tolerance, "modulation", "rope")


@both_precisions
def test_flux_in_a_pipeline(dtype, tolerance):
    diffusers = optional("diffusers")
    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=16,
        pooled_projection_dim=8,
        axes_dims_rope=(4, 4, 8),
    )
    inputs = (
        *(normal(*shape, dtype=dtype) for shape in ((2, 4, 4), (2, 3, 16), (2, 8))),
        *(torch.ones(2, device=DEVICE), normal(4, 3), normal(3, 3)),
    )
    model = randomised(model).to(dtype)
    compare(model, lambda it: it(*inputs).sample, tolerance, "modulation", "rope")
    pipeline = diffusers.FluxPipeline(*[None] * 6, transformer=model)
    assert "transformer.transformer_blocks.0.norm1" in rowfuse.patch(pipeline).blocks
    assert rowfuse.unpatch(pipeline)


@both_precisions
def test_dit(dtype, tolerance):
    model = optional("diffusers").DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=8, num_layers=1, sample_size=4
    )
    inputs = normal(2, 4, 4, 4, dtype=dtype), indices(9, 2), indices(9, 2)
    compare(randomised(model).to(dtype), lambda it: it(*inputs).sample, tolerance, "modulation")


@both_precisions
def test_qwen_vls_vision_tower(dtype, tolerance):
    from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as code

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 16}
    config = code.Qwen2_5_VLVisionConfig(depth=1, patch_size=2, window_size=8, **sizes)
    model = randomised(code.Qwen2_5_VisionTransformerPretrainedModel(config)).to(dtype)
    inputs = normal(16, 24, dtype=dtype), torch.tensor([[1, 4, 4]], device=DEVICE)
    compare(model, lambda it: it(*inputs)[0], tolerance, "rope", "mlp", "residual")


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "gpt2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast(family, dtype):
    original = tiny_model(family).to(dtype)
    patched = patched_copy(original)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_same_run(original, patched, 4e-2)
    if (family, dtype, DEVICE) == ("gpt2", torch.bfloat16, "cuda"):
        # There LayerNorm gives f32, which no kernel writes beside a 16-bit sum.
        entries = rowfuse.report(patched).entries
        assert {each.part for each in entries if each.unfused} == {"residual"}
    else:
        assert_all_ran(patched)


def test_a_last_norm_and_head_in_f32():
    original = tiny_model("llama").bfloat16()
    patched = patched_copy(original)
    for model in (original, patched):
        model.model.norm.float()
        model.lm_head.float()
    assert_same_run(original, patched, 4e-2)


@pytest.mark.fallback
@pytest.mark.parametrize(("family", "dynamic"), [("llama", False), ("gemma3_text", True)])
def test_a_patched_model_compiles_whole(family, dynamic):
    original = tiny_model(family)
    options = {"fullgraph": True, "dynamic": dynamic, "backend": "aot_eager"}
    compiled = torch.compile(patched_copy(original), **options)
    assert_same_run(original, compiled, 2e-5, use_cache=False)


def test_lora_with_checkpointing():
    peft = optional("peft")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    original = peft.get_peft_model(tiny_model("qwen3"), config).train().requires_grad_()
    patched = patched_copy(original)
    patched.gradient_checkpointing_enable()
    assert_same_run(original, patched, 2e-5, use_cache=False)
    assert_all_ran(patched)


def test_a_pretrained_model_gives_the_same_logits():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"cannot download {name}: {str(error).splitlines()[0]}")
    tokens = tokenizer("The capital of France is", return_tensors="pt").input_ids.to(DEVICE)
    with torch.no_grad():
        expected = model.to(DEVICE)(tokens, labels=tokens)
        assert len(rowfuse.patch(model)) == 2 * model.config.num_hidden_layers + 2
        found = model(tokens, labels=tokens)
    assert_near_in_norm(found.logits, expected.logits, 2e-5)
    assert_near(found.loss, expected.loss)
    assert torch.equal(found.logits.argmax(-1), expected.logits.argmax(-1))
