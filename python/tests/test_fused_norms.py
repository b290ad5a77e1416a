"""The norms with a gate, groups or a modulation."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_follows, every_dtype, example, norm_formula, normal

import rowfuse

BF16 = torch.bfloat16
both_orders = pytest.mark.parametrize("gate_first", [False, True])
both_norms = pytest.mark.parametrize("centred", [False, True])


def leaves(*shapes, dtype=torch.float32):
    return [None if shape is None else normal(*shape, dtype=dtype, grad=True) for shape in shapes]


def gated_formula(x, gate, weight, gate_first=False, groups=1, offset=0.0):
    factor = 1.0 if gate is None else gate.double() * gate.double().sigmoid()
    parts = (x.double() * factor if gate_first else x).chunk(groups, -1)
    y = torch.cat([norm_formula(False, part) for part in parts], -1)
    y = y if weight is None else y * (weight + offset)
    return y if gate_first else y * factor


def check_gated(x, gate, weight, gate_first=False, groups=1, offset=0.0):
    keywords = {"gate_first": gate_first, "groups": groups, "weight_offset": offset}
    [y] = assert_follows(
        lambda x, gate, w: rowfuse.rms_norm(x, x.shape[-1:], w, 1e-5, gate=gate, **keywords),
        lambda *tensors: gated_formula(*tensors, gate_first, groups, offset),
        *(x, gate, weight),
    )
    assert y.dtype == x.dtype


def check_modulated(centred, x, scale, shift, weight=None, bias=None, row_dims=1, offset=0.0):
    def function(x, scale, shift, weight, bias):
        norm = rowfuse.layer_norm if centred else rowfuse.rms_norm
        keywords = {"eps": 1e-5, "modulation": (scale, shift), "weight_offset": offset}
        return norm(x, x.shape[-row_dims:], weight, bias=bias, **keywords)

    def formula(x, scale, shift, weight, bias):
        y = norm_formula(centred, x, weight, bias, offset=offset, row_dims=row_dims) * (1 + scale)
        return y if shift is None else y + shift

    [y] = assert_follows(function, formula, x, scale, shift, weight, bias)
    assert y.dtype == x.dtype


@every_dtype
@both_orders
@pytest.mark.parametrize(
    ("shape", "groups"), [((2, 3, 40), 1), ((3, 131), 1), ((5, 64), 4), ((15,), 3), ((0, 8), 2)]
)
def test_gated(dtype, gate_first, shape, groups):
    check_gated(*leaves(shape, shape, shape[-1:], dtype=dtype), gate_first, groups)


@both_orders
@pytest.mark.parametrize("groups", [1, 2])
def test_gated_views(gate_first, groups):
    x, gate = (t.requires_grad_() for t in normal(2, 4, 33)[:, 1:, 1:].chunk(2, -1))
    check_gated(x, gate, None, gate_first, groups)
    check_gated(*leaves((2, 3, 16), (3, 16), (16,)), gate_first, groups, offset=1.0)


@pytest.mark.parametrize("kind", ["gated", "by sample", "by row"])
def test_many_rows_with_nothing_to_sum(kind):
    """So many that each team takes several."""
    shape = 3, 60 if DEVICE == "cpu" else 4000, 384
    [x], weight = leaves(shape, dtype=BF16), normal(384, dtype=BF16)
    if kind == "gated":
        check_gated(x, *leaves(shape, dtype=BF16), weight, groups=3)
    elif kind == "by sample":
        check_modulated(False, x, *normal(2, 3, 1, 384, dtype=BF16), weight)
    else:
        check_modulated(True, x, *leaves(shape, shape, dtype=BF16))


@pytest.mark.parametrize("narrow", range(3), ids=["x", "gate", "weight"])
def test_gated_mixed_types(narrow):
    shapes = enumerate([(3, 16), (3, 16), (16,)])
    types = {narrow: BF16}
    check_gated(*(normal(*s, dtype=types.get(i, torch.float32), grad=True) for i, s in shapes))


@pytest.mark.fallback
@both_orders
def test_gated_in_pytorch(gate_first):
    check_gated(*leaves((3, 12), (3, 12), (12,), dtype=torch.float64), gate_first, 3, 1.0)
    check_gated(*leaves((3, 12), None, (12,)), gate_first, 3)


def test_groups_span_the_dimensions_of_a_row():
    assert_follows(
        lambda x, z, w: rowfuse.rms_norm(x, (3, 8), w, 1e-5, gate=z, groups=2).flatten(1),
        lambda x, z, w: gated_formula(x.flatten(1), z.flatten(1), w.flatten(), groups=2),
        *leaves((2, 3, 8), (2, 3, 8), (3, 8)),
    )


@pytest.mark.parametrize(("gate_first", "value"), [(True, 1.0), (False, 0.731059)])
def test_groups_are_normalised_apart(gate_first, value):
    x = torch.tensor([1.0, 1, 7, 7], device=DEVICE)
    y = rowfuse.rms_norm(x, (4,), eps=0.0, gate=torch.ones_like(x), gate_first=gate_first, groups=2)
    assert y.tolist() == pytest.approx([value] * 4, abs=2e-6)


@every_dtype
@both_norms
@pytest.mark.parametrize(("width", "affine"), [(40, False), (131, True)])
def test_modulated(dtype, centred, width, affine):
    vector = (width,) if affine else None
    shapes = (2, 3, width), (2, 1, width), (2, 1, width), vector, vector
    check_modulated(centred, *leaves(*shapes, dtype=dtype), offset=1.0)


@both_norms
@pytest.mark.parametrize(
    ("scale", "shift"),
    [
        ((2, 3, 2, 8), (2, 3, 2, 8)),
        ((2, 3, 1, 8), None),
        ((8,), (8,)),
        ((3, 1, 8), (2, 1, 1, 8)),
        ((2, 1, 2, 8), (1,)),
        ((), (2, 1, 1, 1)),
    ],
    ids=str,
)
def test_every_broadcast(centred, scale, shift):
    check_modulated(centred, *leaves((2, 3, 2, 8), scale, shift))


def test_modulated_views_and_types():
    x = normal(2, 4, 16, dtype=BF16)[:, 1:].requires_grad_()
    scale, shift = (t.requires_grad_() for t in normal(2, 1, 96).chunk(6, -1)[1:3])
    check_modulated(True, x, scale, shift)
    scale, shift = *leaves((2, 1, 16), dtype=torch.float16), *leaves((2, 1, 16), dtype=BF16)
    check_modulated(True, x.detach(), scale, shift)
    check_modulated(False, *leaves((2, 3, 2, 8), (2, 1, 1, 8), (2, 8), (2, 8)), row_dims=2)


@pytest.mark.fallback
@both_norms
@pytest.mark.parametrize(("tokens", "dtype"), [(3, torch.float64), (0, torch.float32)])
def test_modulated_in_pytorch(centred, tokens, dtype):
    check_modulated(centred, *leaves((2, tokens, 8), (2, 1, 8), (8,), (8,), (8,), dtype=dtype))


def test_a_modulation_for_each_token():
    x = torch.tensor([[[-1.0, 1], [-1, 1]]], device=DEVICE)
    modulation = x.new_tensor([[[0, 0], [1, 1]]]), torch.zeros_like(x)
    y = rowfuse.layer_norm(x, (2,), eps=0.0, modulation=modulation)
    torch.testing.assert_close(y, x.new_tensor([[[-1, 1], [-2, 2]]]))


@pytest.mark.parametrize("fusion", ["gate", "modulation"])
def test_a_residual_is_added_first(fusion):
    def function(x, residual, other, weight):
        keywords = {fusion: other if fusion == "gate" else (other, None)}
        return rowfuse.rms_norm(x, (16,), weight, 1e-5, residual=residual, **keywords)

    def formula(x, residual, other, weight):
        factor = F.silu(other) if fusion == "gate" else 1 + other
        return norm_formula(False, x + residual, weight) * factor, x + residual

    x, other, weight = leaves((3, 16), (3, 16), (16,), dtype=BF16)
    y, total = assert_follows(function, formula, x, *leaves((3, 16)), other, weight)
    assert (y.dtype, total.dtype) == (BF16, torch.float32)


@pytest.mark.fallback
@pytest.mark.parametrize(("rounding", "value"), [("single", 3.390625), ("llama", 3.40625)])
@pytest.mark.parametrize("wide", [False, True])
def test_rounding_order(rounding, value, wide):
    x = torch.tensor([3, 4], dtype=BF16, device=DEVICE)
    zeros = torch.zeros_like(x, dtype=torch.float32 if wide else BF16)
    keywords = {"eps": 0.0, "rounding": rounding, "residual": zeros}
    # silu(32) is 32 in f32.
    gated, _ = rowfuse.rms_norm(x, (2,), x.new_full((2,), 3), gate=zeros + 32, **keywords)
    modulated, _ = rowfuse.rms_norm(x, (2,), modulation=(zeros + 2, None), **keywords)
    assert (gated[1].item(), modulated[1].item()) == (32 * value, value)


def test_autocast_gives_the_type_of_the_plain_norm():
    x = normal(3, 16, dtype=BF16)
    with torch.autocast(DEVICE, BF16):
        assert rowfuse.rms_norm(x, (16,), gate=x).dtype == F.rms_norm(x, (16,)).dtype
        y = rowfuse.layer_norm(x, (16,), modulation=(x, x))
        assert y.dtype == (F.layer_norm(x, (16,)) * (1 + x) + x).dtype


@pytest.mark.parametrize(
    ("error", "name", "keywords"),
    [
        (TypeError, "gate", lambda x: {"gate": 1.0}),
        (TypeError, "gate", lambda x: {"gate": x.int()}),
        (ValueError, "gate", lambda x: {"gate": x[None]}),
        (ValueError, "groups", lambda x: {"gate": x, "groups": 3}),
        (ValueError, "groups", lambda x: {"groups": 0}),
        (TypeError, "groups", lambda x: {"groups": 2.0}),
        (ValueError, "bias", lambda x: {"gate": x, "bias": x[0]}),
        (ValueError, "inplace", lambda x: {"gate": x, "inplace": True}),
        (ValueError, "modulation", lambda x: {"gate": x, "modulation": (x, x)}),
        (TypeError, "modulation", lambda x: {"modulation": x}),
        (TypeError, "scale", lambda x: {"modulation": (None, x)}),
        (ValueError, "scale", lambda x: {"modulation": (x[:, :4], x)}),
        (TypeError, "shift", lambda x: {"modulation": (x, x.int())}),
        (ValueError, "shift", lambda x: {"modulation": (x, x[:, None])}),
    ],
)
def test_errors(error, name, keywords):
    x = normal(2, 8)
    with pytest.raises(error, match=f"`{name}`"):
        rowfuse.rms_norm(x, (8,), **keywords(x))


def test_the_dit_block_equals_the_plain_one():
    differences = example("dit_block").differences(2, 5, 32, 2, DEVICE)
    assert {"output", "x", "condition", "conditioning.1.weight"} <= differences.keys()
    assert all(each < 1e-5 for each in differences.values()), differences
