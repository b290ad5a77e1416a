"""Times rowfuse beside PyTorch as an eager program meets them, on a GPU, in bf16.

The times are by the wall's clock, so they include Python and the launches.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

import rowfuse

Step = Callable[[], object]
ROUNDS = 9


def wall_microseconds(step: Step, calls: int = 200) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6 / calls


def norm_step(kind: type[nn.RMSNorm], rows: int, columns: int, backward: bool) -> Step:
    norm = kind(columns, eps=1e-6, device="cuda", dtype=torch.bfloat16)
    x = torch.randn(rows, columns, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    dy = torch.randn_like(x)

    def forward_and_backward() -> None:
        x.grad = norm.weight.grad = None
        norm(x).backward(dy)

    return forward_and_backward if backward else partial(norm, x)


def loss_step(kind: type[nn.CrossEntropyLoss], rows: int, classes: int) -> Step:
    logits = torch.randn(rows, classes, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    target = torch.randint(classes, (rows,), device="cuda")
    loss = kind()

    def forward_and_backward() -> None:
        logits.grad = None
        loss(logits, target).backward()

    return forward_and_backward


def report(label: str, steps: list[Step]) -> None:
    # The two take turns, so that a change of clock speed meets both. The first round warms up.
    rounds = [[wall_microseconds(step) for step in steps] for _ in range(1 + ROUNDS)][1:]
    theirs, ours = (statistics.median(times) for times in zip(*rounds, strict=True))
    print(f"| {label} | {theirs:.1f} | {ours:.1f} | {theirs / ours:.2f} |", flush=True)


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This measures a GPU, and PyTorch sees none.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| Call | torch, us | rowfuse, us | Speedup |\n|---|---|---|---|")
    for rows in (256, 1024, 4096, 16384):
        for mode in ("forward, no_grad", "forward", "forward and backward"):
            backward = mode == "forward and backward"
            steps = [norm_step(home.RMSNorm, rows, 4096, backward) for home in (nn, rowfuse)]
            with torch.set_grad_enabled(mode != "forward, no_grad"):
                report(f"RMSNorm {rows}x4096 {mode}, wall", steps)
    steps = [loss_step(home.CrossEntropyLoss, 1024, 128256) for home in (nn, rowfuse)]
    report("Cross-entropy 1024x128256 forward and backward, wall", steps)


if __name__ == "__main__":
    main()
