"""Models with fused MLPs, attention and residual adds do what they did before."""

import copy
import gc
import pickle
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from models import (
    VOCABULARY,
    assert_all_ran,
    assert_same_results,
    assert_same_run,
    fused_parts,
    gradients,
    patched_copy,
    run,
    tiny_model,
)
from support import DEVICE, assert_near_in_norm, indices, nodes, normal
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from transformers import DynamicCache, masking_utils

import rowfuse

PARTIAL = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}


def nodes_of(model):
    return nodes(model(indices(VOCABULARY, 2, 7)).logits)


def pair(family="qwen3", **changes):
    original = tiny_model(family, **{"num_key_value_heads": 1} | changes)
    return original, patched_copy(original)


# With the lone norms and the adds that remain in the history.
@pytest.mark.parametrize(
    ("family", "changes", "norms", "adds"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}, 1, 0),
        ("mistral", {"hidden_act": "gelu_new"}, 1, 0),
        ("qwen2", {"hidden_act": "swish"}, 1, 0),
        ("qwen3", {"num_hidden_layers": 2}, 1, 0),
        ("gemma2", {"attn_logit_softcapping": None}, 3, 1),
        ("gemma3_text", {}, 3, 1),
        ("phi3", {"rope_parameters": PARTIAL}, 1, 0),
        ("olmo2", {}, 5, 2),
        ("glm4", {}, 3, 1),
        ("granite", {"residual_multiplier": 0.3}, 1, 1),
    ],
)
def test_a_family(family, changes, norms, adds):
    original, patched = pair(family, **changes)
    layers = original.config.num_hidden_layers
    original.config._attn_implementation = patched.config._attn_implementation = "sdpa"
    with sdpa_kernel(SDPBackend.MATH):
        found = nodes(patched.model(indices(VOCABULARY, 1, 3)).last_hidden_state)
    assert (found["Linears"], found["Rope"]) == (3 * layers, layers)
    assert found["Norm"] == norms
    # That attention adds its mask.
    assert found["AddBackward0"] == adds + layers
    assert_same_run(original, patched, 2e-5)
    assert_all_ran(patched)
    with torch.no_grad():
        tokens = indices(VOCABULARY, 2, 7)
        assert_near_in_norm(patched(tokens).logits, original(tokens).logits, 2e-5)


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text"])
def test_rope_reads_q_and_k_as_their_linears_give_them(family):
    _, model = pair(family)
    keys = model(indices(VOCABULARY, 2, 7), use_cache=True).past_key_values.layers[0].keys
    found = nodes(keys)
    assert (found["Rope"], found["ViewBackward0"], found["TransposeBackward0"]) == (1, 0, 0)


def test_the_slices_of_packed_heads_share_one_gradient():
    found = nodes_of(pair("phi3", rope_parameters=PARTIAL)[1])
    assert (found["UnsafeSplitWithSizesBackward0"], found["SliceBackward0"]) == (1, 0)


def test_the_report_and_the_parts():
    model = tiny_model("qwen3")
    assert rowfuse.patch(model, parts="mlp").blocks == {"model.layers.0.mlp": "Qwen3MLP"}
    assert "model.layers.0" not in rowfuse.patch(model, parts="residual").blocks
    report = rowfuse.patch(model)
    assert report.blocks == {
        "model.layers.0": "Qwen3DecoderLayer",
        "model.layers.0.self_attn": "Qwen3Attention",
    }
    assert "Qwen3Attention: rope, with the norms of q and k" in str(report)
    assert rowfuse.patch(model).blocks == {}
    for each in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert nodes_of(each) == nodes_of(model)
    restored = rowfuse.unpatch(model, parts=["rope", "mlp"])
    assert list(restored.blocks.values()) == ["Qwen3Attention", "Qwen3MLP"]
    assert nodes_of(model).keys().isdisjoint({"Glu", "Rope"})
    assert nodes_of(model)["Linears"] == 1
    reasons = rowfuse.patch(tiny_model("olmo2")).blocks.left_alone
    assert reasons == {"model.layers.0": "none of our norms follows a residual add"}


@pytest.mark.parametrize(
    "name",
    [
        *("input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_proj"),
        *("mlp", "mlp.act_fn", "mlp.up_proj", "mlp.down_proj"),
    ],
)
def test_a_hook_that_is_added_after_the_patch(name):
    original, patched = pair()
    for model in (original, patched):
        child = model.model.layers[0].get_submodule(name)
        child.register_forward_hook(lambda module, args, result: result * 1.5 + 0.1)
    assert_same_run(original, patched, 2e-5)


