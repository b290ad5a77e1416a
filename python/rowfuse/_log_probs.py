"""`log_probs`, and its operators."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _fallback
from ._log_probs_kernels import OUTPUTS, SAVED, Outputs, launcher, new_outputs, save
from ._operators import define, differentiate
from ._routing import backward_route, direct_apply, needs_gradient, route
from ._settings import check_number
from ._sharded import logits as sharded
from ._sharded.layout import share_a_mesh
from ._tensors import accumulator, check_is_tensor, check_shape, dense_like


class LogProbs(NamedTuple):
    """One value for each row. An ignored row has 0, 0 and False."""

    log_prob: Tensor
    entropy: Tensor
    is_top1: Tensor


def log_probs(
    logits: Tensor,
    target: Tensor,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
) -> LogProbs:
    """Each target's log-probability, its row's entropy in nats, and whether it is the top class.

    The classes are the last dimension. Both floats are float32 and carry gradients. The softcap
    comes before the temperature, and a tie for the top goes to the first class. A target that is
    out of range gives NaN.
    """
    definition = check_definition(temperature, softcap, ignore_index)
    check_is_tensor("logits", logits)
    if not logits.is_floating_point():
        raise TypeError(f"`logits` has dtype {logits.dtype}, but must be floating-point")
    if logits.dim() == 0 or logits.shape[-1] == 0:
        raise ValueError("`logits` has no classes")
    check_shape("target", target, logits.shape[:-1])
    if target.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"`target` has dtype {target.dtype}, but must be int64 or int32")
    return _run(logits, target, *definition)


def _run(logits: Tensor, target: Tensor, *definition: Any) -> LogProbs:
    chosen = route(logits, target)
    if chosen == "torch":
        if share_a_mesh(logits, constants=[target]):
            return LogProbs(*sharded.log_probs(logits, target, definition, _run))
        return in_torch(logits, target, *definition)
    if chosen == "operator":
        outputs = _operator(logits, target, *definition)
    else:
        outputs = (_record if needs_gradient(logits) else _forward)(logits, target, *definition)
    return LogProbs(outputs[0], outputs[1], outputs[2].bool())


def check_definition(
    temperature: float, softcap: float | None, ignore_index: int
) -> tuple[float, float | None, int]:
    check_number("ignore_index", ignore_index, whole=True)
    for name, value in (
        ("temperature", temperature),
        ("softcap", 1 if softcap is None else softcap),
    ):
        check_number(name, value)
        if not 0 < value < math.inf:
            raise ValueError(f"`{name}` is {value}, but must be finite and positive")
    return float(temperature), None if softcap is None else float(softcap), int(ignore_index)


def in_torch(
    logits: Tensor, target: Tensor, temperature: float, softcap: float | None, ignore_index: int
) -> LogProbs:
    scores = logits.to(accumulator(logits.dtype))
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    logs = torch.log_softmax(scores / temperature, -1)
    is_ignored = target == ignore_index
    is_class = (target >= 0) & (target < logits.shape[-1]) & ~is_ignored
    log_prob = logs.gather(-1, target.where(is_class, 0).long()[..., None])[..., 0]
    entropy = -(logs.exp() * logs.clamp(min=-1000)).sum(-1)
    spoiler = torch.where(is_class | is_ignored, 1.0, math.nan)
    log_prob, entropy = (
        (each * spoiler).masked_fill(is_ignored, 0) for each in (log_prob, entropy)
    )
    return LogProbs(log_prob, entropy, is_class & (logits.argmax(-1) == target) & ~log_prob.isnan())


def _forward(
    logits: Tensor, target: Tensor, temperature: float, softcap: float | None, ignore_index: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    outputs = new_outputs(logits)
    named = dict(zip(OUTPUTS, outputs, strict=True))
    launch = launcher("LogProbs", temperature, softcap, ignore_index)
    launch(1, logits=logits, targets=target, **named)
    return outputs


def _gradient(
    logits: Tensor,
    target: Tensor,
    saved: list[Tensor],
    dlog_prob: Tensor | None,
    dentropy: Tensor | None,
    temperature: float,
    softcap: float | None,
    ignore_index: int,
) -> Tensor:
    gradient = dense_like(logits)
    named = dict(zip(SAVED, saved, strict=True))
    launch = launcher("LogProbsBackward", temperature, softcap, ignore_index)
    launch(
        1,
        logits=logits,
        targets=target,
        dlog_prob=dlog_prob,
        dentropy=dentropy,
        gradient=gradient,
        **named,
    )
    return gradient


def _backward(ctx: Any, dlog_prob: Tensor | None, dentropy: Tensor | None, *_unused: Any) -> Any:
    logits, target, *saved = ctx.saved_tensors
    given = {place: each for place, each in enumerate((dlog_prob, dentropy)) if each is not None}
    if not given:
        return (None,) * 5

    def used_outputs(logits: Tensor) -> Tensor:
        outputs = in_torch(logits, target, *ctx.definition)
        return torch.stack([outputs[place] for place in given])

    chosen = backward_route(*given.values(), logits, target, *saved)
    if chosen == "torch":
        [gradient] = _fallback.gradients(used_outputs, [logits], torch.stack([*given.values()]))
    else:
        run = _gradient if chosen == "direct" else _gradient_operator
        gradient = run(logits, target, saved, dlog_prob, dentropy, *ctx.definition)
    return gradient, None, None, None, None


class RowfuseLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Outputs:
        outputs = _forward(*inputs)
        save(ctx, inputs, outputs)
        return outputs

    backward = staticmethod(_backward)


_record = direct_apply(RowfuseLogProbs)

_operator = define("log_probs", _forward, new_outputs)
differentiate("log_probs", save, _backward)
_gradient_operator = define("log_probs_backward", _gradient, lambda logits, *_: dense_like(logits))
