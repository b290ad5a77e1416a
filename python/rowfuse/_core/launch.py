"""The one way into Rust."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._native import Kernel


class Parameter(NamedTuple):
    name: str
    is_transposed: bool
    shape: Any  # of an output: its model's place, `(its factor's place,)`, "rows" or "one"


def kernel(name: str, signature: str, fields: Callable[[Any], dict[str, Any]]) -> Kernel:
    """The operation `name` of `rowfuse::raw`, to be called as `kernel(settings, *operands)`.

    Operands go in the signature's order or by name, and absent ones are None or False. An output is
    a tensor to write, True or a dtype for a new one, or the address of one value in pinned memory
    that is never freed. The call returns all outputs. With fake tensors it only allocates.

    Args:
        signature: As in `"x weight -> y:x rstd:rows"`. A new output is like the operand after its
            colon, and absent with it. Or it is f32, with a value for each of the first operand's
            `rows`, or only `one`. With `y:@weight` it is like `linear` of the first operand and
            that one. A prime, as in `q'`, swaps dimensions 1 and 2.
        fields: Gives the operation's other fields for some settings, which are hashable. They may
            have `row_dims`, how many dimensions make a row, a false `is_tuned`, and the
            `head_size` by which to split the rows of a primed operand that has three dimensions.
    """
    words = signature.split()
    first_output = words.index("->")
    pairs = [word.partition(":")[::2] for word in words if word != "->"]
    places = {operand.rstrip("'"): place for place, (operand, _) in enumerate(pairs)}
    shapes: dict[str, Any] = {**places, **{f"@{name}": (place,) for name, place in places.items()}}
    parameters = [
        Parameter(operand.rstrip("'"), operand.endswith("'"), shapes.get(shape, shape or None))
        for operand, shape in pairs
    ]

    def describe(settings: Any) -> tuple[int, bool, int, str]:
        row_dims, is_tuned = getattr(settings, "row_dims", 1), getattr(settings, "is_tuned", True)
        text = json.dumps(fields(settings), default=lambda number: number.item())
        return row_dims, is_tuned, getattr(settings, "head_size", 0), text

    def pretend(settings: Any, operands: list[Any]) -> tuple[Any, ...]:
        for place, (_, is_transposed, shape) in enumerate(parameters):
            dtype, first = operands[place], operands[0]
            if dtype is not True and not isinstance(dtype, torch.dtype):
                continue
            if isinstance(shape, str):
                sizes = first.shape[: -getattr(settings, "row_dims", 1)] if shape == "rows" else ()
                operands[place] = first.new_empty(sizes, dtype=_chosen(dtype, torch.float32))
            elif isinstance(shape, tuple):
                sizes = *first.shape[:-1], operands[shape[0]].shape[0]
                operands[place] = first.new_empty(sizes, dtype=_chosen(dtype, first.dtype))
            elif shape is not None and (model := operands[shape]) is not None:
                order = (0, 2, 1, *range(3, model.dim())) if is_transposed else range(model.dim())
                operands[place] = torch.empty_permuted(
                    model.shape,
                    tuple(order),
                    dtype=_chosen(dtype, model.dtype),
                    device=first.device,
                )
            else:
                operands[place] = None
        return tuple(operands[first_output:])

    return Kernel(name, parameters, first_output, describe, pretend)


def _chosen(request: Any, usual: torch.dtype) -> Any:
    return usual if request is True else request


def launch_options(settings: Any) -> dict[str, Any]:
    options = {"batch_invariant": settings.batch_invariant, "sm_margin": settings.sm_margin}
    return {"options": options}
