"""Launches any of the library's operations by its name."""

import functools
import json
from collections.abc import Callable
from typing import Any, Protocol

from ._native import Operation

_cached = functools.lru_cache(maxsize=256)(Operation)


def operation(name: str, **settings: Any) -> Operation:
    """The operation with these settings. Call it with its operands, as tensors by keyword.

    The names are those of the struct of `rowfuse::raw` and its fields.
    """
    return _cached(name, json.dumps(settings, default=lambda number: number.item()))


class Settings(Protocol):
    """A named tuple of what a call takes besides tensors."""

    def native(self, name: str) -> dict[str, Any]:
        """The settings of the operation `name`, as `rowfuse::raw` has them."""

    def __hash__(self) -> int: ...


# Finds what to call with an operation's operands.
Launcher = Callable[[str, Settings], Callable[..., None]]


@functools.lru_cache(maxsize=256)
def launcher(name: str, settings: Settings) -> Operation:
    """As `operation`, for the price of one lookup."""
    return operation(name, **settings.native(name))


def idle_launcher(name: str, settings: Settings) -> Callable[..., None]:
    """Launches nothing: fake tensors have shapes and no values."""
    return lambda *_row_dims, **_operands: None
