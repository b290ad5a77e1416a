"""Times rowfuse and its peers on one GPU, in one process and by one method.

Each result is checked before it is timed. An implementation that is missing, fails or is wrong
gets a row with a note. The exit status is 1 if rowfuse gave a wrong result.
"""

import argparse
import site
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch

from .cells import KINDS, SUITES, Cell, Inputs, parse_cell, parse_shape, standard_cells
from .implementations import IMPLEMENTATIONS, SLOW_TO_COMPILE
from .job import Implementation
from .measure import Measurement, describe, measure, release_memory
from .results import Writer, describe_run, make_row
from .summary import summarise
from .timing import calls_per_replay

T = TypeVar("T")


def comma_list(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    def parse_all(text: str) -> list[T]:
        try:
            return [parse(item.strip()) for item in text.split(",") if item.strip()]
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse_all


def one_of(choices: Sequence[str], name: str) -> str:
    if name not in choices:
        raise ValueError(f"{name!r} is not one of {', '.join(choices)}")
    return name


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m peers", description=__doc__)
    add = parser.add_argument
    names = list(IMPLEMENTATIONS)
    for flag, choices, default in (
        ("--suites", SUITES, SUITES),
        ("--kinds", KINDS, KINDS),
        ("--peers", names, [name for name in names if name not in SLOW_TO_COMPILE]),
    ):
        parse = comma_list(partial(one_of, choices))
        add(flag, type=parse, default=default, help=f"any of {', '.join(choices)}")
    add("--shapes", type=comma_list(parse_shape), help="only these shapes, such as 8192x4096")
    add("--cells", type=comma_list(parse_cell), help="cells of your own, such as bwd:4096x5120")
    add("--out", type=Path, required=True, help="the folder for the result files")
    add("--check-only", action="store_true", help="time nothing; this needs no GPU")
    add("--site", action="append", default=[], help="a further folder of installed packages")
    return parser


def run_cell(
    cell: Cell, implementations: Sequence[Implementation], device: str, timed: bool
) -> Iterator[tuple[str, Measurement, float | None]]:
    """Each implementation's name and measurement, with the cell's ceiling."""
    ceiling = find_ceiling(cell) if timed else None
    release_memory()
    torch.manual_seed(0)
    try:
        input_sets = [Inputs(cell, device) for _ in range(calls_per_replay(cell) if timed else 1)]
    except RuntimeError as error:
        failure = Measurement(describe(error))
        yield from ((each.name, failure, ceiling) for each in implementations)
        return
    for implementation in implementations:
        yield implementation.name, measure(implementation, cell, input_sets, timed), ceiling
        release_memory()


def find_ceiling(cell: Cell) -> float | None:
    try:
        from .ceiling import ceiling_ms  # It needs Triton.

        return ceiling_ms(cell)
    except Exception as error:
        print(f"{cell}: no ceiling: {describe(error)}", file=sys.stderr)
        return None


def main(arguments: Sequence[str] | None = None) -> int:
    parser = make_parser()
    options = parser.parse_args(arguments)
    chosen = [IMPLEMENTATIONS[name] for name in dict.fromkeys(options.peers)]
    work = {
        cell: implementations
        for cell in options.cells or standard_cells()
        if cell.suite in options.suites and cell.kind in options.kinds
        if not options.shapes or (cell.rows, cell.columns) in options.shapes
        if (implementations := [each for each in chosen if cell.kind in each.kinds])
    }
    if not work:
        parser.error("these options leave no cell")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())
    elif not options.check_only:
        parser.error("timing needs a GPU, and PyTorch sees none")
    for folder in options.site:
        site.addsitedir(folder)
    try:
        writer = Writer(options.out, describe_run(device))
    except OSError as error:
        parser.error(f"cannot write to --out: {error}")

    rows, wrong = [], False
    for cell, implementations in work.items():
        for name, found, ceiling in run_cell(cell, implementations, device, not options.check_only):
            rows.append(make_row(name, cell, found, ceiling))
            time = f"{1000 * found.timing.ms:.2f} us" if found.timing else ""
            print(f"{cell!s:38} {name:17} {time:>11}  {found.note}", flush=True)
            wrong |= found.wrong and name.startswith("rowfuse")
            try:
                writer.write(rows[-1])
            except OSError as error:
                writer.close()
                parser.error(f"cannot write to --out: {error}")
    writer.close()
    if not options.check_only:
        print(f"\n{summarise(rows)}")
    return int(wrong)


if __name__ == "__main__":
    sys.exit(main())
