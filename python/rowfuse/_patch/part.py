"""What `patch` asks of each kind of part."""

from collections.abc import Callable
from typing import NamedTuple, TypedDict

from torch import nn


class Options(TypedDict, total=False):
    """The launch options that the caller gave."""

    batch_invariant: bool
    sm_margin: int


class Outcome(NamedTuple):
    original: str  # the name of the part's own class or function
    detail: str = ""  # what it became, or why it was left alone
    is_left_alone: bool = False
    attribute: str = ""  # for a part that is an attribute of the module, not the module itself

    def path(self, module_name: str) -> str:
        return ".".join(filter(None, (module_name, self.attribute)))


class Part(NamedTuple):
    """Both are called on every module, parents first. They give None if it has no such part, or if
    the part is already as wanted."""

    swap: Callable[[nn.Module, Options], Outcome | None]
    restore: Callable[[nn.Module], Outcome | None]


class Unproven(Exception):
    """A part cannot be swapped. The message finishes the sentence "It was left alone because"."""
