import copy
import importlib
import os

import pytest
import torch
import transformers
from support import DEVICE, assert_near, assert_near_in_norm, indices, normal
from torch import nn

import rowfuse
from rowfuse import _patch

VOCABULARY = 101
# The norms in a model of one layer.
FAMILIES = {
    "llama": 3,
    "mistral": 3,
    "qwen2": 3,
    "qwen3": 5,
    "gemma": 3,
    "gemma2": 5,
    "gemma3_text": 7,
    "gpt2": 3,
}


def tiny_model(family):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    if family != "gpt2":
        sizes |= {"intermediate_size": 48, "num_key_value_heads": 1, "head_dim": 16}
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(family, **sizes, **tokens)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        # A norm's initial weight would hide a wrong offset.
        nn.init.normal_(parameter, std=0.5 if parameter.dim() == 1 else 0.2)
    return model.to(DEVICE).eval()


def run(model, tokens, **keywords):
    labels = tokens.clone()
    labels[0, :3] = -100
    output = model(tokens, labels=labels, **keywords)
    gradients = torch.autograd.grad(output.loss, list(model.parameters()))
    return output.loss, output.logits, torch.cat([each.flatten() for each in gradients])


def assert_same_run(original, patched, tolerance, **keywords):
    tokens = indices(VOCABULARY, 2, 7)
    results = (run(model, tokens, **keywords) for model in (patched, original))
    for found, expected in zip(*results, strict=True):
        assert found.dtype == expected.dtype
        assert_near_in_norm(found, expected, tolerance)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 4e-2)])
def test_a_patched_model_computes_the_same(family, dtype, tolerance):
    original = tiny_model(family).to(dtype)
    patched = copy.deepcopy(original)
    parameters = list(patched.parameters())
    swapped = rowfuse.patch(patched)

    assert swapped.pop("loss_function") == "ForCausalLMLoss"
    assert len(swapped) == FAMILIES[family]
    for name, old in swapped.items():
        assert type(original.get_submodule(name)).__name__ == old
        assert type(patched.get_submodule(name)) in (rowfuse.RMSNorm, rowfuse.LayerNorm)
    assert all(a is b for a, b in zip(parameters, patched.parameters(), strict=True))
    torch.testing.assert_close(patched.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert_same_run(original, patched, tolerance)
    assert rowfuse.patch(patched) == {}


@pytest.mark.parametrize("name", sorted(_patch._LIKE_LLAMA | _patch._LIKE_GEMMA))
def test_each_known_norm_gets_its_rounding_and_offset(name):
    family = name.removesuffix("RMSNorm").removesuffix("Text").replace("_", "").lower()
    (folder,) = (each for each in dir(transformers.models) if each.replace("_", "") == family)
    module = importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")
    norm = getattr(module, name)(256, eps=0.25).to(DEVICE, torch.bfloat16)
    nn.init.normal_(norm.weight)
    x = normal(8, 256, dtype=torch.bfloat16)
    expected = norm(x)
    assert rowfuse.patch(norm) == {"": name}
    # The other rounding changes about a quarter of the values.
    assert (norm(x) != expected).float().mean() < 0.01


@pytest.mark.parametrize("count", [20, torch.tensor(20)], ids=["int", "tensor"])
def test_the_trainers_count_of_tokens(count):
    original = tiny_model("llama")
    patched = copy.deepcopy(original)
    rowfuse.patch(patched)
    shifted = indices(VOCABULARY, 2, 7)
    assert_same_run(original, patched, 2e-5, num_items_in_batch=count, shift_labels=shifted)


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_autocast(family):
    original = tiny_model(family)
    patched = copy.deepcopy(original)
    rowfuse.patch(patched)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_same_run(original, patched, 4e-2)


def test_a_patched_model_compiles_whole():
    model = tiny_model("llama")
    rowfuse.patch(model)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_same_run(model, compiled, 2e-5, use_cache=False)


def test_hooks_stay_and_unknown_modules_are_left_alone():
    class Custom(nn.LayerNorm):
        pass

    model = nn.Sequential(nn.RMSNorm(8), Custom(8), nn.LayerNorm(8), nn.LayerNorm(8)).to(DEVICE)
    model[0].register_forward_hook(lambda module, inputs, output: output.exp())
    model[3].forward = model[3].forward
    x = normal(3, 8)
    expected = model(x)
    assert rowfuse.patch(model) == {"0": "RMSNorm", "2": "LayerNorm"}
    assert_near(model(x), expected)
    assert "loss_function" not in rowfuse.patch(tiny_model("llama").model)


def test_a_loss_module():
    loss, logits, target = nn.CrossEntropyLoss(label_smoothing=0.1), normal(3, 8), indices(8, 3)
    expected = loss(logits, target)
    assert rowfuse.patch(loss) == {"": "CrossEntropyLoss"}
    assert_near(loss(logits, target), expected)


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
