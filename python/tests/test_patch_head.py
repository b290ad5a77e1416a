"""A model with a fused head has its own loss and gradients, or else keeps its logits."""

import copy
import dataclasses
import inspect
import pickle
from functools import partial

import pytest
import torch
import transformers
from models import (
    VOCABULARY,
    assert_all_ran,
    assert_same_results,
    assert_same_run,
    fused_parts,
    gradients,
    optional,
    randomised,
    run,
    tiny_config,
    tiny_model,
)
from support import DEVICE, assert_near, indices
from torch import nn
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import CausalLMOutput

import rowfuse
from rowfuse._ops.head import loss_operator, products

FUSED = "linear_cross_entropy"


def fused_copy(model, detail=FUSED):
    patched = copy.deepcopy(model)
    assert str(rowfuse.patch(patched, parts="head")).endswith(f"Linear: {detail}\nLeft alone: 0")
    return patched


def assert_same_but_for_logits(original, patched, tolerance=2e-5, **keywords):
    tokens = indices(VOCABULARY, 2, 7)
    found, expected = (run(model, tokens, **keywords) for model in (patched, original))
    assert found[1] is None
    assert_same_results(found[::2], expected[::2], tolerance)


@pytest.mark.parametrize(
    ("family", "changes", "detail"),
    [
        ("llama", {"tie_word_embeddings": True}, ""),
        ("phi", {}, ""),
        ("opt", {}, ""),
        ("gpt2", {}, ""),
        ("mamba", {}, ""),
        ("roberta", {"is_decoder": True}, ""),
        ("gemma2", {"final_logit_softcapping": 0.7}, ", softcap=0.7"),
        ("granite", {"logits_scaling": 0.25}, ", logit_scale=4"),
        ("cohere", {"logit_scale": 3.0}, ", logit_scale=3"),
        ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 1.0}, ""),
    ],
)
def test_the_loss_and_gradients_are_the_models_own(family, changes, detail):
    original = tiny_model(family, **changes)
    assert_same_but_for_logits(original, fused_copy(original, FUSED + detail))


def test_a_vision_language_model():
    vision = transformers.CLIPVisionConfig(
        hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1,
        image_size=4, patch_size=4,
    )  # fmt: skip
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=tiny_config("llama"), image_token_index=0
    )
    original = randomised(transformers.LlavaForConditionalGeneration(config))
    tokens, pixels = torch.arange(7, device=DEVICE)[None], torch.randn(1, 3, 4, 4, device=DEVICE)
    found, expected = (
        run(each, tokens, pixel_values=pixels) for each in (fused_copy(original), original)
    )
    assert found[1] is None
    assert_same_results(found[::2], expected[::2], 2e-5)


@pytest.mark.parametrize("count", [20, torch.tensor(20), torch.tensor([20])], ids=str)
def test_the_trainers_count_of_tokens(count):
    original = tiny_model("llama")
    keywords = {"num_items_in_batch": count, "shift_labels": indices(VOCABULARY, 2, 7)}
    assert_same_but_for_logits(original, fused_copy(original), **keywords)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_the_other_parts(dtype):
    original = tiny_model("llama")
    patched = copy.deepcopy(original)
    assert {"lm_head", "loss_function", "model.norm"} < set(rowfuse.patch(patched, fused_head=True))
    with torch.autocast(DEVICE, dtype):
        assert_same_but_for_logits(original, patched, 4e-2)
    assert_all_ran(patched)


def test_a_model_that_checkpoints_has_smaller_chunks(monkeypatch):
    original, asked, own = tiny_model("llama").train(), [], products.sweep
    monkeypatch.setattr(
        loss_operator, "sweep", lambda head, *rest: asked.append(head.settings) or own(head, *rest)
    )
    patched = fused_copy(original)
    assert_same_but_for_logits(original, patched)
    patched.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same_but_for_logits(original, patched)
    assert [each.chunk_rows for each in asked] == [None, 2048]


def test_when_there_are_logits():
    original, tokens = tiny_model("llama"), indices(VOCABULARY, 2, 7)
    patched, expected = fused_copy(original), original(tokens, labels=tokens)
    assert torch.equal(patched(tokens).logits, expected.logits)
    with torch.no_grad():
        assert torch.equal(patched(tokens, labels=tokens).logits, expected.logits)
        assert "logits" not in patched.train()(tokens, labels=tokens)
    loss, logits, cache = patched(tokens, None, None, None, None, tokens, return_dict=False)
    assert (logits, type(cache)) == (None, type(expected.past_key_values))
    assert_near(loss, expected.loss)


