"""Real processes over gloo, which lets them share one GPU.

To start one takes longer than most checks, so four are started once, and form meshes of two, of
three, and of two by two. The checks are in `sharded_*.py`.
"""

import operator
import subprocess
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from support import DEVICE, needs_gpu
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.distributed_c10d import _resolve_process_group

import rowfuse
from rowfuse._core.operator import Operator

SLOW_IMPORTS = [
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
    "transformers.models.llama.modeling_llama",
    "transformers.models.qwen3.modeling_qwen3",
    "transformers.models.qwen3_moe.modeling_qwen3_moe",
]


def allow_only_kernels():
    """A shard with no elements needs none."""

    def guard(operator, settings, first, *others):
        results = operator.in_torch(settings, first, *others)
        assert first.numel() == 0, f"PyTorch's code ran in place of the kernels of {operator.name}"
        return results

    Operator.fall_back = guard
    del rowfuse._patch.norms.forward.own_forward


def lend_collectives(device):
    """`DTensor` gathers and scatters by functional collectives, and gloo's crash on a GPU."""

    def lend(name, collective, rows):
        def run(tensor, *arguments):
            *_, ranks, group = arguments
            out = tensor.new_empty((rows(len(tensor), ranks), *tensor.shape[1:]))
            collective(out, tensor.contiguous(), group=_resolve_process_group(group))
            return out

        torch.library.impl(f"_c10d_functional::{name}", device, run)

    lend("all_gather_into_tensor", dist.all_gather_into_tensor, operator.mul)
    lend("reduce_scatter_tensor", dist.reduce_scatter_tensor, operator.floordiv)


def checks_on(processes):
    """Each check, with its mesh."""
    import sharded_logits
    import sharded_models
    import sharded_rows

    if processes == 1:
        meshes = [(DeviceMesh(DEVICE, [0]), ["ON_ANY_LINE"])]
    else:
        meshes = [(DeviceMesh(DEVICE, [0, 1]), ["ON_A_PAIR", "ON_ANY_LINE"])]
    if processes == 4:
        grid = DeviceMesh(DEVICE, [[0, 1], [2, 3]], mesh_dim_names=("data", "tensor"))
        meshes += [(DeviceMesh(DEVICE, [1, 2, 3]), ["ON_ANY_LINE"]), (grid, ["ON_A_GRID"])]
    for mesh, lists in meshes:
        for module in (sharded_rows, sharded_logits, sharded_models):
            if mesh.get_coordinate() is not None:
                yield from ((check, mesh) for name in lists for check in getattr(module, name))


def join(rank, processes, store):
    torch.set_num_threads(1)
    if DEVICE == "cuda":
        torch.cuda.set_device(0)
    backend = "nccl" if DEVICE == "cuda" and processes == 1 else "gloo"
    if DEVICE == "cuda" and backend == "gloo":
        lend_collectives(DEVICE)
    dist.init_process_group(backend, f"file://{store}", timedelta(seconds=120), processes, rank)
    allow_only_kernels()


def worker(rank, processes, store):
    join(rank, processes, store)
    for check, mesh in checks_on(processes):
        torch.manual_seed(0)
        check(mesh)
    dist.barrier()
    dist.destroy_process_group()


def test_sharded_calls_and_models_give_the_unsharded_results(tmp_path):
    # A process that may have touched CUDA cannot be forked.
    method = "forkserver" if DEVICE == "cpu" else "spawn"
    torch.multiprocessing.set_forkserver_preload(SLOW_IMPORTS)
    torch.multiprocessing.start_processes(worker, (4, tmp_path / "store"), 4, start_method=method)


@needs_gpu
def test_one_rank_over_nccl(tmp_path):
    torch.multiprocessing.spawn(worker, (1, tmp_path / "store"))


def test_the_package_does_not_import_dtensor():
    code = "import sys, rowfuse; sys.exit('torch.distributed.tensor' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
