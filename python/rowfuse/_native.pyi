from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any

from torch import Tensor

from ._core.launch import Parameter

VERSION: str

class Kernel:
    def __init__(
        self,
        name: str,
        parameters: Sequence[Parameter],
        first_output: int,
        describe: Callable[[Any], tuple[int, bool, str]],
        pretend: Callable[[Any, list[Any]], tuple[Any, ...]],
    ) -> None: ...
    def __call__(self, settings: Any, /, *in_order: Any, **by_name: Any) -> Any: ...

class Tuning:
    def __init__(self, searches: bool, cache: str | PathLike[str] | None) -> None: ...

def set_tuning(tuning: Tuning | None) -> Tuning | None: ...
def is_watched() -> bool: ...
def directness(tensors: tuple[Tensor | None, ...], simulates: bool) -> int: ...
def are_companions(
    input: Tensor,
    row: object,
    of_a_row: tuple[Tensor | None, ...],
    of_all: tuple[Tensor | None, ...],
) -> bool: ...
