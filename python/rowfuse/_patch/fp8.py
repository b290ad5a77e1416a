"""Chooses the linears and the experts that may run in FP8. Each call still has to gain from it."""

import re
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
LEAST_WIDTH = 128
_DETAIL: Final = "products in FP8"
# A head or a router does nothing that another linear does not, so its name counts too.
_HEAD_NAMES: Final = re.compile(r"(^|[._])(head|classifier|score)$")


def find(modules: list[tuple[str, nn.Module]], swaps: bool) -> Iterator[Entry]:
    kept = dict(_kept(modules))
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


def _kept(modules: list[tuple[str, Any]]) -> Iterator[tuple[nn.Module, str]]:
    """The linears whose results need their precision, each with a reason. The last one holds."""
    for found, reason in (
        (_heads(modules), "a head stays in 16 bits"),
        (_routers(modules), "a router stays in 16 bits"),
        (_adapters(modules), ""),
    ):
        for module in found:
            if isinstance(module, nn.Module):
                yield from ((each, reason) for each in module.modules())


def _heads(modules: list[tuple[str, Any]]) -> Iterator[object]:
    tables = [each for _, each in modules if isinstance(each, nn.Embedding)]
    sizes, tied = {each.num_embeddings for each in tables}, {id(each.weight) for each in tables}
    lists = [each for _, each in modules if isinstance(each, nn.ModuleList)]
    in_layers = {each for layers in lists for each in layers.modules()}
    for name, module in modules:
        if isinstance(module, LinearCrossEntropyLoss):
            yield module
        elif hasattr(type(module), "get_output_embeddings"):
            yield module.get_output_embeddings()
        elif hasattr(module, "in_features"):
            has_classes = getattr(module, "out_features", 0) in sizes and module not in in_layers
            if (
                has_classes
                or id(module._parameters.get("weight")) in tied
                or _HEAD_NAMES.search(name)
            ):
                yield module


def _routers(modules: list[tuple[str, Any]]) -> Iterator[object]:
    for name, module in modules:
        if "router" in f"{name.rpartition('.')[2]} {type(module).__name__}".lower():
            yield module
        # Or it is one linear, with an output for each of the experts beside it.
        if counts := {count for each in module.children() for count in _counts(each)}:
            for child in module.children():
                own = [it for it in child.modules() if isinstance(it, nn.Linear)]
                outputs = getattr(child if len(own) != 1 else own[0], "out_features", 0)
                if outputs in counts:
                    yield child


def _counts(module: nn.Module) -> list[int]:
    """The number of experts that it may hold."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return [len(module)] * (len(module) >= LEAST_WIDTH)
    if hasattr(module, "kernel_size"):
        return []
    return [len(each) for each in module.parameters(recurse=False) if each.dim() == 3]


def _adapters(modules: list[tuple[str, Any]]) -> Iterator[object]:
    for _, module in modules:
        for name in getattr(type(module), "adapter_layer_names", ()):
            yield getattr(module, name, None)
