"""A DiT block (adaLN-Zero) whose two norms apply their modulation in the same kernel.

Run it to compare the block's output and gradients with those of the plain one.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import rowfuse

EPS = 1e-6


class PlainBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(width, heads, batch_first=True)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )
        self.conditioning = nn.Sequential(nn.SiLU(), nn.Linear(width, 6 * width))

    def norm(self, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], eps=EPS) * (1 + scale) + shift

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        """`x` is (samples, tokens, width), and `condition` (samples, width)."""
        # Each is a strided (samples, 1, width) slice, which the kernels read where it lies.
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.conditioning(
            condition[:, None]
        ).chunk(6, -1)
        y = self.norm(x, scale, shift)
        x = x + gate * self.attention(y, y, y, need_weights=False)[0]
        result: Tensor = x + mlp_gate * self.mlp(self.norm(x, mlp_scale, mlp_shift))
        return result


class FusedBlock(PlainBlock):
    def norm(self, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return rowfuse.layer_norm(x, x.shape[-1:], eps=EPS, modulation=(scale, shift))


def differences(samples: int, tokens: int, width: int, heads: int, device: str) -> dict[str, float]:
    """The relative difference between the two blocks, of the output and of each gradient."""
    plain, fused = PlainBlock(width, heads).to(device), FusedBlock(width, heads).to(device)
    fused.load_state_dict(plain.state_dict())
    x = torch.randn(samples, tokens, width, device=device, requires_grad=True)
    condition = torch.randn(samples, width, device=device, requires_grad=True)
    upstream = torch.randn_like(x)

    def step(block: nn.Module) -> dict[str, Tensor]:
        leaves = {"x": x, "condition": condition, **dict(block.named_parameters())}
        output = block(x, condition)
        gradients = torch.autograd.grad(output, list(leaves.values()), upstream)
        return {"output": output, **dict(zip(leaves, gradients, strict=True))}

    found, expected = step(fused), step(plain)
    return {name: ((found[name] - t).norm() / t.norm()).item() for name, t in expected.items()}


if __name__ == "__main__":
    for name, difference in differences(4, 256, 1152, 16, "cuda").items():
        print(f"{name:28} {difference:.1e}")
