"""Sets rowfuse beside the best peer of each cell: `python -m peers.summary FILE...`."""

import argparse
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean

from .results import Row, read


def summarise(rows: Iterable[Row]) -> str:
    """A Markdown table in microseconds, and the geometric means. A speedup under 1 is a loss."""
    cells: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        kind = row["kind"] if row["quant"] == "none" else row["quant"]
        cells[f"{row['suite']} {kind} {row['dtype']} {row['M']}x{row['N']}"].append(row)

    lines = ["| Cell | Ceiling | rowfuse | % of ceiling | Best peer | Speedup |", "|---" * 6 + "|"]
    percents, speedups = [], []
    for name, cell_rows in cells.items():
        timed = sorted((row for row in cell_rows if row["ms"] != "nan"), key=_microseconds)
        ours = next((row for row in timed if row["tag"].startswith("rowfuse")), None)
        peer = next((row for row in timed if not row["tag"].startswith("rowfuse")), None)
        ceiling = (ours or cell_rows[0])["ceiling_ms"]
        columns = [name, f"{1000 * float(ceiling):.2f}" if ceiling else "", "", "", "", ""]
        if ours:
            columns[2] = f"{_microseconds(ours):.2f}"
        if ours and ceiling:
            percents.append(float(ours["ceiling_percent"]))
            columns[3] = f"{percents[-1]:.1f}"
        if peer:
            columns[4] = f"{peer['tag']} {_microseconds(peer):.2f}"
        if ours and peer:
            speedups.append(_microseconds(peer) / _microseconds(ours))
            columns[5] = f"{speedups[-1]:.3f}"
        lines.append(f"| {' | '.join(columns)} |")

    lines.append("")
    if percents:
        lines.append(f"Of the ceiling: {geometric_mean(percents):.1f}% over {len(percents)} cells.")
    if speedups:
        mean, least = geometric_mean(speedups), min(speedups)
        lines.append(f"Speedup: {mean:.3f} over {len(speedups)} cells, and at least {least:.3f}.")
    return "\n".join(lines)


def _microseconds(row: Row) -> float:
    return 1000 * float(row["ms"])


def main() -> None:
    parser = argparse.ArgumentParser("python -m peers.summary", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="written by `python -m peers`")
    try:
        print(summarise(row for path in parser.parse_args().files for row in read(path)))
    except OSError as error:
        parser.error(str(error))
    except (KeyError, ValueError) as error:
        parser.error(f"a file is not one of `python -m peers`: {error!r}")


if __name__ == "__main__":
    main()
