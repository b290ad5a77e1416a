"""A head that FSDP2 shards apart from its model. Its weight is whole only while it is called."""

from collections.abc import Callable, Sequence
from typing import Any, Final

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_FSDP: Final = "torch.distributed.fsdp"


def is_sharded_linear(head: object) -> bool:
    first, *others = type(head).__bases__ or (object,)
    return first.__module__.startswith(_FSDP) and others == [nn.Linear]


def is_sharding_hook(hook: object) -> bool:
    """These gather the weight and reduce its gradient, whatever the module returns."""
    return str(getattr(hook, "__module__", "")).startswith(_FSDP)


def call_as(head: nn.Linear, input: Tensor, function: Callable[..., Tensor]) -> Tensor:
    """`head(input)`, with `function` in place of `linear`."""
    if type(head) is nn.Linear:
        return function(input, head.weight, head.bias)
    with _InPlaceOfLinear(function):
        result: Tensor = head(input)
    return result


class _InPlaceOfLinear(TorchFunctionMode):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def __torch_function__(
        self,
        func: Any,
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> Any:
        return (self.function if func is F.linear else func)(*args, **kwargs or {})
