"""Launches any of the library's operations by its name."""

import functools
import json
from typing import Any

from ._native import Operation

_cached = functools.lru_cache(maxsize=256)(Operation)


def operation(name: str, **settings: Any) -> Operation:
    """The operation with these settings. Call it with its operands, as tensors by keyword.

    The names are those of the struct of `rowfuse::raw` and its fields.
    """
    return _cached(name, json.dumps(settings, default=lambda number: number.item()))
