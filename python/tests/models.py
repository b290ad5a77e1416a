"""Tiny models of Transformers, and their comparison with and without the patch."""

import copy
import importlib
import os
from collections import Counter

import pytest
import torch
import transformers
from support import DEVICE, assert_near_in_norm, indices
from torch import nn

import rowfuse

VOCABULARY = 101
# Each goes to the configurations that have such a field.
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "intermediate_size": 48,
    "intermediate_size_mlp": 48,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "ffn_dim": 48,
    "word_embed_proj_dim": 32,
    "max_position_embeddings": 64,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 8,
    "rotary_dim": 8,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
    # Every expert is chosen, so that no rounding can change the choice.
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 2),
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
}
LATENT_SIZES = {
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 16,
}


def optional(package):
    """Skips the test if the package is absent, except in CI."""
    if os.environ.get("CI"):
        return importlib.import_module(package)
    return pytest.importorskip(package)


def tiny_config(family, **changes):
    default = transformers.AutoConfig.for_model(family)
    sizes = SIZES | (LATENT_SIZES if hasattr(default, "kv_lora_rank") else {})
    fields = {*vars(default), *default.attribute_map}
    if "head_dim" in fields and "qk_rope_head_dim" not in fields:
        sizes["head_dim"] = 16
    sizes = {name: size for name, size in sizes.items() if name in fields}
    return transformers.AutoConfig.for_model(family, **sizes | changes)


def randomised(model):
    for parameter in model.parameters():
        # A norm's initial weight would hide a wrong offset.
        nn.init.normal_(parameter, std=0.5 if parameter.dim() == 1 else 0.2)
    return model.to(DEVICE).eval()


def tiny_model(family, **changes):
    config = tiny_config(family, **changes)
    experts = {"experts_implementation": "eager"}
    return randomised(transformers.AutoModelForCausalLM.from_config(config, **experts))


def patched_copy(model, **options):
    patched = copy.deepcopy(model)
    assert rowfuse.patch(patched, **options)
    return patched


def fused_parts(model):
    """How often each kind of part has run fused."""
    found = Counter()
    for each in rowfuse.report(model).entries:
        found[each.part] += each.fused
    return +found


def assert_all_ran(model):
    report = rowfuse.report(model)
    # The experts' kernels need Hopper and 16 bits, and have tests of their own.
    experts = {each.name for each in report.entries if each.part == "experts"}
    assert report.unfused.keys() <= experts, report.unfused
    assert report.fused.keys() >= {*report, *report.blocks} - experts


def gradients(model, loss):
    found = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    return torch.cat([each.flatten() for each in found])


def run(model, tokens, **keywords):
    labels = tokens.clone()
    labels[0, :3] = -100
    output = model(tokens, labels=labels, **keywords)
    return output.loss, output.logits, gradients(model, output.loss)


def assert_same_results(found, expected, tolerance):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert_near_in_norm(ours, theirs, tolerance)


def assert_same_run(original, patched, tolerance, **keywords):
    tokens = indices(VOCABULARY, 2, 7)
    results = (run(model, tokens, **keywords) for model in (patched, original))
    assert_same_results(*results, tolerance)
