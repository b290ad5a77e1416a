"""Patched mixtures of experts against the same models unpatched."""

import copy
import io
import json
from types import MethodType

import pytest
import torch
import transformers
from models import VOCABULARY, assert_all_ran, gradients, optional, patched_copy, tiny_model
from support import DEVICE, assert_near_in_norm, indices, nodes, normal
from torch import nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, use_experts_implementation

import rowfuse

pytestmark = pytest.mark.usefixtures("own_products")

BF16 = torch.bfloat16
NAME = "model.layers.0.mlp.experts"
DENSE_FIRST = {"first_k_dense_replace": 0}


def mixture(family="qwen3_moe", implementation="grouped_mm", **changes):
    model = tiny_model(family, **changes).to(BF16)
    model.set_experts_implementation(implementation)
    return model


def runs(model):
    """The fused calls of its one layer of experts, and the reasons for the others."""
    (entry,) = (each for each in rowfuse.report(model).entries if each.part == "experts")
    assert entry.is_swapped, entry.detail
    return entry.fused, "; ".join(reason for reason, _ in entry.unfused)


def step(model, autocast=False, **keywords):
    tokens = torch.arange(14, device=DEVICE).view(2, 7) * 5 % VOCABULARY
    with torch.autocast(DEVICE, BF16, autocast):
        loss = model(tokens, labels=tokens, use_cache=False, **keywords).loss
    ours = sum(count for name, count in nodes(loss).items() if "Experts" in name)
    model.zero_grad()
    loss.backward()
    return ours, loss, {name: it.grad for name, it in model.named_parameters() if it.requires_grad}


def assert_steps_alike(original, patched, in_graph=1, **keywords):
    (ours, loss, found), (_, own_loss, expected) = (
        step(each, **keywords) for each in (patched, original)
    )
    assert ours == in_graph
    assert_near_in_norm(loss, own_loss, 1e-2)
    for name, gradient in expected.items():
        if ".mlp." in name:
            assert found[name].dtype == gradient.dtype
            assert_near_in_norm(found[name], gradient, 0.1)
    assert_near_in_norm(
        *(torch.cat([*map(torch.flatten, it.values())]) for it in (found, expected)), 0.06
    )


def routed(dtype=BF16, width=32):
    x, weights = normal(5, width, dtype=dtype, grad=True), normal(5, 2, grad=True)
    return x, indices(2, 5, 2), weights


def assert_computes_alike(original, patched, arguments=None):
    arguments = arguments or routed()
    found, expected = (each(*arguments) for each in (patched, original))
    assert found.dtype == expected.dtype
    assert_near_in_norm(found, expected, 2e-2)
    assert_near_in_norm(gradients(patched, found.sum()), gradients(original, expected.sum()), 3e-2)


def layers(*arguments, **changes):
    original = mixture(*arguments, **changes).get_submodule(NAME)
    patched = copy.deepcopy(original)
    rowfuse.patch(patched)
    return original, patched


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_moe", {}),
        ("mixtral", {}),
        ("olmoe", {}),
        ("deepseek_v3", DENSE_FIRST),
        ("glm4_moe", DENSE_FIRST),
        ("gpt_oss", {}),
    ],
)
def test_a_mixture_trains_as_before_with_every_fusion(family, changes):
    original = mixture(family, **changes)
    patched = patched_copy(original, fused_head=True)
    has_a_router_loss = hasattr(original, "router_aux_loss_coef")
    original.router_aux_loss_coef = patched.router_aux_loss_coef = 1.0
    assert_steps_alike(
        original, patched, **{"output_router_logits": True} if has_a_router_loss else {}
    )
    ran = {each.part for each in rowfuse.report(patched).entries if each.fused}
    assert ran >= {"experts", "norms", "residual", "rope", "head"}
    assert rowfuse.report(patched).unfused == {}


@pytest.mark.parametrize("implementation", ["eager", "batched_mm"])
@pytest.mark.parametrize("activation", ["gelu", "gelu_pytorch_tanh", "swish"])
def test_the_activation_is_found(activation, implementation):
    original, patched = layers("mixtral", implementation, hidden_act=activation)
    assert_computes_alike(original, patched)
    name = {"gelu": "gelu", "swish": "silu"}.get(activation, "gelu_tanh")
    assert f'activation="{name}"' in str(rowfuse.report(patched))
    assert runs(patched) == (1, "")


