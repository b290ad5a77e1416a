"""What `patch`, `unpatch` and `report` return."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Final, NamedTuple

BLOCKS: Final[tuple[str, ...]] = "residual", "rope", "mlp", "modulation", "linears", "masks"


class Entry(NamedTuple):
    """One part of one module."""

    name: str
    part: str
    original: str  # the name of its own class or function
    detail: str  # what it became, or why it was left alone
    is_swapped: bool = True
    # How often it has run fused, and how often it has not, by reason. Compiled calls do not count.
    fused: int = 0
    unfused: tuple[tuple[str, int], ...] = ()


class Report(dict[str, str]):
    """A dict from the name of each swapped norm, loss, head and linear to what it was.

    `entries` has all the parts, of which everything else here is a view.
    """

    def __init__(self, entries: Iterable[Entry] = (), of_blocks: bool = False) -> None:
        self.entries, self._of_blocks = tuple(entries), of_blocks
        super().__init__({each.name: each.original for each in self._own() if each.is_swapped})

    def _own(self) -> Iterator[Entry]:
        return self._of(self._of_blocks)

    def _of(self, blocks: bool) -> Iterator[Entry]:
        """A model's mask is no module, and has no place in either dict."""
        parts = {*BLOCKS, "experts"} - {"masks"} if blocks else {"norms", "loss", "head", "fp8"}
        return (each for each in self.entries if each.part in parts)

    @property
    def left_alone(self) -> dict[str, str]:
        """The reason for each that was not swapped."""
        return {each.name: each.detail for each in self._own() if not each.is_swapped}

    @property
    def blocks(self) -> "Report":
        """The same report, as a dict of MLPs, experts, attention and layers."""
        return Report(self.entries, of_blocks=True)

    @property
    def fused(self) -> dict[str, int]:
        """For each part that has run fused, of any kind: how often."""
        found: Counter[str] = Counter()
        for each in self.entries:
            found[each.name] += each.fused
        return dict(+found)

    @property
    def unfused(self) -> dict[str, str]:
        """For each swapped part that has run without its fusion: why."""
        missed = (each for each in self.entries if each.unfused)
        return {each.name: "; ".join(reason for reason, _ in each.unfused) for each in missed}

    def __str__(self) -> str:
        lines = self._lines(False, "Swapped", "Left alone")
        if any(self._of(True)):
            lines += self._lines(True, "Blocks fused", "Blocks left alone")
        return "\n".join(lines)

    def _lines(self, of_blocks: bool, *titles: str) -> list[str]:
        lines, has_run = [], any(each.fused or each.unfused for each in self.entries)
        for title, is_swapped in zip(titles, (True, False), strict=True):
            groups: dict[tuple[str, str], list[Entry]] = {}
            for each in self._of(of_blocks):
                if each.is_swapped == is_swapped:
                    groups.setdefault((each.original, each.detail), []).append(each)
            lines.append(f"{title}: {sum(map(len, groups.values()))}")
            for (original, detail), group in groups.items():
                lines.append(f"  {len(group)} x {original}: {detail}")
                lines += _runs(group) if is_swapped and has_run else []
        return lines


def _runs(group: list[Entry]) -> list[str]:
    unfused = sum((Counter(dict(each.unfused)) for each in group), Counter[str]())
    lines = [f"    not fused in {count}: {reason}" for reason, count in unfused.items()]
    fused = sum(each.fused for each in group)
    calls = f"fused in {fused} call{'s' * (fused != 1)}"
    return [f"    {calls if fused or lines else 'not called, or compiled'}", *lines]