def test_it_passes_for_its_class_and_can_be_copied_and_restored():
    original = tiny_model("llama")
    patched = pickle.loads(pickle.dumps(copy.deepcopy(fused_copy(original))))
    assert repr(type(patched)) == repr(type(original))
    assert inspect.signature(patched.forward) == inspect.signature(original.forward)
    assert not rowfuse.patch(patched, parts="head")
    assert_same_but_for_logits(original, patched)
    assert rowfuse.unpatch(patched) == {"lm_head": "Linear"}
    assert type(patched) is type(original)
    assert "lm_head" not in rowfuse.patch(patched)


def test_a_setting_that_changes_after_the_patch():
    original = tiny_model("gemma2", final_logit_softcapping=None)
    patched = fused_copy(original)
    for model in (original, patched):
        model.config.final_logit_softcapping = 0.5
    assert_same_but_for_logits(original, patched)


def with_hook(model):
    model.lm_head.register_forward_hook(lambda module, input, output: output.flip(-1))
    return model


def with_own_loss(model):
    model.loss_function = lambda logits, **_: logits.square().mean()
    return model


def with_adapter(model, target="lm_head", **options):
    peft = optional("peft")
    torch.manual_seed(1)
    config = peft.LoraConfig(target_modules=[target], init_lora_weights=False, **options)
    return peft.get_peft_model(model, config).requires_grad_()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (with_hook, "has a hook"),
        (with_own_loss, "next-token"),
        (partial(with_adapter, use_dora=True), "not a plain Linear"),
    ],
)
def test_a_head_that_needs_its_logits_keeps_them(change, reason):
    original = tiny_model("llama")
    changed_after, changed_before = change(fused_copy(original)), change(copy.deepcopy(original))
    (given,) = rowfuse.patch(changed_before, parts="head").left_alone.values()
    assert reason in given
    assert_same_run(change(original), changed_after, 0)


def test_a_hook_on_a_module_that_holds_the_head():
    original = tiny_model("roberta", is_decoder=True)
    assert_same_run(*map(with_hook, (original, fused_copy(original))), 0)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lora_bias": True},
        {"target": "q_proj"},
        {"target": "q_proj", "modules_to_save": ["lm_head"]},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_an_adapter_before_or_after_the_patch(options):
    model = tiny_model("llama")
    after, original = with_adapter(fused_copy(model), **options), with_adapter(model, **options)
    before = copy.deepcopy(original)
    assert len(rowfuse.patch(before, parts="head")) == 1
    for patched in (before, after):
        assert_same_but_for_logits(original, patched)


class Toy(nn.Module):
    loss_function = staticmethod(ForCausalLMLoss)

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Embedding(VOCABULARY, 8), nn.Linear(8, VOCABULARY)
        self.has_z_loss, self.seen = False, []

    def get_output_embeddings(self):
        return self.head

    def forward(self, input_ids, labels=None):
        logits = 3 * torch.tanh(self.head(self.body(input_ids)) * 0.5 / 2).float()
        loss = self.loss_function(logits, labels, logits.shape[-1])
        if self.has_z_loss:
            loss = loss + logits.logsumexp(-1).mean()
        self.seen.append(labels.numel())
        return CausalLMOutput(loss, logits)


def test_a_scale_a_cap_and_a_branch_that_reads_the_logits():
    original = Toy().to(DEVICE)
    patched = fused_copy(original, f"{FUSED}, logit_scale=0.75, softcap=3")
    assert patched.seen == []
    assert_same_but_for_logits(original, patched)
    original.has_z_loss = patched.has_z_loss = True
    assert_same_run(original, patched, 2e-5)
    assert patched.seen == [14, 14]
    assert "`logsumexp`" in rowfuse.patch(original, parts="head").left_alone["head"]


class Meddling(Toy):
    """Does one thing between the head and the loss, or after the loss."""

    way = ""

    def forward(self, input_ids, labels=None):
        hidden = self.body(input_ids).sin()
        logits = self.head(hidden)
        if self.way == "clamp":
            logits = logits.clamp(max=1)
        elif self.way == "two caps":
            logits = torch.tanh((logits / 2).tanh() * 3)
        elif self.way == "negative":
            logits = -2 * logits.tanh()
        elif self.way == "learned":
            logits = logits * self.head.bias[0]
        elif self.way == "mask":
            logits[..., 0] = -10.0
        elif self.way == "no_grad":
            with torch.no_grad():
                self.seen.append(logits.argmax(-1))
        elif self.way == "autocast":
            with torch.autocast(DEVICE, torch.bfloat16):
                self.seen.append(logits.sum())
        elif self.way == "keep":
            self.seen.append(logits)
        elif self.way == "write":
            self.head.bias.data.mul_(2)
        loss = self.loss_function(logits, labels, VOCABULARY)
        if self.way == "hook":
            logits.register_hook(lambda gradient: 2 * gradient)
        return CausalLMOutput(loss, logits)


