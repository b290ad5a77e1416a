"""The tests run on the GPU, or on the simulator if there is none or ROWFUSE_SIM is 1."""

import os

import pytest
import torch

# The package reads this when it is imported.
os.environ.setdefault("ROWFUSE_SIM", "0" if torch.cuda.is_available() else "1")
torch.set_num_threads(1)


def pytest_report_header():
    from support import DEVICE

    where = torch.cuda.get_device_name() if DEVICE == "cuda" else "the CPU simulator"
    return f"rowfuse runs on {where}, with torch {torch.__version__}"


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def only_kernels(request, monkeypatch):
    """A test that compared PyTorch with itself would prove nothing, so it has to say so."""
    from rowfuse._core.operator import Operator
    from rowfuse._patch.norms import forward

    def refuse(*arguments):
        pytest.fail("the call went to PyTorch's code, not to the kernels")

    if not request.node.get_closest_marker("fallback"):
        monkeypatch.setattr(Operator, "fall_back", refuse)
        monkeypatch.setattr(forward, "own_forward", refuse)


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    # The caches know our operators by name alone, and would hide a change to their backward.
    with torch.compiler.config.patch(force_disable_caches=True):
        yield


@pytest.fixture
def own_products(monkeypatch):
    """Sends products of any size to our kernels. Gives the count of each kernel's launches."""
    from collections import Counter

    from support import normal

    from rowfuse._core.cards import has_products
    from rowfuse._ops import joined
    from rowfuse._ops.divergence import of_heads
    from rowfuse._ops.head import epilogue

    if not has_products(normal(1)):
        pytest.skip("needs Hopper")
    counts = Counter()

    def counting(name, kernel):
        return lambda *operands: (counts.update([name.strip("_").lower()]), kernel(*operands))[1]

    for module, names in (
        (joined, ("_JOINED", "_GATED", "_UNGATED", "LEAST_WORK", "LEAST_ROWS")),
        (epilogue, ("_LOSS", "_LOG_PROBS", "_LOG_PROBS_BACKWARD", "LEAST_WEIGHTS")),
        (of_heads, ("_DIVERGENCE",)),
    ):
        for name in names:
            own = getattr(module, name)
            monkeypatch.setattr(module, name, counting(name, own) if callable(own) else 1)
    return counts
