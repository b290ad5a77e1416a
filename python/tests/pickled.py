"""The classes of `data/patched-0.1.0.pt`, which is `Model()` after `patch` with a fused head."""

from torch import nn
from transformers.loss.loss_utils import ForCausalLMLoss


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(nn.init.normal_(nn.Linear(8, 8).bias.data))

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(
            x.dtype
        )


class Feed(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Embedding(9, 8), Norm(), Feed(), nn.LayerNorm(8))
        self.head, self.spare = nn.Linear(8, 9), nn.CrossEntropyLoss()
        self.loss_function = ForCausalLMLoss

    def get_output_embeddings(self):
        return self.head

    def forward(self, input_ids, labels=None):
        logits = self.head(self.body(input_ids))
        return self.loss_function(logits, labels, 9), logits
