"""Keeps the None that stands for an unused result's gradient from hooks.

Autograd visits all inputs of a node, whichever of its results were used, and calls their hooks with
None. After separate operators it would not have come there.
"""

from collections.abc import Callable, Sequence
from typing import Any, Final

import torch
from torch import Tensor

_VISITED: Final = "rowfuse_visited"


def spare_hooks(ctx: Any, gradients: Sequence[Tensor | None]) -> None:
    """Of the leaves behind each input that needs a gradient, and gets none from this node."""
    needed = zip(gradients, ctx.needs_input_grad, strict=False)
    absent = [gradient is None for gradient, is_needed in needed if is_needed]
    if True not in absent:
        return
    nodes = [node for node, _ in ctx.next_functions if node is not None]
    pending = [node for node, is_absent in zip(nodes, absent, strict=False) if is_absent]
    task = torch._C._current_graph_task_id()
    # A computed weight, as `functional_call` passes one, is not found from its node.
    tensors = [each for each in getattr(ctx, "parameters", ()) if each is not None]
    while pending:
        if (node := pending.pop()) is not None and node.metadata.get(_VISITED) != task:
            node.metadata[_VISITED] = task
            pending += [earlier for earlier, _ in node.next_functions]
            if type(node).__name__ == "AccumulateGrad":
                tensors.append(node.variable)
    for tensor in tensors:
        hooks = tensor._backward_hooks or {}
        for key, hook in list(hooks.items()):
            # `register_multi_grad_hook` counts the visits, and expects None.
            is_counting = getattr(hook, "__module__", "") == "torch.autograd.graph"
            if not is_counting and type(hook) is not _UnlessNone:
                hooks[key] = _UnlessNone(hooks, key)


class _UnlessNone:
    """Takes a hook's place for one call. Another path may yet bring a gradient."""

    def __init__(self, hooks: dict[int, Callable[..., Any]], key: int) -> None:
        self._hooks, self._key, self._hook = hooks, key, hooks[key]

    def __call__(self, gradient: Tensor | None) -> Any:
        if self._key in self._hooks:
            self._hooks[self._key] = self._hook
        return None if gradient is None else self._hook(gradient)