def test_other_ways_to_intercept_a_child():
    def changes_its_input(layer):
        layer.mlp.register_forward_pre_hook(
            lambda module, args: args[0].data.mul_(2) is None or None
        )

    def backward_hook(layer):
        layer.mlp.gate_proj.register_full_backward_hook(lambda module, dx, dy: (dx[0] * 3,))

    def own_forward(layer):
        up = layer.mlp.up_proj
        up.forward = lambda x: nn.Linear.forward(up, x).tanh()

    def other_activation(layer):
        layer.mlp.act_fn = nn.ReLU()

    def parametrised(layer):
        for each in (layer.self_attn.q_proj, layer.self_attn.k_norm, layer.input_layernorm):
            nn.utils.parametrize.register_parametrization(each, "weight", nn.Tanh())

    def other_eps(layer):
        layer.self_attn.k_norm.variance_epsilon = 0.5
        layer.post_attention_layernorm.variance_epsilon = 0.25

    for change in (
        *(changes_its_input, backward_hook, own_forward),
        *(other_activation, parametrised, other_eps),
    ):
        original, patched = pair()
        for model in (original, patched):
            change(model.model.layers[0])
        assert_same_run(original, patched, 2e-5)


def test_a_global_hook_sees_every_module():
    calls = []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: calls.append(module)):
        for model in pair():
            nodes_of(model)
    names = [type(each).__name__ for each in calls]
    assert names[: len(names) // 2] == names[len(names) // 2 :]


def test_code_that_is_replaced_after_the_patch(monkeypatch):
    from transformers.models.qwen3 import modeling_qwen3 as code

    original, patched = pair()
    nodes_of(patched)
    monkeypatch.setattr(code, "rotate_half", lambda x: x.flip(-1))
    monkeypatch.setattr(code.Qwen3MLP, "forward", lambda self, x: self.down_proj(self.up_proj(x)))
    assert_same_run(original, patched, 2e-5)


@pytest.mark.parametrize("trained", ["down_proj", "q_proj", "input_layernorm", "embed_tokens"])
def test_frozen_parameters(trained):
    tokens, results = indices(VOCABULARY, 2, 7), []
    for model in pair()[::-1]:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(trained in name)
        model(tokens, labels=tokens).loss.backward()
        results.append([each.grad for each in model.parameters() if each.grad is not None])
    assert_same_results(*results, 2e-5)


@pytest.mark.fallback
@pytest.mark.parametrize("family", ["qwen3", "phi3"])
def test_a_retained_graph_and_a_second_derivative(family):
    tokens, results = indices(VOCABULARY, 2, 7), []
    for model in pair(family)[::-1]:
        model.set_attn_implementation("eager")
        loss, parameters = model(tokens).logits.square().mean(), list(model.parameters())
        once, again = (torch.autograd.grad(loss, parameters, retain_graph=True) for _ in range(2))
        torch.testing.assert_close(once, again, rtol=0, atol=1e-6)
        first = torch.autograd.grad(loss, parameters, create_graph=True)
        results.append([gradients(model, sum(each.square().sum() for each in first))])
    assert_same_results(*results, 1e-4)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_the_keys_do_not_depend_on_the_queries(family):
    tokens, results = indices(VOCABULARY, 2, 7), []
    for model in pair(family)[::-1]:
        model(tokens, use_cache=True).past_key_values.layers[0].keys.square().sum().backward()
        results.append([each.grad for each in model.parameters() if each.grad is not None])
        assert model.model.layers[0].self_attn.q_proj.weight.grad is None

        for name, parameter in model.named_parameters():
            parameter.requires_grad_("q_proj" in name)
        assert not model(tokens, use_cache=True).past_key_values.layers[0].keys.requires_grad
    assert_same_results(*results, 2e-5)


@pytest.mark.parametrize("used", ["keys", "values"])
@pytest.mark.parametrize("watched", ["", "q_proj", "q_norm"])
def test_an_unused_result_calls_no_hook(used, watched):
    tokens, results = indices(VOCABULARY, 2, 7), []
    for model in pair(attention_bias=True)[::-1]:
        calls, hooks = [], {}

        def hook(name, gradient, calls=calls):
            calls.append(name)
            return 2 * gradient

        def hook_result(module, args, result, hook=hook):
            result.register_hook(partial(hook, "result"))

        if watched:
            model.model.layers[0].self_attn.get_submodule(watched).register_forward_hook(
                hook_result
            )
        cache = model(tokens, use_cache=True).past_key_values.layers[0]
        for name, each in model.named_parameters():
            hooks[each] = partial(hook, name)
            each.register_hook(hooks[each])
        torch.autograd.graph.register_multi_grad_hook(
            list(hooks), lambda _, calls=calls: calls.append("all")
        )
        getattr(cache, used).square().sum().backward()
        assert all(hook in each._backward_hooks.values() for each, hook in hooks.items())
        found = [each.grad for each in model.parameters() if each.grad is not None]
        results.append((sorted(calls), found))
    assert results[0][0] == results[1][0]
    assert_same_results(results[0][1], results[1][1], 2e-5)


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
def test_an_old_style_backward_hook_on_a_layer():
    original, patched = pair()
    for model in (original, patched):
        model.model.layers[0].register_backward_hook(lambda _, dx, dy: (dx[0] * 3, dx[1]))
    assert_same_run(original, patched, 2e-5)


@pytest.mark.fallback
def test_training_on_inputs_from_inference_mode():
    with torch.inference_mode():
        inputs = normal(2, 7, 32)
    results = []
    for model in pair()[::-1]:
        model(inputs_embeds=inputs).logits.square().mean().backward()
        results.append([each.grad for each in model.parameters() if each.grad is not None])
    assert_same_results(*results, 2e-5)


@pytest.mark.fallback
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_over_a_backward():
    inputs, upstream, results = normal(2, 7, 32, grad=True), normal(3, 2, 7, 32), []
    for model in pair("llama")[::-1]:
        model.set_attn_implementation("eager")
        y = model.model(inputs_embeds=inputs).last_hidden_state
        results.append(torch.vmap(partial(torch.autograd.grad, y, inputs))(upstream))
    assert_same_results(*results, 2e-5)


@pytest.mark.parametrize("asked", ["embed_tokens", "input_layernorm", "q_proj", "down_proj"])
def test_a_backward_for_some_tensors_makes_no_other_products(asked):
    tokens, results, counts = indices(VOCABULARY, 2, 7), [], []
    for model in pair(num_hidden_layers=3)[::-1]:
        weights = [each for name, each in model.named_parameters() if asked in name]
        loss = model.model(tokens).last_hidden_state.sin().sum()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            results.append(torch.autograd.grad(loss, weights))
        products = ("aten::mm", "aten::addmm_")
        counts.append(sum(each.name in products for each in profile.events()))
    assert_same_results(*results, 2e-5)
    assert 0 < counts[0] == counts[1]


def test_a_backward_for_every_weight_asks_the_engine_of_two(monkeypatch):
    model, asked, ask = pair()[1].model, [], torch._C._will_engine_execute_node
    loss = model(indices(VOCABULARY, 2, 7)).last_hidden_state.sum()
    monkeypatch.setattr(
        torch._C, "_will_engine_execute_node", lambda it: asked.append(it) or ask(it)
    )
    torch.autograd.grad(loss, list(model.parameters()))
    assert sum(hasattr(node, "variable") for node in asked) == 2


def kept_widths(model, **keywords):
    """Of the distinct tensors with a row for each token that a layer saves."""
    layer, inputs, kept = model.model.layers[0], normal(2, 7, 32, grad=True), {}
    tables = model.model.rotary_emb(inputs, torch.arange(7, device=DEVICE)[None])

    def pack(tensor):
        if tensor.shape[:2] == (2, 7) and tensor.dim() == 3 and tensor.size(2) > 8:
            kept[tensor.data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda each: each):
        layer(inputs, position_embeddings=tables)
    return [(each.size(2), each.element_size()) for each in kept.values()]


def test_a_layer_keeps_neither_a_norms_result_nor_the_product():
    _, model = pair()
    # The input of each norm, those of q and k among them, and the gate's two.
    assert kept_widths(model) == [(32, 4), (32, 4), (16, 4), (32, 4), (48, 4), (48, 4)]
    with torch.autocast(DEVICE, torch.bfloat16):
        # Beside f32 inputs, the 16-bit results are kept, as is the output projection's input.
        assert sorted(kept_widths(model)) == [*[(32, 2)] * 3, *[(32, 4)] * 2, *[(48, 2)] * 2]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_checkpointing(reentrant, autocast):
    tokens, results = indices(VOCABULARY, 2, 7), []
    original, patched = pair(num_hidden_layers=2)
    for model in (patched, original):
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        results.append([torch.cat([each.grad.flatten() for each in model.parameters()])])
    assert_same_results(*results, 4e-2 if autocast else 2e-5)
    assert_all_ran(patched)


def test_the_second_forward_of_a_checkpoint_skips_the_last_product_and_the_gate(monkeypatch):
    _, model = pair()
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    loss = model.model(indices(VOCABULARY, 2, 7)).last_hidden_state.sin().sum()
    monkeypatch.setattr("rowfuse._ops.glu.forward", None)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        loss.backward()
    assert sum(each.name == "aten::linear" for each in profile.events()) == 6


@pytest.mark.parametrize("is_first", [False, True], ids=["second", "first"])
@pytest.mark.parametrize("name", ["mlp.act_fn", "mlp.up_proj", "self_attn.q_norm", "mlp", ""])
def test_a_hook_in_only_one_forward_of_a_checkpoint(name, is_first):
    tokens, results = indices(VOCABULARY, 2, 7), []
    for model in pair()[::-1]:
        model.train().gradient_checkpointing_enable({"use_reentrant": False})
        child = model.model.layers[0].get_submodule(name)

        def hooked(is_on, child=child):
            if is_on and name:
                return child.register_forward_hook(lambda *_: None)
            return FlopCounterMode(display=False) if is_on else nullcontext()

        with hooked(is_first):
            loss = model(tokens, labels=tokens).loss
        with hooked(not is_first):
            loss.backward()
        results.append([each.grad for each in model.parameters()])
    assert_same_results(*results, 2e-5)


def test_a_backward_through_the_keys_and_then_one_through_the_values():
    x, results = normal(2, 7, 32, grad=True), []
    for model in pair()[::-1]:
        attention, cache = model.model.layers[0].self_attn, DynamicCache()
        attention(x, model.model.rotary_emb(x, torch.arange(7, device=DEVICE)[None]), None, cache)
        for each in (cache.layers[0].keys, cache.layers[0].values):
            each.square().sum().backward()
        results.append([each.grad for each in attention.parameters() if each.grad is not None])
    assert_same_results(*results, 2e-5)


def test_biases_and_hidden_states_may_change_before_the_backward():
    tokens, results = indices(VOCABULARY, 2, 7), []
    for model in pair("llama", mlp_bias=True, num_hidden_layers=2)[::-1]:
        output = model.bfloat16()(tokens, labels=tokens, output_hidden_states=True)
        for each in (*output.hidden_states[:-1], model.model.layers[0].mlp.up_proj.bias):
            each.detach().mul_(3)
        results.append([gradients(model, output.loss)])
    assert_same_results(*results, 4e-2)


def test_saved_tensor_hooks_and_dispatch_modes():
    original, patched = pair()
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda each: each):
        assert_same_run(original, patched, 2e-5)
    counts = []
    for model in (original, patched):
        with FlopCounterMode(display=False) as counter:
            run(model, indices(VOCABULARY, 2, 7))
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1]