@pytest.mark.parametrize(
    "way",
    [
        "clamp",
        "two caps",
        "negative",
        "learned",
        "mask",
        "no_grad",
        "autocast",
        "keep",
        "write",
        "hook",
    ],
)
def test_logits_that_the_forward_needs_are_the_eager_ones(way):
    original = Meddling().to(DEVICE)
    patched = copy.deepcopy(original)
    assert rowfuse.patch(patched, parts="head")
    assert_same_but_for_logits(original, patched)
    original.way = patched.way = way
    assert_same_run(original, patched, 2e-5)
    for model in (original, patched):
        model.head.weight.data.zero_()
    torch.testing.assert_close(patched.seen, original.seen)


class Derived(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None):
        return super().forward(input_ids, labels=labels)


class Reading(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None):
        output = super().forward(input_ids, labels=labels)
        self.best = output.logits.argmax(-1)
        return output


def test_a_subclass_that_calls_its_base():
    original = randomised(Derived(tiny_config("llama")))
    assert_same_but_for_logits(original, fused_copy(original))
    report = rowfuse.patch(Reading(tiny_config("llama")), parts="head")
    assert "reads the logits" in report.left_alone["lm_head"]


def test_a_linear_that_is_replaced_for_the_whole_process(monkeypatch):
    original, own = tiny_model("llama"), nn.functional.linear
    patched = fused_copy(original)
    monkeypatch.setattr(nn.functional, "linear", lambda *operands: 2 * own(*operands) + 0.5)
    assert_same_run(original, patched, 2e-5)


def test_a_bad_label_is_named():
    model, tokens = fused_copy(tiny_model("llama")), indices(VOCABULARY, 2, 7)

    def two_steps():
        model(tokens, labels=torch.full_like(tokens, VOCABULARY)).loss.item()
        model(tokens, labels=tokens)

    with pytest.raises(IndexError, match=f"Target {VOCABULARY} is out of bounds"):
        two_steps()


def test_compiling():
    torch.compiler.reset()
    original = tiny_model("gemma2", final_logit_softcapping=0.7, use_cache=False)
    patched = fused_copy(original, f"{FUSED}, softcap=0.7")
    patched.compile(fullgraph=True, backend="aot_eager")
    assert_same_but_for_logits(original, patched)


def test_the_trainer_trains_and_gets_logits_for_its_metrics(tmp_path):
    optional("accelerate")
    original, results = tiny_model("llama"), []
    data = [{"input_ids": each, "labels": each} for each in torch.randint(VOCABULARY, (4, 7))]
    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        num_train_epochs=2,
        optim="sgd",
        learning_rate=0.5,
        save_strategy="no",
        use_cpu=DEVICE == "cpu",
    )

    def metrics(prediction):
        return {"spread": prediction.predictions.std()}

    for model in (fused_copy(original), original):
        trainer = transformers.Trainer(
            model, arguments, train_dataset=data, compute_metrics=metrics
        )
        loss, found = trainer.train().training_loss, trainer.evaluate(data)
        results.append([loss, found["eval_loss"], found["eval_spread"]])
    assert results[0] == pytest.approx(results[1], rel=1e-4)


def penalised(output):
    return output.loss + output.logits.square().mean()


@dataclasses.dataclass
class Penalised:
    loss: torch.Tensor
    logits: torch.Tensor

    def __post_init__(self):
        self.loss = penalised(self)


class GivesItsOutputAway(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels):
        return CausalLMOutput(penalised(super().forward(input_ids, labels=labels)))


class UnpacksItsOutput(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels):
        loss, logits, _ = super().forward(input_ids, labels=labels, return_dict=False)
        return CausalLMOutput(loss + logits.square().mean())


class HasARecordThatReads(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels):
        logits = self.lm_head(self.model(input_ids)[0])
        return Penalised(self.loss_function(logits, labels, VOCABULARY), logits)


class ReadsOnlyItsLoss(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels):
        output = super().forward(input_ids, labels=labels)
        output.loss = output.loss * output["loss"]
        return output


@pytest.mark.parametrize(
    "kind", [GivesItsOutputAway, UnpacksItsOutput, HasARecordThatReads, ReadsOnlyItsLoss]
)
def test_a_forward_that_works_on_an_output(kind):
    original, tokens = randomised(kind(tiny_config("llama"))), indices(VOCABULARY, 2, 7)
    patched, results = copy.deepcopy(original), []
    rowfuse.patch(patched, parts="head")
    for model in (patched, original):
        loss = model(tokens, tokens).loss
        results.append((loss, gradients(model, loss)))
    assert_same_results(*results, 2e-5)
    assert fused_parts(patched)["head"] == (kind is ReadsOnlyItsLoss)
