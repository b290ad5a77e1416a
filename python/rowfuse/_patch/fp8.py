"""Chooses the linears and the experts that may run in FP8. Each call still has to gain from it."""

from collections.abc import Iterator
from typing import Any, Final

from torch import nn

from .._core import sites
from .._core.cards import PACKET, has_products
from .._core.sites import Unproven, site_of
from .._fp8_linear import Fp8Linear
from .._modules import LinearCrossEntropyLoss
from .._ops import scaled
from .._report import Entry

# A narrower linear leaves most of a tile idle.
LEAST_WIDTH = scaled.BLOCK
_DETAIL: Final = "products in FP8"
_HEAD: Final = "a head stays in 16 bits"


def find(modules: list[tuple[str, nn.Module]], swaps: bool) -> Iterator[Entry]:
    kept = dict(_kept([each for _, each in modules]))
    for name, module in modules:
        site, own = site_of(module), sites.own_class(module).__name__
        has_experts = site is not None and "experts" in site.parts
        is_open = "fp8" not in site.parts if site and has_experts else site is None
        # An adapter is no linear of the model's, and has an empty reason.
        if (
            not (has_experts or isinstance(module, nn.Linear))
            or not is_open
            or kept.get(module) == ""
        ):
            continue
        try:
            if not has_experts:
                _check(module, kept.get(module))
        except Unproven as reason:
            yield Entry(name, "fp8", own, str(reason), False)
            continue
        if swaps:
            (site or sites.become(module, Fp8Linear, {})).parts["fp8"] = _DETAIL
        yield Entry(name, "fp8", own, _DETAIL)


def _check(linear: Any, reason: str | None) -> None:
    if reason:
        raise Unproven(reason)
    if type(linear) is not nn.Linear:
        raise Unproven("its class is derived from `nn.Linear`")
    sites.check_forward_is_the_classes(linear)
    sizes = linear.in_features, linear.out_features
    if min(sizes) < LEAST_WIDTH or any(each % PACKET for each in sizes):
        raise Unproven("it is too small or ragged to gain from FP8")
    if linear.weight.is_cuda and not has_products(linear.weight):
        raise Unproven(scaled.NO_FP8)


def _kept(modules: list[Any]) -> Iterator[tuple[nn.Module, str]]:
    """The linears whose results need their precision, each with a reason."""
    tables = [each for each in modules if isinstance(each, nn.Embedding)]
    names_its_head = any(hasattr(type(each), "get_output_embeddings") for each in modules)
    vocabulary = 0 if names_its_head else max((it.num_embeddings for it in tables), default=0)
    for module in modules:
        # A router has an output for each of the experts beside it.
        if counts := {count for each in module.children() for count in _counts(each)}:
            routers = (it for it in module.modules() if getattr(it, "out_features", 0) in counts)
            yield from ((each, "a router stays in 16 bits") for each in routers)
        if isinstance(module, LinearCrossEntropyLoss):
            yield module.linear, _HEAD
        elif hasattr(type(module), "get_output_embeddings"):
            head = module.get_output_embeddings()
            yield from (
                (each, _HEAD) for each in (head.modules() if isinstance(head, nn.Module) else ())
            )
        elif isinstance(module, nn.Linear) and module.out_features == vocabulary:
            yield module, _HEAD
    for module in modules:
        for name in getattr(type(module), "adapter_layer_names", ()):
            if isinstance(adapters := getattr(module, name, None), nn.Module):
                yield from ((each, "") for each in adapters.modules())


def _counts(module: nn.Module) -> list[int]:
    """The number of experts that it may hold."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return [len(module)] * (len(module) >= LEAST_WIDTH)
    if hasattr(module, "kernel_size"):
        return []
    return [len(each) for each in module.parameters(recurse=False) if each.dim() == 3]
