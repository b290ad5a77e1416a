"""Writes the tables of README.md and docs/ from the measurements in docs/figures/.

What stands between `<!--figure:NAME-->` and `<!--/figure-->` is made from NAME.tsv. That file has
`#` lines with the card and the command, a header, and rows. Its columns choose the table:

- model, way, ms, GiB: a row for each model and a column for each way, with the best in bold.
- group, and `CARD %` for each card: each group's geometric mean and minimum. With `peer us`, also
  the speedup of the first `CARD us` over it, and a row for all the groups.
- Any others: the rows as they are.
"""

import argparse
import csv
import re
import sys
from pathlib import Path
from statistics import geometric_mean

ROOT = Path(__file__).parent.parent
FIGURE = re.compile(r"(<!--figure:([\w-]+)-->\n).*?(<!--/figure-->)", re.DOTALL)

Row = dict[str, str]
Table = list[list[str]]


def read(name: str) -> list[Row]:
    lines = (ROOT / "docs" / "figures" / f"{name}.tsv").read_text().splitlines()
    return list(csv.DictReader((line for line in lines if line[:1] != "#"), delimiter="\t"))


def grouped(rows: list[Row], column: str) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row[column], []).append(row)
    return groups


def steps(rows: list[Row]) -> Table:
    def shown(row: Row, rivals: list[Row], column: str) -> str:
        value = float(row[column])
        is_best = value == min(float(rival[column]) for rival in rivals)
        return f"**{value:.1f}**" if is_best else f"{value:.1f}"

    ways = list(grouped(rows, "way"))
    table = [["Model", *ways]]
    for model, runs in grouped(rows, "model").items():
        cells = {r["way"]: f"{shown(r, runs, 'ms')} / {shown(r, runs, 'GiB')}" for r in runs}
        if len(cells) < len(runs):
            sys.exit(f"error: {model} has two rows for one way")
        table.append([model, *(cells.get(way, "") for way in ways)])
    return table


def summary(rows: list[Row]) -> Table:
    percents = [column for column in rows[0] if column.endswith(" %")]
    has_peers = "peer us" in rows[0]
    cards = [column.removesuffix(" %") for column in percents]
    table = [["Calls", *cards, *(["Speedup"] if has_peers else [])]]
    for group, calls in (grouped(rows, "group") | ({"All": rows} if has_peers else {})).items():
        cells = [f"{group} ({len(calls)})"]
        for column in percents:
            values = [float(call[column]) for call in calls]
            cells.append(f"{geometric_mean(values):.0f}% ({min(values):.0f}%)")
        if has_peers:
            speedups = (float(call["peer us"]) / float(call[f"{cards[0]} us"]) for call in calls)
            cells.append(f"{geometric_mean(speedups):.2f}")
        table.append(cells)
    return table


def markdown(name: str) -> str:
    rows = read(name)
    if rows[0].keys() >= {"model", "way", "ms", "GiB"}:
        table = steps(rows)
    elif "group" in rows[0]:
        table = summary(rows)
    else:
        table = [list(rows[0]), *(list(row.values()) for row in rows)]
    header, *body = (f"| {' | '.join(cells)} |\n" for cells in table)
    return header + "|---|" + "---:|" * (len(table[0]) - 1) + "\n" + "".join(body)


def refreshed(text: str) -> str:
    return FIGURE.sub(lambda found: f"{found[1]}\n{markdown(found[2])}\n{found[3]}", text)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--check", action="store_true", help="write nothing; fail on a stale table")
    is_check = parser.parse_args().check
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        old = page.read_text()
        if old.count("<!--figure:") != len(FIGURE.findall(old)):
            sys.exit(f"error: {page.name} has a figure whose markers do not pair")
        if (new := refreshed(old)) != old:
            if is_check:
                sys.exit(f"error: a table in {page.name} is stale: run scripts/figures.py")
            page.write_text(new)


if __name__ == "__main__":
    main()
