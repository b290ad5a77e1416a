"""The table of results."""

import statistics

from .work import Result

# By way and then by model. A string says why there is no result.
Results = dict[str, dict[str, Result | str]]


def summarise(results: Results, is_generation: bool) -> str:
    """In Markdown. The ratio is the fastest rival's time over that of the way "rowfuse"."""
    unit = "tokens a second" if is_generation else "ms / peak GiB"
    lines = [
        f"| Model, {unit} | {' | '.join(results)} | Ratio |",
        "|---" * (len(results) + 2) + "|",
    ]
    ratios = []
    for model in next(iter(results.values())):
        row = {way: found[model] for way, found in results.items()}
        times = {way: each.ms for way, each in row.items() if isinstance(each, Result)}
        rivals = [ms for way, ms in times.items() if not way.startswith("rowfuse")]
        cells = [_cell(each, is_generation) for each in row.values()]
        ratio = ""
        if rivals and "rowfuse" in times:
            ratios.append(min(rivals) / times["rowfuse"])
            ratio = f"{ratios[-1]:.2f}"
        lines.append(f"| {model} | {' | '.join(cells)} | {ratio} |")
    if ratios:
        lines.append(f"\nGeomean of {len(ratios)} ratios: {statistics.geometric_mean(ratios):.3f}")
    return "\n".join(lines)


def _cell(result: Result | str, is_generation: bool) -> str:
    if isinstance(result, str):
        return "failed"
    return (
        f"{1000 / result.ms:.1f}" if is_generation else f"{result.ms:.1f} / {result.peak_gib:.2f}"
    )
