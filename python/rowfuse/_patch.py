"""`patch`: swaps the norms and the loss of a model."""

import inspect
from typing import Any, Final

import torch.nn.functional as F
from torch import Tensor, nn

from ._loss import wide_loss
from ._modules import CrossEntropyLoss, LayerNorm, RMSNorm
from ._routing import route
from ._settings import LossSettings

# Transformers' classes are named one by one: a similar name does not promise the same formula.
_LIKE_LLAMA: Final = {
    f"{family}RMSNorm"
    for family in (
        *("Llama", "MllamaText", "Granite", "Phi3", "SmolLM3"),
        *("Mistral", "Mistral3", "Ministral", "Ministral3", "Mixtral"),
        *("Qwen2", "Qwen2Moe", "Qwen2VL", "Qwen2_5_VL", "Qwen3", "Qwen3Moe", "Qwen3VLText"),
    )
}
_LIKE_GEMMA: Final = {
    f"{family}RMSNorm"
    for family in ("Gemma", "Gemma2", "Gemma3", "Qwen3Next", "Qwen3_5", "Qwen3_5Moe")
}


def patch(model: nn.Module) -> dict[str, str]:
    """Makes `model` use rowfuse's norms and loss, in place.

    Each module keeps its identity, parameters and hooks, so the state dict, an optimiser, DDP and
    FSDP2 see no change. A module whose formula is not known is left alone.

    Returns:
        The qualified name of everything that was swapped, with the name of what it was before.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a torch.nn.Module, not {type(model).__name__}")
    swapped = {}
    for name, module in model.named_modules():
        if replacement := _replacement(module):
            swapped[name] = type(module).__name__
            module.__class__, attributes = replacement
            vars(module).update(attributes)
        elif _uses_causal_lm_loss(module):
            swapped[f"{name}.loss_function".lstrip(".")] = "ForCausalLMLoss"
            module.loss_function = causal_lm_loss
    return swapped


def _replacement(module: Any) -> tuple[type[nn.Module], dict[str, Any]] | None:
    """Our class for `module`, and the attributes that it needs beyond those it has."""
    kind = type(module)
    if "forward" in vars(module):
        # Something has wrapped this instance's forward, and would go on calling the old one.
        return None
    options = {"weight_offset": 0.0, "rounding": "single"}
    if kind is nn.CrossEntropyLoss:
        return CrossEntropyLoss, {"z_loss": 0.0, "softcap": None, "inplace": False}
    if kind is nn.LayerNorm:
        return LayerNorm, options
    if kind is nn.RMSNorm:
        return RMSNorm, options | {"bias": None}
    if not kind.__module__.startswith("transformers.models."):
        return None
    if kind.__name__ in _LIKE_LLAMA:
        options |= {"rounding": "llama", "eps": module.variance_epsilon}
    elif kind.__name__ in _LIKE_GEMMA:
        options |= {"weight_offset": 1.0}
    else:
        return None
    shape = tuple(module.weight.shape)
    return RMSNorm, options | {"bias": None, "normalized_shape": shape, "elementwise_affine": True}


def _uses_causal_lm_loss(module: Any) -> bool:
    # Every model of Transformers has a `loss_function`, but many never call it.
    forwards = (vars(base).get("forward") for base in type(module).__mro__)
    codes = (getattr(inspect.unwrap(each), "__code__", None) for each in forwards if each)
    if not any(code and "loss_function" in code.co_names for code in codes):
        return False
    function = getattr(module, "loss_function", None)
    origin = getattr(function, "__module__", None), getattr(function, "__name__", None)
    return origin == ("transformers.loss.loss_utils", "ForCausalLMLoss")


def causal_lm_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_model_arguments: Any,
) -> Tensor:
    """Transformers' next-token loss in float32, without a float32 copy of the logits."""
    if shift_labels is None:
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    rows = logits.reshape(-1, vocab_size)
    target = shift_labels.reshape(-1).to(logits.device)
    if route(rows, target) == "torch":
        rows = rows.float()
    settings = LossSettings("mean", ignore_index, label_smoothing=0.0, z_loss=0.0, softcap=None)
    if num_items_in_batch is None:
        return wide_loss(rows, target, None, settings, "early")
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(logits.device)
    total = wide_loss(rows, target, None, settings._replace(reduction="sum"), "late")
    return total / num_items_in_batch
