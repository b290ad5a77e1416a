"""The one method by which everything is timed.

A CUDA graph holds many calls, each with operands of its own, so Python's cost is left out and no
call finds its input in L2. A sample is the time of one replay, divided by the number of calls.
"""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch.profiler import ProfilerActivity, profile

from .cells import Cell
from .job import Job, Outputs

TRAFFIC_PER_REPLAY = 2 * 10**9
MOST_CALLS = 256
# As long as `rowfuse bench` warms up. For some tens of milliseconds after gigabytes have been
# allocated or freed, any kernel may run about 15% slower.
WARM_UP_SECONDS = 0.1
WARM_UP_REPLAYS = 3
REPLAYS = 15
PROFILED_RUNS = 3
# Several times the L2 cache of any GPU.
FLUSH_BYTES = 256 << 20


@dataclass(frozen=True)
class Timing:
    ms: float
    # The interquartile range, in percent of `ms`.
    spread_percent: float

    @staticmethod
    def of(samples: Sequence[float]) -> "Timing":
        lower, median, upper = statistics.quantiles(samples, n=4)
        if not median > 0:
            raise RuntimeError("no time on the device was recorded")
        return Timing(median, 100 * (upper - lower) / median)


def calls_per_replay(cell: Cell) -> int:
    return max(2, min(MOST_CALLS, math.ceil(TRAFFIC_PER_REPLAY / cell.useful_bytes)))


def time_jobs(jobs: Sequence[Job], restore: Callable[[], None]) -> tuple[Timing, Outputs]:
    """The time of a call, and what the last job's last run gave. The current stream must not be
    the default one, which cannot be captured."""
    flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device="cuda")

    def make_cold() -> None:
        restore()
        flush.zero_()

    method = _profile if jobs[0].waits_on_host else _replay
    totals, outputs = method(jobs, make_cold)
    return Timing.of([total / len(jobs) for total in totals]), outputs


def _replay(jobs: Sequence[Job], make_cold: Callable[[], None]) -> tuple[list[float], Outputs]:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        # Holding every result keeps the allocator from giving two calls the same output.
        outputs = [job.run() for job in jobs]
    finally:
        graph.capture_end()
    # A kernel on another stream has escaped the graph and run at once. Its result must not count.
    torch.cuda.synchronize()
    for output in outputs[-1].values():
        output.detach().zero_()
    warm_at = time.monotonic() + WARM_UP_SECONDS
    while time.monotonic() < warm_at:
        make_cold()
        graph.replay()
        torch.cuda.synchronize()
    spans = []
    for _ in range(WARM_UP_REPLAYS + REPLAYS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        make_cold()
        start.record()
        graph.replay()
        end.record()
        spans.append((start, end))
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in spans[WARM_UP_REPLAYS:]], outputs[-1]


def _profile(jobs: Sequence[Job], make_cold: Callable[[], None]) -> tuple[list[float], Outputs]:
    """Adds up the kernels' own times. It leaves out the gaps between them, in the job's favour."""
    totals = []
    for _ in range(PROFILED_RUNS):
        make_cold()
        torch.cuda.synchronize()
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            outputs = [job.run() for job in jobs]
            torch.cuda.synchronize()
        events = (each for each in profiler.events() if each.device_type.name == "CUDA")
        microseconds = sum(each.device_time for each in events if "Memcpy" not in each.name)
        totals.append(microseconds / 1000)
    return totals, outputs[-1]
