"""Transformers' `Trainer`, patched against unpatched."""

import contextlib
import copy
import math
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from models import VOCABULARY, optional, tiny_model
from support import DEVICE, assert_near_in_norm, indices

import rowfuse
from rowfuse._integrations import trainer as integration

ASKED = "the caller asked for the logits"
# Of the manual's examples that need only a model.
HEADINGS = ["Autocast", "Checkpointing", "LoRA", "Trainer", "Distillation"]


def settings(folder, **changes):
    """Two steps of SGD, whose change of the weights is as wrong as its gradients."""
    return {
        "output_dir": str(folder),
        "max_steps": 2,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "optim": "sgd",
        "learning_rate": 0.1,
        "max_grad_norm": 1e9,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": DEVICE == "cpu",
        "bf16": False,
    } | changes


def weights(model):
    return torch.cat([each.detach().flatten().float() for each in model.parameters()])


def train(trainer):
    """What it logged but for times, and the change of its weights."""
    before = weights(trainer.model)
    trainer.train()
    if trainer.eval_dataset is not None:
        trainer.evaluate()
    logged = {
        (place, name): value
        for place, entry in enumerate(trainer.state.log_history)
        for name, value in entry.items()
        if not any(word in name for word in ("time", "per_second", "flops"))
    }
    return logged, weights(trainer.model) - before


def assert_trains_alike(build, tolerance=1e-4):
    """Gives the patched trainer, once it has trained."""
    results = []
    for is_patched in (False, True):
        torch.manual_seed(0)
        trainer = build()
        if is_patched:
            rowfuse.patch(trainer, fused_head=True)
        results.append(train(trainer))
    (expected, expected_change), (found, change) = results
    assert found == pytest.approx(expected, rel=tolerance, abs=tolerance)
    assert expected_change.norm() > 0
    assert_near_in_norm(change, expected_change, 10 * tolerance)
    return trainer


def plain_trainer(folder, model=None, kind=transformers.Trainer, given=None, **changes):
    tokens = torch.randint(VOCABULARY, (8, 7))
    # Rows of different lengths tell a mean over a step from a mean of its batches' means.
    data = [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(7) < place % 5, -100)}
        for place, row in enumerate(tokens)
    ]
    arguments = transformers.TrainingArguments(**settings(folder, **changes))
    model = model or tiny_model("llama")
    return kind(model, arguments, train_dataset=data, eval_dataset=data[:2], **given or {})


@contextlib.contextmanager
def returned_logits(model):
    found = []
    with model.register_forward_hook(lambda _, __, output: found.append(output.logits)):
        yield found


@pytest.mark.parametrize(
    ("family", "bf16", "smoothing"),
    [("llama", False, 0.0), ("gemma2", False, 0.2), ("llama", True, 0.2)],
)
def test_the_loss_runs_on_the_head(tmp_path, family, bf16, smoothing):
    changes = {"label_smoothing_factor": smoothing, "gradient_accumulation_steps": 2, "bf16": bf16}
    trainer = assert_trains_alike(
        lambda: plain_trainer(tmp_path, tiny_model(family), **changes), 1e-2 if bf16 else 1e-4
    )
    assert integration.tally(trainer) == {"": 5}


@pytest.mark.parametrize("head", [{}, {"modules_to_save": ["lm_head"]}, "adapted"], ids=str)
def test_lora_and_its_heads(tmp_path, head):
    peft = optional("peft")
    options = {"target_modules": ["q_proj", "lm_head"]} if head == "adapted" else head

    def build():
        config = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM", **options)
        model = peft.get_peft_model(tiny_model("llama"), config)
        return plain_trainer(tmp_path, model, label_smoothing_factor=0.2)

    assert integration.tally(assert_trains_alike(build)) == {"": 3}


