"""Result files in the format of `rowfuse bench`, one for each implementation."""

import csv
import fcntl
import io
import math
import os
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch

from .cells import Cell, dtype_name
from .measure import Measurement

FORMAT_VERSION = 1
PACKAGES = (
    "rowfuse",
    "torch",
    "triton",
    "quack-kernels",
    "nvidia-cutlass-dsl",
    "liger-kernel",
    "flashinfer-python",
    "nvidia-cudnn-frontend",
)

Row = dict[str, str]


def make_row(tag: str, cell: Cell, measurement: Measurement, ceiling_ms: float | None) -> Row:
    timing, quantised = measurement.timing, cell.kind.startswith("fp8")
    ms = timing.ms if timing else math.nan
    return {
        "kind": "fwd" if quantised else cell.kind,
        "tag": tag,
        "dtype": dtype_name(cell.dtype),
        "quant": cell.kind if quantised else "none",
        "M": str(cell.rows),
        "N": str(cell.columns),
        "ms": f"{ms:.8f}",
        "GBs": f"{cell.useful_bytes / ms / 1e6:.2f}",
        "note": measurement.note,
        "suite": cell.suite,
        "weight_dtype": "" if cell.kind in ("ln_fwd", "ce") else dtype_name(cell.weight_dtype),
        "timing": "cold",
        "ceiling_ms": f"{ceiling_ms:.8f}" if ceiling_ms else "",
        "ceiling_percent": f"{100 * ceiling_ms / ms:.2f}" if ceiling_ms and timing else "",
        "spread_percent": f"{timing.spread_percent:.2f}" if timing else "",
    }


def describe_run(device: str) -> dict[str, str]:
    facts = {"rowfuse_format": str(FORMAT_VERSION), "device": "CPU"}
    if device == "cuda":
        gpu = torch.cuda.get_device_properties()
        facts |= {"device": gpu.name, "multiprocessors": str(gpu.multi_processor_count)}
        facts["cudnn"] = str(torch.backends.cudnn.version())
    versions = (
        f"{name} {each.version}" for name in PACKAGES for each in metadata.distributions(name=name)
    )
    return facts | {"packages": ", ".join(versions)}


class Writer:
    """Writes each row to `TAG.tsv` at once. A file's first row replaces what it held.

    As in `rowfuse bench`, a write that fails is undone, and no other run shares a file.
    """

    def __init__(self, folder: Path, facts: dict[str, str]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._facts = facts
        self._descriptors: dict[str, int] = {}
        self._ends: dict[str, int] = {}

    def write(self, row: Row) -> None:
        tag, text = row["tag"], io.StringIO()
        table = csv.DictWriter(text, list(row), delimiter="\t", lineterminator="\n")
        if tag not in self._ends:
            facts = self._facts | {"tag": tag}
            text.writelines(f"# {key}={value}\n" for key, value in facts.items())
            table.writeheader()
        table.writerow(row)
        if tag not in self._descriptors:
            self._descriptors[tag] = _claim(self._folder / f"{tag}.tsv")
        data = text.getvalue().encode()
        self._ends[tag] = _replace_from(self._descriptors[tag], self._ends.get(tag, 0), data)

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])


def _claim(path: Path) -> int:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise OSError(f"another run is writing {path}") from None
    except OSError:
        pass  # Some network file systems have no locks.
    return descriptor


def _replace_from(descriptor: int, offset: int, data: bytes) -> int:
    """Returns the file's new length."""
    length, covered = os.fstat(descriptor).st_size, os.pread(descriptor, len(data), offset)
    try:
        written = 0
        while written < len(data):
            written += os.pwrite(descriptor, data[written:], offset + written)
    except OSError:
        with suppress(OSError):
            os.ftruncate(descriptor, length)
            os.pwrite(descriptor, covered, offset)
        raise
    os.ftruncate(descriptor, offset + written)
    return offset + written


def read(path: Path) -> list[Row]:
    with open(path, encoding="utf-8") as file:
        return list(csv.DictReader((line for line in file if line[0] != "#"), delimiter="\t"))
