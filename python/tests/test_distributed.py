"""Two processes over gloo, which lets them share one GPU."""

import copy
from datetime import timedelta

import torch
import torch.distributed as dist
from models import VOCABULARY, tiny_model
from support import DEVICE, assert_near_in_norm, indices
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import rowfuse

PROCESSES = 2


def with_ddp(model):
    rowfuse.patch(model)
    return DistributedDataParallel(model)


def with_fsdp(model, *units):
    mesh = DeviceMesh.from_group(dist.group.WORLD, DEVICE)
    for module in (*model.model.layers, *units, model):
        fully_shard(module, mesh=mesh)
    return model


def patched_before_fsdp(model):
    rowfuse.patch(model)
    return with_fsdp(model)


def patched_after_fsdp(model):
    assert len(rowfuse.patch(with_fsdp(model))) == 6
    return model


def head_with_ddp(model):
    assert "lm_head" in rowfuse.patch(model, fused_head=True)
    return DistributedDataParallel(model)


def head_after_fsdp(model):
    assert "lm_head" in rowfuse.patch(with_fsdp(model), fused_head=True)
    return model


def head_sharded_as_accelerate_does(model):
    rowfuse.patch(model, fused_head=True)
    return with_fsdp(model, [model.model.norm, model.lm_head])


FUSING = (head_with_ddp, head_after_fsdp, head_sharded_as_accelerate_does)


def train(model, tokens, has_logits=True):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimiser.zero_grad()
        output = model(tokens, labels=tokens)
        assert ("logits" in output) == has_logits
        output.loss.backward()
        optimiser.step()


def worker(rank, store):
    if DEVICE == "cuda":
        torch.cuda.set_device(0)
    dist.init_process_group(
        f"{DEVICE}:gloo", f"file://{store}", timedelta(seconds=60), PROCESSES, rank
    )
    # A call that missed the kernels would fail.
    del rowfuse._fallback.normalise, rowfuse._fallback.cross_entropy
    del rowfuse._patch.norms.forward.own_forward
    torch.manual_seed(0)
    start, tokens = tiny_model("qwen3"), indices(VOCABULARY, PROCESSES, 7)
    expected = copy.deepcopy(start)
    train(expected, tokens)
    for distribute in (with_ddp, patched_before_fsdp, patched_after_fsdp, *FUSING):
        model = distribute(copy.deepcopy(start))
        train(model, tokens[rank : rank + 1], distribute not in FUSING)
        for found, whole in zip(model.parameters(), expected.parameters(), strict=True):
            if isinstance(model, DistributedDataParallel):
                assert_near_in_norm(found.grad, whole.grad, 1e-4)
            else:
                assert_near_in_norm(found.grad.to_local(), whole.grad.chunk(PROCESSES)[rank], 1e-4)
    dist.destroy_process_group()


def test_ddp_and_fsdp2_train_as_one_unpatched_process_does(tmp_path):
    torch.multiprocessing.spawn(worker, (tmp_path / "store",), PROCESSES)
