"""`patch` and `unpatch`. Each kind of part is a sub-package that offers one `Part`."""

from collections.abc import Callable, Iterable
from typing import Final

from torch import nn

from .._core.tensors import check_sm_margin
from . import blocks, head, losses, norms
from .losses.causal import causal_lm_loss
from .norms.registry import register_norm
from .part import Options, Outcome, Part
from .report import Report, Restored

# Pickles of patched models name `causal_lm_loss` by this module.
__all__ = ["causal_lm_loss", "patch", "register_norm", "unpatch"]

PARTS: Final[dict[str, Part]] = {
    "norms": norms.PART,
    "loss": losses.PART,
    "head": head.PART,
    **blocks.PARTS,
}


def patch(
    model: nn.Module,
    *,
    parts: str | Iterable[str] | None = None,
    fused_head: bool = False,
    batch_invariant: bool | None = None,
    sm_margin: int | None = None,
) -> Report:
    """Makes `model` use rowfuse's kernels, in place.

    Each module keeps its identity, parameters and hooks, so the state dict, an optimiser, DDP and
    FSDP2 see no change. A part that is not shown to compute one of our formulas is left alone.

    Args:
        parts: Some of "norms", "loss", "mlp", "rope", "residual" and "head". The default is all
            but the last.
        fused_head: Adds "head". Given labels, a language model then returns its loss and no logits,
            except in evaluation mode with gradients off.
        batch_invariant: As in `rms_norm`, for each of those parts that is or becomes rowfuse's.
        sm_margin: Likewise. None leaves an option as it is.

    Returns:
        A dict from the qualified name of each swapped norm, loss and head to the name of what it
        was. Its `left_alone` gives the reason for each that was not swapped, and its `blocks` is
        the same for MLPs, attention and layers. It prints as a report of them all.
    """
    if not isinstance(fused_head, bool):
        raise TypeError(f"`fused_head` must be a bool, not {type(fused_head).__name__}")
    chosen = _chosen_parts(model, PARTS.keys() - {"head"} if parts is None else parts)
    if fused_head and head.PART not in chosen:
        chosen.append(head.PART)
    options: Options = {}
    if batch_invariant is not None:
        options["batch_invariant"] = bool(batch_invariant)
    if sm_margin is not None:
        check_sm_margin(sm_margin)
        options["sm_margin"] = sm_margin
    return _visit(model, chosen, lambda part, module: part.swap(module, options))


def unpatch(model: nn.Module, *, parts: str | Iterable[str] | None = None) -> Restored:
    """Undoes `patch`, in place. Modules that were built as rowfuse's stay.

    Returns:
        The qualified name of everything that was restored, with the name of what it is again.
        As with `patch`, the MLPs, attention and layers are in its `blocks`.
    """
    report = _visit(model, _chosen_parts(model, parts), lambda part, module: part.restore(module))
    return Restored(report, report.blocks)


def _visit(
    model: nn.Module, chosen: list[Part], act: Callable[[Part, nn.Module], Outcome | None]
) -> Report:
    report = Report()
    # Blocks come last, since what they can fuse depends on which of their norms are ours.
    for entries, are_blocks in ((report, False), (report.blocks, True)):
        parts = [part for part in chosen if (part in blocks.PARTS.values()) == are_blocks]
        for name, module in model.named_modules():
            outcomes = filter(None, [act(part, module) for part in parts])
            # A block that one form leaves alone may fit another.
            for outcome in sorted(outcomes, key=lambda each: each.is_left_alone):
                entries.add(name, outcome)
    return report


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
