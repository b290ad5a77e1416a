"""The few functions of Transformers, and of its Hub kernels, that `patch` knows by name."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, Final

from torch import nn

_LOSSES: Final = "transformers.loss.loss_utils"
_STOCK: Final = {"torch", "transformers", "peft", "bitsandbytes", "kernels", "rowfuse"}
# Each calls what it wraps with the tensors that it got, which it neither reads nor writes.
_HANDING_ON: Final = ("transformers.utils.deprecation", "wrapped_func"), ("kernels", "new_forward")


def _is(function: Any, home: str, name: str) -> bool:
    """A wrapper may borrow a function's name, but not its code or its globals."""
    return (
        inspect.isfunction(function)
        and function.__code__.co_name == name
        and f"{function.__globals__.get('__name__')}.".startswith(f"{home}.")
    )


def hands_on_unread(wrapper: Any) -> bool:
    return any(_is(wrapper, *each) for each in _HANDING_ON)


def is_next_token_loss(function: Any) -> bool:
    return _is(function, _LOSSES, "ForCausalLMLoss")


def is_loss_intact() -> bool:
    """Other libraries replace the function that the next-token loss calls."""
    return _is(sys.modules[_LOSSES].fixed_cross_entropy, _LOSSES, "fixed_cross_entropy")


def is_sdpa(function: Any) -> bool:
    """It takes heads in any layout, and under autocast rounds them to 16 bits."""
    return _is(function, "transformers.integrations.sdpa_attention", "sdpa_attention_forward")


def is_all_stock(block: nn.Module, obstacle: Callable[[nn.Module], str]) -> bool:
    """Whether none of the user's code runs in it."""
    itself, *inside = block.modules()
    homes = {type(each).__module__.partition(".")[0] for each in (itself, *inside)}
    return homes <= _STOCK and not any(map(obstacle, inside))


def reads_config(function: Any) -> bool:
    own = getattr(function, "__func__", None)
    return _is(own, "transformers.configuration_utils", "get_text_config")


def is_checkpointed(model: nn.Module) -> bool:
    return any(vars(each).get("gradient_checkpointing") is True for each in model.children())


def is_idle_hook(hook: Any) -> bool:
    """One call with `output_hidden_states` leaves hooks, which do nothing in the other calls."""
    if not _is(hook, "transformers.utils.output_capturing", "output_capturing_hook"):
        return False
    collector = hook.__globals__.get("_active_collector")
    return collector is not None and not collector.get()


def hub_function(module: nn.Module, caller: nn.Module) -> Any:
    """The function that a module of the Hub's stands for, unless `caller` has a kernel for it."""
    forward = type(module).forward
    if not _is(forward, "kernels", "forward"):
        return None
    for each in vars(caller).get("_kernel_funcs", {}).values():
        if type(each) is type(module) and (each._forward_hooks or not _has_its_own_forward(each)):
            return None
    names, cells = forward.__code__.co_freevars, forward.__closure__ or ()
    return cells[names.index("func")].cell_contents if "func" in names else None


def _has_its_own_forward(module: nn.Module) -> bool:
    return getattr(module.forward, "__func__", None) is type(module).forward


def makes_a_mask(function: Any) -> bool:
    names = "create_causal_mask", "create_sliding_window_causal_mask", "create_chunked_causal_mask"
    own = inspect.unwrap(function) if inspect.isfunction(function) else None
    return any(_is(own, "transformers.masking_utils", name) for name in names)


def spare_the_search(function: Any, keywords: dict[str, Any], consecutive: Any) -> bool:
    """A mask's maker looks for packed sequences in the positions, and so waits for the GPU. There
    are none in positions that count up by one, so this takes those out of its keywords."""
    positions = keywords.get("position_ids")
    if positions is None or positions is not consecutive or positions._version:
        return False
    if is_spared := makes_a_mask(function):
        keywords["position_ids"] = None
    return is_spared


class Spent:
    """Stands for the logits in an output of Transformers', which would drop a None from a tuple."""

    def __repr__(self) -> str:
        return "<logits that `fused_head=True` has left out>"


SPENT: Final = Spent()


def without_spent(output: Any) -> Any:
    if type(output) is tuple:
        return tuple([without_spent(each) for each in output])
    if hasattr(output, "to_tuple") and any(each is SPENT for each in output.values()):
        return type(output)(**{name: without_spent(each) for name, each in output.items()})
    return None if output is SPENT else output
