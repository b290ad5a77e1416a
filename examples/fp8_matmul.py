"""Feeds each FP8 form to PyTorch's scaled matmul, with no copy between.

Run it on a GPU with FP8 to see each product's relative difference from the bf16 one.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import rowfuse

E4M3, E5M2, BF16 = torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16
# The product in FP8, and in bf16.
Products = tuple[Tensor, Tensor]


def quantise(
    tensor: Tensor, dims: tuple[int, ...], dtype: torch.dtype = E4M3
) -> tuple[Tensor, Tensor]:
    """For the other factor: FP8, with one inverse scale for all the elements along `dims`."""
    scale_inv = tensor.float().abs().amax(dims, keepdim=True) / torch.finfo(dtype).max
    return (tensor / scale_inv).to(dtype), scale_inv


def multiply(left: Tensor, right: Tensor, left_scale: Tensor, right_scale: Tensor) -> Tensor:
    """`left @ right.T`. Both are row-major, and their width is a multiple of 16."""
    return torch._scaled_mm(left, right.t(), left_scale, right_scale.t(), out_dtype=BF16)


def norm(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[1:], eps=1e-6)


def one_scale(x: Tensor, weight: Tensor) -> Products:
    y = rowfuse.rms_norm_fp8(x, x.shape[1:], eps=1e-6, scale=torch.tensor(16.0, device=x.device))
    w, w_scale = quantise(weight, (0, 1))
    return multiply(y.data, w, y.scale_inv, w_scale.squeeze()), norm(x) @ weight.T


def rows(x: Tensor, weight: Tensor) -> Products:
    y = rowfuse.rms_norm_fp8(x, x.shape[1:], eps=1e-6)
    w, w_scale = quantise(weight, (1,))
    return multiply(y.data, w, y.scale_inv, w_scale), norm(x) @ weight.T


def multiply_blocks(y: rowfuse.Fp8Output, weight: Tensor) -> Tensor:
    """As DeepSeek-V3 does, with a scale for each 128 x 128 tile of the weight."""
    w, w_scale = quantise(weight.view(len(weight) // 128, 128, -1, 128), (1, 3))
    return multiply(y.data, w.view(weight.shape), y.scale_inv, w_scale[:, 0, :, 0])


def blocks(x: Tensor, weight: Tensor) -> Products:
    """The tokens must be a multiple of 4."""
    y = rowfuse.rms_norm_fp8(x, x.shape[1:], eps=1e-6, block=128)
    return multiply_blocks(y, weight), norm(x) @ weight.T


def glu_blocks(x: Tensor, weight: Tensor) -> Products:
    up = torch.randn_like(x)
    y = rowfuse.glu_fp8(x, up, power_of_two=True)
    return multiply_blocks(y, weight), (F.silu(x) * up) @ weight.T


def weight_gradient(x: Tensor, weight: Tensor) -> Products:
    """It sums over the tokens, so they must be the rows' width, and a multiple of 16."""
    scale = torch.tensor(16.0, device=x.device)
    y = rowfuse.rms_norm_fp8(x, x.shape[1:], eps=1e-6, scale=scale, transposed=True)
    assert y.transposed is not None
    upstream = torch.randn(len(weight), len(x), device=x.device, dtype=BF16)
    dy, dy_scale = quantise(upstream, (0, 1), E5M2)
    return multiply(dy, y.transposed, dy_scale.squeeze(), y.scale_inv), upstream @ norm(x)


def has_block_scaling() -> bool:
    """PyTorch multiplies blocks only on Hopper, and if it was built with CUDA 12.9 or later."""
    cuda = tuple(int(part) for part in (torch.version.cuda or "0").split("."))
    return torch.cuda.get_device_capability()[0] == 9 and cuda >= (12, 9)


def difference(form: Callable[[Tensor, Tensor], Products], tokens: int) -> float:
    # Sizes that vary by row and by block, so that a scale read from the wrong place would show.
    sizes = torch.randn(tokens, 8, device="cuda").exp().repeat_interleave(128, 1)
    x = (torch.randn(tokens, 1024, device="cuda") * sizes).to(BF16)
    found, expected = form(x, torch.randn(512, 1024, device="cuda", dtype=BF16))
    return float((found.float() - expected).norm() / expected.float().norm())


if __name__ == "__main__":
    forms = [one_scale, rows, weight_gradient]
    for form in forms + ([blocks, glu_blocks] if has_block_scaling() else []):
        print(f"{form.__name__:16} {difference(form, 4096):.3f}")
