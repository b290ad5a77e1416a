"""What is timed, and how."""

import gc
import math
import site
import statistics
import time
from collections.abc import Callable
from typing import Any, Final, NamedTuple

import torch

from ..measure import describe, release_memory
from .models import MODELS, Model
from .ways import WAYS

PROMPT_TOKENS: Final = 32
NEW_TOKENS: Final = 64
_WARM_UP_STEPS: Final = 3
_STEPS_IN_A_ROUND: Final = 3
_ROUNDS: Final = 3


class Result(NamedTuple):
    ms: float  # of a step, or of one new token
    peak_gib: float
    loss: float | None = None


def training_step(model: Any, size: Model) -> Callable[[], torch.Tensor]:
    """The forward and backward as `Trainer` calls them, with no optimiser."""
    tokens = torch.randint(size.vocabulary, size.batch, device=model.device)
    items = torch.tensor(tokens[:, 1:].numel(), device=model.device)
    model.train()

    def step() -> torch.Tensor:
        model.zero_grad()
        with torch.autocast(model.device.type, torch.bfloat16, enabled=bool(size.recipe)):
            loss: torch.Tensor = model(tokens, labels=tokens, num_items_in_batch=items).loss
        loss.backward()
        return loss.detach()

    return step


def generation(model: Any, size: Model, new_tokens: int = NEW_TOKENS) -> Callable[[], torch.Tensor]:
    """Greedy, for one sequence, with the default cache."""
    prompt = torch.randint(size.vocabulary, (1, PROMPT_TOKENS), device=model.device)
    lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
    options = {"attention_mask": torch.ones_like(prompt), "do_sample": False, "use_cache": True}
    model.eval()
    return lambda: model.generate(prompt, **lengths, **options)


def time_training(model: Any, size: Model) -> Result:
    step = training_step(model, size)
    ms, peak = _time(step, _WARM_UP_STEPS, _STEPS_IN_A_ROUND)
    return Result(ms, peak, step().item())


def time_generation(model: Any, size: Model) -> Result:
    ms, peak = _time(generation(model, size), 1, 1)
    return Result(ms / NEW_TOKENS, peak)


def _time(call: Callable[[], object], warm_ups: int, calls_in_a_round: int) -> tuple[float, float]:
    """The wall time of a call in the median round, and the peak of all allocated memory."""
    for _ in range(warm_ups):
        call()
    torch.cuda.reset_peak_memory_stats()
    seconds = []
    for _ in range(_ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls_in_a_round):
            call()
        torch.cuda.synchronize()
        seconds.append((time.perf_counter() - start) / calls_in_a_round)
    return 1000 * statistics.median(seconds), torch.cuda.max_memory_allocated() / 2**30


def run_way(
    way: str, models: list[str], generates: bool, sites: list[str]
) -> dict[str, Result | str]:
    """For each model its result, or why it has none. It prints them as they come."""
    for folder in sites:
        site.addsitedir(folder)
    results: dict[str, Result | str] = {}
    for name in models:
        try:
            results[name] = result = _measure(way, MODELS[name], generates)
            loss = "" if result.loss is None else f"  loss {result.loss:.4f}"
            note = f"{result.ms:8.2f} ms {result.peak_gib:6.2f} GiB{loss}"
        except Exception as error:
            results[name] = note = describe(error)
        print(f"{name:18} {way:16} {note}", flush=True)
        # Each model then compiles for its own sizes, as it would for a user.
        torch.compiler.reset()
        gc.collect()
        release_memory()
    return results


def _measure(way: str, size: Model, generates: bool) -> Result:
    model = size.build("cuda")
    WAYS[way](model)
    result = (time_generation if generates else time_training)(model, size)
    if result.loss is not None and not math.isfinite(result.loss):
        raise ArithmeticError(f"the loss is {result.loss}")
    return result
