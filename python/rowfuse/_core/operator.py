"""The one way to declare an operation: its kernels, its gradient and its form in PyTorch."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Final

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.compiler import is_dynamo_compiling

from .._native import directness
from . import autograd
from .routing import DEVICE_TYPES, RECORDED, SIMULATE, backward_route, needs_gradient, route
from .sharding import is_dtensor

# Any may be None.
Tensors = Sequence[Any]

# Not `torch.library.custom_op`, whose checks on each call take longer than a small kernel.
_LIBRARY: Final = torch.library.Library("rowfuse", "FRAGMENT")
_SCHEMA_TYPES: Final[dict[Any, str]] = {
    bool: "bool",
    int: "SymInt",
    int | None: "SymInt?",
    float: "float",
    float | None: "float?",
    str: "str",
    torch.dtype: "ScalarType",
}


class Operator:
    """A subclass declares an operation. Its one instance is called as `(settings, *inputs)`, with
    valid arguments, and gives the tuple of its results by the cheapest route.

    An eager call gets a node `Rowfuse<Name>Backward`. A trace gets `torch.ops.rowfuse.<name>` and
    `<name>_backward`, which take the tensors and then the fields of the settings.
    """

    name: ClassVar[str]
    # A named tuple, whose fields may be named tuples.
    settings_type: ClassVar[Any]
    # The names of its tensors. Any but the first input and the first result may be None.
    inputs: ClassVar[tuple[str, ...]]
    results: ClassVar[tuple[str, ...]] = ("y",)
    statistics: ClassVar[tuple[str, ...]] = ()

    # (settings, with_statistics, *inputs) -> the tuple (*results, *statistics), by the kernels.
    forward: Callable[..., Tensors]
    # (settings, needed, *saved, *upstream) -> a gradient for each input that is `needed`. Of
    # several upstream gradients, any but one may be None.
    backward: Callable[..., Tensors]
    # (settings, *inputs) -> results, in PyTorch's own operators.
    in_torch: Callable[..., Tensors]

    def takes(self, *_settings_and_inputs: Any, **_: Any) -> bool:
        """Whether the kernels cover this call."""
        return True

    def on_shards(self, *_settings_and_inputs: Any, **_: Any) -> Tensors | None:
        """The results for `DTensor`s, or None to leave them to PyTorch."""
        return None

    def kept(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        """What to save: a tensor or None in the place of each input and each statistic."""
        return (*inputs, *outputs[self._result_count :])

    def constants(self, needed: Sequence[bool], results: Tensors) -> Tensors:
        """The results that depend on none of the inputs that need a gradient."""
        return ()

    def fake_forward(self, *arguments: Any, **_: Any) -> Tensors:
        return self.forward(*arguments)

    def fake_backward(self, *arguments: Any, **_: Any) -> Tensors:
        return self.backward(*arguments)

    def __call__(self, settings: Any, *inputs: Any) -> Any:
        way = 0 if is_dynamo_compiling() else directness(inputs, SIMULATE)
        chosen = "direct" if way else route(*inputs)
        if chosen == "torch" or not self.takes(settings, *inputs):
            results = self.on_shards(settings, *inputs) if is_dtensor(inputs[0]) else None
            return self.fall_back(settings, *inputs) if results is None else results
        if chosen == "operator":
            outputs = self._operator(*inputs, *_flattened(settings))
            return (outputs,) if isinstance(outputs, Tensor) else outputs[: self._result_count]
        if way == RECORDED or (not way and needs_gradient(*inputs)):
            return self.record(*inputs, settings)
        return self.forward(settings, False, *inputs)[: self._result_count]

    def fall_back(self, settings: Any, *inputs: Any) -> Tensors:
        """Every call that does without the kernels passes here."""
        return self.in_torch(settings, *inputs)

    def received(self, upstream: Tensors) -> Tensors:
        """The first step of every backward."""
        return upstream

    def unpacked(self, ctx: Any, upstream: Tensors) -> Tensors:
        tensors: Tensors = autograd.saved(ctx)
        return tensors

    def gradients(
        self, settings: Any, needed: Sequence[bool], saved: Tensors, upstream: Tensors
    ) -> Tensors:
        """`backward`, by any route."""
        chosen = backward_route(*[each for each in upstream if each is not None], *saved)
        if chosen == "direct":
            return self.backward(settings, needed, *saved, *upstream)
        if chosen == "operator":
            found = iter(self._backward_operator(*saved, *upstream, needed, *_flattened(settings)))
            return [next(found) if is_needed else None for is_needed in needed]
        return self.gradients_in_torch(settings, needed, saved[: len(needed)], upstream)

    def gradients_in_torch(
        self, settings: Any, needed: Sequence[bool], kept: Tensors, upstream: Tensors
    ) -> Tensors:
        """For a backward that is itself differentiated, or batched."""
        return autograd.gradients(lambda *it: self.fall_back(settings, *it), kept, upstream, needed)

    def eager(self, forward: Any, backward: Any) -> tuple[Any, ...]:
        """The functions of its `autograd.node`. One whose host time counts may cut them short."""
        return forward, backward

    def __init__(self) -> None:
        count, results = len(self.inputs), len(self.results)
        self._result_count = results

        kept, launch = self.kept, self.forward
        has_constants = type(self).constants is not Operator.constants

        def forward(ctx: Any, *arguments: Any) -> Tensors:
            inputs = arguments[:count]
            ctx.settings = settings = arguments[count]
            outputs = launch(settings, True, *inputs)
            autograd.save(ctx, *kept(inputs, outputs))
            # A result may go unused, and a gradient of zeros is not worth reading.
            ctx.set_materialize_grads(False)
            if has_constants and (constants := self.constants(ctx.needs_input_grad, outputs)):
                ctx.mark_non_differentiable(*constants)
            return outputs[:results]

        def backward(ctx: Any, *upstream: Any) -> Tensors:
            needed, upstream = ctx.needs_input_grad, upstream[:results]
            if upstream[0] is None and all(each is None for each in upstream):
                return (None,) * len(needed)
            saved = self.unpacked(ctx, upstream)
            found = self.gradients(ctx.settings, needed[:count], saved, self.received(upstream))
            return (*found, *[None] * (len(needed) - count))

        def set_up(ctx: Any, inputs: Any, output: Any) -> None:
            outputs = (output,) if isinstance(output, Tensor) else output
            ctx.settings = self._settings_of(inputs[count:])
            autograd.save(ctx, *kept(inputs[:count], outputs))
            ctx.set_materialize_grads(False)
            constants = *self.constants(ctx.needs_input_grad, outputs), *outputs[results:]
            ctx.mark_non_differentiable(*(each for each in constants if each is not None))

        self.record = autograd.node(
            self.name.title().replace("_", ""), *self.eager(forward, backward)
        )
        self._define_operators()
        name = f"rowfuse::{self.name}"
        torch.library.register_autograd(
            name, autograd.sparing_hooks(backward), setup_context=set_up, lib=_LIBRARY
        )
        for device in DEVICE_TYPES:
            _skip_autograd(self.name, device.upper(), self._as_forward(self.forward))

    def _settings_of(self, fields: Sequence[Any]) -> Any:
        return _nested(self.settings_type, iter(fields))

    def _as_forward(self, forward: Callable[..., Tensors]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            count = len(self.inputs)
            outputs = forward(self._settings_of(arguments[count:]), True, *arguments[:count])
            return outputs[0] if len(outputs) == 1 else tuple(outputs)

        return run

    def _as_backward(self, backward: Callable[..., Tensors]) -> Callable[..., Any]:
        def run(*arguments: Any) -> list[Tensor]:
            count = len(self.inputs) + len(self.statistics) + len(self.results)
            needed, settings = arguments[count], self._settings_of(arguments[count + 1 :])
            found = backward(settings, needed, *arguments[:count])
            return [each for each, is_needed in zip(found, needed, strict=True) if is_needed]

        return run

    def _define_operators(self) -> None:
        fields, others = _schema(self.settings_type), len(self.results) + len(self.statistics) - 1
        fields = fields and f", {fields}"
        self._operator = define(
            self.name,
            f"({_tensors(self.inputs)}{fields}) -> (Tensor{', Tensor?' * others})",
            *map(self._as_forward, (self.forward, self.fake_forward)),
        )
        if hasattr(self, "backward"):
            read = *self.inputs, *self.statistics, *(f"d{result}" for result in self.results)
            self._backward_operator = define(
                f"{self.name}_backward",
                f"({_tensors(read)}, bool[] needed{fields}) -> Tensor[]",
                *map(self._as_backward, (self.backward, self.fake_backward)),
            )


def _tensors(names: Sequence[str]) -> str:
    return ", ".join(f"Tensor? {name}" for name in names)


def _schema(kind: Any) -> str:
    return ", ".join(
        _schema(field) if hasattr(field, "_fields") else f"{_SCHEMA_TYPES[field]} {name}"
        for name, field in kind.__annotations__.items()
    )


def _flattened(settings: Any) -> list[Any]:
    fields = []
    for field in settings:
        fields += _flattened(field) if isinstance(field, tuple) else [field]
    return fields


def _nested(kind: Any, fields: Iterator[Any]) -> Any:
    types = kind.__annotations__.values()
    return kind._make(
        [next(fields) if it in _SCHEMA_TYPES else _nested(it, fields) for it in types]
    )


def define(
    name: str, schema: str, implementation: Callable[..., Any], fake: Callable[..., Any]
) -> Any:
    _LIBRARY.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
    for device in DEVICE_TYPES:
        _LIBRARY.impl(name, implementation, device.upper())
    torch.library.register_fake(f"rowfuse::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.rowfuse, name).default


def _skip_autograd(name: str, key: str, implementation: Callable[..., Any]) -> None:
    """Compiled code records no gradient, and would spend half of a call's time in finding that out
    and dispatching again. So a call that nothing else watches goes straight to the implementation.
    """
    autograd_key = f"Autograd{key}"
    general = torch.library.get_kernel(f"rowfuse::{name}", autograd_key)
    unwatched = DispatchKeySet(getattr(DispatchKey, key)).add(getattr(DispatchKey, autograd_key))
    unwatched_bits = unwatched.raw_repr()

    def kernel(keys: DispatchKeySet, *arguments: Any) -> Any:
        if keys.raw_repr() == unwatched_bits and not torch.is_grad_enabled():
            return implementation(*arguments)
        return general.call_boxed(keys, *arguments)

    _LIBRARY.impl(name, kernel, autograd_key, with_keyset=True)
