"""A language model's head as a part: with its loss, it becomes `linear_cross_entropy`."""

import inspect
from typing import Any, Final

from torch import nn

from .. import classes
from ..losses import names_in_forward
from ..norms.observing import in_fresh_thread
from ..part import Options, Outcome, Part, Unproven
from .deferred import Transform
from .forward import modules_on, obstacle
from .probe import prove
from .swapped import RECIPE, fused_class


def _swap(model: Any, options: Options) -> Outcome | None:
    kind: Any = type(model)
    if hasattr(kind, RECIPE) or not _is_a_model(model):
        return None
    head = model.get_output_embeddings()
    name = next((name for name, each in model.named_modules() if each is head), None)
    if not name:
        return None
    calls_loss = "loss_function" in names_in_forward(model) and hasattr(model, "loss_function")
    if not calls_loss and any(map(_is_a_model, modules_on(model, name))):
        # The inner model may be given the labels, and gets its own turn.
        return None
    try:
        if not calls_loss:
            raise Unproven("the model's forward does not call `loss_function`")
        if reason := obstacle(model, name):
            raise Unproven(reason)
        classes.check_forward_is_the_classes(model)
        transform = in_fresh_thread(prove, model, name)
    except Unproven as unproven:
        return Outcome(type(head).__name__, str(unproven), True, name)
    classes.set_class(model, fused_class(kind, name))
    return Outcome(type(head).__name__, _describe(transform), attribute=name)


def _is_a_model(module: nn.Module) -> bool:
    kind = type(module)
    has_head = hasattr(kind, "get_output_embeddings")
    return has_head and "labels" in inspect.signature(kind.forward).parameters


def _describe(transform: Transform) -> str:
    scale = f"{transform.logit_scale():g}"
    words = ["linear_cross_entropy"]
    if scale != "1":
        words.append(f"logit_scale={scale}")
    if transform.outer is not None:
        words.append(f"softcap={transform.outer:g}")
    return ", ".join(words)


def _restore(model: nn.Module) -> Outcome | None:
    if not hasattr(type(model), RECIPE):
        return None
    _, name = getattr(type(model), RECIPE)
    classes.restore(model, RECIPE)
    return Outcome(nn.Linear.__name__, attribute=name)


PART: Final = Part(_swap, _restore)
