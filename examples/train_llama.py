"""Trains a small Llama twice from the same start: as it is, and after `rowfuse.patch`.

Prints both loss curves, the time of a step and the peak memory. It needs Transformers, and no
download. Without a GPU, set ROWFUSE_SIM=1 to train a tiny model on the simulator.
"""

import argparse
import statistics
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

import rowfuse


@dataclass(frozen=True)
class Size:
    vocabulary: int
    width: int
    layers: int
    sequences: int
    length: int


ON_GPU = Size(vocabulary=32000, width=1024, layers=6, sequences=16, length=512)
ON_CPU = Size(vocabulary=128, width=64, layers=1, sequences=2, length=8)


@dataclass(frozen=True)
class Run:
    losses: list[float]
    step_seconds: list[float]
    peak_bytes: int


def make_model(size: Size, device: str) -> Any:
    config = LlamaConfig(
        vocab_size=size.vocabulary,
        hidden_size=size.width,
        intermediate_size=3 * size.width,
        num_hidden_layers=size.layers,
        num_attention_heads=size.width // 64,
        use_cache=False,
    )
    with torch.device(device):
        return LlamaForCausalLM(config).to(torch.bfloat16)


def make_batch(size: Size, device: str) -> Tensor:
    """Text with a rule to learn: it counts upwards from a random token, and wraps around."""
    starts = torch.randint(size.vocabulary, (size.sequences, 1), device=device)
    return (starts + torch.arange(size.length, device=device)) % size.vocabulary


def train(size: Size, device: str, steps: int, patched: bool) -> Run:
    on_gpu = device == "cuda"
    torch.manual_seed(0)
    model = make_model(size, device)
    if patched:
        print(rowfuse.patch(model))
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=on_gpu)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()

    losses, step_seconds = [], []
    for _ in range(steps):
        tokens = make_batch(size, device)
        start = time.perf_counter()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())  # This waits for the whole step.
        step_seconds.append(time.perf_counter() - start)
    return Run(losses, step_seconds, torch.cuda.max_memory_allocated() if on_gpu else 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error("--steps must be at least 1")
    device, size = ("cuda", ON_GPU) if torch.cuda.is_available() else ("cpu", ON_CPU)
    print(f"{size} in bf16 on {torch.cuda.get_device_name() if device == 'cuda' else 'the CPU'}")
    runs = [train(size, device, steps, patched) for patched in (False, True)]

    def report(label: str, values: list[float], digits: int) -> None:
        print(f"{label:18}" + "".join(f"{value:12.{digits}f}" for value in values))

    print(f"{'':18}{'unpatched':>12}{'patched':>12}")
    for step in sorted({0, *range(4, steps, 5), steps - 1}):
        report(f"loss at step {step + 1}", [run.losses[step] for run in runs], 4)
    if device == "cuda":
        report("median step, ms", [1000 * statistics.median(run.step_seconds) for run in runs], 2)
        report("peak memory, MiB", [run.peak_bytes / 2**20 for run in runs], 0)


if __name__ == "__main__":
    main()
