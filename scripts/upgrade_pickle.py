"""Turns a whole module that rowfuse 0.1.0 patched and `torch.save` wrote into an unpatched one.

As with any pickle, the file runs code when it is loaded, so it must be one that you trust.
"""

import argparse
import pickle
from types import ModuleType
from typing import Any

import torch
from torch import nn

import rowfuse


def unpatched(original: type, *_recipe: object) -> object:
    return object.__new__(original)


def former_loss() -> None:
    """Stands for the loss that `patch` had set."""


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if not module.startswith("rowfuse._patch"):
            return super().find_class(module, name)
        known = {
            "_new_instance": unpatched,
            "causal_lm_loss": former_loss,
            "CrossEntropyLoss": rowfuse.CrossEntropyLoss,
        }
        # Anything else is a part of a recipe, which is dropped.
        return known.get(name) or type(name, (), {"__new__": lambda *_: None})


def restore(module: nn.Module) -> None:
    own = vars(module)
    for slot in ("loss_function", "_loss_function"):
        if getattr(own.get(slot), "func", own.get(slot)) is former_loss:
            from transformers.loss.loss_utils import ForCausalLMLoss

            own[slot] = ForCausalLMLoss
    if "_rowfuse_original" in own:
        module.__class__, _, added = own.pop("_rowfuse_original")
        for name in added:
            own.pop(name, None)


def upgraded(path: str) -> nn.Module:
    reader = ModuleType("pickle")
    vars(reader).update(vars(pickle), Unpickler=Unpickler)
    model: nn.Module = torch.load(path, weights_only=False, pickle_module=reader)
    if not isinstance(model, nn.Module):
        raise SystemExit(f"{path} holds a {type(model).__name__}, not a module")
    for module in model.modules():
        restore(module)
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old")
    parser.add_argument("new", type=argparse.FileType("xb"))
    paths = parser.parse_args()
    torch.save(upgraded(paths.old), paths.new)
