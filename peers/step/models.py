"""The models, at their published sizes and with random weights."""

from dataclasses import dataclass, field, replace
from typing import Any, Final

import torch


@dataclass(frozen=True)
class Model:
    family: str
    width: int
    inner_width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    batch: tuple[int, int] = (4, 2048)  # sequences and tokens
    is_tied: bool = True
    # Any of "lora", "checkpoint" and "f32", which is for the weights. A recipe runs under autocast.
    recipe: tuple[str, ...] = ()
    # Of a mixture: the settings of its experts, by the names in its configuration.
    experts: dict[str, int] = field(default_factory=dict)

    def build(self, device: str) -> Any:
        from transformers import AutoConfig, AutoModelForCausalLM

        config = AutoConfig.for_model(
            self.family,
            hidden_size=self.width,
            intermediate_size=self.inner_width,
            num_hidden_layers=self.layers,
            num_attention_heads=self.heads,
            num_key_value_heads=self.kv_heads,
            head_dim=self.head_size,
            vocab_size=self.vocabulary,
            tie_word_embeddings=self.is_tied,
            max_position_embeddings=8192,
            use_cache=False,
            **self.experts,
        )
        torch.manual_seed(0)
        dtype = torch.float32 if "f32" in self.recipe else torch.bfloat16
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(config, dtype=dtype)
        if "checkpoint" in self.recipe:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if "lora" in self.recipe:
            from peft import LoraConfig, get_peft_model

            # The adapters go into the model itself.
            get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
        return model


_QWEN3_EXPERTS: Final = {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
_GPT_OSS_EXPERTS: Final = {"num_local_experts": 32, "num_experts_per_tok": 4}
# A "quarter" has that share of the model's layers. The mixtures have four.
MODELS: Final = {
    "llama-3.2-1b": Model("llama", 2048, 8192, 16, 32, 8, 64, 128256),
    "qwen3-0.6b": Model("qwen3", 1024, 3072, 28, 16, 8, 128, 151936),
    "qwen3-8b-quarter": Model("qwen3", 4096, 12288, 9, 32, 8, 128, 151936, (2, 4096), False),
    "gemma3-1b": Model("gemma3_text", 1152, 6912, 26, 4, 1, 256, 262144),
    "phi3-mini-quarter": Model("phi3", 3072, 8192, 8, 32, 32, 96, 32064, is_tied=False),
    "olmo2-1b": Model("olmo2", 2048, 8192, 16, 16, 16, 128, 100352, is_tied=False),
    "moe-qwen3-30b": Model(
        "qwen3_moe", 2048, 6144, 4, 32, 4, 128, 151936, is_tied=False, experts=_QWEN3_EXPERTS
    ),
    # Its attention is eager, so its sequences are short.
    "moe-gpt-oss-20b": Model(
        "gpt_oss", 2880, 2880, 4, 64, 8, 64, 201088, (16, 512), False, experts=_GPT_OSS_EXPERTS
    ),
}
_RECIPES: Final = (
    ("qwen3-8b-quarter", "lora", "checkpoint"),
    ("llama-3.2-1b", "lora"),
    ("qwen3-0.6b", "checkpoint"),
    ("llama-3.2-1b", "f32"),
    ("gemma3-1b", "lora"),
    ("phi3-mini-quarter", "checkpoint"),
)
MODELS.update({"+".join(it): replace(MODELS[it[0]], recipe=it[1:]) for it in _RECIPES})
