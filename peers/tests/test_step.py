import os
from dataclasses import replace

import pytest
import torch

from peers.step.models import MODELS
from peers.step.report import summarise
from peers.step.ways import WAYS
from peers.step.work import PROMPT_TOKENS, Result, generation, training_step

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
os.environ.setdefault("ROWFUSE_SIM", "0" if DEVICE == "cuda" else "1")


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3-0.6b", {}),
        ("qwen3-0.6b", {"recipe": ("lora", "checkpoint", "f32")}),
        ("moe-gpt-oss-20b", {"experts": {"num_local_experts": 2, "num_experts_per_tok": 2}}),
    ],
)
def test_the_ways_do_the_same_work(name, changes):
    sizes = {"width": 32, "inner_width": 48, "head_size": 8, "vocabulary": 64, "batch": (2, 5)}
    size = replace(MODELS[name], layers=1, heads=2, kv_heads=1, **changes, **sizes)
    losses = []
    for way in ("eager", "rowfuse", "rowfuse-logits"):
        model = size.build(DEVICE)
        WAYS[way](model)
        losses.append(training_step(model, size)().item())
        assert all((each.grad is not None) == each.requires_grad for each in model.parameters())
    assert losses == pytest.approx([losses[0]] * 3, rel=1e-2)
    assert generation(model, size, new_tokens=2)().shape == (1, PROMPT_TOKENS + 2)


def test_the_ratio_is_to_the_fastest_rival_that_ran():
    results = {
        "eager": {"a": Result(30.0, 3.0), "b": Result(40.0, 3.0)},
        "liger": {"a": Result(20.0, 1.0), "b": "ImportError"},
        "rowfuse": {"a": Result(10.0, 1.5), "b": Result(5.0, 2.0)},
        "rowfuse-logits": {"a": Result(1.0, 2.0), "b": Result(1.0, 2.0)},
    }
    assert summarise(results, False).splitlines()[2:] == [
        "| a | 30.0 / 3.00 | 20.0 / 1.00 | 10.0 / 1.50 | 1.0 / 2.00 | 2.00 |",
        "| b | 40.0 / 3.00 | failed | 5.0 / 2.00 | 1.0 / 2.00 | 8.00 |",
        "",
        "Geomean of 2 ratios: 4.000",
    ]
    assert "| a | 33.3 | 50.0 | 100.0 |" in summarise(results, True)