def test_smoothing_leaves_out_a_routers_loss_as_trainer_does(tmp_path):
    def build():
        model = tiny_model("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
        return plain_trainer(tmp_path, model, label_smoothing_factor=0.2)

    tally = integration.tally(assert_trains_alike(build))
    assert tally == {"the model's loss has more in it than `LabelSmoother`'s": 3}


def test_smoothing_follows_trainer_where_that_does_not_shift_the_labels(tmp_path):
    trainer = plain_trainer(tmp_path, label_smoothing_factor=0.2)
    compiled, tokens = torch.compile(trainer.model, backend="eager"), indices(VOCABULARY, 2, 7)
    with torch.compiler.set_stance("force_eager"):
        expected = trainer.compute_loss(compiled, {"input_ids": tokens, "labels": tokens})
        rowfuse.patch(trainer, fused_head=True)
        found = trainer.compute_loss(compiled, {"input_ids": tokens, "labels": tokens})
    assert_near_in_norm(found, expected, 1e-5)
    assert integration.tally(trainer).total() == 1


def test_smoothing_follows_trainer_under_prefix_tuning(tmp_path):
    peft = optional("peft")

    def build():
        config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        model = peft.get_peft_model(tiny_model("llama"), config)
        return plain_trainer(tmp_path, model, label_smoothing_factor=0.2)

    assert integration.tally(assert_trains_alike(build)).total() == 3


def test_smoothing_of_a_model_that_fails_with_labels(tmp_path):
    def refuse(_model, _arguments, keywords):
        if "labels" in keywords:
            raise ValueError("no loss without an image")

    def build():
        model = tiny_model("llama")
        model.register_forward_pre_hook(refuse, with_kwargs=True)
        return plain_trainer(tmp_path, model, label_smoothing_factor=0.2)

    assert "" not in integration.tally(assert_trains_alike(build))


def test_an_evaluation_holds_logits_only_for_those_who_read_them(tmp_path):
    def compute_metrics(evaluated):
        return {"mean_logit": evaluated.predictions.mean()}

    given = {"compute_metrics": compute_metrics}
    trainer = assert_trains_alike(
        lambda: plain_trainer(tmp_path, given=given, label_smoothing_factor=0.2)
    )
    assert integration.tally(trainer) == {"": 2, ASKED: 1}
    assert trainer.predict(trainer.eval_dataset).predictions.shape == (2, 7, VOCABULARY)

    expected = trainer.evaluate()["eval_loss"]
    trainer.args.prediction_loss_only = True
    with returned_logits(trainer.model) as logits:
        assert trainer.evaluate()["eval_loss"] == pytest.approx(expected)
    assert logits
    assert all(each is None for each in logits)


def own_loss(outputs, labels, num_items_in_batch=None):
    return F.cross_entropy(outputs.logits.flatten(0, 1), labels.flatten())


class WithOwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        loss = outputs.loss + outputs.logits.square().mean()
        return (loss, outputs) if return_outputs else loss


class ReadsTheOutputs(transformers.Trainer):
    """As the SFT trainer of TRL 1.0 does."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        self.log({"top_logit": outputs.logits.max().item()})
        return (loss, outputs) if return_outputs else loss


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"given": {"compute_loss_func": own_loss}}, "it has a `compute_loss_func`"),
        ({"kind": WithOwnLoss}, "it has a `compute_loss` of its own"),
        ({"kind": ReadsTheOutputs}, "it has a `compute_loss` of its own"),
    ],
    ids=["function", "subclass", "super"],
)
def test_a_loss_of_the_users_gets_the_logits(tmp_path, options, reason):
    trainer = assert_trains_alike(lambda: plain_trainer(tmp_path, **options))
    assert integration.fuse_loss(trainer) == reason
    assert integration.tally(trainer) == {reason: 3}


def test_a_training_step_of_the_users_gets_the_logits(tmp_path):
    class WithOwnStep(transformers.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            self.log({"top_logit": model(**inputs).logits.max().item()})
            return super().training_step(model, inputs, num_items_in_batch)

    trainer = assert_trains_alike(lambda: plain_trainer(tmp_path, kind=WithOwnStep))
    assert integration.tally(trainer) == {"": 3}


def test_an_old_trl_gets_the_logits_of_a_model_that_was_patched_alone(tmp_path):
    model = tiny_model("llama")
    rowfuse.patch(model, fused_head=True)
    assert not integration.needs_logits(model)
    model.add_model_tags(["trl", "sft"])
    logged, _ = train(plain_trainer(tmp_path, model, ReadsTheOutputs))
    assert math.isfinite(logged[0, "top_logit"])


def test_unpatch_restores_the_trainer_and_no_other_was_changed(tmp_path):
    trainer = plain_trainer(tmp_path, label_smoothing_factor=0.2)
    other = plain_trainer(tmp_path, copy.deepcopy(trainer.model))
    assert integration.is_trainer(trainer)
    assert not integration.is_trainer(trainer.model)
    before = dict(vars(trainer))
    for _ in range(2):
        rowfuse.patch(trainer, fused_head=True)
    with returned_logits(other.model) as logits:
        other.evaluate()
    assert logits[0] is not None

    rowfuse.unpatch(trainer)
    assert vars(trainer) == before
    assert not integration.restore(trainer)


def run_examples(folder, heading, **names):
    """Runs the page's first example, which has the imports, and then that of the heading."""
    page = (Path(__file__).parents[2] / "docs" / "fine-tuning.md").read_text()
    examples = dict(re.findall(r"(?s)\n## (\w+).*?```python\n(.*?)```", page))
    assert set(examples) == {*HEADINGS, "TRL", "Diffusers"}
    names |= {name: tiny_model("llama").train() for name in ("model", "student", "teacher")}
    names |= {"tokens": indices(VOCABULARY, 2, 7), "folder": str(folder)}
    for code in {each: examples[each] for each in (HEADINGS[0], heading)}.values():
        names["model"].zero_grad()
        exec(code, names)
    return names


@pytest.mark.parametrize("heading", HEADINGS)
def test_the_manuals_examples_run(tmp_path, heading):
    names = run_examples(tmp_path, heading)
    if heading == "Trainer":
        assert integration.tally(names["trainer"]) == {"": 2}
    else:
        model = names["student" if heading == "Distillation" else "model"]
        gradients = [each.grad for each in model.parameters() if each.requires_grad]
        assert 0 < sum(each.norm() for each in gradients) < math.inf


def test_the_manuals_pipeline_is_patched(tmp_path):
    diffusers = optional("diffusers")
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1, "sample_size": 8}
    transformer = diffusers.DiTTransformer2DModel(**sizes).to(DEVICE)
    pipeline = diffusers.DiTPipeline(transformer, None, diffusers.DDIMScheduler())
    run_examples(tmp_path, "Diffusers", pipeline=pipeline)
    assert rowfuse.unpatch(pipeline)
