"""Test data, and the formulas in f64."""

import math
import runpy
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rowfuse._core.routing import SIMULATE

DEVICE = "cpu" if SIMULATE else "cuda"
DTYPES = [torch.float32, torch.bfloat16, torch.float16]

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=["f32", "bf16", "f16"])
every_format = pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
needs_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")


def normal(*shape, dtype=torch.float32, grad=False):
    return torch.randn(shape, device=DEVICE).to(dtype).requires_grad_(grad)


def indices(classes, *shape):
    return torch.randint(classes, shape, device=DEVICE)


def exact(tensor):
    """A copy in f64 that collects its own gradient."""
    return None if tensor is None else tensor.detach().double().requires_grad_(tensor.requires_grad)


def assert_near(found, expected, dtype=None):
    """Allows one rounding to `dtype`, and f32 arithmetic at the scale of the largest value."""
    relative = torch.finfo(dtype or found.dtype).eps
    scale = expected.abs().max().item() if expected.numel() else 0.0
    subnormal = relative * torch.finfo(dtype or found.dtype).smallest_normal
    torch.testing.assert_close(
        found.double(), expected.double(), rtol=relative, atol=1e-5 * scale + subnormal
    )


def assert_near_in_norm(found, expected, tolerance):
    """For results that went through many roundings."""
    assert found.shape == expected.shape
    error, size = (found.double() - expected.double()).norm(), expected.double().norm()
    assert error <= tolerance * size, f"{found.dtype} {list(found.shape)} is off by {error / size}"


def assert_rounded(data, expected):
    """Within half a step of the FP8 format, and a little for f32 arithmetic."""
    info = torch.finfo(data.dtype)
    bound = 0.501 * info.eps * expected.abs().clamp(min=info.smallest_normal)
    assert ((data.double() - expected).abs() <= bound).all()


def assert_same_gradients(tensors, references):
    for tensor, reference in zip(tensors, references, strict=True):
        if tensor is not None:
            assert (tensor.grad is None) == (reference.grad is None)
            if tensor.grad is not None:
                assert_near(tensor.grad, reference.grad)


def nodes(tensor):
    """How often each of our autograd nodes is in its history."""
    pending, seen = [tensor.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [each for each, _ in node.next_functions]
    names = (each.name().removesuffix("Backward") for each in seen)
    return Counter(name.removeprefix("Rowfuse") for name in names)


def norm_formula(centred, x, weight=None, bias=None, eps=1e-5, offset=0.0, row_dims=1):
    dims = list(range(-row_dims, 0))
    x = x.double()
    x = x - x.mean(dims, keepdim=True) if centred else x
    y = x / (x.square().mean(dims, keepdim=True) + eps).sqrt()
    y = y if weight is None else y * (weight.double() + offset)
    return y if bias is None else y + bias.double()


def loss_formula(logits, target, weight=None, reduction="mean", z_loss=0.0, softcap=None, **rest):
    logits = logits.double()
    weight = None if weight is None else weight.double()
    logits = logits if softcap is None else softcap * (logits / softcap).tanh()
    valid = target != rest.get("ignore_index", -100)
    rows = F.cross_entropy(logits, target.long(), weight, reduction="none", **rest)
    rows = rows + z_loss * logits.logsumexp(1).square() * valid
    if reduction == "none":
        return rows
    count = valid.sum() if weight is None else weight[target[valid].long()].sum()
    return rows.sum() / count if reduction == "mean" else rows.sum()


def glu_formula(gate, up, activation="silu", limit=None):
    gate, up = gate.double(), up.double()
    if activation == "clamped":
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return (up + 1) * gate / (1 + (-1.702 * gate).exp())
    share = {
        "silu": lambda: 1 / (1 + (-gate).exp()),
        "gelu": lambda: (1 + (gate / math.sqrt(2)).erf()) / 2,
        "gelu_tanh": lambda: (
            (1 + (math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)).tanh()) / 2
        ),
    }
    return gate * share[activation]() * up


def assert_follows(function, formula, *tensors):
    """Compares the results, and their gradients for the tensors that need one."""
    references = [exact(tensor) for tensor in tensors]
    found, expected = (
        [each for each in (out if isinstance(out, tuple) else [out]) if each is not None]
        for out in (function(*tensors), formula(*references))
    )
    for result, reference in zip(found, expected, strict=True):
        assert_near(result, reference)
    if any(each.requires_grad for each in expected):
        used = [place for place, each in enumerate(expected) if each.requires_grad]
        upstream = [normal(*found[place].shape, dtype=found[place].dtype) for place in used]
        torch.autograd.backward([found[place] for place in used], upstream)
        torch.autograd.backward([expected[place] for place in used], [t.double() for t in upstream])
        assert_same_gradients(tensors, references)
    return found


class Recorder(TorchDispatchMode):
    """Notes the calls of our operators."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "rowfuse":
            self.calls.append((operator, arguments, keywords))
        return operator(*arguments, **keywords or {})


def checked_operators(call):
    """Runs `opcheck` on those of a call and of its backward, and returns their names."""
    with Recorder() as recorder:
        results = [each for each in tree_leaves(call()) if each is not None and each.requires_grad]
        if results:
            sum(each.sum() for each in results).backward()
    for operator, arguments, _ in recorder.calls:
        is_backward = operator.name().endswith("_backward")

        def leaf(tensor, is_backward=is_backward):
            return tensor.detach().requires_grad_(tensor.requires_grad and not is_backward)

        torch.library.opcheck(operator, tree_map_only(torch.Tensor, leaf, arguments))
    return [operator.name().removeprefix("rowfuse::") for operator, _, _ in recorder.calls]


@contextmanager
def stops_at_a_bad_target():
    """At once on the CPU. On a GPU, before an optimiser's step changes anything."""
    parameter = normal(1, grad=True)
    before, parameter.grad = parameter.item(), torch.ones_like(parameter)
    with pytest.raises(IndexError, match="out of bounds"):  # noqa: PT012
        yield
        torch.optim.SGD([parameter], 1.0).step()
    assert parameter.item() == before


def example(name):
    """The module of a script in examples/."""
    return SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "examples" / f"{name}.py"))
