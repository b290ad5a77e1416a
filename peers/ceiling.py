"""The ceiling of a cell: the fastest of a few plain copies that move as many bytes."""

from collections.abc import Callable
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from .cells import Cell
from .check import WrongResult
from .job import Job, Outputs
from .timing import calls_per_replay, time_jobs


# Triton gives annotations a meaning of its own.
@triton.jit  # type: ignore[untyped-decorator]
def _copy_words(source, target, count, WORDS: tl.constexpr, TUNED: tl.constexpr):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    index = tl.program_id(0).to(tl.int64) * WORDS + tl.arange(0, WORDS)
    inside = index < count
    if TUNED:
        # What a norm may do too: overlap its launch, and choose its L2 policy.
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
        words = tl.load(source + index, mask=inside, eviction_policy="evict_last")
    else:
        words = tl.load(source + index, mask=inside)
    tl.store(target + index, words, mask=inside)


def _by_kernel(words_per_block: int, tuned: bool, source: Tensor) -> Outputs:
    target, blocks = torch.empty_like(source), triton.cdiv(len(source), words_per_block)
    _copy_words[(blocks,)](
        source,
        target,
        len(source),
        WORDS=words_per_block,
        TUNED=tuned,
        num_warps=8,
        launch_pdl=tuned,
    )
    return {"y": target}


def _by_driver(source: Tensor) -> Outputs:
    return {"y": source.clone()}


def ceiling_ms(cell: Cell) -> float:
    # Half of the traffic is read and half is written. A multiple of 16 lets Triton vectorise.
    words = 16 * max(1, round(cell.useful_bytes / 2 / 4 / 16))
    sources = [torch.randn(words, device="cuda") for _ in range(calls_per_replay(cell))]
    times = []
    has_dependent_launch = torch.cuda.get_device_capability() >= (9, 0)
    kernels = [(1024, False), (2048, False), (1024, has_dependent_launch)]
    copies: list[Callable[[Tensor], Outputs]] = [partial(_by_kernel, *each) for each in kernels]
    for copy in (*copies, _by_driver):
        jobs = [Job(partial(copy, source)) for source in sources]
        jobs[0].run()
        timing, outputs = time_jobs(jobs, restore=lambda: None)
        if not torch.equal(outputs["y"], sources[-1]):
            raise WrongResult("the copy differs from its source")
        times.append(timing.ms)
    return min(times)
