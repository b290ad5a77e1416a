"""`patch`, `unpatch` and `report`."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, Final

from torch import nn

from .._core import sites
from .._core.sites import Site, site_of
from .._core.tensors import check_sm_margin
from .._integrations import diffusers, experts, trainer
from .._modules import LaunchOptions
from .._report import BLOCKS, Entry, Report
from . import finding, fp8 as fp8_part
from .norms.registry import register_norm

__all__ = ["patch", "register_norm", "report", "unpatch"]

PARTS: Final = "norms", "loss", "head", "experts", "fp8", *BLOCKS
_USUAL: Final = tuple(each for each in PARTS if each not in ("head", "fp8"))


def patch(
    model: Any,
    *,
    parts: str | Iterable[str] | None = None,
    fused_head: bool = False,
    fp8: bool = False,
    batch_invariant: bool | None = None,
    sm_margin: int | None = None,
) -> Report:
    """Makes a module, a trainer's models or a pipeline's use rowfuse's kernels, in place.

    Each module keeps its identity, parameters and hooks, so the state dict, an optimiser, DDP and
    FSDP2 see no change. A part that is not shown to compute one of our formulas is left alone.

    Args:
        parts: Some of "norms", "loss", "mlp", "rope", "residual", "modulation", "linears",
            "masks", "experts", "head" and "fp8". The default is all but the last two.
        fused_head: Adds "head". Given labels, a language model then returns its loss and no logits,
            except in evaluation mode with gradients off.
        fp8: Adds "fp8". On Hopper, linears and experts that are large enough to gain then take the
            factors of all their products in FP8. The head and routers stay as they are.
        batch_invariant: As in `rms_norm`, for each of those parts that is or becomes rowfuse's.
        sm_margin: Likewise. None leaves an option as it is.

    Returns:
        What this call swapped, and what it left alone.
    """
    chosen, modules = set[str](), list(_modules(model))
    for name, part, is_wanted in ("fused_head", "head", fused_head), ("fp8", "fp8", fp8):
        if not isinstance(is_wanted, bool):
            raise TypeError(f"`{name}` must be a bool, not {type(is_wanted).__name__}")
        chosen |= {part} if is_wanted else set()
    chosen |= _chosen(_USUAL if parts is None else parts)
    options: dict[str, object] = {}
    if batch_invariant is not None:
        options["batch_invariant"] = bool(batch_invariant)
    if sm_margin is not None:
        check_sm_margin(sm_margin)
        options["sm_margin"] = sm_margin

    entries = []
    if "fp8" in chosen and trainer.is_trainer(model) and (reason := trainer.why_not(model, "fp8")):
        chosen.remove("fp8")
        entries.append(Entry("model", "fp8", type(model.model).__name__, reason, False))
    entries += _found(modules, chosen, swaps=True)
    for _, module in modules:
        site = site_of(module)
        if isinstance(module, LaunchOptions):
            if ("loss" if isinstance(module, nn.CrossEntropyLoss) else "norms") in chosen:
                vars(module).update(options)
        elif site and not chosen.isdisjoint(site.parts):
            vars(site).update(options)
    if trainer.is_trainer(model) and ("head" in chosen or not modules):
        entries = _with_the_trainer(entries, model, trainer.fuse_loss(model))
    return Report(entries)


def unpatch(model: Any, *, parts: str | Iterable[str] | None = None) -> Report:
    """Undoes `patch`, in place, and returns what it restored. Modules built as rowfuse's stay."""
    modules, chosen = list(_modules(model)), _chosen(PARTS if parts is None else parts)
    entries = []
    for name, module in modules:
        if (site := site_of(module)) is None:
            continue
        # FP8 in experts needs our experts.
        undone = site.parts if "experts" in chosen and "experts" in site.parts else chosen
        for part in [each for each in site.parts if each in undone]:
            entries.append(_named(name, finding.entry(module, part, site.parts[part])))
            del site.parts[part]
            if part == "experts":
                experts.restore(module)
        if "head" in chosen:
            site.head, site.holds_head = "", False
        site.wants_fp8 &= "fp8" not in chosen
        if not site.parts and not site.holds_head:
            sites.restore(module)
    if "head" in chosen and trainer.is_trainer(model) and trainer.restore(model):
        entries = _with_the_trainer(entries, model, "")
    return Report(entries)


