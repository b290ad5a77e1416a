"""Counts the models whose parts `rowfuse.patch` swaps, and writes the tables in docs/patch.md.

Each model is built on the meta device, in bf16, from its default configuration. It needs
Transformers, timm and Diffusers, and no GPU or download.
"""

import argparse
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import diffusers
import timm
import torch
import transformers
from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import rowfuse

PAGE = Path(__file__).parent.parent / "docs" / "patch.md"
START, END = "<!-- counts: start -->\n", "<!-- counts: end -->\n"

OTHER_MODELS: dict[str, Callable[[], nn.Module]] = {
    "T5": lambda: transformers.T5ForConditionalGeneration(transformers.T5Config()),
    "timm's ViT": lambda: timm.create_model("vit_base_patch16_224"),
    "Qwen-Image": diffusers.QwenImageTransformer2DModel,
    "Wan": diffusers.WanTransformer3DModel,
    "Flux": diffusers.FluxTransformer2DModel,
}
BLOCKS = {
    "mlp": "A gated MLP is fused",
    "rope": "The rotary embedding is fused",
    "residual": "Residual adds are fused",
}


class Count(NamedTuple):
    swapped: int
    missed: dict[str, str]  # the reason, by the module's name
    has_our_loss: bool
    keeps_logits: str  # the reason, or nothing if the head is fused
    fused_blocks: set[str]  # the parts that it has
    keeps_experts: list[str]  # the reason for each layer of them that is left alone


def count(model: nn.Module) -> Count:
    nn.Module.to(model, torch.bfloat16)
    # The report could overlook a norm, so they are also found here, by name.
    norms = {
        name
        for name, module in model.named_modules()
        if "Norm" in type(module).__name__ and not list(module.children())
    }
    report = rowfuse.patch(model, parts="norms")
    missed = {
        name: report.left_alone.get(name, "it was not seen")
        for name in sorted((norms | set(report.left_alone)) - set(report))
    }
    has_our_loss = bool(rowfuse.patch(model, parts="loss"))
    heads = rowfuse.patch(model, parts="head")
    keeps_logits = "" if heads else next(iter(heads.left_alone.values()), "it was not seen")
    entries = rowfuse.patch(model).entries
    blocks = {each.part for each in entries if each.is_swapped}
    experts = [each.detail for each in entries if each.part == "experts" and not each.is_swapped]
    return Count(len(report), missed, has_our_loss, keeps_logits, blocks, experts)


def count_causal_models() -> tuple[dict[str, Count], list[str]]:
    """Also gives the families that cannot be built."""
    counts, unbuilt = {}, []
    for family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            with torch.device("meta"):
                model = transformers.AutoModelForCausalLM.from_config(
                    transformers.AutoConfig.for_model(family)
                )
        except Exception:
            unbuilt.append(family)
        else:
            counts[family] = count(model)
    return counts, unbuilt


def tables(counts: dict[str, Count], unbuilt: list[str], others: dict[str, Count]) -> str:
    def number(test: Callable[[Count], object]) -> int:
        return sum(bool(test(each)) for each in counts.values())

    mixtures = number(lambda each: "experts" in each.fused_blocks or each.keeps_experts)
    fused = number(lambda each: "experts" in each.fused_blocks and not each.keeps_experts)
    lines = [
        f"| Causal language models in Transformers {release('transformers')} | {len(counts)} |",
        "|---|---|",
        f"| Every norm is swapped | {number(is_full)} |",
        f"| The loss is swapped | {number(lambda each: each.has_our_loss)} |",
        f"| The head is fused | {number(lambda each: not each.keeps_logits)} |",
        *(
            f"| {title} | {sum(part in each.fused_blocks for each in counts.values())} |"
            for part, title in BLOCKS.items()
        ),
        f"| All experts are fused, of the {mixtures} that stack their weights | {fused} |",
        "",
        f"Another {len(unbuilt)} cannot be built from their default configuration on PyTorch "
        f"{release('torch')}.",
    ]
    libraries = f"timm {release('timm')}, Diffusers {release('diffusers')}"
    lines += ["", f"| Other models ({libraries}) | Norms swapped | Also |", "|---|---|---|"]
    for name, each in others.items():
        parts = ", ".join(sorted(each.fused_blocks))
        lines.append(f"| {name} | {each.swapped} of {each.swapped + len(each.missed)} | {parts} |")
    return "\n".join(lines) + "\n"


def reasons_table(part: str, reasons: dict[str, list[str]]) -> list[str]:
    by_reason = defaultdict(set)
    for family, of_family in reasons.items():
        for reason in of_family:
            # The error that a probe met would split one cause into many.
            by_reason[reason.partition(" (")[0]].add(family)
    rows = [
        f"| {reason} | {', '.join(sorted(by_reason[reason]))} |" for reason in sorted(by_reason)
    ]
    return ["", f"| A {part} is left alone because | In |", "|---|---|", *rows]


def is_full(each: Count) -> bool:
    return each.swapped > 0 and not each.missed


def release(library: str) -> str:
    return ".".join(version(library).split(".")[:2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if the page is out of date")
    parser.add_argument("--reasons", action="store_true", help="say why parts are left alone")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)

    with torch.device("meta"):
        others = {name: count(build()) for name, build in OTHER_MODELS.items()}
    counts, unbuilt = count_causal_models()
    text = tables(counts, unbuilt, others)
    print(text, end="")
    if options.reasons:
        norms = {family: list(it.missed.values()) for family, it in (counts | others).items()}
        heads = {family: [it.keeps_logits] for family, it in counts.items() if it.keeps_logits}
        experts = {family: it.keeps_experts for family, it in counts.items()}
        for part, reasons in ("norm", norms), ("head", heads), ("layer of experts", experts):
            print("\n".join(reasons_table(part, reasons)))
    before, rest = PAGE.read_text().split(START)
    old, after = rest.split(END)
    if not options.check:
        PAGE.write_text(before + START + text + END + after)
    elif old != text:
        sys.exit(f"{PAGE.name} has other counts. Run this script without --check.")


if __name__ == "__main__":
    main()
