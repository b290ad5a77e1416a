import pytest
import torch
from support import (
    DEVICE,
    assert_near,
    assert_rounded,
    every_dtype,
    every_format,
    norm_formula,
    normal,
)

import rowfuse


def scalar(value):
    return torch.tensor(value, device=DEVICE)


@every_dtype
@every_format
@pytest.mark.parametrize("shape", [(2, 3, 40), (33, 129), (0, 8)])
def test_a_given_scale(dtype, fp8, shape):
    x, weight, amax = normal(*shape, dtype=dtype), normal(shape[-1], dtype=dtype), scalar(0.5)
    out = rowfuse.rms_norm_fp8(
        x, shape[-1:], weight, 1e-5, scale=scalar(4.0), amax=amax, dtype=fp8, transposed=True
    )
    y = norm_formula(False, x, weight)
    assert (out.data.dtype, out.data.shape, out.sum) == (fp8, shape, None)
    assert_rounded(out.data, 4 * y)
    assert out.scale_inv.item() == 0.25
    assert_near(amax, y.abs().max() if y.numel() else scalar(0.5))
    assert out.transposed.is_contiguous()
    assert torch.equal(
        out.transposed.view(torch.uint8), out.data.view(torch.uint8).flatten(0, -2).T
    )


@every_format
def test_a_scale_for_each_row(fp8):
    x, weight = normal(2, 3, 40), normal(40)
    out = rowfuse.rms_norm_fp8(x, (40,), weight, 1e-5, dtype=fp8)
    y = norm_formula(False, x, weight)
    assert out.transposed is None
    assert_near(out.scale_inv, y.abs().amax(-1, keepdim=True) / torch.finfo(fp8).max)
    assert_rounded(out.data, y / out.scale_inv)


@pytest.mark.parametrize("scale", [None, 4.0])
def test_layer_norm(scale):
    x, weight, bias = normal(5, 40) + 3, normal(40), normal(40)
    out = rowfuse.layer_norm_fp8(x, (40,), weight, bias, scale=scale and scalar(scale))
    y = norm_formula(True, x, weight, bias)
    assert_near(out.scale_inv, scalar(1 / scale) if scale else y.abs().amax(-1, keepdim=True) / 448)
    assert_rounded(out.data, y / out.scale_inv)


def test_overflow_saturates():
    weight, amax = scalar([224, 256, -1000, 0.5]), scalar(0.0)
    x = torch.ones_like(weight)
    out = rowfuse.rms_norm_fp8(x, (4,), weight, 0.0, scale=scalar(2.0), amax=amax)
    assert out.data.view(torch.uint8).tolist() == [0x7E, 0x7E, 0xFE, 0x38]
    assert amax.item() == 1000


@pytest.mark.parametrize("grad", [False, True])
def test_only_the_sum_carries_a_gradient(grad):
    x, residual = normal(4, 40, grad=grad), normal(4, 40)
    out = rowfuse.rms_norm_fp8(x, (40,), eps=1e-5, scale=scalar(1.0), residual=residual)
    assert torch.equal(out.sum, x + residual)
    assert_rounded(out.data, norm_formula(False, out.sum))
    assert (out.scale_inv.requires_grad, out.sum.requires_grad) == (False, grad)
    if grad:
        assert torch.equal(torch.autograd.grad(out.sum, x, residual)[0], residual)


@pytest.mark.fallback
@pytest.mark.parametrize("scale", [None, 8.0])
def test_f64_goes_to_pytorch_and_means_the_same(scale):
    x, weight = normal(5, 40), normal(40)
    results = []
    for dtype in (torch.float32, torch.float64):
        keywords = {"scale": scale and scalar(scale), "amax": scalar(0.0), "transposed": True}
        out = rowfuse.rms_norm_fp8(x.to(dtype), (40,), weight, 1e-5, **keywords)
        results.append((out.data.float(), out.scale_inv, out.transposed.float(), keywords["amax"]))
    torch.testing.assert_close(*results)
