"""A head that is sharded, by FSDP2 or by vocabulary. It has its weight and its input in the right
form only while it is called."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.overrides import TorchFunctionMode

from .._core.sharding import is_dtensor

_FSDP: Final = "torch.distributed.fsdp"
_PYTORCHS: Final = "torch.distributed.tensor.parallel.style.ColwiseParallel"
_TRANSFORMERS: Final = "transformers.distributed.tensor_parallel"


def is_sharded(head: nn.Module) -> bool:
    return _is_a_unit_of_fsdp(head) or (type(head) is nn.Linear and _colwise(head) is not None)


def is_hooked(head: nn.Module) -> bool:
    """By anything but its sharding, which works whatever the module returns."""
    colwise = _colwise(head)
    steps = [*head._forward_pre_hooks.values(), *head._forward_hooks.values()]
    steps += [head.forward] if "forward" in head.__dict__ else []
    others = [each for each in steps if not colwise or each not in colwise.steps]
    return bool(
        not all(str(getattr(each, "__module__", "")).startswith(_FSDP) for each in others)
        or head._backward_hooks
        or head._backward_pre_hooks
        or torch_module._has_any_global_hook()
    )


def _is_a_unit_of_fsdp(head: object) -> bool:
    first, *others = type(head).__bases__ or (object,)
    return first.__module__.startswith(_FSDP) and others == [nn.Linear]


class _Colwise(NamedTuple):
    """What `ColwiseParallel` has put on a head."""

    steps: list[object]  # its hooks, or its forward
    placement: Any  # that it gives the logits
    is_output_local: bool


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
    if colwise is None or colwise.placement.is_replicate():
        return _through(head, input, function)

    from torch.distributed.tensor import DTensor, Replicate

    def as_logits(input: Any, *parameters: Any) -> Tensor:
        """Each rank's copy passes for its shard, so that the head's own steps move nothing."""
        local = function(input, *parameters).to_local().reshape([1] * input.dim())  # type: ignore[attr-defined]
        return DTensor.from_local(local, input.device_mesh, [colwise.placement])

    copies: Any = _through(head, input, as_logits)
    return DTensor.from_local(copies.to_local().reshape(()), copies.device_mesh, [Replicate()])


def _through(head: nn.Linear, input: Tensor, function: Callable[..., Tensor]) -> Tensor:
    with _InPlaceOfLinear(function) as mode:
        result: Tensor = head(input)
    if result.dtype is mode.result.dtype:
        return result
    # FSDP's `output_dtype` has rounded the loss. It gets no gradient, but its hooks must still run.
    exact: Tensor = (
        mode.result if is_dtensor(result) or not is_dtensor(mode.result) else mode.result.to_local()
    )
    return exact.where(torch.ones_like(exact, dtype=torch.bool), result)


class _InPlaceOfLinear(TorchFunctionMode):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function
        self.result: Any = None

    def __torch_function__(
        self,
        func: Any,
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> Any:
        if func is not F.linear:
            return func(*args, **kwargs or {})
        self.result = self.function(*args, **kwargs or {})
        return self.result
