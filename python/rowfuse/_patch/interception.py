"""Whether anyone expects to see a call that we would rather not make. This runs at each call."""

import inspect
from typing import Any, Final
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import nn
from torch._C._autograd import _top_saved_tensors_default_hooks
from torch.nn.modules import module as torch_module
from torch.overrides import _get_current_function_mode_stack

from .._integrations.transformers import is_idle_hook

REPLACED: Final = "a function of PyTorch's is replaced, or a mode watches it"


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
    if torch.compiler.is_dynamo_compiling():
        return F.linear is torch._C._nn.linear
    if (functions := _functions()) not in _PYTORCHS:
        if not all(map(is_pytorchs, functions)):
            return False
        _PYTORCHS.append(functions)
    return not has_foreign_mode()


def has_foreign_mode() -> bool:
    return bool(torch._C._len_torch_function_stack()) and not all(
        type(mode).__module__.startswith("torch.") for mode in _get_current_function_mode_stack()
    )


def obstacle(module: Any) -> str:
    """Why calling it would do more than run its class's forward. It is empty if it would not."""
    own = module.__dict__
    if (
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    ):
        return "there is a global hook"
    if (
        own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or (own["_forward_hooks"] and not all(map(is_idle_hook, own["_forward_hooks"].values())))
    ):
        return f"a {type(module).__name__} has a hook"
    if (
        "forward" in own
        or type(module).__call__ is not nn.Module._wrapped_call_impl
        or module._compiled_call_impl is not None
    ):
        return f"a {type(module).__name__} is called in a way of its own"
    return ""


def runs_only_a_linear(module: nn.Module) -> bool:
    """Whether it is a linear layer of any kind, with no code of the user's hooked to it."""
    if not hasattr(module, "in_features") or torch_module._has_any_global_hook():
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


# The obstacles that each block met in the first forward of each checkpoint.
_MET: Final[WeakKeyDictionary[Any, dict[object, dict[int, str]]]] = WeakKeyDictionary()


def checkpointed_obstacles(site: object) -> tuple[dict[int, str] | None, bool]:
    """Under non-reentrant checkpointing: a block's record, and whether this is the second forward.

    Both must save the same tensors, so the second fuses what the first did, even if a hook has come
    or gone in between.
    """
    if (hooks := _top_saved_tensors_default_hooks(True)) is None:
        return None, False
    pack = getattr(hooks[0], "__wrapped__", hooks[0])
    if getattr(pack, "__module__", "") != "torch.utils.checkpoint":
        return None, False
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    if "frame" in cells:
        return _MET.setdefault(cells["frame"].cell_contents, {}).setdefault(site, {}), False
    frame = cells["target_frame_ref"].cell_contents() if "target_frame_ref" in cells else None
    record = None if frame is None else _MET.get(frame, {}).get(site)
    return record, record is not None
