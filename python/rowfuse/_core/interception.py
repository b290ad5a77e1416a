"""Whether anyone expects to see a call that we would rather not make. This runs at each call."""

import inspect
from collections.abc import Callable
from typing import Any, Final

import torch
import torch.nn.functional as F
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as torch_module
from torch.overrides import _get_current_function_mode_stack

from .._native import (
    Bundle,
    Slots,
    checkpoints_pack,
    directness,
    has_no_obstacle,
    saved_tensor_hooks,
)
from .routing import SIMULATE, is_watched, route

NO_KERNELS: Final = "its tensors are not for the kernels"
REPLACED: Final = "a function of PyTorch's is replaced, or a mode watches it"
_RECORDS: Final = "_rowfuse_records"
_KINDS: Final = "forward", "forward_pre", "backward", "backward_pre"
GLOBAL_HOOKS: Final = [getattr(torch_module, f"_global_{kind}_hooks") for kind in _KINDS]
CALL: Final = nn.Module._wrapped_call_impl


def _functions() -> tuple[Any, ...]:
    """Those whose work we do."""
    return (
        *(F.linear, F.silu, F.gelu, F.dropout, F.layer_norm, F.rms_norm),
        *(nn.Linear.forward, nn.Dropout.forward, nn.LayerNorm.forward, nn.RMSNorm.forward),
    )


def is_pytorchs(function: Any) -> bool:
    """A wrapper may borrow a function's name, but not its globals."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return inspect.isbuiltin(function) or home.startswith("torch.nn.")


_PYTORCHS: Final[list[tuple[Any, ...]]] = []


def is_pytorch_intact() -> bool:
    if is_dynamo_compiling():
        return F.linear is torch._C._nn.linear
    if (functions := _functions()) not in _PYTORCHS:
        if not all(map(is_pytorchs, functions)):
            return False
        _PYTORCHS.append(functions)
    return not has_foreign_mode()


_CROSS_ENTROPY: Final = F.cross_entropy if is_pytorchs(F.cross_entropy) else None


def is_loss_replaced() -> bool:
    if is_dynamo_compiling():
        return F.cross_entropy is not _CROSS_ENTROPY
    return not is_pytorchs(F.cross_entropy) or has_foreign_mode()


def has_foreign_mode() -> bool:
    return bool(torch._C._len_torch_function_stack()) and not all(
        type(mode).__module__.startswith("torch.") for mode in _get_current_function_mode_stack()
    )


def obstacle(module: Any, is_idle: Callable[[object], bool] = lambda hook: False) -> str:
    """Why calling it would do more than run its class's forward. It is empty if it would not."""
    own = module.__dict__
    if any(GLOBAL_HOOKS):
        return "there is a global hook"
    if (
        own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or (own["_forward_hooks"] and not all(map(is_idle, own["_forward_hooks"].values())))
    ):
        return f"a {type(module).__name__} has a hook"
    if (
        "forward" in own
        or type(module).__call__ is not CALL
        or module._compiled_call_impl is not None
    ):
        return f"a {type(module).__name__} is called in a way of its own"
    return ""


def _runs_only_a_linear(module: nn.Module) -> bool:
    """Whether it is a linear layer of any kind, with no code of the user's hooked to it."""
    if not hasattr(module, "in_features") or any(GLOBAL_HOOKS):
        return False
    for each in module.modules():
        own_forward = [vars(each)["forward"]] if "forward" in vars(each) else []
        for hook in (
            *each._forward_pre_hooks.values(),
            *each._forward_hooks.values(),
            *own_forward,
        ):
            home = getattr(getattr(hook, "func", hook), "__globals__", {}).get("__name__", "")
            if not home.startswith(("torch.distributed.", "transformers.")):
                return False
    return True


class Obstacles:
    """What stands in the way during one call of a block.

    Both forwards of a checkpoint must save the same tensors. So the second gets the first one's
    answers, even if a hook has come or gone in between.
    """

    has_nodes = is_checkpointed = is_second = False
    # Whether the user's code has had a chance to put a hook on a tensor.
    has_met_a_hook = False

    def __init__(self, block: object, is_idle: Callable[[object], bool]) -> None:
        self.met: dict[int, str] = {}
        self._is_idle, self._is_eager = is_idle, not is_dynamo_compiling()
        if not self._is_eager:
            return
        if pack := checkpoints_pack():
            self._join_checkpoint(pack, block)
        if is_watched() and not self.is_second:
            self.met[0] = "a mode or a transform watches"
        self.has_nodes = 0 not in self.met

    def _join_checkpoint(self, pack: Any, block: object) -> None:
        """Its frame keeps what each block met in the first forward, and each call's slots."""
        names, cells = pack.__code__.co_freevars, pack.__closure__
        if "frame" in names:
            frame = cells[names.index("frame")].cell_contents
            record = vars(frame).setdefault(_RECORDS, {}).setdefault(block, (self.met, []))
        elif "target_frame_ref" in names:
            frame = cells[names.index("target_frame_ref")].cell_contents()
            if (record := getattr(frame, _RECORDS, {}).get(block)) is None:
                return
            self.is_second = True
        else:
            return
        (self.met, self._calls), self.is_checkpointed = record, True
        self._pack, self._checks_forms = pack, frame.metadata_fn is not None

    def open_bundle(self) -> Bundle | None:
        """Under a checkpoint, hooks that take far less time. The caller must close them."""
        if not self.is_checkpointed or type((outer := saved_tensor_hooks())[0]) is Bundle:
            return None
        if self.is_second:
            # Each second forward has a hook of its own, which keeps its place among the calls.
            turns = vars(self._pack).setdefault(_RECORDS, {})
            slots = next(turns.setdefault(id(self._calls), iter(self._calls)), None)
        else:
            self._calls.append(slots := Slots() if self.has_nodes else None)
        if slots is None:
            return None
        bundle = Bundle(self._pack, outer, slots, self.is_second, self._checks_forms)
        bundle.open()
        return bundle

    def drops_what_is_saved(self) -> bool:
        hooks: Any = self.is_checkpointed and not self.is_second and saved_tensor_hooks()
        return bool(hooks) and type(hooks[0]) is Bundle

    def obstacle(self, module: nn.Module) -> str:
        if self.is_second:
            reason = self.met.get(id(module), "")
        elif self._is_eager and has_no_obstacle(module):
            return ""
        elif (reason := obstacle(module, self._is_idle)) and self.is_checkpointed:
            self.met[id(module)] = reason
        if reason and reason.endswith("hook"):
            self.has_met_a_hook = True
        return reason

    def runs_only_a_linear(self, module: nn.Module) -> bool:
        if not self.is_second and _runs_only_a_linear(module):
            self.met[-id(module)] = "a linear"
        return -id(module) in self.met

    def allows_a_node(self, tensors: tuple[Any, ...]) -> bool:
        """Whether these can go straight to the kernels, and to the products between them."""
        if directness(tensors, SIMULATE):
            return self.has_nodes
        return self.has_nodes and self.is_second and is_watched() and route(*tensors) != "torch"
