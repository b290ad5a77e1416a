"""Autograd's nodes, and what they save."""

from collections.abc import Callable, Sequence
from functools import partial
from types import MethodType
from typing import Any, Final, NoReturn

import torch
from torch import Tensor
from torch._C._autograd import _get_current_graph_task_keep_graph
from torch.autograd.function import BackwardCFunction
from torch.compiler import is_compiling

from .._native import first_modified, save as save, saved_tensor_hooks as saved_tensor_hooks
from .unused import spare_hooks

NO_MEMORY: Final = torch.empty(0, device="cpu")
# Nodes that save nothing, by the starts of their names.
_VIEWS: Final = ("Transpose", "View", "UnsafeView", "Permute", "Unsqueeze", "Slice", "Split")
_LEAF: Final = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
_LONGEST_SEARCH: Final = 32
# A backward, and of how many leaves it has wanted all. That is None once it has left one out.
_leaves: list[Any] = [None, 0]

keeps_graph: Final[Callable[[], bool]] = _get_current_graph_task_keep_graph


def node(
    name: str, forward: Callable[..., Any], backward: Callable[..., Any], native: Any = None
) -> Callable[..., Any]:
    """The `apply` of an `autograd.Function`, without the wrapper that serves `torch.func`.

    Compiled autograd traces `backward`, which must be a plain function. Other callers get the
    `native` form of it, if there is one.
    """
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"Rowfuse{name}", (torch.autograd.Function,), methods)
    # A native function would not be bound to its `ctx`.
    bound = native and property(partial(MethodType, native))
    function._backward_cls.apply = bound or sparing_hooks(backward)
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply
    return apply


def sparing_hooks(backward: Callable[..., Any]) -> Callable[..., Any]:
    def run(ctx: Any, *upstream: Any) -> Any:
        found = backward(ctx, *upstream)
        for each in upstream:
            if each is None and upstream[1:] and not is_compiling():
                spare_hooks(ctx, found)
                break
        return found

    return run


def saved(ctx: Any) -> Any:
    """The tensors given to `save`. Checkpointing lets a backward ask only once."""
    tensors = ctx.saved_tensors
    if hasattr(ctx, "watched"):
        tensors = list(tensors)
        for place, parameter in ctx.parameters_saved:
            tensors[place] = parameter
        if not is_compiling() and (modified := first_modified(ctx.watched, tensors)) is not None:
            refuse_modified(modified)
    return tensors


def refuse_modified(tensor: Tensor) -> NoReturn:
    raise RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: a {tensor.dtype} tensor of shape {list(tensor.shape)} that rowfuse saved"
    )


def may_share_a_node(one: Tensor, other: Tensor) -> bool:
    """A backward through a node runs the histories of all its inputs, and frees what they saved.
    That loses nothing if the two histories meet anyway, or have only views in them."""
    end, other_end, seen = one.grad_fn, other.grad_fn, set()
    for _ in range(_LONGEST_SEARCH):
        if end is not None:
            if end in seen:
                return True
            seen.add(end)
            edges, end = end.next_functions, None
            for earlier, _ in edges:
                if earlier is not None and type(earlier) is not _LEAF:
                    end = earlier
                    break
        elif other_end is None:
            return all(each.name().startswith(_VIEWS) for each in seen)
        end, other_end = other_end, end
    return False


def has_custom_backward(result: Tensor) -> bool:
    """Without one, and with nothing detached, the same values imply the same gradients."""
    pending, seen = [result.grad_fn], set()
    while pending:
        node = pending.pop()
        if isinstance(node, BackwardCFunction):
            return True
        if node is not None and node not in seen:
            seen.add(node)
            pending += [each for each, _ in node.next_functions]
    return False


def wanted_now(ctx: Any) -> list[bool]:
    """`needs_input_grad`, less what the backward that is running has no use for."""
    # Only a backward that was given `inputs` leaves out a node.
    if is_compiling() or torch.autograd._is_checkpoint_valid():
        return list(ctx.needs_input_grad)
    nodes = iter([node for node, _ in ctx.next_functions if node is not None])
    return [needed and _is_wanted(next(nodes)) for needed in ctx.needs_input_grad]


def _is_wanted(node: Any) -> bool:
    task, is_leaf = torch._C._current_graph_task_id(), type(node) is _LEAF
    count = _leaves[1] if _leaves[0] == task else 0
    # The error below takes as long as a product, so the first two leaves may answer for the rest.
    if is_leaf and count == 2:
        return True
    try:
        is_wanted = bool(torch._C._will_engine_execute_node(node))
        count = None if is_leaf else count
    except RuntimeError:
        # That is its answer for a leaf that `autograd.grad` asks for, and outside the engine.
        is_wanted, count = True, None if count is None else count + is_leaf
    _leaves[:] = task, count
    return is_wanted


def gradients(
    function: Callable[..., Any],
    inputs: Sequence[Tensor | None],
    upstream: Tensor | Sequence[Tensor | None],
    needed: Sequence[bool] = (),
) -> list[Tensor | None]:
    """The gradients of `function(*inputs)`, themselves differentiable if grad mode is on.

    A function with several results has an upstream gradient, or None, for each. An input that is
    `needed` gets its gradient even with no history, as after a checkpoint in compiled autograd.
    """
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep the derivatives partial when one input was computed from another.
        aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        for place, (each, is_needed) in enumerate(zip(aliases, needed, strict=False)):
            if is_needed and each is not None and not each.requires_grad:
                # Inside `vmap`, `requires_grad_` would be refused.
                zero = torch.zeros((), dtype=each.dtype, device=each.device, requires_grad=True)
                aliases[place] = each + zero
        output = function(*aliases)
    wanted = {i: each for i, each in enumerate(aliases) if each is not None and each.requires_grad}
    pairs = (
        [(output, upstream)] if isinstance(upstream, Tensor) else zip(output, upstream, strict=True)
    )
    used = [(result, each) for result, each in pairs if each is not None and result.requires_grad]
    if not used:
        return [None] * len(inputs)
    results, upstreams = zip(*used, strict=True)
    found = torch.autograd.grad(
        results, list(wanted.values()), upstreams, create_graph=create_graph, allow_unused=True
    )
    by_position = dict(zip(wanted, found, strict=True))
    return [by_position.get(i) for i in range(len(inputs))]