def doubled(module, *arguments):
    return 2 * ALL_EXPERTS_FUNCTIONS["batched_mm"](module, *arguments)


def far_clamp(module, gate_up):
    gate, up = gate_up.chunk(2, -1)
    return module.act_fn(gate) * up.clamp(max=1e7)


def up_first(module, gate_up):
    up, gate = gate_up.chunk(2, -1)
    return module.act_fn(gate) * up


def gated_by(function):
    return lambda it: setattr(it, "_apply_gate", MethodType(function, it))


@pytest.mark.parametrize(
    ("family", "change", "reason"),
    [
        ("gpt_oss", lambda it: setattr(it, "limit", 0.5), ""),
        ("gpt_oss", lambda it: setattr(it, "alpha", 1.7), "none of `glu`'s"),
        ("mixtral", lambda it: setattr(it, "act_fn", nn.GELU()), ""),
        ("mixtral", lambda it: setattr(it, "act_fn", nn.ReLU()), "neither SiLU nor GELU"),
        ("mixtral", lambda it: it.act_fn.register_forward_hook(lambda *it: -it[2]), "has a hook"),
        ("mixtral", gated_by(far_clamp), "none of `glu`'s"),
        ("mixtral", gated_by(up_first), "none of `glu`'s"),
        ("mixtral", lambda it: setattr(it.config, "_experts_implementation", "x2"), "another"),
    ],
)
def test_a_change_after_the_patch_is_followed(family, change, reason, monkeypatch):
    monkeypatch.setitem(ALL_EXPERTS_FUNCTIONS._global_mapping, "x2", doubled)
    original, patched = layers(family)
    assert_computes_alike(original, patched)
    change(original), change(patched)
    assert_computes_alike(original, patched)
    fused, why = runs(patched)
    assert (fused, bool(why)) == ((1, True) if reason else (2, False))
    assert reason in why


@use_experts_implementation
class Scaled(nn.Module):
    """Its own code is not what Transformers' other implementations compute."""

    def __init__(self, config):
        super().__init__()
        self.num_experts, self.act_fn = 2, nn.SiLU()
        self.gate_up_proj = nn.Parameter(normal(2, 16, 32, dtype=BF16))
        self.down_proj = nn.Parameter(normal(2, 32, 8, dtype=BF16))

    def forward(self, x, chosen, weights):
        gated = self._apply_gate((self.gate_up_proj[chosen] @ x[:, None, :, None])[..., 0])
        return 2 * ((self.down_proj[chosen] @ gated[..., None])[..., 0] * weights[..., None]).sum(1)


def test_other_experts_are_left_alone_with_a_reason():
    for module, reason in (
        (Scaled(transformers.PreTrainedConfig()), "its eager forward is not the formula"),
        (tiny_model("llama4_text"), "does not use Transformers' registry"),
        (mixture(hidden_act="relu2"), "neither SiLU nor GELU"),
    ):
        (entry,) = (each for each in rowfuse.patch(module).entries if each.part == "experts")
        assert not entry.is_swapped
        assert reason in entry.detail


@pytest.mark.parametrize("implementation", ["eager", "batched_mm"])
@pytest.mark.parametrize(
    ("dtype", "gates", "reason"), [(torch.float32, 16, "bf16 or f16"), (BF16, 12, "multiples of 8")]
)
def test_other_calls_go_to_the_models_own_implementation(implementation, dtype, gates, reason):
    pair = [it.to(dtype) for it in layers("qwen3_moe", implementation, moe_intermediate_size=gates)]
    arguments = routed(dtype)
    assert torch.equal(*(each(*arguments) for each in pair))
    assert runs(pair[1])[0] == 0
    assert reason in runs(pair[1])[1]


def test_arguments_may_have_names_and_must_fit():
    original, patched = layers()
    x, chosen, weights = routed()
    found = patched(x, top_k_weights=weights, top_k_index=chosen)
    assert_near_in_norm(found, original(x, chosen, weights), 2e-2)
    assert runs(patched) == (1, "")
    with pytest.raises(ValueError, match="shape"):
        patched(*routed(width=16))


