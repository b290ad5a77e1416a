"""What the head's operators share: how they take a `Head`, and how they give its gradients.

Even eager calls go through an operator, which costs little beside the matrix products.
"""

from collections.abc import Callable, Sequence
from typing import Any, Final

import torch
from torch import Tensor
from torch._library.custom_ops import CustomOpDef

from .._routing import DEVICE_TYPES
from .._sharded.classes import SHARD_SCHEMA
from .products import Gradients, Head

# Each operator's first arguments are the fields of a `Head`.
_HEAD: Final = (
    "Tensor input, Tensor weight, Tensor? bias, ScalarType dtype, float logit_scale, "
    f"SymInt? chunk_rows, {SHARD_SCHEMA}"
)
HEAD_FIELDS: Final = len(Head._fields)


def head_operator(
    name: str, arguments: str, results: str, run: Callable[..., Any], fake: Callable[..., Any]
) -> CustomOpDef:
    """`run` and `fake` take a `Head`, and then the `arguments`."""

    def with_head(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *given: function(Head(*given[:HEAD_FIELDS]), *given[HEAD_FIELDS:])

    operator = torch.library.custom_op(
        f"rowfuse::{name}",
        with_head(run),
        mutates_args=(),
        device_types=DEVICE_TYPES,
        schema=f"({_HEAD}, {arguments}) -> {results}",
    )
    operator.register_fake(with_head(fake))
    return operator


def fake_gradients(head: Head, wanted: Sequence[bool], *others: object) -> list[Tensor]:
    pairs = zip(head.tensors(), wanted, strict=True)
    return [
        each.new_empty(each.shape) for each, is_wanted in pairs if is_wanted and each is not None
    ]


def save(ctx: Any, inputs: Sequence[Any], *tensors: Tensor | None) -> None:
    head = Head(*inputs[:HEAD_FIELDS])
    ctx.save_for_backward(*head.tensors(), *tensors)
    ctx.head_settings = head[len(head.tensors()) :]
    # Otherwise an output that is not used would get a gradient of zeros.
    ctx.set_materialize_grads(False)


def load(ctx: Any) -> tuple[Head, list[bool], list[Any]]:
    """The head, which of its gradients are wanted, and the other tensors given to `save`."""
    input, weight, bias, *tensors = ctx.saved_tensors
    return Head(input, weight, bias, *ctx.head_settings), list(ctx.needs_input_grad[:3]), tensors


def spread(found: Sequence[Tensor], wanted: Sequence[bool]) -> Gradients:
    """An operator cannot return None, so it gives only the wanted gradients."""
    remaining = iter(found)
    return [next(remaining) if is_wanted else None for is_wanted in wanted]


def for_every_input(ctx: Any, gradients: Gradients) -> tuple[Tensor | None, ...]:
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))
