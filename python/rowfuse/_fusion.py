"""Puts a pair of kernels under autograd: a function for eager mode, and operators for tracing."""

from collections.abc import Callable, Sequence
from typing import Any, Final

import torch
from torch import Tensor

from . import _fallback
from ._launch import Launcher, Settings, idle_launcher, launcher
from ._operators import define, differentiate
from ._routing import Route, backward_route, direct_apply, needs_gradient

Tensors = tuple[Tensor | None, ...]

_SCHEMA_TYPES: Final = {bool: "bool", int: "SymInt", float: "float", str: "str"}


class Fusion:
    """A differentiable operation, and its operators `name` and `name_backward`.

    `forward` and `backward` allocate their outputs and launch through the launcher that they are
    given, so that they serve fake tensors too.

    Args:
        settings: The named tuple of its settings.
        inputs: The names of its tensors, as `results` and `statistics` name its outputs. Any may
            be None. The statistics serve only the backward.
        forward: `(launcher, settings, with_statistics, *inputs) -> (*results, *statistics)`.
        backward: `(launcher, settings, needed, *inputs, *statistics, *upstream)` gives the inputs'
            gradients. `needed` says which are wanted.
        in_torch: `(*inputs, settings)` gives the result or results in PyTorch's operators.
        kept: Replaces inputs that the backward does not read by None. Such an input must act
            linearly, and be shaped like the result that has its place.
        sources: For each result the places of the inputs that it depends on, if no two share one.
            A result that goes unused then gives those no gradient, as with separate calls.
    """

    def __init__(
        self,
        name: str,
        settings: Any,
        *,
        inputs: Sequence[str],
        results: Sequence[str],
        statistics: Sequence[str] = (),
        forward: Callable[..., Tensors],
        backward: Callable[..., Tensors],
        in_torch: Callable[..., Any],
        kept: Callable[..., Tensors] | None = None,
        sources: Sequence[Sequence[int]] = (),
    ) -> None:
        self._settings, self._input_count, self._result_count = settings, len(inputs), len(results)
        self._forward, self._backward = forward, backward
        self._in_torch, self._kept, self._sources = in_torch, kept, sources

        fields = [f"{_SCHEMA_TYPES[kind]} {key}" for key, kind in settings.__annotations__.items()]
        self._operator = self._define(
            name, self._forward_operator, inputs, fields, len(results) + len(statistics)
        )
        differentiate(name, self._set_up_operator, self._operator_gradients)
        read = [*inputs, *statistics, *(f"d{result}" for result in results)]
        self._gradient_operator = self._define(
            f"{name}_backward",
            self._backward_operator,
            read,
            ["bool[] needed", *fields],
            len(inputs),
        )

        # Compiled autograd traces a plain function, and no bound method.
        def gradients(ctx: Any, *upstream: Any) -> Tensors:
            return (self._gradients_apart if sources else self._gradients)(ctx, *upstream)

        methods = {"forward": staticmethod(self._record), "backward": staticmethod(gradients)}
        title = name.title().replace("_", "")
        self._apply = direct_apply(type(f"Rowfuse{title}", (torch.autograd.Function,), methods))

    def run(self, chosen: Route, settings: Any, *inputs: Tensor | None) -> Any:
        """A tuple that starts with the results, by the direct route or the operator's."""
        if chosen == "operator":
            return _as_tuple(self._operator(*inputs, *settings))
        if needs_gradient(*inputs):
            return self._apply(*inputs, (settings, None))
        return self._forward(launcher, settings, False, *inputs)

    def record(self, settings: Any, inputs: Tensors, outputs: Tensors) -> Any:
        """Gives a history to the results among `outputs`, which are already computed."""
        return self._apply(*inputs, (settings, outputs))

    def _record(self, ctx: Any, *arguments: Any) -> Tensors:
        inputs, (settings, outputs) = arguments[:-1], arguments[-1]
        outputs = outputs or self._forward(launcher, settings, True, *inputs)
        self._save(ctx, settings, inputs, outputs)
        results = tuple(outputs[: self._result_count])
        if self._sources:
            self._keep_apart(ctx, results)
        return results

    def _keep_apart(self, ctx: Any, results: Tensors) -> None:
        ctx.set_materialize_grads(False)
        ctx.shapes = [None if each is None else each.shape for each in results]
        needed, constants = ctx.needs_input_grad, []
        for result, places in zip(results, self._sources, strict=True):
            if result is not None and not any(map(needed.__getitem__, places)):
                constants.append(result)
        ctx.mark_non_differentiable(*constants)

    def _gradients_apart(self, ctx: Any, *upstream: Any) -> Tensors:
        given = [each for each in upstream if each is not None]
        if not given:
            return (None,) * (self._input_count + 1)
        filled = list(upstream)
        unused: set[int] = set()
        for index, shape in enumerate(ctx.shapes):
            if upstream[index] is None and shape is not None:
                filled[index] = given[0].new_zeros(shape)
                unused.update(self._sources[index])
        found = self._gradients(ctx, *filled)
        return tuple([None if place in unused else each for place, each in enumerate(found)])

    def _save(self, ctx: Any, settings: Settings, inputs: Tensors, outputs: Tensors) -> None:
        ctx.settings = settings
        kept = inputs if self._kept is None else self._kept(*inputs)
        ctx.save_for_backward(*kept, *outputs[self._result_count :])

    def _gradients(self, ctx: Any, *upstream: Any) -> Tensors:
        saved, settings = ctx.saved_tensors, ctx.settings
        needed = ctx.needs_input_grad[: self._input_count]
        chosen = backward_route(*upstream, *saved)
        if chosen == "direct":
            return *self._backward(launcher, settings, needed, *saved, *upstream), None
        if chosen == "operator":
            return *_as_tuple(self._gradient_operator(*saved, *upstream, needed, *settings)), None

        inputs = list(saved[: self._input_count])
        for place, like in enumerate(upstream):
            if inputs[place] is None and like is not None:
                inputs[place] = _fallback.zeros(like.shape, like, needed[place])
        found = _fallback.gradients(
            lambda *inputs: _as_tuple(self._in_torch(*inputs, settings)), inputs, upstream
        )
        return *found, None

    def _define(
        self,
        name: str,
        body: Callable[..., Tensors],
        tensors: Sequence[str],
        others: Sequence[str],
        output_count: int,
    ) -> Callable[..., Any]:
        def through(launcher: Launcher) -> Callable[..., Any]:
            if output_count == 1:
                return lambda *arguments: body(launcher, arguments)[0]
            return lambda *arguments: body(launcher, arguments)

        arguments = ", ".join([*(f"Tensor? {tensor}" for tensor in tensors), *others])
        schema = f"({arguments}) -> (Tensor{', Tensor?' * (output_count - 1)})"
        return define(name, through(launcher), through(idle_launcher), schema=schema)

    def _forward_operator(self, launcher: Launcher, arguments: tuple[Any, ...]) -> Tensors:
        settings = self._settings(*arguments[self._input_count :])
        return self._forward(launcher, settings, True, *arguments[: self._input_count])

    def _backward_operator(self, launcher: Launcher, arguments: tuple[Any, ...]) -> Tensors:
        end = -1 - len(self._settings._fields)
        settings = self._settings(*arguments[end + 1 :])
        return self._backward(launcher, settings, arguments[end], *arguments[:end])

    def _set_up_operator(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        outputs, settings = _as_tuple(output), self._settings(*inputs[self._input_count :])
        statistics = outputs[self._result_count :]
        ctx.mark_non_differentiable(*(each for each in statistics if each is not None))
        self._save(ctx, settings, inputs[: self._input_count], outputs)

    def _operator_gradients(self, ctx: Any, *upstream: Tensor | None) -> Tensors:
        gradients = self._gradients(ctx, *upstream[: self._result_count])
        return gradients[:-1] + (None,) * len(ctx.settings)


def _as_tuple(outputs: Any) -> Tensors:
    return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)
