"""Each way to run a model. It changes the model in place."""

from collections.abc import Callable
from typing import Any, Final

import torch
import torch.nn.functional as F
from torch import Tensor


def _compile_layers(model: Any) -> None:
    for layer in model.model.layers:
        layer.compile()


def _compile(model: Any) -> None:
    _compile_layers(model)
    model.loss_function = torch.compile(model.loss_function)


def _liger(model: Any, **options: bool) -> None:
    """This is the call that `Trainer` makes. It changes Transformers for the whole process."""
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    _apply_liger_kernel_to_instance(model, **options)


def _liger_with_logits(model: Any) -> None:
    from liger_kernel.transformers.functional import liger_cross_entropy

    def loss(logits: Tensor, labels: Tensor, vocab_size: int, **named: Any) -> Any:
        targets = F.pad(labels[:, 1:], (0, 1), value=-100).flatten()
        total = liger_cross_entropy(logits.view(-1, vocab_size), targets, reduction="sum")
        return total / named["num_items_in_batch"]

    _liger(model, fused_linear_cross_entropy=False)
    model.loss_function = loss


def _torchao(model: Any) -> None:
    """Its default recipe, with a scale for each tensor. It is slow unless it is compiled."""
    from torchao.float8 import convert_to_float8_training

    convert_to_float8_training(model.model.layers)
    _compile(model)


def _rowfuse(model: Any, fused_head: bool = True, fp8: bool = False) -> None:
    import rowfuse

    rowfuse.patch(model, fused_head=fused_head, fp8=fp8)


def _rowfuse_compiled(model: Any) -> None:
    _rowfuse(model)
    _compile_layers(model)


WAYS: Final[dict[str, Callable[[Any], None]]] = {
    "eager": lambda model: None,
    "compile": _compile,
    "liger": _liger,
    "liger-logits": _liger_with_logits,
    "torchao": _torchao,
    "rowfuse": _rowfuse,
    "rowfuse-fp8": lambda model: _rowfuse(model, fp8=True),
    "rowfuse-logits": lambda model: _rowfuse(model, fused_head=False),
    "rowfuse-compile": _rowfuse_compiled,
}
