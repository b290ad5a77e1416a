"""A result lies in memory as it would unpatched. Else a `view` of it fails, or a write to a
`reshape` of it goes to a copy."""

import pytest
import torch
import torch.nn.functional as F
from models import assert_same_results, fused_parts, patched_copy, randomised
from support import DEVICE, normal
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb, rotate_half
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm


def compare(original, *inputs, tolerance=2e-5):
    """Returns the parts that ran fused."""
    patched = patched_copy(randomised(original))
    found, expected = patched(*inputs), original(*inputs)
    assert [each.stride() for each in found] == [each.stride() for each in expected]
    assert_same_results(found, expected, tolerance)
    return fused_parts(patched)


class Densifying(LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x.contiguous())


class Attention(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.q, self.k = nn.Linear(32, 32), nn.Linear(32, 32)
        self.q_norm, self.k_norm = norm(16), norm(16)


class NormsFirst(Attention):
    def forward(self, x, cos, sin):
        q = self.q_norm(self.q(x).view(2, 5, -1, 16)).transpose(1, 2)
        k = self.k_norm(self.k(x).view(2, 5, -1, 16)).transpose(1, 2)
        return apply_rotary_pos_emb(q, k, cos, sin)


class NormsLast(Attention):
    def forward(self, x, cos, sin):
        q = self.q_norm(self.q(x).view(2, 5, -1, 16).transpose(1, 2))
        k = self.k_norm(self.k(x).view(2, 5, -1, 16).transpose(1, 2))
        return apply_rotary_pos_emb(q, k, cos, sin)


class NormsBetween(Attention):
    def forward(self, x, cos, sin):
        q = self.q_norm(self.q(x).view(2, 2, 5, 16).transpose(1, 2)).transpose(1, 2)
        k = self.k_norm(self.k(x).view(2, 2, 5, 16).transpose(1, 2)).transpose(1, 2)
        return apply_rotary_pos_emb(q, k, cos, sin)


@pytest.mark.parametrize("norm", [LlamaRMSNorm, Densifying, nn.RMSNorm])
@pytest.mark.parametrize("kind", [NormsFirst, NormsLast, NormsBetween])
def test_rotated_heads_lie_as_their_norms_leave_them(kind, norm):
    angles = normal(2, 5, 8).repeat(1, 1, 2)
    parts = compare(kind(norm), normal(2, 5, 32), angles.cos(), angles.sin())
    assert (parts["rope"], parts["norms"]) == (1, 2)


def rotary_with_a_rest(q, k, cos, sin):
    width = cos.size(-1)
    turned = apply_rotary_pos_emb(q[..., :width], k[..., :width], cos, sin)
    if width == q.size(-1):
        return turned
    return torch.cat([turned[0], q[..., width:]], -1), torch.cat([turned[1], k[..., width:]], -1)


def rotary_with_a_dense_key(q, k, cos, sin):
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return q * cos + rotate_half(q) * sin, (k * cos + rotate_half(k) * sin).contiguous()


class WithARest(Attention):
    def forward(self, q, k, cos, sin):
        return rotary_with_a_rest(self.q_norm(q).transpose(1, 2), k, cos, sin)


class WithADenseKey(Attention):
    def forward(self, q, k, cos, sin):
        return rotary_with_a_dense_key(self.q_norm(q).transpose(1, 2), k, cos, sin)


@pytest.mark.parametrize(
    ("kind", "width", "expanded", "is_fused"),
    [
        (WithARest, 16, None, True),
        (WithARest, 8, None, False),
        (WithADenseKey, 16, None, False),
        *((WithARest, 16, dim, False) for dim in range(3)),
    ],
)
def test_a_rotation_that_would_lie_otherwise_runs_itself(kind, width, expanded, is_fused):
    q, k = normal(2, 2, 5, 3, 16)
    k = k if expanded is None else k.narrow(expanded, 0, 1).expand_as(k)
    parts = compare(kind(LlamaRMSNorm), q, k.transpose(1, 2), *normal(2, 2, 5, width))
    assert parts["rope"] == is_fused


def rotary_from_the_left(q, k, cos, sin):
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return cos * q + sin * rotate_half(q), cos * k + sin * rotate_half(k)


class FromTheLeft(Attention):
    def forward(self, q, k, cos, sin):
        return rotary_from_the_left(self.q_norm(q).transpose(1, 2), k, cos, sin)


@pytest.mark.parametrize("turned", ["heads", "tables"])
@pytest.mark.parametrize("kind", [FromTheLeft, WithARest])
def test_a_rotation_lies_as_its_left_factors(kind, turned):
    heads, tables = normal(2, 3, 3, 2, 16), normal(2, 3, 3, 16)
    q, k = heads.transpose(1, 2) if turned == "heads" else heads
    cos, sin = tables.transpose(1, 2) if turned == "tables" else tables
    parts = compare(kind(LlamaRMSNorm), q, k.transpose(1, 2), cos, sin)
    assert parts["rope"] == (kind is WithARest)


class Widening(LlamaRMSNorm):
    def forward(self, x):
        return F.rms_norm(x.float(), [16], self.weight.float(), self.variance_epsilon)


@pytest.mark.parametrize("step", [1, -1])
def test_rotated_heads_keep_the_dtypes_of_unlike_norms(step):
    original = NormsFirst(Olmo2RMSNorm)
    original.q_norm, original.k_norm = [Olmo2RMSNorm(16), Widening(16)][::step]
    tables = normal(2, 2, 5, 16, dtype=torch.bfloat16)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert compare(original, normal(2, 5, 32), *tables, tolerance=2e-2)["norms"] == 2


class Alone(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm = norm(16)

    def forward(self, *inputs):
        return [self.norm(*inputs)]


@pytest.mark.parametrize("order", [(0, 0), (0, 1), (1, 2)], ids=str)
@pytest.mark.parametrize("expanded", range(3))
def test_a_norm_of_an_expanded_input(expanded, order):
    whole = normal(3, 3, 3, 16)
    x = whole.narrow(expanded, 0, 1).expand_as(whole).transpose(*order)
    assert compare(Alone(LlamaRMSNorm), x)["norms"] == 1


class GatedNorm(LlamaRMSNorm):
    def forward(self, x, gate):
        return F.silu(gate) * F.rms_norm(x, [16], self.weight, self.variance_epsilon)


@pytest.mark.fallback
@pytest.mark.parametrize("order", [(0, 0), (0, 1)], ids=str)
def test_a_gated_norm_lies_as_its_left_factor(order):
    x, gate = normal(2, 3, 3, 16)
    assert compare(Alone(GatedNorm), x, gate.transpose(*order))["norms"] == (order == (0, 0))


class Products(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(16, 16) for _ in range(3))
        self.norm = nn.LayerNorm(16, elementwise_affine=False)


class GateFirst(Products):
    def forward(self, x, order):
        return [F.silu(self.gate(x)) * self.up(x).transpose(*order)]


class UpFirst(Products):
    def forward(self, x, order):
        return [self.up(x).transpose(*order) * F.silu(self.gate(x))]


class TurnedGate(Products):
    def forward(self, x, order):
        return [self.up(x) * F.silu(self.gate(x).transpose(*order))]


@pytest.mark.parametrize("order", [(0, 0), (0, 1), (1, 2)], ids=str)
@pytest.mark.parametrize("kind", [GateFirst, UpFirst, TurnedGate])
def test_a_gated_product_lies_as_its_left_factor(kind, order):
    parts = compare(kind(), normal(16, 16, 16), order)
    assert parts["mlp"] or order != (0, 0)


class ScaleFirst(Products):
    def forward(self, x, scale, shift):
        return [(1 + scale) * self.norm(x) + shift]


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)], ids=str)
def test_a_modulated_norm_lies_as_its_left_factor(order, tokens):
    scale = normal(2, tokens, 16).permute(order).contiguous().permute(order)
    parts = compare(ScaleFirst(), normal(2, 5, 16), scale, normal(2, 1, 16))
    assert parts["modulation"] or (order, tokens) != ((0, 1, 2), 1)


class Residual(Products):
    def forward(self, x, skip):
        total = skip + self.down(F.silu(self.gate(x)) * self.up(x))
        again = skip + self.up(x)
        return total, self.norm(again), again


@pytest.mark.parametrize("turned", [0, 1, None])
def test_a_sum_lies_as_its_left_term(turned):
    inputs = [normal(4, 4, 16).transpose(0, int(each == turned)) for each in range(2)]
    parts = compare(Residual(), *inputs)
    assert parts["residual"] or turned == 1
