"""What `patch` returns."""

from collections import Counter

from .part import Outcome


class Report(dict[str, str]):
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

    def __str__(self) -> str:
        lines = []
        for title, parts in (("Swapped", self), ("Left alone", self.left_alone)):
            lines.append(f"{title}: {len(parts)}")
            lines += [
                f"  {count} x {outcome.original}: {outcome.detail}"
                for outcome, count in self._outcomes.items()
                if outcome.is_left_alone == (parts is self.left_alone)
            ]
        return "\n".join(lines)