def report(model: Any) -> Report:
    """Every part of a patched model, with what has run fused so far, and why the rest has not."""
    modules = list(_modules(model))
    entries = [
        _named(name, _with_its_runs(finding.entry(module, part, detail), site))
        for name, module in modules
        if (site := site_of(module))
        for part, detail in site.parts.items()
    ]
    patched = [site for _, each in modules if (site := site_of(each))]
    wanted = {
        *_USUAL,
        *("head" for it in patched if it.wants_head),
        *("fp8" for it in patched if it.wants_fp8),
    }
    found = _found(modules, wanted, swaps=False)
    entries += [each for each in found if not each.is_swapped]
    if trainer.is_trainer(model) and (tally := Counter(trainer.tally(model))):
        fused = tally.pop("", 0)
        entries = _with_the_trainer(entries, model, "", fused, tuple(tally.items()))
    return Report(entries)


def _with_its_runs(entry: Entry, site: Site) -> Entry:
    counts = {why: n for (part, why), n in site.tally.items() if part == entry.part}
    fused = counts.pop("", 0)
    if entry.part in BLOCKS and entry.part != "masks" and not counts and site.calls > fused:
        met = [why for part, why in site.tally if not part]
        counts["; ".join(met) or "its code took another way"] = site.calls - fused
    return entry._replace(fused=fused, unfused=tuple(counts.items()))


def _with_the_trainer(entries: list[Entry], own: object, refusal: str, *runs: Any) -> list[Entry]:
    """Its loss serves a head that the model's own forward cannot."""
    others = [each for each in entries if refusal or each.is_swapped or each.part != "head"]
    detail = refusal or "its loss on the fused head"
    return [*others, Entry("compute_loss", "head", type(own).__name__, detail, not refusal, *runs)]


def _found(modules: list[tuple[str, nn.Module]], parts: set[str], swaps: bool) -> Iterator[Entry]:
    seen = set()
    # Blocks come last, since what they can fuse depends on which of their norms are ours.
    for group in (parts.difference(BLOCKS), parts.intersection(BLOCKS)):
        for name, module in modules:
            for each in finding.find(module, group, swaps):
                entry = _named(name, each)
                # A model and its inner model may share a head. The user calls the outer one.
                if (entry.name, entry.part) not in seen:
                    seen.add((entry.name, entry.part))
                    yield entry
            if swaps and "head" in group and (site := site_of(module)):
                site.wants_head = True
    if "fp8" in parts:
        yield from fp8_part.find(modules, swaps)
        for _, module in modules if swaps else ():
            if site := site_of(module):
                site.wants_fp8 = True


def _named(module_name: str, entry: Entry) -> Entry:
    return entry._replace(name=".".join(filter(None, (module_name, entry.name))))


def _modules(model: Any) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(model, nn.Module):
        roots = {"": model}
    elif trainer.is_trainer(model):
        roots = trainer.models_of(model)
    elif diffusers.is_pipeline(model):
        roots = diffusers.models_of(model)
    else:
        kind = type(model).__name__
        raise TypeError(f"`model` must be a torch.nn.Module, a trainer or a pipeline, not {kind}")
    seen: set[nn.Module] = set()
    for name, root in roots.items():
        yield from root.named_modules(seen, name)


def _chosen(parts: str | Iterable[str]) -> set[str]:
    if not isinstance(parts, Iterable):
        raise TypeError(f"`parts` must be names, not {type(parts).__name__}")
    names = [parts] if isinstance(parts, str) else list(parts)
    for name in names:
        if name not in PARTS:
            raise ValueError(f"`parts` has {name!r}, but the parts are {list(PARTS)}")
    return set(names)
