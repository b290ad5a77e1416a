"""What the checks that run in several processes share."""

from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from support import assert_near_in_norm
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

R, P, S = Replicate(), Partial(), Shard


class Spread(NamedTuple):
    """An argument that is the same on all ranks, and the placements that its `DTensor` gets."""

    tensor: torch.Tensor
    placements: Any

    def on(self, mesh):
        placements = self.placements if isinstance(self.placements, list) else [self.placements]
        settled = [R if each == P else each for each in placements]
        spread = distribute_tensor(self.tensor.detach(), mesh, settled, src_data_rank=None)
        if P in placements:
            local = spread.to_local() / mesh.size(placements.index(P))
            spread = type(spread).from_local(local, mesh, placements)
        return spread.detach().requires_grad_(self.tensor.requires_grad)


@contextmanager
def collectives(mesh, expected):
    """Demands so many on the groups of the mesh. None allows any number, as does a lone rank."""

    def count():
        return sum(group._get_sequence_number_for_group() for group in mesh.get_all_groups())

    before, expected = count(), expected if mesh.size() > 1 else None
    yield
    assert expected in (None, count() - before), f"{count() - before} collectives, not {expected}"


def assert_agree(found, expected, rounded_to=None):
    """NaN and infinities must be in the same places."""
    found = found.full_tensor()
    assert found.dtype == expected.dtype
    if not expected.is_floating_point():
        assert torch.equal(found, expected)
        return
    is_finite = expected.isfinite()
    odd = [each[~is_finite] for each in (found, expected)]
    torch.testing.assert_close(*odd, equal_nan=True)
    tolerance = max(1e-5, 2 * torch.finfo(rounded_to or found.dtype).eps)
    assert_near_in_norm(found[is_finite], expected[is_finite], tolerance)


def compare(mesh, function, *arguments, forward=0, backward=0, rounded_to=None):
    """Holds `function` of `DTensor`s against its result on whole tensors, and counts collectives.
    Returns the results and the gradients. `rounded_to` is a narrower type on the way to them."""

    def run(inputs, forward):
        with collectives(mesh, forward):
            results = function(*inputs)
        results = [results] if isinstance(results, torch.Tensor) else list(results)
        return [each for each in results if each is not None]

    def gradients(results, inputs, upstream):
        wanted = [each for each in inputs if getattr(each, "requires_grad", False)]
        results = [each for each in results if each.requires_grad]
        return torch.autograd.grad(results, wanted, upstream) if wanted else ()

    whole = [each.tensor if isinstance(each, Spread) else each for each in arguments]
    spread = [each.on(mesh) if isinstance(each, Spread) else each for each in arguments]
    expected, found = run(whole, 0), run(spread, forward)
    upstream = [torch.rand_like(each) + 0.5 for each in expected if each.requires_grad]
    placements = [list(each.placements) for each in found if each.requires_grad]
    spread_upstream = [Spread(*each).on(mesh) for each in zip(upstream, placements, strict=True)]
    with collectives(mesh, backward):
        found_gradients = gradients(found, spread, spread_upstream)
    expected += gradients(expected, whole, upstream)
    for ours, theirs in zip([*found, *found_gradients], expected, strict=True):
        assert_agree(ours.detach(), theirs.detach(), rounded_to)
    return found, found_gradients
