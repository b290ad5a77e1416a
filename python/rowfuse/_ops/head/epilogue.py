"""The head on our own products, whose epilogue has the softmax. Ignored tokens cost no product."""

from collections.abc import Sequence
from typing import Any, Final

import torch
from torch import Tensor

from ..._core.cards import PACKET, has_products, in_packets
from ..._core.class_shards import ClassShard
from ..._core.launch import kernel, launch_options
from ..._core.tensors import per_row
from ..cross_entropy.settings import LossSettings
from ..log_probs import LogProbSettings
from ..targets import stopping_at_bad
from .products import Gradients, Head, HeadSettings

# A smaller weight's gradient has too few tiles to fill a GPU, and cuBLAS cuts it up better.
LEAST_WEIGHTS = 1 << 22
# Of the log-probabilities and the divergences.
LARGEST_CAP: Final = 64


def head_fields(head: HeadSettings) -> dict[str, Any]:
    return {"head": {"logit_scale": head.logit_scale, "chunk_rows": head.chunk_rows}}


def _loss_fields(key: tuple[HeadSettings, LossSettings]) -> dict[str, Any]:
    definition = dict(zip(LossSettings._fields[:5], key[1][:5], strict=True))
    return {"loss_options": definition, **head_fields(key[0]), **launch_options(key[1])}


def _log_prob_fields(key: tuple[HeadSettings, LogProbSettings]) -> dict[str, Any]:
    definition = dict(zip(LogProbSettings._fields[:3], key[1][:3], strict=True))
    return {"definition": definition, **head_fields(key[0])}


_LOSS: Final = kernel(
    "LinearCrossEntropy",
    "input weight bias targets class_weights divisor upstream -> "
    "loss dinput dweight dbias bad_target",
    _loss_fields,
)
_LOG_PROBS: Final = kernel(
    "LinearLogProbs",
    "input weight bias targets -> log_prob entropy is_top1 peak log_sum bad_target",
    _log_prob_fields,
)
_LOG_PROBS_BACKWARD: Final = kernel(
    "LinearLogProbsBackward",
    "input weight bias targets log_prob entropy peak log_sum dlog_prob dentropy -> "
    "dinput dweight dbias",
    _log_prob_fields,
)


def takes(head: Head, shard: ClassShard) -> bool:
    """The terms of the softmax need bf16's range."""
    classes, width = head.weight.shape
    if head.settings.dtype is not torch.bfloat16 or head.low_input is not None or shard.groups:
        return False
    return width % PACKET == 0 and classes * width >= LEAST_WEIGHTS and has_products(head.input)


def new_gradients(head: Head, wanted: Sequence[bool]) -> Gradients:
    """Each is in bf16 if its tensor is, and else in f32, as that of the bias always is."""
    dtypes = [
        it.dtype if it.dtype is torch.bfloat16 else torch.float32 for it in head.tensors()[:2]
    ]
    made = zip(head.tensors(), wanted, (*dtypes, torch.float32), strict=False)
    return [
        it.new_empty(it.shape, dtype=dtype) if is_wanted else None for it, is_wanted, dtype in made
    ] + [None, None]


def loss(
    head: Head,
    settings: LossSettings,
    constants: Sequence[Any],
    gradients: Gradients,
    upstream: Tensor | None = None,
) -> Tensor:
    """Also fills `gradients`. `constants` are the targets, the class weights and the divisor."""
    result = per_row(head.input, 1 if settings.reduction == "none" else 2)
    operands = *operands_of(head), *constants, upstream, result, *gradients[:3]

    def launch(flag: Tensor | int | None) -> None:
        _LOSS((head.settings, settings), *operands, flag)

    if upstream is None:
        stopping_at_bad(launch, constants[0], len(head.weight), settings.ignore_index)
    else:
        launch(None)
    return result


def log_probs(
    head: Head, settings: LogProbSettings, target: Tensor, results: Sequence[Tensor]
) -> None:
    def launch(flag: Tensor | int | None) -> None:
        _LOG_PROBS((head.settings, settings), *operands_of(head), target, *results, flag)

    stopping_at_bad(launch, target, len(head.weight), settings.ignore_index)


def log_probs_backward(
    head: Head, settings: LogProbSettings, per_token: Sequence[Any], gradients: Gradients
) -> None:
    """`per_token` are the targets, the four values that were saved, and the upstream gradients."""
    _LOG_PROBS_BACKWARD((head.settings, settings), *operands_of(head), *per_token, *gradients[:3])


def operands_of(head: Head) -> list[Tensor | None]:
    return [None if it is None else in_packets(it.to(torch.bfloat16)) for it in head.tensors()[:3]]
