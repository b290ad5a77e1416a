"""Checks and times one implementation on one cell."""

import gc
import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from .cells import Cell, Inputs
from .check import WrongResult, check
from .job import Implementation
from .timing import Timing, time_jobs


@dataclass(frozen=True)
class Measurement:
    note: str
    timing: Timing | None = None
    wrong: bool = False


def measure(
    implementation: Implementation, cell: Cell, input_sets: Sequence[Inputs], timed: bool
) -> Measurement:
    """A failure of any kind becomes a note, so that the run goes on."""
    try:
        return _measure(implementation, cell, input_sets, timed)
    except Exception as error:
        return Measurement(describe(error), wrong=isinstance(error, WrongResult))


def _measure(
    implementation: Implementation, cell: Cell, input_sets: Sequence[Inputs], timed: bool
) -> Measurement:
    def restore() -> None:
        for inputs in input_sets:
            inputs.restore()

    restore()
    jobs = [implementation.prepare(cell, inputs) for inputs in input_sets]
    # This call also compiles whatever needs it.
    check(cell, input_sets[0], jobs[0], jobs[0].run())
    notes = list(jobs[0].notes)
    if not timed:
        return Measurement("; ".join([*notes, "checked, not timed"]))
    timing, outputs = time_jobs(jobs, restore)
    check(cell, input_sets[-1], jobs[-1], outputs)
    if jobs[0].waits_on_host:
        notes.append("waits on the host, so this is the sum of its kernels' times")
    return Measurement("; ".join(notes), timing)


def describe(error: Exception) -> str:
    """One short line, without a compiler's colours."""
    words = re.sub(r"\x1b\[[\d;]*m", "", str(error)).split()
    return f"{type(error).__name__}: {' '.join(words)}"[:200]


def release_memory() -> None:
    """Also raises if a kernel has faulted, after which nothing can run in this process."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        if torch.cuda.memory_reserved() > torch.cuda.mem_get_info()[1] // 4:
            gc.collect()
            torch.cuda.empty_cache()
