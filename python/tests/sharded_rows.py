"""The norms, `glu` and `rope`, of `DTensor`s. Each check takes a mesh."""

from functools import partial

import pytest
import torch
from ranks import P, R, S, Spread, assert_agree, compare
from support import normal

import rowfuse

WIDTH = 12


def leaf(placements, *shape, dtype=torch.float32):
    return Spread(normal(*shape, dtype=dtype, grad=True), placements)


def rms_norm(x, weight, residual=None, **options):
    return rowfuse.rms_norm(x, (WIDTH,), weight, residual=residual, **options)


def layer_norm(x, weight, bias):
    return rowfuse.layer_norm(x, weight.shape, weight, bias)


def gated(x, weight, gate):
    return rms_norm(x, weight, gate=gate, groups=2)


def modulated(x, weight, scale, shift):
    return rms_norm(x, weight, modulation=(scale, shift))


def rope(q, k, cos, sin, q_weight=None, k_weight=None):
    return rowfuse.rope(q, k, cos, sin, q_weight=q_weight, k_weight=k_weight)


def norms(mesh):
    # Two samples leave a third rank none.
    shape, weight, bias = (2, 5, WIDTH), leaf(R, WIDTH), leaf(R, WIDTH)
    for placement in (S(0), S(1), R):
        x = leaf(placement, *shape)
        results, gradients = compare(mesh, rms_norm, x, weight, leaf(placement, *shape))
        assert [each.placements for each in results] == [(placement,)] * 2
        assert gradients[1].placements == (R if placement == R else P,)
        compare(mesh, layer_norm, leaf(placement, *shape, dtype=torch.bfloat16), weight, bias)
    compare(mesh, layer_norm, leaf(S(0), *shape), leaf(R, 5, WIDTH), None)

    compare(mesh, rms_norm, leaf(P, *shape), weight, forward=1)
    compare(mesh, rms_norm, leaf(P, *shape), weight, leaf(S(1), *shape), forward=1, backward=1)
    compare(mesh, rms_norm, leaf(S(2), *shape), leaf(S(0), WIDTH), forward=2)
    compare(mesh, layer_norm, leaf(S(1), *shape), leaf(R, 5, WIDTH), None, forward=1)

    x = Spread(normal(*shape), S(1))
    spread = x.on(mesh).clone()
    with torch.no_grad():
        assert rms_norm(spread, weight.on(mesh), inplace=True) is spread
        assert_agree(spread, rms_norm(x.tensor, weight.tensor))


def gates_and_modulations(mesh):
    shape, weight = (2, 5, WIDTH), leaf(R, WIDTH)
    for placement in (S(0), S(1)):
        x = leaf(placement, *shape)
        compare(mesh, gated, x, weight, leaf(placement, *shape))
        for_samples = leaf(S(0) if placement == S(0) else R, 2, 1, WIDTH)
        compare(mesh, modulated, x, weight, for_samples, leaf(placement, *shape))


def glus(mesh):
    for placement in (S(0), S(1), S(2)):
        gate, up = (leaf(placement, 2, 5, 7) for _ in range(2))
        results, _ = compare(mesh, partial(rowfuse.glu, activation="gelu"), gate, up)
        assert results[0].placements == (placement,)
    compare(mesh, rowfuse.glu, leaf(P, 4, 6), leaf(R, 4, 6), forward=1)


def ropes(mesh):
    weights = leaf(R, 8), leaf(R, 8)
    for placement, samples in ((S(0), 2), (S(1), 1), (S(2), 1)):
        q, k = leaf(placement, 2, 4, 5, 8), leaf(placement, 2, 3, 5, 8)
        tables = normal(samples, 5, 6), normal(samples, 5, 6)
        results, _ = compare(mesh, rope, q, k, *tables)
        assert results[0].transpose(1, 2).is_contiguous()
        compare(mesh, rope, q, k, *(Spread(each, R) for each in tables), *weights)
    for placement in (R, S(1)):
        compare(mesh, rope, leaf(S(1), 2, 4, 5, 8), leaf(placement, 2, 1, 5, 8), *tables, *weights)
    compare(mesh, rope, leaf(S(3), 2, 4, 5, 8), None, *tables, forward=1)


def rows_on_a_grid(grid):
    weight = leaf([R, R], WIDTH)
    for placements, summed in (([S(0), S(1)], (P, P)), ([R, S(0)], (R, P)), ([S(1), S(1)], (P, P))):
        x, residual = (leaf(placements, 3, 5, WIDTH) for _ in range(2))
        _, gradients = compare(grid, rms_norm, x, weight, residual)
        assert gradients[1].placements == summed
    compare(grid, rowfuse.glu, *(leaf([S(0), S(1)], 3, 7) for _ in range(2)))
    q, k = (leaf([S(2), S(1)], 1, 3, 5, 8) for _ in range(2))
    compare(grid, rope, q, k, normal(1, 5, 8), normal(1, 5, 8))


def changes_before_the_backward(pair):
    x, weight = leaf(S(0), 4, WIDTH).on(pair) * 1, leaf(R, WIDTH).on(pair)
    alone, (added, total) = rms_norm(x, weight), rms_norm(x, weight, x)
    x.mul_(2)
    torch.autograd.grad(added.sum(), weight, retain_graph=True)
    total.mul_(2)
    for y in (alone, added):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def results_that_are_on_their_way(pair):
    x, weight = leaf(S(0), 4, WIDTH), normal(WIDTH)
    spread = x.on(pair)
    arriving = spread.redistribute(placements=[R], async_op=True).to_local()
    assert type(arriving) is not torch.Tensor
    y, expected = rms_norm(arriving, weight), rms_norm(x.tensor, weight)
    torch.testing.assert_close(y, expected)
    gradients = (torch.autograd.grad(it.sum(), of)[0] for it, of in ((y, spread), (expected, x[0])))
    assert_agree(*gradients)


ON_ANY_LINE = (norms, gates_and_modulations, glus, ropes)
ON_A_PAIR = (changes_before_the_backward, results_that_are_on_their_way)
ON_A_GRID = (rows_on_a_grid,)
