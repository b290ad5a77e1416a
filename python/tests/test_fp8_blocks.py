"""FP8 with a scale for each block, and the products that take each form."""

import pytest
import torch
from support import (
    DEVICE,
    assert_near,
    assert_rounded,
    checked_operators,
    every_dtype,
    every_format,
    example,
    glu_formula,
    needs_gpu,
    norm_formula,
    normal,
)

import rowfuse

NORMS = {False: rowfuse.rms_norm_fp8, True: rowfuse.layer_norm_fp8}
both_scalings = pytest.mark.parametrize("power_of_two", [False, True])


def padding(scale_inv):
    rows, blocks = scale_inv.shape
    padded = -(-rows // 4) * 4
    assert scale_inv.stride(0) == 1
    assert blocks == 1 or scale_inv.stride(1) == padded
    return scale_inv.as_strided((padded, blocks), (1, padded))[rows:]


def assert_blocks(out, y, power_of_two):
    assert out.data.shape == y.shape
    assert out.transposed is None
    blocks = y.reshape(-1, y.shape[-1] // 128, 128)
    scale_inv = blocks.abs().amax(-1).clamp(min=1e-4) / torch.finfo(out.data.dtype).max
    expected = scale_inv.log2().ceil().exp2() if power_of_two else scale_inv
    torch.testing.assert_close(out.scale_inv, expected.float(), rtol=1e-5, atol=0)
    assert_rounded(out.data.view(blocks.shape), blocks / out.scale_inv[..., None])
    assert not len(blocks) or (padding(out.scale_inv) == 1).all()


@every_dtype
@both_scalings
@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize(
    ("shape", "adds"), [((2, 3, 384), False), ((4, 128), True), ((0, 256), True)]
)
def test_norms(dtype, power_of_two, centred, shape, adds):
    x, residual = normal(*shape, dtype=dtype), normal(*shape, dtype=dtype) if adds else None
    weight, bias, amax = normal(shape[-1], dtype=dtype), normal(shape[-1]), normal().zero_()
    keywords = {"block": 128, "power_of_two": power_of_two, "residual": residual, "amax": amax}
    out = NORMS[centred](x, shape[-1:], weight, bias=bias, eps=1e-5, **keywords)
    assert torch.equal(out.sum, x + residual) if adds else out.sum is None
    y = norm_formula(centred, out.sum if adds else x, weight, bias)
    assert_blocks(out, y, power_of_two)
    assert_near(amax, y.abs().max() if y.numel() else y.sum())


@every_format
@both_scalings
@pytest.mark.parametrize(("activation", "limit"), [("silu", None), ("clamped", 0.75)])
def test_glu(fp8, power_of_two, activation, limit):
    gate, up = normal(5, 512, dtype=torch.bfloat16, grad=True).chunk(2, -1)
    out = rowfuse.glu_fp8(gate, up, activation, limit=limit, power_of_two=power_of_two, dtype=fp8)
    assert (out.data.dtype, out.sum) == (fp8, None)
    assert_blocks(out, glu_formula(gate, up, activation, limit), power_of_two)


@pytest.mark.fallback
@every_format
@both_scalings
def test_pytorch_means_the_same(fp8, power_of_two):
    x, keywords = normal(5, 256).double(), {"power_of_two": power_of_two, "dtype": fp8}
    out = rowfuse.layer_norm_fp8(x, (256,), block=128, **keywords)
    assert_blocks(out, norm_formula(True, x), power_of_two)
    assert_blocks(rowfuse.glu_fp8(x, x, **keywords), glu_formula(x, x), power_of_two)


@pytest.mark.fallback
@both_scalings
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["kernels", "pytorch"])
def test_full_and_zero_blocks_and_nan(power_of_two, dtype):
    x = torch.ones(1, 384, device=DEVICE, dtype=dtype)
    weight = x.new_tensor([448, 0, 448]).repeat_interleave(128)
    weight[-1] = torch.nan
    out = rowfuse.rms_norm_fp8(x, (384,), weight, 0.0, block=128, power_of_two=power_of_two)
    assert out.data.view(torch.uint8)[0, :-1].tolist() == [0x7E] * 128 + [0] * 128 + [0x7E] * 127
    assert out.data.float()[0, -1].isnan()
    least = 2**-22 if power_of_two else 1e-4 / 448
    assert out.scale_inv[0].tolist() == pytest.approx([1, least, 1], rel=1e-6)
    assert padding(out.scale_inv).tolist() == [[1] * 3] * 3


def test_opcheck():
    x, amax = normal(3, 128), normal().abs()
    norm = checked_operators(
        lambda: rowfuse.layer_norm_fp8(x, (128,), residual=x, amax=amax, block=128)
    )
    assert norm + checked_operators(lambda: rowfuse.glu_fp8(x, x)) == ["norm_fp8", "glu_fp8"]


@pytest.mark.parametrize(
    ("error", "name", "call"),
    [
        (ValueError, "block", lambda x: rowfuse.rms_norm_fp8(x, (128,), block=32)),
        (ValueError, "block", lambda x: rowfuse.rms_norm_fp8(x[:, :96], (96,), block=128)),
        (ValueError, "scale", lambda x: rowfuse.rms_norm_fp8(x, (128,), block=128, scale=x[0, 0])),
        (
            ValueError,
            "block",
            lambda x: rowfuse.rms_norm_fp8(x, (128,), block=128, transposed=True),
        ),
        (
            ValueError,
            "power_of_two",
            lambda x: rowfuse.layer_norm_fp8(x, (128,), power_of_two=True),
        ),
        (ValueError, "block", lambda x: rowfuse.glu_fp8(x, x, block=None)),
        (ValueError, "block", lambda x: rowfuse.glu_fp8(*x.chunk(2, -1))),
        (TypeError, "dtype", lambda x: rowfuse.glu_fp8(x, x, dtype=torch.int8)),
    ],
)
def test_errors(error, name, call):
    with pytest.raises(error, match=f"`{name}`"):
        call(normal(2, 128))


@pytest.fixture
def products():
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("the GPU has no FP8 products")
    return example("fp8_matmul")


@needs_gpu
@pytest.mark.parametrize(
    ("form", "tokens"),
    [
        *((form, tokens) for form in ("one_scale", "rows") for tokens in (256, 131)),
        *((form, tokens) for form in ("blocks", "glu_blocks") for tokens in (256, 132)),
        ("weight_gradient", 256),
        ("weight_gradient", 144),
    ],
)
def test_pytorchs_scaled_matmul_takes_each_form(products, form, tokens):
    if "blocks" in form and not products.has_block_scaling():
        pytest.skip("this PyTorch cannot multiply blocks on this GPU")
    # Rounding a factor to E4M3 costs 2.7%, and to E5M2 twice that.
    bound = 0.07 if form == "weight_gradient" else 0.045
    assert products.difference(getattr(products, form), tokens) < bound


@needs_gpu
@pytest.mark.parametrize(("form", "reason"), [("blocks", "scal"), ("weight_gradient", "by 16")])
def test_pytorch_refuses_tokens_that_it_cannot_take(products, form, reason):
    with pytest.raises((RuntimeError, ValueError), match=reason):
        products.difference(getattr(products, form), 131)
