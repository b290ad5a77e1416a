"""What `patch` and `unpatch` return."""

from collections import Counter

from .part import Outcome


class Entries(dict[str, str]):
    """The name of each swapped part, with what it was. `left_alone` has the others, with why."""

    def __init__(self, *items: dict[str, str]) -> None:
        super().__init__(*items)
        self.left_alone: dict[str, str] = {}
        self._outcomes: Counter[Outcome] = Counter()

    def add(self, module_name: str, outcome: Outcome) -> None:
        if outcome.path(module_name) in self or outcome.path(module_name) in self.left_alone:
            # A model and its inner model may share a head. The outer one is what the user calls.
            return
        if outcome.is_left_alone:
            self.left_alone[outcome.path(module_name)] = outcome.detail
        else:
            self[outcome.path(module_name)] = outcome.original
        self._outcomes[outcome] += 1

    def lines(self, swapped_title: str, left_alone_title: str) -> list[str]:
        lines = []
        for title, parts in ((swapped_title, self), (left_alone_title, self.left_alone)):
            lines.append(f"{title}: {len(parts)}")
            lines += [
                f"  {count} x {outcome.original}: {outcome.detail}"
                for outcome, count in self._outcomes.items()
                if outcome.is_left_alone == (parts is self.left_alone)
            ]
        return lines


class Report(Entries):
    """Norms, losses and heads. Programs take its keys for those, so `blocks` has the rest."""

    def __init__(self, *items: dict[str, str]) -> None:
        super().__init__(*items)
        self.blocks = Entries()

    def __str__(self) -> str:
        lines = self.lines("Swapped", "Left alone")
        if self.blocks or self.blocks.left_alone:
            lines += self.blocks.lines("Blocks fused", "Blocks left alone")
        return "\n".join(lines)


class Restored(dict[str, str]):
    """The name of each restored part, with what it is again, divided as in `Report`."""

    def __init__(self, parts: dict[str, str], blocks: dict[str, str]) -> None:
        super().__init__(parts)
        self.blocks = dict(blocks)
