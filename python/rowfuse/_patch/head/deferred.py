"""Logits that are not computed until something needs their values.

A model's own forward runs on these. They note the scaling and capping that the fused loss can do.
Anything else gets the real tensor, so a step that we do not know costs memory and changes nothing.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from ..._ops.head.call import product_dtype
from ..norms.observing import is_number

_OPERATORS: Final = (
    *("add", "radd", "iadd", "sub", "rsub", "isub", "imul", "itruediv", "rtruediv", "neg", "abs"),
    *("pow", "matmul", "eq", "ne", "lt", "le", "gt", "ge"),
    *("getitem", "setitem", "len", "iter", "bool"),
)


class Transform(NamedTuple):
    """`outer * tanh(inner * logit)`, or `inner * logit` if there is no `outer`."""

    inner: float = 1.0
    outer: float | None = None

    def times(self, factor: float) -> "Transform":
        if self.outer is None:
            return Transform(self.inner * factor, None)
        return Transform(self.inner, self.outer * factor)

    def logit_scale(self) -> float:
        return self.inner if self.outer is None else self.inner * self.outer


class DeferredLogits:
    def __init__(
        self,
        head: nn.Linear,
        input: Tensor,
        dtype: torch.dtype,
        transform: Transform,
        steps: tuple[tuple[Any, ...], ...],
    ) -> None:
        self.head, self.input, self.transform = head, input, transform
        self.dtype, self.device = dtype, input.device
        self.shape = torch.Size((*input.shape[:-1], head.weight.shape[0]))
        # Each function that the forward applied, with its further arguments.
        self.steps = steps
        self.tensor: Tensor | None = None
        self.has_fused_loss = False

    @classmethod
    def of(cls, head: nn.Linear, input: Tensor) -> "DeferredLogits":
        return cls(head, input, product_dtype(input), Transform(1.0, None), ())

    def compute(self, needed_by: str) -> Tensor:
        """The probe overrides this, to say what the logits were `needed_by`."""
        if self.tensor is None:
            tensor = self.head(self.input)
            for function, *arguments in self.steps:
                tensor = function(tensor, *arguments)
            self.tensor = tensor
        return self.tensor

    def _then(self, dtype: torch.dtype, transform: Transform, *step: Any) -> "DeferredLogits":
        return type(self)(self.head, self.input, dtype, transform, (*self.steps, step))

    def _can_scale(self, factor: object) -> bool:
        return self.tensor is None and is_number(factor) and 0 < factor < math.inf

    def __mul__(self, factor: Any) -> Any:
        if not self._can_scale(factor):
            return self.compute("mul") * factor
        return self._then(self.dtype, self.transform.times(factor), operator.mul, factor)

    def __rmul__(self, factor: Any) -> Any:
        return self * factor

    def __truediv__(self, divisor: Any) -> Any:
        if not self._can_scale(divisor):
            return self.compute("div") / divisor
        return self._then(self.dtype, self.transform.times(1 / divisor), operator.truediv, divisor)

    def tanh(self) -> Any:
        if self.tensor is not None or self.transform.outer is not None:
            return self.compute("tanh").tanh()
        return self._then(self.dtype, Transform(self.transform.inner, 1.0), torch.tanh)

    def float(self) -> Any:
        if self.tensor is not None or self.dtype == torch.float64:
            return self.compute("float").float()
        if self.dtype == torch.float32:
            return self
        return self._then(torch.float32, self.transform, Tensor.to, torch.float32)

    def contiguous(self) -> Any:
        return self if self.tensor is None else self.tensor.contiguous()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.compute(name), name)

    @classmethod
    def __torch_function__(
        cls,
        func: Any,
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is torch.tanh and not kwargs:
            return args[0].tanh()
        args, kwargs = computed((args, kwargs or {}), func.__name__)
        return func(*args, **kwargs or {})


def computed(tree: Any, needed_by: str) -> Any:
    """`tree` with tensors in place of deferred logits."""
    return tree_map(
        lambda leaf: leaf.compute(needed_by) if isinstance(leaf, DeferredLogits) else leaf, tree
    )


def _on_the_tensor(name: str) -> Callable[..., Any]:
    def method(self: DeferredLogits, *arguments: object) -> Any:
        return getattr(self.compute(name), f"__{name}__")(*computed(arguments, name))

    return method


# Python looks operators up on the class, so they never reach `__getattr__`.
for _name in _OPERATORS:
    setattr(DeferredLogits, f"__{_name}__", _on_the_tensor(_name))
