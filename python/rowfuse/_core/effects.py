"""Which of PyTorch's and Python's functions could change what an operation that waits will mean."""

from types import BuiltinFunctionType
from typing import Any, Final

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

_HARMLESS: Final = isinstance, len, getattr, hasattr, int, float, bool, min, max, type
# Methods and functions that run a backward, count on everything before them, or draw numbers.
EFFECTS: Final = {
    *("backward", "register_hook", "retain_grad", "bernoulli", "multinomial", "normal", "poisson"),
    *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "dropout"),
}


def is_harmless(function: Any, kwargs: dict[str, Any]) -> bool:
    """Whether it is known to write to no tensor, and to set nothing."""
    if type(function) is BuiltinFunctionType and not is_dynamo_compiling():
        name, of_torch = function.__name__, torch._C._VariableFunctions
        if isinstance(function.__self__, Tensor) or getattr(of_torch, name, None) is function:
            return name[-1] != "_" and name not in EFFECTS and "out" not in kwargs
    return function in _HARMLESS
