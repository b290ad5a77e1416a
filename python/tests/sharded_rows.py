"""The norms, `glu` and `rope`, of `DTensor`s. Each check takes a mesh."""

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


def rows_on_a_grid(grid):
    weight = leaf([R, R], WIDTH)
    for placements, summed in (([S(0), S(1)], (P, P)), ([R, S(0)], (R, P)), ([S(1), S(1)], (P, P))):
        x, residual = (leaf(placements, 3, 5, WIDTH) for _ in range(2))
        _, gradients = compare(grid, rms_norm, x, weight, residual)
        assert gradients[1].placements == summed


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


ON_ANY_LINE = (norms,)
ON_A_PAIR = (changes_before_the_backward, results_that_are_on_their_way)
ON_A_GRID = (rows_on_a_grid,)
