"""Patched models under each kind of parallelism, against one unpatched process."""

import copy
import re
from functools import cache
from unittest.mock import patch

import pytest
import torch
from models import VOCABULARY, tiny_model
from ranks import R, S, collectives
from support import assert_near, assert_near_in_norm, indices, normal
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel
from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES

import rowfuse
from rowfuse._core.cards import has_products
from rowfuse._ops import scaled


def train(model, tokens, has_logits=True, **keywords):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    for _ in range(2):
        optimiser.zero_grad()
        output = model(tokens, labels=tokens, **keywords)
        assert ("logits" in output) == has_logits
        output.loss.backward()
        optimiser.step()
    return output.loss


def assert_has_our_nodes(loss):
    seen, pending = set(), [loss.grad_fn]
    while pending:
        seen.add(node := pending.pop())
        pending += [each for each, _ in node.next_functions if each and each not in seen]
    names = " ".join(node.name().lower() for node in seen)
    for operation in ("norm", "glu", "rope"):
        assert re.search(f"rowfuse_?{operation}", names), f"no {operation} in {names}"


@cache
def reference(family):
    """The model, two samples, and the gradients after they have trained it."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        sizes = {"num_attention_heads": 6, "num_key_value_heads": 6, "hidden_size": 24}
        start, tokens = tiny_model(family, **sizes), indices(VOCABULARY, 2, 6)
    trained = copy.deepcopy(start)
    train(trained, tokens)
    return start, tokens, [each.grad for each in trained.parameters()]


def fresh(family):
    return copy.deepcopy(reference(family)[0])


def assert_trains_alike(model, family, has_logits, data_mesh=None, **keywords):
    _, tokens, gradients = reference(family)
    if data_mesh is not None:
        tokens = tokens.chunk(data_mesh.size())[data_mesh.get_local_rank()]
    loss = train(model, tokens, has_logits, **keywords)
    for found, expected in zip(model.parameters(), gradients, strict=True):
        whole = found.grad.full_tensor() if isinstance(found.grad, DTensor) else found.grad
        assert_near_in_norm(whole, expected, 1e-4)
    return loss


def with_fsdp(model, mesh, *units):
    for module in (*model.model.layers, *units, model):
        fully_shard(module, mesh=mesh)
    return model


def data_parallel(pair):
    for fused_head in (False, True):
        for_ddp, before, after = (fresh("qwen3") for _ in range(3))
        for model in (for_ddp, before, with_fsdp(after, pair)):
            patched = rowfuse.patch(model, fused_head=fused_head)
            assert len(patched) >= 6
            assert ("lm_head" in patched) == fused_head
        # As Accelerate shards a head.
        with_fsdp(before, pair, *[[before.model.norm, before.lm_head]] * fused_head)
        for model in (
            DistributedDataParallel(for_ddp, process_group=pair.get_group()),
            before,
            after,
        ):
            assert_trains_alike(model, "qwen3", not fused_head, pair)

    start, tokens, _ = reference("qwen3")
    model, policy = fresh("qwen3"), MixedPrecisionPolicy(output_dtype=torch.bfloat16)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    rowfuse.patch(model, fused_head=True)
    fully_shard(model.lm_head, mesh=pair, mp_policy=policy)
    output = with_fsdp(model, pair)(tokens, labels=tokens)
    assert output.logits is None
    assert_near_in_norm(output.loss, start(tokens, labels=tokens).loss, 1e-5)


def with_sequence_parallelism(model, mesh, is_local=True, **head):
    """Between the blocks, each rank has some of the tokens. Unless `is_local`, the MLP's
    projections stay `DTensor`s."""
    blocks = {
        "input_layernorm": SequenceParallel(),
        "post_attention_layernorm": SequenceParallel(),
        "self_attn": PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": S(1)},
            desired_input_kwarg_layouts={"hidden_states": R},
        ),
        "mlp": PrepareModuleInput(input_layouts=S(1), desired_input_layouts=R),
        **{f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"},
        **{
            f"mlp.{name}_proj": ColwiseParallel(use_local_output=is_local)
            for name in ("gate", "up")
        },
        "self_attn.o_proj": RowwiseParallel(output_layouts=S(1)),
        "mlp.down_proj": RowwiseParallel(output_layouts=S(1)),
    }
    plan = {
        "model.embed_tokens": RowwiseParallel(input_layouts=R, output_layouts=S(1)),
        "model.norm": SequenceParallel(),
        "lm_head": ColwiseParallel(input_layouts=S(1), **head),
        **{f"model.layers.*.{name}": style for name, style in blocks.items()},
    }
    return parallelize_module(model, mesh, plan, src_data_rank=None)


def whole_sequence():
    """The model would count only a rank's own tokens. With no mask, its attention is causal."""
    tokens = reference("llama")[1]
    return {"position_ids": torch.arange(tokens.shape[1], device=tokens.device)[None]}


def tensor_parallel(mesh):
    for fused_head, head, is_patched_first in (
        (False, {"use_local_output": False}, True),
        (False, {"output_layouts": R}, False),
        (True, {"use_local_output": False}, False),
        (True, {"output_layouts": R}, True),
    ):
        model = fresh("llama")
        if is_patched_first:
            rowfuse.patch(model, fused_head=fused_head)
        rowfuse.patch(
            with_sequence_parallelism(model, mesh, fused_head, **head), fused_head=fused_head
        )
        loss = assert_trains_alike(model, "llama", not fused_head, **whole_sequence())
        assert_has_our_nodes(loss)


