"""Finds the parts of one module, and swaps them."""

import inspect
from collections.abc import Collection, Iterator
from typing import Any

from torch import nn

from .._core import sites
from .._core.interception import Obstacles
from .._core.sites import Site, Unproven, own_class, site_of
from .._integrations import experts, next_token_loss, transformers
from .._integrations.next_token_loss import ATTRIBUTE
from .._native import is_our_norm
from .._report import BLOCKS, Entry
from . import head, loss, norms, variants
from .survey import Survey


def entry(module: nn.Module, part: str, detail: str, is_swapped: bool = True) -> Entry:
    """Its name is still relative to the module."""
    name, original = "", own_class(module).__name__
    if part == "head":
        name = _head_path(module)
        original = own_class(module.get_submodule(name)).__name__
    elif part == "loss" and not isinstance(module, nn.CrossEntropyLoss):
        name = ATTRIBUTE
        if ATTRIBUTE in loss.names_in_forward(module):
            function = module.loss_function
            original = getattr(function, "__name__", type(function).__name__)
    return Entry(name, part, original, detail, is_swapped)


def find(module: nn.Module, parts: Collection[str], swaps: bool) -> Iterator[Entry]:
    """Those of `parts` that it has, and that are not yet swapped."""
    site = site_of(module)
    wanted = [each for each in parts if site is None or each not in site.parts]
    for part in _FINDERS:
        if part in wanted and not (part == "norms" and site):
            try:
                if detail := _FINDERS[part](module, swaps):
                    yield entry(module, part, detail)
            except Unproven as reason:
                yield entry(module, part, str(reason), False)
    if blocks := [each for each in BLOCKS if each in wanted]:
        yield from _blocks(module, blocks, swaps)


def _norm(module: nn.Module, swaps: bool) -> str | None:
    if (detail := norms.find(module)) and swaps:
        norms.swap(module).parts["norms"] = detail
    return detail


def _loss(module: nn.Module, swaps: bool) -> str | None:
    if (detail := loss.find(module)) and swaps:
        is_a_module = isinstance(module, nn.CrossEntropyLoss)
        (loss.swap_module(module) if is_a_module else _swap(module)).parts["loss"] = detail
    return detail


def _swap(module: nn.Module, survey: Survey | None = None) -> Site:
    site = sites.swap(module, variants.members)
    site.follows |= survey.follows if survey else set()
    return site


def _survey(module: nn.Module, of_head: nn.Module | None = None) -> Survey:
    if isinstance(reason := variants.of(own_class(module).forward), str):
        raise Unproven(reason)
    survey = Survey(module, of_head)
    sites.check_forward_is_the_classes(module)
    return survey


def _blocks(module: nn.Module, wanted: list[str], swaps: bool) -> Iterator[Entry]:
    kind, site = own_class(module), site_of(module)
    workers = [it for it in module.children() if hasattr(it, "in_features") or is_our_norm(it)]
    # PyTorch's own layers have fast paths, and traced ones are pickled in a way of their own.
    is_ordinary = kind.__reduce__ is object.__reduce__ and kind.forward is not nn.Module.forward
    is_pytorchs = str(getattr(kind.forward, "__module__", "")).startswith(("torch.", "peft."))
    is_taken = site and site.parts.keys() & {"norms", "experts"}
    if not workers or not is_ordinary or is_pytorchs or is_taken:
        return
    try:
        survey = _survey(module)
    except Unproven as reason:
        if workers[1:]:
            yield entry(module, wanted[0], str(reason), False)
        return
    if survey.found.keys() - {"linears", "masks"}:
        # Every block gives its linears a node.
        survey.found.pop("linears", None)
    for part in wanted:
        if part in survey.found:
            if swaps:
                _swap(module, survey).parts[part] = survey.found[part]
            yield entry(module, part, survey.found[part])
        elif part in survey.refused:
            yield entry(module, part, survey.refused[part], False)


def _is_a_model(module: nn.Module) -> bool:
    has_head = hasattr(kind := type(module), "get_output_embeddings")
    return has_head and "labels" in inspect.signature(kind.forward).parameters


def _head_path(model: Any) -> str:
    if (site := site_of(model)) and site.head:
        return site.head
    own = model.get_output_embeddings()
    return next((name for name, each in model.named_modules() if each is own), "")


def _head(model: Any, swaps: bool) -> str | None:
    if not _is_a_model(model) or not (path := _head_path(model)):
        return None
    if ATTRIBUTE not in loss.names_in_forward(model) or not hasattr(model, ATTRIBUTE):
        if any(_is_a_model(each) for each in model.children()):
            # The inner model may be given the labels, and gets its own turn.
            return None
        raise Unproven("the model's forward does not call `loss_function`")
    own, obstacles = model.get_submodule(path), Obstacles(None, transformers.is_idle_hook)
    if reason := head.obstacle(own, obstacles) or next_token_loss.obstacle(model):
        raise Unproven(reason)
    survey = _survey(model, own)
    if "head" in survey.refused or "head" not in survey.found:
        raise Unproven(survey.refused.get("head", survey.doubt))
    if swaps:
        for holder in survey.holders:
            _swap(holder).holds_head = True
        site = _swap(model, survey)
        site.head, site.parts["head"] = path, survey.found["head"]
    return survey.found["head"]


_FINDERS = {"norms": _norm, "loss": _loss, "head": _head, "experts": experts.find}