def test_hidden_states_and_attentions_with_their_gradients():
    tokens, results = indices(VOCABULARY, 2, 7), []
    for model in pair(num_hidden_layers=2)[::-1]:
        model.set_attn_implementation("eager")
        output = model(tokens, labels=tokens, output_hidden_states=True, output_attentions=True)
        seen = (*output.hidden_states, *output.attentions)
        results.append((*seen, *torch.autograd.grad(output.loss, seen)))
    assert_same_results(*results, 2e-5)


@pytest.mark.parametrize("family", ["qwen3", "phi3", "gpt_neox", "glm4", "deepseek_v3"])
def test_a_back_end_gets_the_module_itself_and_the_same_strides(family):
    from transformers import AttentionInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    seen = []

    def back_end(module, q, k, *rest, **named):
        seen.append((module, type(q), type(k), q.stride(), k.stride()))
        return sdpa_attention_forward(module, q, k, *rest, **named)

    AttentionInterface.register("watching", back_end)
    for model in pair(family, num_key_value_heads=2):
        model.config._attn_implementation = "watching"
        found = nodes(model(indices(VOCABULARY, 2, 7), use_cache=False).logits)
    assert found["Rope"] == 1
    assert any(each is seen[1][0] for each in model.modules())
    assert seen[0][1:] == seen[1][1:]


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(cache):
    tokens, results = indices(VOCABULARY - 1, 2, 4) + 1, []
    mask = torch.ones_like(tokens)
    mask[0, 0] = 0
    options = {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    for model in pair()[::-1]:
        with torch.inference_mode(cache == "dynamic"):
            output = model.generate(
                tokens, attention_mask=mask, max_new_tokens=3, cache_implementation=cache, **options
            )
        results.append(output.logits)
    assert_same_results(*results, 2e-5)


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("has_a_hook", [False, True])
def test_an_output_projection_may_write_to_the_models_copy(has_a_hook, checkpoints):
    class Steering(nn.Sequential):
        def forward(self, x):
            return self[0](x.add_(1))

    models = pair("phi3", num_key_value_heads=2)
    for model in models:
        attention = model.train().model.layers[0].self_attn
        if has_a_hook:
            attention.o_proj.register_forward_pre_hook(lambda _, given: given[0].add_(1))
        else:
            attention.o_proj = Steering(attention.o_proj)
        if checkpoints:
            model.gradient_checkpointing_enable()
    if DEVICE == "cuda" and not checkpoints:
        # There attention's result lies as the model wants it, so neither makes a copy.
        for model in models:
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                run(model, indices(VOCABULARY, 2, 7), use_cache=False)
    else:
        assert_same_run(*models, 2e-5, use_cache=False)
    assert fused_parts(models[1])["rope"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_evaluation_rounds_as_training_does(mode, own_products):
    model, tokens = patched_copy(tiny_model("qwen3").bfloat16()), indices(VOCABULARY, 2, 7)
    expected, launches = model.train()(tokens).logits, own_products.total()
    with mode():
        assert torch.equal(model.eval()(tokens).logits, expected)
    assert own_products.total() == 2 * launches > 0


def test_projections_may_be_changed_in_place():
    original, patched = pair("olmo", clip_qkv=0.5, attention_bias=True)
    assert nodes_of(patched)["Linears"] == 3
    assert_same_run(original, patched, 2e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_cache_keeps_its_dtype_under_autocast(dtype):
    tokens, results = indices(VOCABULARY, 2, 7), []
    for model in pair("llama")[::-1]:
        with torch.autocast(DEVICE, torch.bfloat16):
            output = model.to(dtype)(tokens, labels=tokens, use_cache=True)
        results.append((output.past_key_values.layers[0].keys, gradients(model, output.loss)))
    assert_same_results(*results, 4e-2)


def test_a_backward_inside_autocast_keeps_the_forwards_dtype():
    mlp, x = pair()[1].model.layers[0].mlp, normal(3, 32, grad=True)
    (expected,) = torch.autograd.grad(mlp(x).sum(), x)
    y = mlp(x).sum()
    with torch.autocast(DEVICE, torch.bfloat16):
        assert torch.equal(torch.autograd.grad(y, x)[0], expected)


@pytest.mark.fallback
def test_a_compiled_layer_is_the_graph_of_an_unpatched_one():
    graphs = []

    def backend(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes if node.op != "placeholder"])
        return graph

    torch.compiler.reset()
    original, patched = pair()
    for model in (original, patched):
        model.model.layers[0].compile(fullgraph=True, backend=backend)
    assert_same_run(original, patched, 2e-5, use_cache=False)
    assert graphs[0] == graphs[1]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch cannot trace")
@pytest.mark.fallback
def test_jit_trace():
    original, patched = pair()
    x, tables = normal(2, 7, 32), (normal(1, 7, 16), normal(1, 7, 16))
    patched.requires_grad_(False)
    traced = torch.jit.trace(lambda x: patched.model.layers[0](x, position_embeddings=tables), x)
    expected = original.model.layers[0](2 * x, position_embeddings=tables)
    assert_near_in_norm(traced(2 * x), expected, 2e-5)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_packed_sequences_are_looked_for_only_in_the_callers_positions(family, monkeypatch):
    original, patched = pair(family)
    own, searches = masking_utils.find_packed_sequence_indices, []
    monkeypatch.setattr(masking_utils, own.__name__, lambda it: searches.append(1) or own(it))
    patched(indices(VOCABULARY, 2, 7), use_cache=False)
    assert not searches
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3]], device=DEVICE)
    for keywords in ({}, {"position_ids": positions}):
        assert_same_run(original, patched, 2e-5, use_cache=False, **keywords)
    assert searches


def test_a_step_frees_its_tensors_without_the_garbage_collector():
    _, model = pair()
    rowfuse.patch(model, fused_head=True)
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    tokens = indices(VOCABULARY, 2, 7)
    model(tokens, labels=tokens).loss.backward()
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        model(tokens, labels=tokens).loss.backward()
        gc.collect()
        assert not [each for each in gc.garbage if isinstance(each, torch.Tensor)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
