"""Stops a patched model at a label that is out of range, without waiting for the GPU.

The kernel raises a flag in the host's memory. The host looks at it after each loss and before each
optimiser's step, which costs one read.
"""

import ctypes
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Final

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..._loss import wide_loss
from ..._routing import Route, route
from ..._settings import LossSettings
from ..._sharded.layout import is_dtensor
from ..._tensors import check_is_tensor

# More losses than the host can be ahead of the GPU, whose queue of launches is bounded.
_REMEMBERED_LOSSES: Final = 32
_OUT_OF_BOUNDS: Final = "a label is out of bounds for the number of classes"


def checked_loss(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    settings: LossSettings,
    divisor: Tensor | float | None = None,
) -> Tensor:
    """`wide_loss`, with the two habits of PyTorch's loss that ours lacks: a bad label stops the
    program, and the logits may change before the backward."""
    check_is_tensor("target", target)
    chosen = route(logits, target, weight)
    if is_dtensor(logits) and not target.is_floating_point():
        assert_in_bounds(target, logits.shape[min(1, logits.dim() - 1)], settings.ignore_index)
    if chosen == "torch" or target.is_floating_point():
        return wide_loss(logits, target, weight, settings, "independent", divisor=divisor)
    if chosen == "operator" or (logits.is_cuda and torch.cuda.is_current_stream_capturing()):
        # No Python runs when a graph is replayed. So the device stops itself, as in PyTorch.
        flag = logits.new_zeros((), dtype=torch.int32)
        loss = wide_loss(logits, target, weight, settings, "independent", flag, divisor=divisor)
        torch._assert_async(flag == 0, _OUT_OF_BOUNDS)
        return loss
    alarm = _alarm(logits.is_cuda)
    loss = wide_loss(
        logits, target, weight, settings, "independent", host_flag=alarm.address, divisor=divisor
    )
    alarm.recent.append((target, logits.shape[min(1, logits.dim() - 1)], settings.ignore_index))
    alarm.check()
    return loss


def stopping_at_bad_labels(
    loss_of: Callable[[int | None], Tensor],
    target: Tensor,
    classes: int,
    ignore_index: int,
    chosen: Route,
) -> Tensor:
    """The same stop for another loss, which takes the address of a flag in the host's memory."""
    if chosen == "torch":
        return loss_of(None)
    if chosen == "operator" or (target.is_cuda and torch.cuda.is_current_stream_capturing()):
        assert_in_bounds(target, classes, ignore_index)
        return loss_of(None)
    alarm = _alarm(target.is_cuda)
    loss = loss_of(alarm.address)
    alarm.recent.append((target, classes, ignore_index))
    alarm.check()
    return loss


def assert_in_bounds(target: Any, classes: int, ignore_index: int) -> None:
    """The device stops itself, as in PyTorch. Each rank looks at its own labels."""
    labels = target.to_local() if is_dtensor(target) else target
    torch._assert_async(~_is_bad(labels, classes, ignore_index).any(), _OUT_OF_BOUNDS)


def _is_bad(target: Tensor, classes: int, ignore_index: int) -> Tensor:
    return ((target < 0) | (target >= classes)) & (target != ignore_index)


class Alarm:
    """It lives as long as the process, since a queued kernel may write to it at any time."""

    def __init__(self, on_gpu: bool) -> None:
        self._memory = torch.zeros((), dtype=torch.int32, device="cpu", pin_memory=on_gpu)
        self.address = self._memory.data_ptr()
        self._flag = ctypes.c_int32.from_address(self.address)
        # The labels, the number of classes and the ignored index of the latest losses.
        self.recent: deque[tuple[Tensor, int, int]] = deque(maxlen=_REMEMBERED_LOSSES)

    def check(self) -> None:
        if not self._flag.value:
            return
        recent = list(self.recent)
        # Kernels that are still queued would raise the flag again, for an error already reported.
        for device in {target.device for target, _, _ in recent if target.is_cuda}:
            torch.cuda.synchronize(device)
        self._flag.value = 0
        self.recent.clear()
        for target, classes, ignore_index in recent:
            bad = target[_is_bad(target, classes, ignore_index)]
            if bad.numel():
                raise IndexError(
                    f"label {bad[0].item()} is out of bounds: there are {classes} classes, and "
                    f"the ignored label is {ignore_index}. Its loss and gradients are NaN"
                )
        raise IndexError("a label of a recent loss was out of bounds. Its gradients are NaN")


_ALARMS: Final[dict[bool, Alarm]] = {}
_CREATING: Final = threading.Lock()


def _alarm(on_gpu: bool) -> Alarm:
    if on_gpu not in _ALARMS:
        with _CREATING:
            if not _ALARMS:
                register_optimizer_step_pre_hook(_check_before_step)
            if on_gpu not in _ALARMS:
                _ALARMS[on_gpu] = Alarm(on_gpu)
    return _ALARMS[on_gpu]


def _check_before_step(*_step: object) -> None:
    """A loop that has read its loss is stopped here, before the NaNs reach the parameters."""
    if not torch.compiler.is_compiling():
        for alarm in _ALARMS.values():
            alarm.check()
