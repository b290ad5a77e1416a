"""Whether a module's work may be done without calling it. These run at each call."""

from typing import Any

from torch.nn.modules import module as torch_module


def is_plain(module: Any) -> bool:
    """Calling it runs its class's forward, and nothing else."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or type(module).__call__ is not torch_module.Module.__call__
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )
