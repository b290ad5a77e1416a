"""Stops the program at a target that is out of range, without idling the GPU.

A kernel raises a flag in the host's memory. The host reads it at each later loss. At the end of
a backward, and before an optimiser's step, it first waits for the latest losses, while the GPU
still has the backward to do.
"""

import atexit
import ctypes
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Final, TypeVar

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._core.launch import kernel
from .._core.operator import Operator, Tensors, define
from .._native import STOP

_Result = TypeVar("_Result")
# Targets, the number of classes, the ignored index, and the error's message.
_Call = tuple[Tensor, int, int, str]
_BAD_TARGET: Final = "Target {} is out of bounds: there are {} classes, and the ignored index is {}"

# A shard's loss checks its targets against all the classes, so one column of logits will do.
_CHECK: Final = kernel(
    "CrossEntropy",
    "logits targets -> loss:rows lse:rows others:rows target_logit:rows bad_target",
    lambda it: {
        "loss_options": {"reduction": "none", "ignore_index": it[1]},
        "shard": {"first": 0, "classes": it[0]},
    },
)


def is_bad(target: Tensor, classes: int, ignore_index: int) -> Tensor:
    return ((target < 0) | (target >= classes)) & (target != ignore_index)


def stop_at_bad(target: Tensor, classes: int, ignore_index: int) -> None:
    """For kernels that raise no flag themselves."""

    def launch(flag: Tensor | int | None) -> None:
        column = target.new_empty((target.numel(), 1), dtype=torch.float32)
        _CHECK((classes, ignore_index), column, target, True, True, True, True, flag)

    if not isinstance(target, FakeTensor):
        stopping_at_bad(launch, target, classes, ignore_index)


def stopping_at_bad(
    launch: Callable[[Tensor | int | None], _Result],
    target: Tensor,
    classes: int,
    ignore_index: int,
    message: str = _BAD_TARGET,
) -> _Result:
    """The result of `launch`, which gets the `bad_target` for its kernel."""
    if isinstance(target, FakeTensor):
        return launch(None)
    if not target.is_cuda:
        result = launch(flag := torch.zeros((), dtype=torch.int32, device=target.device))
        if flag.item():
            raise _error([(target, classes, ignore_index, message)])
        return result
    if torch.cuda.is_current_stream_capturing():
        # No Python runs when a graph is replayed. So the device stops itself, as in PyTorch.
        return launch(STOP)
    _ALARM.check()
    result = launch(_ALARM.address())
    _ALARM.note((target, classes, ignore_index, message))
    return result


def settle_after_backward(upstream: Tensors) -> Tensors:
    """For the backward of a loss, which goes on with the gradients that this returns."""
    if not is_dynamo_compiling() and {FakeTensor, FunctionalTensor}.isdisjoint(map(type, upstream)):
        _queue_settling()
        return upstream
    return [None if each is None else _SETTLING(each) for each in upstream]


class TargetOperator(Operator):
    """One whose forward may meet a bad target."""

    def received(self, upstream: Tensors) -> Tensors:
        return settle_after_backward(upstream)


def _queue_settling() -> None:
    if torch._C._current_graph_task_id() == -1:
        return _ALARM.settle()
    queue = torch.autograd.Variable._execution_engine.queue_callback
    # An error would skip the callbacks after it, as those of DDP and FSDP, so this goes last.
    queue(lambda: queue(_ALARM.settle))


def _settling(gradient: Tensor) -> Tensor:
    _queue_settling()
    return gradient.clone()


# A compiled backward keeps only the operators whose results it uses.
_SETTLING: Final = define("settling", "(Tensor gradient) -> Tensor", _settling, torch.clone)


def _error(calls: Iterable[_Call]) -> IndexError:
    for target, classes, ignore_index, message in calls:
        for bad in target[is_bad(target, classes, ignore_index)][:1].tolist():
            return IndexError(message.format(bad, classes, ignore_index))
    return IndexError("A recent target or expert's index is out of bounds, so gradients are NaN")


class Alarm:
    """It lives as long as the process, since a queued kernel may write to it at any time."""

    def __init__(self) -> None:
        self._flag = ctypes.c_int32()
        self._memory: Tensor | None = None
        self._creating = threading.Lock()
        # For each device and stream, an event after its latest loss.
        self._events: dict[tuple[int, int], tuple[Any, Any]] = {}
        # The error looks among these for the target to name.
        self._recent: deque[_Call] = deque(maxlen=4)
        self._process = 0

    def address(self) -> int:
        if self._memory is None:
            with self._creating, torch.inference_mode(False):
                if self._memory is None:
                    memory = torch.zeros((), dtype=torch.int32, device="cpu", pin_memory=True)
                    self._flag = ctypes.c_int32.from_address(memory.data_ptr())
                    self._memory, self._process = memory, os.getpid()
                    register_optimizer_step_pre_hook(_before_step)
        return ctypes.addressof(self._flag)

    def note(self, call: _Call) -> None:
        device = call[0].get_device()
        key = device, torch._C._cuda_getCurrentRawStream(device)
        if key not in self._events:
            self._events[key] = torch.cuda.Event(), torch.cuda.current_stream(device)
        event, stream = self._events[key]
        event.record(stream)
        self._recent.append(call)

    def check(self) -> None:
        if self._flag.value:
            # Kernels that are still queued would raise the flag again, for the same error.
            self._wait()
            self._flag.value = 0
            raise _error(reversed(self._recent.copy()))

    def settle(self) -> None:
        """Waits for the losses so far, and checks them."""
        # A forked child cannot use the GPU.
        if self._process == os.getpid() and not torch.cuda.is_current_stream_capturing():
            self._wait()
            self.check()
            self._recent.clear()

    def _wait(self) -> None:
        for event, _ in list(self._events.values()):
            event.synchronize()


_ALARM: Final = Alarm()


# A compiled optimiser must run this at each step, and not trace it.
@_disable_dynamo
def _before_step(*_step: object) -> None:
    _ALARM.settle()


@atexit.register
def _at_exit() -> None:
    """A last loss may have had no step, as when `GradScaler` has skipped it."""
    try:
        _ALARM.settle()
    except IndexError as error:
        # Python would ignore an exception here, and report success.
        print(f"IndexError: {error}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(1)
