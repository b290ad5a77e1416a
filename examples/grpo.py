"""Trains a tiny language model by GRPO, with a loss that never holds all the logits.

The reward is the share of even tokens in a completion, so it starts near 0.5 and rises.
"""

import argparse

import torch
import transformers
from torch import Tensor, nn

import rowfuse

IGNORED = -100


def score(model: nn.Module, tokens: Tensor, labels: Tensor) -> rowfuse.LogProbs:
    """Of each token but the first. For a model that scales or caps its logits, pass that too."""
    hidden = model.get_submodule("model")(tokens[:, :-1]).last_hidden_state
    return rowfuse.linear_log_probs(hidden, model.get_parameter("lm_head.weight"), labels[:, 1:])


def grpo_loss(
    new: rowfuse.LogProbs,
    old_log_prob: Tensor,
    rewards: Tensor,
    mask: Tensor,
    clip: float = 0.2,
    entropy_bonus: float = 0.01,
) -> Tensor:
    """For one group of completions of a prompt. `mask` is true at their tokens."""
    advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-4)).unsqueeze(1)
    ratio = (new.log_prob - old_log_prob).exp()
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)
    return -((gain + entropy_bonus * new.entropy) * mask).sum() / mask.sum()


def train(steps: int, device: str) -> list[float]:
    """Returns the mean reward at each step."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        eos_token_id=None,
    )
    model = transformers.LlamaForCausalLM(config).to(device)
    optimiser = torch.optim.Adam(model.parameters(), lr=1e-2)
    prompt, history = torch.ones(16, 1, dtype=torch.long, device=device), []
    for _ in range(steps):
        tokens = model.generate(prompt, do_sample=True, top_k=0, max_new_tokens=4)
        rewards = (tokens[:, 1:] % 2 == 0).float().mean(1)
        labels = tokens.clone()
        labels[:, : prompt.shape[1]] = IGNORED
        with torch.no_grad():
            old = score(model, tokens, labels)
        for _ in range(2):
            new = score(model, tokens, labels)
            optimiser.zero_grad()
            grpo_loss(new, old.log_prob, rewards, labels[:, 1:] != IGNORED).backward()
            optimiser.step()
        history.append(rewards.mean().item())
    return history


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    history = train(parser.parse_args().steps, "cuda" if torch.cuda.is_available() else "cpu")
    print("Mean reward:", *(f"{reward:.2f}" for reward in history))
