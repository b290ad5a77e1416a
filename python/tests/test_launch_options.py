"""`batch_invariant` and `sm_margin`. A margin that no GPU can leave shows where it has arrived."""

import pytest
import torch
from models import VOCABULARY, assert_same_run, patched_copy, tiny_model
from support import DEVICE, assert_near, indices, normal
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import rowfuse

TOO_MANY = 100_000
CALLS = {
    "rms_norm": lambda x, **more: rowfuse.rms_norm(x, x.shape[-1:], **more),
    "layer_norm": lambda x, **more: rowfuse.layer_norm(x, x.shape[-1:], **more),
    "rms_norm_fp8": lambda x, **more: (
        rowfuse.rms_norm_fp8(x.detach(), x.shape[-1:], **more).scale_inv
    ),
    "cross_entropy": lambda x, **more: rowfuse.cross_entropy(
        x, x.new_zeros(len(x), dtype=torch.int64), reduction="none", **more
    ),
    "RMSNorm": lambda x, **more: rowfuse.RMSNorm(x.shape[-1], device=DEVICE, **more)(x),
    "LayerNorm": lambda x, **more: rowfuse.LayerNorm(x.shape[-1], device=DEVICE, **more)(x),
    "CrossEntropyLoss": lambda x, **more: rowfuse.CrossEntropyLoss(reduction="none", **more)(
        x, x.new_zeros(len(x), dtype=torch.int64)
    ),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def rows_and_gradients(call, x, **options):
    x = x.clone().requires_grad_()
    y = call(x, **options)
    return (y, *torch.autograd.grad(y, x, y.detach().sin())) if y.requires_grad else (y,)


@every_call
@pytest.mark.parametrize("as_operators", [False, True])
def test_a_row_does_not_depend_on_the_batch(call, as_operators):
    if as_operators:
        call = watched(call)
    # Without the option only about one row in ten has another scale in FP8.
    x = 3 * normal(192, 1001)

    def is_invariant(**options):
        together = rows_and_gradients(call, x, **options)
        alone = zip(*(rows_and_gradients(call, row, **options) for row in x.split(1)), strict=True)
        return all(map(torch.equal, together, map(torch.cat, alone)))

    assert is_invariant(batch_invariant=True)
    # Otherwise these rows would prove nothing.
    assert not is_invariant()


def watched(call):
    """A dispatch mode sends the call through the operators, as compiling does."""

    def through_operators(x, **options):
        with FlopCounterMode(display=False):
            return call(x, **options)

    return through_operators


@every_call
def test_a_margin_changes_no_value_and_reaches_the_launch(call):
    x = normal(5, 64)
    results = (rows_and_gradients(call, x, sm_margin=margin) for margin in (1, 0))
    for found, expected in zip(*results, strict=True):
        assert_near(found, expected)
    for route in (call, watched(call)):
        with pytest.raises(ValueError, match="`sm_margin`"):
            route(x, sm_margin=TOO_MANY)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("parts", ["norms", "loss"])
def test_a_whole_model(family, parts):
    original, tokens = tiny_model(family), indices(VOCABULARY, 2, 7)
    patched = patched_copy(original, batch_invariant=True, sm_margin=1)
    assert_same_run(original, patched, 2e-5)
    assert rowfuse.patch(patched, parts=parts, sm_margin=TOO_MANY) == {}
    with pytest.raises(ValueError, match="`sm_margin`"):
        patched(tokens, labels=tokens)
    assert patched.loss_function.site.batch_invariant


def test_patch_makes_every_kind_of_norm_invariant():
    model = nn.Sequential(
        type(tiny_model("llama").model.norm)(1001), nn.LayerNorm(1001), rowfuse.RMSNorm(1001)
    )
    rowfuse.patch(model.to(DEVICE), batch_invariant=True)
    x = 3 * normal(16, 1001)
    for norm in model:
        assert torch.equal(norm(x), torch.cat([norm(row.clone()) for row in x.split(1)]))
