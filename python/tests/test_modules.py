import copy
import pickle

import pytest
import torch
from support import DEVICE, assert_near, indices, loss_formula, norm_formula, normal
from torch import nn

import rowfuse


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("RMSNorm", (16,)),
        ("RMSNorm", ([4, 16], 0.1)),
        ("RMSNorm", (16, None, False)),
        ("LayerNorm", (16,)),
        ("LayerNorm", ([4, 16], 0.1, True, False)),
        ("LayerNorm", (16, 1e-5, False)),
    ],
)
def test_a_norm_replaces_pytorchs(name, arguments):
    ours, theirs = (getattr(home, name)(*arguments, device=DEVICE) for home in (rowfuse, nn))
    assert isinstance(ours, type(theirs))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    for parameter in theirs.parameters():
        nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    x = normal(3, 4, 16)
    for module in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_near(module(x), theirs(x))
    assert_near(torch.fx.symbolic_trace(nn.Sequential(ours))(x), theirs(x))


@pytest.mark.parametrize("kind", [rowfuse.RMSNorm, rowfuse.LayerNorm])
def test_an_offset_weight_starts_as_the_identity(kind):
    module = kind(16, 1e-5, bias=True, weight_offset=1.0, device="meta").to_empty(device=DEVICE)
    module.reset_parameters()
    assert list(module.state_dict()) == ["weight", "bias"]
    x, residual = normal(3, 16), normal(3, 16)
    y, total = module(x, residual)
    assert torch.equal(total, x + residual)
    assert_near(y, norm_formula(kind is rowfuse.LayerNorm, total))


def test_the_loss_replaces_pytorchs():
    weight, logits, target = normal(9).abs(), normal(5, 9), indices(9, 5)
    options = {"ignore_index": int(target[0]), "reduction": "sum", "label_smoothing": 0.2}
    ours, theirs = (home.CrossEntropyLoss(weight, **options) for home in (rowfuse, nn))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert_near(ours(logits, target), theirs(logits, target))
    extras = {"z_loss": 0.1, "softcap": 2.0}
    found = rowfuse.CrossEntropyLoss(**extras)(logits, target)
    assert_near(found, loss_formula(logits, target, **extras))
