"""What a swapped part shows to `torch.compile`."""

from typing import Any, Final

from torch.compiler import is_dynamo_compiling

# True: our operators. False: the class's own code, which the compiler can fuse with its neighbours.
TRACES_OPERATORS: Final = {"norms": True, "mlp": False, "rope": False, "residual": False}


def is_left_to_the_compiler(part: str, module: Any) -> bool:
    """Only our operators can honour a launch option."""
    if not is_dynamo_compiling():
        return False
    return not (TRACES_OPERATORS[part] or module.batch_invariant or module.sm_margin)
