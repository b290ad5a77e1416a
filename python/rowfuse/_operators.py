"""Defines the operators of `torch.ops.rowfuse`, which stand for the kernels in a trace."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet

from ._routing import DEVICE_TYPES

# Not `torch.library.custom_op`, whose checks on each call take longer than a small kernel.
_LIBRARY = torch.library.Library("rowfuse", "FRAGMENT")
_IMPLEMENTATIONS: dict[str, Callable[..., Any]] = {}


def define(
    name: str,
    implementation: Callable[..., Any],
    fake: Callable[..., Any],
    *,
    schema: str | None = None,
    mutates: Sequence[str] = (),
) -> Callable[..., Any]:
    """The new operator. Without a `schema`, it has that of the implementation's annotations."""
    schema = schema or torch.library.infer_schema(implementation, mutates_args=mutates)
    _LIBRARY.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
    _IMPLEMENTATIONS[name] = implementation
    for device in DEVICE_TYPES:
        _LIBRARY.impl(name, implementation, device.upper())
    torch.library.register_fake(f"rowfuse::{name}", fake, lib=_LIBRARY)
    operator: Callable[..., Any] = getattr(torch.ops.rowfuse, name).default
    return operator


def differentiate(name: str, save: Callable[..., None], backward: Callable[..., Any]) -> None:
    """Gives an operator a backward. `save` takes the context, the `inputs` and the `output`."""
    torch.library.register_autograd(f"rowfuse::{name}", backward, setup_context=save, lib=_LIBRARY)
    for device in DEVICE_TYPES:
        _add_shortcut(name, device.upper())


def _add_shortcut(name: str, key: str) -> None:
    """Compiled code records no gradient, and would spend half of a call's time in finding that out
    and dispatching again. So a call that nothing else watches goes straight to the implementation.
    """
    autograd_key, implementation = f"Autograd{key}", _IMPLEMENTATIONS[name]
    general = torch.library.get_kernel(f"rowfuse::{name}", autograd_key)
    unwatched = DispatchKeySet(getattr(DispatchKey, key)).add(getattr(DispatchKey, autograd_key))
    unwatched_bits = unwatched.raw_repr()

    def kernel(keys: DispatchKeySet, *arguments: Any) -> Any:
        if keys.raw_repr() == unwatched_bits and not torch.is_grad_enabled():
            return implementation(*arguments)
        return general.call_boxed(keys, *arguments)

    _LIBRARY.impl(name, kernel, autograd_key, with_keyset=True)
