"""`patch` and `unpatch`. Each kind of part is a sub-package that offers one `Part`."""

from collections.abc import Iterable
from typing import Final

from torch import nn

from .._settings import check_sm_margin
from . import head, losses, norms
from .losses.causal import causal_lm_loss
from .norms.registry import register_norm
from .part import Options, Part
from .report import Report

# Pickles of patched models name `causal_lm_loss` by this module.
__all__ = ["causal_lm_loss", "patch", "register_norm", "unpatch"]

PARTS: Final[dict[str, Part]] = {"norms": norms.PART, "loss": losses.PART, "head": head.PART}


def patch(
    model: nn.Module,
    *,
    parts: str | Iterable[str] | None = None,
    fused_head: bool = False,
    batch_invariant: bool | None = None,
    sm_margin: int | None = None,
) -> Report:
    """Makes `model` use rowfuse's norms and loss, in place.

    Each module keeps its identity, parameters and hooks, so the state dict, an optimiser, DDP and
    FSDP2 see no change. A part that is not shown to compute one of our formulas is left alone.

    Args:
        parts: Some of "norms", "loss" and "head". The default is the first two.
        fused_head: Adds "head". Given labels, a language model then returns its loss and no logits,
            except in evaluation mode with gradients off.
        batch_invariant: As in `rms_norm`, for each of those parts that is or becomes rowfuse's.
        sm_margin: Likewise. None leaves an option as it is.

    Returns:
        A dict from the qualified name of everything that was swapped to the name of what it was.
        It prints as a report, and its `left_alone` gives the reason for each part that was not.
    """
    if not isinstance(fused_head, bool):
        raise TypeError(f"`fused_head` must be a bool, not {type(fused_head).__name__}")
    chosen = _chosen_parts(model, ("norms", "loss") if parts is None else parts)
    if fused_head and head.PART not in chosen:
        chosen.append(head.PART)
    options: Options = {}
    if batch_invariant is not None:
        options["batch_invariant"] = bool(batch_invariant)
    if sm_margin is not None:
        check_sm_margin(sm_margin)
        options["sm_margin"] = sm_margin
    report = Report()
    for name, module in model.named_modules():
        for part in chosen:
            if outcome := part.swap(module, options):
                report.add(name, outcome)
    return report


def unpatch(model: nn.Module, *, parts: str | Iterable[str] | None = None) -> dict[str, str]:
    """Undoes `patch`, in place. Modules that were built as rowfuse's stay.

    Returns:
        The qualified name of everything that was restored, with the name of what it is again.
    """
    chosen = _chosen_parts(model, parts)
    restored = {}
    for name, module in model.named_modules():
        for part in chosen:
            if outcome := part.restore(module):
                restored[outcome.path(name)] = outcome.original
    return restored


def _chosen_parts(model: nn.Module, parts: str | Iterable[str] | None) -> list[Part]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a torch.nn.Module, not {type(model).__name__}")
    if parts is not None and not isinstance(parts, Iterable):
        raise TypeError(f"`parts` must be names, not {type(parts).__name__}")
    names = list(PARTS if parts is None else [parts] if isinstance(parts, str) else parts)
    for name in names:
        if name not in PARTS:
            raise ValueError(f"`parts` has {name!r}, but the parts are {list(PARTS)}")
    return [part for name, part in PARTS.items() if name in names]
