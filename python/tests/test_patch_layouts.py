"""A result lies in memory as it would unpatched. Else a `view` of it fails, or a write to a
`reshape` of it goes to a copy."""

import pytest
import torch.nn.functional as F
from models import assert_same_results, fused_parts, patched_copy, randomised
from support import normal
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb


def compare(original, *inputs):
    """Returns the parts that ran fused."""
    patched = patched_copy(randomised(original))
    found, expected = patched(*inputs), original(*inputs)
    assert [each.stride() for each in found] == [each.stride() for each in expected]
    assert_same_results(found, expected, 2e-5)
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
