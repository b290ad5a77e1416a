"""Times a bf16 training step of whole models, with rowfuse and with its rivals, on one GPU.

Each way runs in a process of its own. One that is missing or fails gets a note, and the exit status
is 1 if it is rowfuse's. It needs Transformers, PEFT for LoRA, and no download. Models with a `+`
are fine-tuning recipes. Those and the mixtures of experts run only if they are named.
"""

import argparse
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from multiprocessing import get_context

import torch

from ..__main__ import comma_list, one_of
from .models import MODELS
from .report import Results, summarise
from .ways import WAYS
from .work import run_way

_FOR_TRAINING = ["eager", "compile", "liger", "liger-logits", "rowfuse", "rowfuse-logits"]
_FOR_GENERATION = ["eager", "liger", "rowfuse"]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m peers.step", description=__doc__)
    for flag, choices in (("--models", list(MODELS)), ("--ways", list(WAYS))):
        parse = comma_list(partial(one_of, choices))
        parser.add_argument(flag, type=parse, help=f"any of {', '.join(choices)}")
    parser.add_argument("--generate", action="store_true", help="time `generate` instead")
    parser.add_argument("--site", action="append", default=[], help="a further folder of packages")
    options = parser.parse_args(arguments)
    if not torch.cuda.is_available():
        parser.error("timing needs a GPU, and PyTorch sees none")
    models = options.models or [
        name for name, each in MODELS.items() if not (each.recipe or each.experts)
    ]
    results: Results = {}
    for way in options.ways or (_FOR_GENERATION if options.generate else _FOR_TRAINING):
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            try:
                job = pool.submit(run_way, way, models, options.generate, options.site)
                results[way] = job.result()
            except BrokenProcessPool:
                results[way] = dict.fromkeys(models, "its process died")
    print(f"\n{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    print(summarise(results, options.generate))
    ours = [each for way in results if way.startswith("rowfuse") for each in results[way].values()]
    return int(any(isinstance(each, str) for each in ours))


if __name__ == "__main__":
    sys.exit(main())
