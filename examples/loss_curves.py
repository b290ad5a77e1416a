"""Trains a language model on real text twice, as it is and patched, and compares the two losses.

Both runs have the same start and the same batches. With no `--model`, a small Qwen3 learns from
scratch, byte by byte, or with `--mixture` a Qwen3-MoE. With no `--text`, it reads the language
reference that comes with Python. With `--fp8` the patched model is wider and multiplies in FP8, and
a third run, from another start, shows how far two runs in bf16 differ. The exit status is 1 if the
curves part. Without a GPU, set ROWFUSE_SIM=1 for a tiny model.
"""

import argparse
import copy
import statistics
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import peft
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3Config, Qwen3MoeConfig

import rowfuse

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The width, the layers, the sequences of a batch and their length.
WIDTH, LAYERS, SEQUENCES, LENGTH = (256, 4, 32, 256) if DEVICE == "cuda" else (64, 1, 2, 8)
LINES = 10
# The router's own loss keeps all the experts in use.
EXPERTS: dict[str, Any] = {
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": WIDTH,
    "norm_topk_prob": True,
    "output_router_logits": True,
    "router_aux_loss_coef": 0.01,
}


def load(
    name: str | None, text: str, is_a_mixture: bool = False, width: int = WIDTH, seed: int = 0
) -> tuple[Any, Tensor]:
    """The model in bf16, and the text as its tokens."""
    if name is not None:
        tokens = AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
        return model, torch.tensor(tokens)
    config = (Qwen3MoeConfig if is_a_mixture else Qwen3Config)(
        vocab_size=256,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=LAYERS,
        num_attention_heads=4 * width // WIDTH,
        num_key_value_heads=2 * width // WIDTH,
        head_dim=WIDTH // 4,
        **EXPERTS if is_a_mixture else {},
    )
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model, torch.tensor(list(text.encode()))


def train(model: Any, tokens: Tensor, steps: int, rate: float) -> list[float]:
    """The optimiser works on an f32 copy, since bf16 would lose its small steps."""
    parameters = [each for each in model.to(DEVICE).train().parameters() if each.requires_grad]
    precise = [each.detach().float() for each in parameters]
    optimiser = torch.optim.AdamW(precise, rate, betas=(0.9, 0.95))
    # The rate rises for a tenth of the steps, and then falls to nothing.
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min(10 * (step + 1) / steps, 1 - step / steps)
    )
    torch.manual_seed(1)
    windows, losses = tokens.unfold(0, LENGTH, 1), []
    for chosen in torch.randint(len(windows), (steps, SEQUENCES)):
        batch = windows[chosen].to(DEVICE)
        loss = model(batch, labels=batch, use_cache=False).loss
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        for each, gradient in zip(precise, gradients, strict=True):
            each.grad = gradient.float()
        torch.nn.utils.clip_grad_norm_(precise, 1.0)
        optimiser.step()
        schedule.step()
        with torch.no_grad():
            for parameter, each in zip(parameters, precise, strict=True):
                parameter.copy_(each)
        losses.append(loss.item())
    return losses


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add_one = parser.add_mutually_exclusive_group().add_argument
    add_one("--model", help="a name on the Hub, or a folder, to fine-tune")
    add_one("--mixture", action="store_true", help="give the small model 8 experts, 2 for a token")
    add_one("--fp8", action="store_true", help="patch a wider model with `fp8=True`")
    add("--lora", action="store_true", help="train only adapters of rank 16")
    add("--text", type=Path, help="a file in UTF-8")
    add("--steps", type=int, default=300)
    add("--rate", type=float, help="the default is 5e-5 for a whole `--model`, and else 1e-3")
    add("--tolerance", type=float, default=0.02, help="the share by which a line may differ")
    options = parser.parse_args()
    steps = options.steps
    rate = options.rate or (5e-5 if options.model and not options.lora else 1e-3)
    # The linears of a narrower model would not gain, and so would stay in bf16.
    width = 4 * WIDTH if options.fp8 else WIDTH
    if steps < 1:
        parser.error("--steps must be at least 1")
    try:
        text = options.text.read_text("utf-8") if options.text else "\n".join(topics.values())
        model, tokens = load(options.model, text, options.mixture, width)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if len(tokens) < LENGTH:
        parser.error(f"the text has {len(tokens)} tokens, but a sequence needs {LENGTH}")

    if options.lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    models = {"unpatched": model, "patched": copy.deepcopy(model)}
    rowfuse.patch(models["patched"], fused_head=True, fp8=options.fp8)
    if options.fp8 and not options.lora:
        models["other start"] = load(None, text, False, width, seed=1)[0]
    curves = [train(each, tokens, steps, rate) for each in models.values()]
    print(rowfuse.report(models["patched"]))

    titles = "".join(f"{name:>12}{'difference':>12}" for name in list(models)[1:])
    print(f"\n{'mean loss of steps':20}{'unpatched':>12}{titles}")
    span, agree = -(-steps // LINES), True
    for start in range(0, steps, span):
        before, *others = (statistics.fmean(each[start : start + span]) for each in curves)
        label = f"{start + 1} to {min(start + span, steps)}"
        cells = "".join(f"{each:12.4f}{each / before - 1:12.2%}" for each in others)
        print(f"{label:20}{before:12.4f}{cells}")
        agree &= abs(others[0] / before - 1) <= options.tolerance
    print(f"The curves {'agree within' if agree else 'differ by over'} {options.tolerance:.1%}.")
    return int(not agree)


if __name__ == "__main__":
    sys.exit(main())