def test_the_config_never_changes(tmp_path):
    model = mixture()
    twin, tokens = type(model)(model.config).to(DEVICE, BF16), indices(VOCABULARY, 1, 3)
    before, kind = dict(vars(model.config)), type(model.get_submodule(NAME))
    assert NAME in rowfuse.patch(model, parts="experts").blocks
    assert vars(model.config) == before
    assert (step(model)[0], step(twin)[0]) == (1, 0)
    model.save_pretrained(tmp_path)
    assert "rowfuse" not in json.dumps(json.loads((tmp_path / "config.json").read_text()))
    model.set_experts_implementation("eager")
    model.generate(tokens, max_new_tokens=2, min_new_tokens=2)
    assert runs(model) == (3, "")
    assert NAME in rowfuse.unpatch(model).blocks
    assert type(model.get_submodule(NAME)) is kind
    assert model.get_submodule(NAME).config is model.config
    assert model.config._experts_implementation == "eager"
    assert step(model)[0] == 0


def test_copies_stay_patched_and_keep_their_margin(monkeypatch):
    from rowfuse._ops import experts

    original, launch, margins = mixture(), experts._FORWARD, []
    monkeypatch.setattr(
        experts, "_FORWARD", lambda *it: (margins.append(it[0][0].glu.sm_margin), launch(*it))[1]
    )
    patched = patched_copy(original, sm_margin=1)
    kind = type(original.get_submodule(NAME))
    monkeypatch.setattr(kind, "forward", lambda *it, own=kind.forward: own(*it))
    torch.save(patched, file := io.BytesIO())
    for each in copy.deepcopy(patched), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert_steps_alike(original, each)
        assert NAME in rowfuse.unpatch(each).blocks
        assert each.get_submodule(NAME).config is each.config
    assert margins == [1, 1]
    assert runs(patched) == (0, "")


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_under_autocast(reentrant):
    original = mixture(implementation="eager").float().train()
    original.gradient_checkpointing_enable({"use_reentrant": reentrant})
    patched = patched_copy(original)
    assert_steps_alike(original, patched, in_graph=int(not reentrant), autocast=True)
    # The other kind ends its second forward in the experts, which are the last to save a tensor.
    assert runs(patched) == (1 + reentrant, "")
    assert_all_ran(patched)


def test_frozen_experts_get_no_gradient(monkeypatch):
    from rowfuse._ops import experts

    original, launch, asked = mixture(), experts._BACKWARD, []
    monkeypatch.setattr(experts, "_BACKWARD", lambda *it: (asked.extend(it[-4:]), launch(*it))[1])
    original.get_submodule(NAME).requires_grad_(False)
    assert_steps_alike(original, patched_copy(original))
    assert asked == [None] * 4


@pytest.mark.parametrize(("family", "patches_first"), [("qwen3_moe", True), ("gpt_oss", False)])
def test_adapters_on_the_experts_parameters(family, patches_first):
    peft = optional("peft")

    def adapted(model):
        torch.manual_seed(1)
        targets = ["experts.gate_up_proj", "experts.down_proj"]
        options = {"target_modules": [], "target_parameters": targets, "init_lora_weights": False}
        return peft.get_peft_model(model, peft.LoraConfig(r=4, **options))

    original = mixture(family)
    patched = adapted(patched_copy(original)) if patches_first else None
    original = adapted(original)
    patched = patched or patched_copy(original)
    assert_steps_alike(original, patched)
    assert runs(patched) == (1, "")


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_layer_compiles_whole(family):
    original, patched = layers(family, "batched_mm")
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph.forward

    patched.compile(fullgraph=True, backend=backend)
    for _ in range(2):
        assert_computes_alike(original, patched)
    assert ["rowfuse.experts" in each for each in graphs] == [True]
    if family == "gpt_oss":
        original.limit = patched.limit = 0.25
    else:
        original.act_fn, patched.act_fn = nn.Tanh(), nn.Tanh()
    assert_computes_alike(original, patched)
    assert "rowfuse.experts" not in graphs[-1]
