"""Times whole steps of TRL's trainers, as they come and patched, on one GPU.

A step has 8192 tokens, and includes the data loader, the metrics and the optimiser. The model is
random and in bf16, and the settings are TRL's defaults, with its gradient checkpointing. It needs
TRL and PEFT, and no download.
"""

import argparse
import copy
import gc
import importlib
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Final, NamedTuple

import torch

import rowfuse
from rowfuse._integrations.trainer import tally

from .step.models import MODELS, Model

RECIPES: Final = ("sft-lora", "dpo", "dpo-lora")
_TINY: Final = Model("qwen3", 32, 64, 1, 2, 2, 16, 128, batch=(2, 16))
_WARM_UP: Final = 3
_WORDS: Final = 100


class Result(NamedTuple):
    milliseconds: float
    peak_gib: float
    mean_loss: float


def _tokenizer() -> Any:
    from transformers import PreTrainedTokenizerFast

    tokenizers = importlib.import_module("tokenizers")
    vocabulary = {f"w{each}": each for each in range(_WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0", pad_token="w0")


def _texts(count: int, words: int) -> list[str]:
    rows = torch.randint(2, _WORDS, (count, words)).tolist()
    return [" ".join(f"w{each}" for each in row) + " " for row in rows]


def _trainer(recipe: str, model: Model, device: str, steps: int, folder: str) -> Any:
    datasets, peft, trl = map(importlib.import_module, ("datasets", "peft", "trl"))
    datasets.disable_progress_bars()
    policy, (sequences, length) = model.build(device), model.batch
    given: dict[str, Any] = {}
    if recipe.endswith("lora"):
        given["peft_config"] = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    else:
        given["ref_model"] = copy.deepcopy(policy)
    # TRL ends each text with a token of its own.
    if recipe.startswith("sft"):
        kind, config, batch = trl.SFTTrainer, trl.SFTConfig, sequences
        data = {"text": _texts(batch * steps, length - 1)}
    else:
        kind, config, batch = trl.DPOTrainer, trl.DPOConfig, sequences // 2
        answer = length - length // 4 - 1
        lengths = {"prompt": length // 4, "chosen": answer, "rejected": answer}
        data = {name: _texts(batch * steps, words) for name, words in lengths.items()}
    arguments = config(
        folder,
        max_steps=steps,
        per_device_train_batch_size=batch,
        use_cpu=device == "cpu",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    dataset = datasets.Dataset.from_dict(data)
    return kind(
        policy, args=arguments, train_dataset=dataset, processing_class=_tokenizer(), **given
    )


def measure(recipe: str, model: Model, device: str, steps: int, is_patched: bool) -> Result:
    from transformers import PrinterCallback, TrainerCallback, logging

    logging.set_verbosity_error()
    ends: list[float] = []

    class Clock(TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            if device == "cuda":
                torch.cuda.synchronize()
                if len(ends) + 1 == _WARM_UP:
                    torch.cuda.reset_peak_memory_stats()
            ends.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        trainer = _trainer(recipe, model, device, _WARM_UP + steps, folder)
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(Clock())
        if is_patched:
            rowfuse.patch(trainer, fused_head=True)
        loss = trainer.train().training_loss
    if is_patched and set(calls := tally(trainer)) != {""}:
        raise RuntimeError(f"the loss did not run on the fused head: {dict(calls)}")
    peak = torch.cuda.max_memory_allocated() / 2**30 if device == "cuda" else 0.0
    return Result((ends[-1] - ends[_WARM_UP - 1]) * 1e3 / steps, peak, loss)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m peers.trl_step", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["llama-3.2-1b"])
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES[:2])
    parser.add_argument("--steps", type=int, default=8, help="how many are timed")
    parser.add_argument("--tiny", action="store_true", help="try a tiny model on the simulator")
    options = parser.parse_args(arguments)
    if options.steps < 1:
        parser.error("--steps must be positive")
    if options.tiny:
        device, models = "cpu", {"tiny": _TINY}
        print("On the CPU: these times say nothing of a GPU")
    elif torch.cuda.is_available():
        device = "cuda"
        models = {name: replace(MODELS[name], batch=(8, 1024)) for name in options.models}
        print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    else:
        parser.error("timing needs a GPU, and PyTorch sees none")

    print("model", "recipe", "way", "ms", "peak GiB", "mean loss", "speed", sep="\t")
    for name, model in models.items():
        for recipe in options.recipes:
            results: list[Result] = []
            for way in ("trl", "rowfuse"):
                results.append(measure(recipe, model, device, options.steps, way == "rowfuse"))
                ms, peak, loss = results[-1]
                figures = f"{ms:.1f}\t{peak:.2f}\t{loss:.4f}\t{results[0].milliseconds / ms:.2f}"
                print(name, recipe, way, figures, sep="\t", flush=True)
                gc.collect()
                torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
