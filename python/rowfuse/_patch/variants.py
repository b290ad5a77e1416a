"""The forward of a swapped block: its own, rewritten, in copies of its own wrappers."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.compiler import is_compiling, is_dynamo_compiling

from .._core.interception import REPLACED, is_pytorch_intact
from .._core.sites import SITE, Site, Unproven
from .._integrations import next_token_loss, transformers
from . import head, scope
from .rewriting import SCOPE, rewritten
from .source import layers_of, rewrapped

# On the forward of a block's class: its variants, and a test of whether they still hold.
INLINED = "_rowfuse_inlined"


class Variants(NamedTuple):
    # It makes a scope, and computes whatever it returns.
    entry: Callable[..., Any]
    # It takes a scope and lazy arguments, if its wrappers are known to hand them on unread.
    inline: Any
    # The parameters that are not `*args` or `**kwargs`. The first takes no lazy value.
    positions: int
    keywords: set[str]


@cache
def of(function: Any) -> Variants | str:
    """A string is why it cannot be rewritten."""
    try:
        layers = layers_of(function)
        own, code, body = layers[-1], layers[-1].__code__, rewritten(layers[-1])
        entry = rewrapped(layers, _entry(own, body))
    except Unproven as reason:
        return str(reason)
    is_transparent = all(map(transformers.hands_on_unread, layers[:-1]))
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    inline = rewrapped(layers, body) if is_transparent else None
    return Variants(entry, inline, code.co_argcount, {*names[code.co_posonlyargcount or 1 :]})


def _entry(own: Any, body: Any) -> Any:
    def entry(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        site = module.__dict__.get(SITE)
        own_head = head.of(module, site) if site is not None and site.head else None
        if site is None or not _is_worth_a_scope(site, own_head):
            return own(module, *args, **kwargs)
        kwargs[SCOPE] = own_scope = scope.Run(site, own_head).scope(module, site)
        bundle = own_scope.run.open_bundle() if own_scope.parts else None
        try:
            return own_scope.settle(body(module, *args, **kwargs))
        finally:
            # After an exception, as at the end of a checkpoint's second forward, this ends a cycle.
            own_scope.pending.clear()
            if bundle is not None:
                bundle.close()

    return _apart(entry, own.__name__)


def _apart(function: Any, name: str) -> Any:
    """`torch.compile` keeps, and limits, its graphs for each code object."""
    function.__code__ = function.__code__.replace(co_name=f"{name}_{function.__code__.co_name}")
    return function


def _is_worth_a_scope(site: Site, own_head: nn.Module | None) -> bool:
    if own_head is None and (is_compiling() or not site.blocks()):
        return False
    if is_pytorch_intact() and (is_dynamo_compiling() or not torch._C._is_tracing()):
        return True
    site.note_a_call_without(site.parts.keys() - {"loss"}, REPLACED)
    return False


def members(original: Any) -> dict[str, object]:
    """Of the class of a block, or of a model with a loss."""
    proven = original.forward
    entry = getattr(made := of(proven), "entry", proven)

    @wraps(proven)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        site = self.__dict__.get(SITE)
        if site is None or original.forward is not proven:
            return original.forward(self, *args, **kwargs)
        result = entry(self, *args, **kwargs)
        return transformers.without_spent(result) if site.head else result

    if getattr(made, "inline", None):
        # A wrapper around this forward copies the attribute.
        setattr(forward, INLINED, (made, lambda it: it is forward and original.forward is proven))
    loss_function = next_token_loss.attribute(original, SITE)
    return {"forward": _apart(forward, original.__name__), "loss_function": loss_function}
