"""A head that is sharded, by FSDP2 or by vocabulary. It has its weight and its input in the right
form only while it is called."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._core.sharding import is_dtensor

_FSDP: Final = "torch.distributed.fsdp"
_PYTORCHS: Final = "torch.distributed.tensor.parallel.style.ColwiseParallel"
_TRANSFORMERS: Final = "transformers.distributed.tensor_parallel"


def is_sharded_linear(head: object) -> bool:
    first, *others = type(head).__bases__ or (object,)
    return first.__module__.startswith(_FSDP) and others == [nn.Linear]


def is_sharding_hook(hook: object) -> bool:
    """These gather the weight and reduce its gradient, whatever the module returns."""
    return str(getattr(hook, "__module__", "")).startswith(_FSDP)


class _Colwise(NamedTuple):
    """What `ColwiseParallel` has put on a head."""

    steps: list[object]  # its hooks, or its forward
    placement: Any  # that it gives the logits
    is_output_local: bool


def parallel_steps(head: nn.Module) -> list[object]:
    """The hooks or the forward by which tensor parallelism lays out a head's input and logits."""
    colwise = _colwise(head)
    return colwise.steps if colwise else []


def _colwise(head: nn.Module) -> _Colwise | None:
    # Compiled code cannot look into a closure.
    if not is_dtensor(head.weight) or torch.compiler.is_compiling():
        return None
    found = _by_pytorch(head) or _by_transformers(head)
    if found is None or found.placement.is_replicate():
        return found
    # A model that gets a plain slice of its logits takes its loss of that slice.
    return found if found.placement.is_shard() and not found.is_output_local else None


def _by_pytorch(head: nn.Module) -> _Colwise | None:
    def hook(hooks: dict[int, Any], variable: str, method: str) -> tuple[object, Any]:
        for each in hooks.values():
            call = _closure(each, "torch.distributed.tensor").get(variable)
            if _name(getattr(call, "func", None)) == f"{_PYTORCHS}.{method}":
                return each, call.args
        return None, None

    before, _ = hook(head._forward_pre_hooks, "input_fn", "_prepare_input_fn")
    after, arguments = hook(head._forward_hooks, "output_fn", "_prepare_output_fn")
    if before is None or after is None:
        return None
    [placement], is_output_local = arguments
    return _Colwise([before, after], placement, is_output_local)


def _by_transformers(head: nn.Module) -> _Colwise | None:
    variables = _closure(vars(head).get("forward"), _TRANSFORMERS)
    style, inner = variables.get("self"), variables.get("original_forward")
    if (
        _name(type(style)) != f"{_TRANSFORMERS}.ColwiseParallel"
        or variables.get("module") is not head
        or getattr(inner, "__func__", None) is not nn.Linear.forward
        # It would then give `linear` a plain slice of the weight.
        or style.should_use_local_tensors(head)
    ):
        return None
    return _Colwise([head.forward], style.output_layouts, style.use_local_output)


def _closure(function: object, home: str) -> Any:
    """The variables that a function from `home` has captured."""
    if not inspect.isfunction(function) or not _name(function).startswith(home):
        return {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}


def _name(value: object) -> str:
    return f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', '')}"


def call_as(head: nn.Linear, input: Tensor, function: Callable[..., Tensor]) -> Tensor:
    """`head(input)`, with `function` in place of `linear`. That gives a scalar."""
    colwise = _colwise(head)
    if type(head) is nn.Linear and colwise is None:
        return function(input, head.weight, head.bias)
    if colwise is None or colwise.placement.is_replicate():
        with _InPlaceOfLinear(function):
            result: Tensor = head(input)
        return result

    from torch.distributed.tensor import DTensor, Replicate

    def as_logits(input: Any, *parameters: Any) -> Tensor:
        """Each rank's copy passes for its shard, so that the head's own steps move nothing."""
        local = function(input, *parameters).to_local().reshape([1] * input.dim())  # type: ignore[attr-defined]
        return DTensor.from_local(local, input.device_mesh, [colwise.placement])

    with _InPlaceOfLinear(as_logits):
        copies = head(input)
    return DTensor.from_local(copies.to_local().reshape(()), copies.device_mesh, [Replicate()])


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