def attention_of_dtensors(pair):
    """The model's own rotation would refuse its plain tables."""
    model = fresh("qwen3")
    attention, x = model.model.layers[0].self_attn, normal(1, 6, 24)
    tables = model.model.rotary_emb(x, torch.arange(6, device=x.device)[None])
    expected = attention(x, tables, None, is_causal=False)[0]
    rowfuse.patch(model)
    plan = {f"{name}_proj": ColwiseParallel(use_local_output=False) for name in "qkv"}
    plan |= {f"{name}_norm": SequenceParallel(sequence_dim=2) for name in "qk"}
    parallelize_module(attention, pair, plan | {"o_proj": RowwiseParallel()}, src_data_rank=None)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert_near_in_norm(attention(x, tables, None, is_causal=False)[0], expected, 1e-5)


def head_alone_in_parallel(pair):
    start, tokens, _ = reference("llama")
    count = tokens.new_tensor(7)
    expected = start(tokens, labels=tokens, num_items_in_batch=count).loss
    for style, fused_head in (
        (ColwiseParallel(use_local_output=False), False),
        (ColwiseParallel(use_local_output=False), True),
        (ColwiseParallel(output_layouts=R), True),
    ):
        model = parallelize_module(fresh("llama"), pair, {"lm_head": style}, src_data_rank=None)
        rowfuse.patch(model, fused_head=fused_head)
        with collectives(pair, 1):
            loss = model(tokens, labels=tokens, num_items_in_batch=count).loss
        assert_near(loss.to_local() if isinstance(loss, DTensor) else loss, expected)
        # The gradient of the head's input.
        with collectives(pair, 1):
            loss.backward()
        if not tokens.is_cuda:
            with pytest.raises(IndexError, match="out of bounds"):
                model(tokens, labels=tokens + VOCABULARY)

    sliced = parallelize_module(
        fresh("llama"), pair, {"lm_head": ColwiseParallel()}, src_data_rank=None
    )
    assert "lm_head" not in rowfuse.patch(sliced, fused_head=True)

    model, style = fresh("llama"), ALL_PARALLEL_STYLES["colwise_gather_output"]
    style.shard_param(model.lm_head, "weight", pair)
    style.install_forward(model.lm_head, pair)
    assert "lm_head" in rowfuse.patch(model, fused_head=True)
    assert_trains_alike(model, "llama", False)


def tensor_parallel_with_fsdp(grid):
    for fused_head in (False, True):
        model = fresh("llama")
        rowfuse.patch(model, fused_head=fused_head)
        with_sequence_parallelism(model, grid["tensor"], use_local_output=False)
        with_fsdp(model, grid["data"], *[model.lm_head] * fused_head)
        loss = assert_trains_alike(model, "llama", not fused_head, grid["data"], **whole_sequence())
        assert_has_our_nodes(loss)


def split_the_experts(block, mesh):
    """As Transformers' plans do. Since 5.17 they have come to send the tokens to the experts."""
    for name in ("gate_up_proj", "down_proj"):
        ALL_PARALLEL_STYLES["grouped_gemm"].shard_param(block.experts, name, mesh)
    if "ep_dispatch_experts" in ALL_PARALLEL_STYLES:
        style = ALL_PARALLEL_STYLES["ep_dispatch_experts"]
        style.install_forward(block.experts, mesh, tp_mesh=mesh, ep_implementation="all_reduce")
    else:
        ALL_PARALLEL_STYLES["ep_router"].install_forward(block.gate, mesh)
        ALL_PARALLEL_STYLES["moe_tp_experts"].install_forward(
            block.experts, mesh, is_expert_parallel=True
        )


def sharded_experts(pair):
    x = normal(1, 6, 32, dtype=torch.bfloat16, grad=True)
    if not has_products(x):
        return
    whole = tiny_model("qwen3_moe", num_experts=4, num_local_experts=4).model.layers[0].mlp
    expected = torch.autograd.grad(whole.bfloat16()(x).square().sum(), [x, *whole.parameters()])
    for shard in (split_the_experts, lambda block, mesh: fully_shard(block.experts, mesh=mesh)):
        for is_patched_first in (False, True):
            block, x.grad = copy.deepcopy(whole), None
            if is_patched_first:
                rowfuse.patch(block)
            shard(block, pair)
            rowfuse.patch(block)
            block(x).square().sum().backward()
            assert rowfuse.report(block).fused == {"experts": 1}
            for found, right in zip([x, *block.parameters()], expected, strict=True):
                is_spread = isinstance(found.grad, DTensor)
                assert_near_in_norm(
                    found.grad.full_tensor() if is_spread else found.grad, right, 0.04
                )


def fp8_with_fsdp(pair):
    """The weight is cast after each gather, so an optimiser's step on its shards is seen."""
    x = normal(3, 128, dtype=torch.bfloat16, grad=True)
    if not has_products(x):
        return
    whole = torch.nn.Sequential(torch.nn.Linear(128, 128)).to(x.device, x.dtype)
    sharded = copy.deepcopy(whole)
    with patch.multiple(scaled, WORK_PER_BYTE=0, LEAST_WORK=0):
        for model in whole, sharded:
            rowfuse.patch(model, fp8=True)
        fully_shard(sharded, mesh=pair)
        results = []
        for model in whole, sharded:
            model(x).square().sum().backward()
            torch.optim.SGD(model.parameters(), lr=0.01, foreach=False).step()
            results.append(model(x))
            assert rowfuse.report(model).fused == {"0": 2}
    assert torch.equal(*results)


ON_ANY_LINE = (tensor_parallel,)
ON_A_PAIR = (
    data_parallel,
    attention_of_dtensors,
    head_alone_in_parallel,
    sharded_experts,
    fp8_with_fsdp,
)
ON_A_GRID = (tensor_parallel_with_fsdp,)
