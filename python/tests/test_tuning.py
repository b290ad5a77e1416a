import json

import torch
from support import DEVICE
from torch.testing import assert_close

import rowfuse


def step():
    torch.manual_seed(0)
    x = torch.randn(24, 264, device=DEVICE, requires_grad=True)
    weight = torch.randn(264, device=DEVICE, requires_grad=True)
    y = rowfuse.rms_norm(x, (264,), weight, 1e-6)
    return y, *torch.autograd.grad(y.square().sum(), (x, weight))


def test_a_search_fills_the_cache_and_changes_no_result(tmp_path):
    cache, expected = tmp_path / "plans.json", step()
    with rowfuse.autotune(search=False, cache=cache):
        step()
    assert not cache.exists()
    with rowfuse.autotune(cache=cache):
        assert_close(step(), expected, rtol=1e-4, atol=1e-4)
    problems = [entry["key"]["problem"] for entry in json.loads(cache.read_text())["entries"]]
    assert sorted(problem.split()[0] for problem in problems) == ["NormBackward", "NormForward"]


def test_a_stored_plan_is_used_only_while_tuning_is_on(tmp_path):
    cache, default = tmp_path / "plans.json", step()[0]
    with rowfuse.autotune(cache=cache):
        step()
    stored = json.loads(cache.read_text())
    for entry in stored["entries"]:
        # One thread adds a row up in another order, which shows in the last bits.
        entry["plan"] |= {"schedule": "tiled", "threads": 1, "teams": 32, "cluster": 1, "stages": 0}
    cache.write_text(json.dumps(stored))
    with rowfuse.autotune(search=False, cache=cache):
        assert not torch.equal(step()[0], default)
        with rowfuse.autotune(False):
            assert torch.equal(step()[0], default)
    assert torch.equal(step()[0], default)
