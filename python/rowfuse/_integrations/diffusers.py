"""A pipeline of Diffusers, which is no module but holds some."""

from typing import Any

from torch import nn


def is_pipeline(value: object) -> bool:
    return any(
        each.__name__ in ("DiffusionPipeline", "ModularPipeline")
        and each.__module__.startswith("diffusers.")
        for each in type(value).__mro__
    )


def models_of(pipeline: Any) -> dict[str, nn.Module]:
    return {name: it for name, it in pipeline.components.items() if isinstance(it, nn.Module)}
