"""TRL's trainers, patched against unpatched."""

import importlib
import math
import os
import warnings
from collections import Counter

import pytest
import torch
import transformers
from models import VOCABULARY, optional, tiny_model
from support import DEVICE, assert_near_in_norm, indices, normal
from test_trainers import ASKED, assert_trains_alike, run_examples, settings, train
from tokenizers import Tokenizer, models, pre_tokenizers

import rowfuse
from rowfuse._integrations import trainer as integration, trl_head

load = importlib.import_module if os.environ.get("ROWFUSE_TEST_TRL") == "1" else pytest.importorskip
trl, datasets = load("trl"), load("datasets")


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    """Only there does TRL drop the ignored rows."""
    monkeypatch.setattr("trl.trainer.utils._use_triton", lambda device: True)


@pytest.fixture
def recomputed(monkeypatch):
    """Gains an entry for each backward that makes the logits again."""
    calls, own = [], trl_head.late_gradients
    monkeypatch.setattr(trl_head, "late_gradients", lambda *given: calls.append(1) or own(*given))
    return calls


def tokenizer():
    words = Tokenizer(models.WordLevel({f"w{each}": each for each in range(VOCABULARY)}, "w1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="w0", pad_token="w0", chat_template=template
    )


def texts(*columns):
    def text(words):
        return "".join(f" w{each}" for each in torch.randint(2, VOCABULARY, [words]).tolist()) + " "

    return {name: [text(2 + row % 3) for row in range(8)] for name in columns}


def lora(**options):
    return optional("peft").LoraConfig(r=2, target_modules="all-linear", **options)


def trainer_of(kind, config, data, folder, model=None, given=None, **changes):
    data = datasets.Dataset.from_dict(data)
    return kind(
        model=model or tiny_model("llama"),
        args=config(**settings(folder, **changes)),
        train_dataset=data,
        eval_dataset=data.select(range(2)),
        processing_class=tokenizer(),
        **given or {},
    )


def sft(*arguments, **options):
    data = texts("prompt", "completion")
    return trainer_of(trl.SFTTrainer, trl.SFTConfig, data, *arguments, **options)


def dpo(*arguments, **options):
    data = texts("prompt", "chosen", "rejected")
    return trainer_of(trl.DPOTrainer, trl.DPOConfig, data, *arguments, **options)


def gkd(folder, student=None, teacher=None, given=None, **changes):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from trl.experimental.gkd import GKDConfig, GKDTrainer
    said = texts("user", "assistant")
    data = {
        "messages": [[{"role": it, "content": said[it][row]} for it in said] for row in range(8)]
    }
    # Its head is wider, and has a bias.
    given = {"teacher_model": teacher or tiny_model("phi", hidden_size=64)} | (given or {})
    changes = {"lmbda": 0.0, "max_new_tokens": 2} | changes
    return trainer_of(GKDTrainer, GKDConfig, data, folder, student, given, **changes)


@pytest.mark.parametrize(
    ("adapter", "changes", "recomputes"),
    [
        (None, {"gradient_accumulation_steps": 2}, 0),
        (None, {"loss_type": "dft"}, 2),
        ({}, {"loss_type": "dft"}, 0),
        ({"modules_to_save": ["lm_head"]}, {}, 0),
        ({}, {"bf16": True}, 0),
    ],
    ids=["full", "dft", "lora-dft", "saved-head", "lora-bf16"],
)
def test_sft(tmp_path, recomputed, adapter, changes, recomputes):
    def build():
        given = {} if adapter is None else {"peft_config": lora(**adapter)}
        return sft(tmp_path, given=given, **changes)

    trainer = assert_trains_alike(build, 1e-2 if "bf16" in changes else 1e-4)
    assert integration.tally(trainer) == {"": 1 + 2 * trainer.args.gradient_accumulation_steps}
    assert len(recomputed) == recomputes


def test_sft_with_the_ignored_rows_left_in(tmp_path, monkeypatch, recomputed):
    monkeypatch.setattr("trl.trainer.utils._use_triton", lambda device: False)
    assert integration.tally(assert_trains_alike(lambda: sft(tmp_path))) == {"": 3}
    assert len(recomputed) == 2


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_sft_keeps_its_own_label_smoothing(tmp_path):
    trainer = assert_trains_alike(lambda: sft(tmp_path, label_smoothing_factor=0.2))
    assert "label smoothing" in integration.fuse_loss(trainer)


@pytest.mark.parametrize("has_lora", [False, True], ids=["full", "lora"])
def test_dpo(tmp_path, recomputed, has_lora):
    def build():
        given = {"peft_config": lora()} if has_lora else {"ref_model": tiny_model("llama")}
        return dpo(tmp_path, given=given, use_weighting=not has_lora)

    assert integration.tally(assert_trains_alike(build)) == {"": 6}
    assert len(recomputed) == (0 if has_lora else 2)


@pytest.mark.parametrize("reference", ["model", "adapter", "precomputed"])
def test_an_untrained_bf16_dpo_reports_ln_2(tmp_path, reference):
    policy, copy = (tiny_model("qwen3", num_hidden_layers=2).bfloat16() for _ in range(2))
    copy.load_state_dict(policy.state_dict())
    given = {"peft_config": lora()} if reference == "adapter" else {"ref_model": copy}
    options = {"precompute_ref_log_probs": reference == "precomputed", "max_steps": 1}
    trainer = dpo(tmp_path, policy, given, bf16=True, per_device_train_batch_size=8, **options)
    rowfuse.patch(trainer, fused_head=True)
    logged, _ = train(trainer)
    assert logged[0, "loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert set(integration.tally(trainer)) == (set() if reference == "precomputed" else {""})


def test_fp8_comes_too_late_for_a_reference_that_has_been_scored(tmp_path):
    policy, copy = (tiny_model("llama", hidden_size=128, head_dim=64).bfloat16() for _ in range(2))
    for model in policy, copy:
        rowfuse.patch(model)
    trainer = dpo(tmp_path, policy, {"ref_model": copy}, precompute_ref_log_probs=True)
    report = rowfuse.patch(trainer, fp8=True)
    assert not report
    assert "scored its reference" in report.left_alone["model"]
    trainer.precompute_ref_logps = False
    assert "model.model.layers.0.self_attn.q_proj" in rowfuse.patch(trainer, fp8=True)


def test_kto(tmp_path):
    def build():
        data = texts("prompt", "completion") | {"label": [True, False] * 4}
        given = {"ref_model": tiny_model("llama")}
        return trainer_of(trl.KTOTrainer, trl.KTOConfig, data, tmp_path, given=given)

    assert integration.tally(assert_trains_alike(build)) == {"": 12}


def test_grpo(tmp_path):
    def reward(completion_ids, **_):
        return [sum(each) / 100 for each in completion_ids]

    def build():
        given = {"reward_funcs": reward, "peft_config": lora(init_lora_weights=False)}
        changes = {
            "num_generations": 2,
            "max_completion_length": 3,
            "temperature": 0.7,
            "beta": 0.1,
        }
        data = texts("prompt")
        return trainer_of(trl.GRPOTrainer, trl.GRPOConfig, data, tmp_path, given=given, **changes)

    assert set(integration.tally(assert_trains_alike(build))) == {""}


@pytest.mark.parametrize(
    ("beta", "adapter"), [(0.0, None), (0.3, None), (1.0, {"modules_to_save": ["lm_head"]})]
)
def test_gkd(tmp_path, beta, adapter):
    def build():
        given = adapter and {"peft_config": lora(**adapter)}
        return gkd(tmp_path, given=given, beta=beta, gradient_accumulation_steps=2)

    trainer = assert_trains_alike(build)
    assert integration.tally(trainer) == {"": 5}
    trainer.predict(trainer.eval_dataset)
    assert integration.tally(trainer) == {"": 5, ASKED: 1}


@pytest.mark.parametrize("changed", ["capped student", "scaled teacher", "adapted teacher"])
def test_gkd_leaves_logits_that_are_more_than_a_product(tmp_path, changed):
    def build():
        if changed == "capped student":
            return gkd(tmp_path, tiny_model("gemma2", final_logit_softcapping=2.0))
        if changed == "scaled teacher":
            return gkd(tmp_path, teacher=tiny_model("granite", logits_scaling=2.0))
        peft = optional("peft")
        config = peft.LoraConfig(r=2, target_modules=["lm_head"], init_lora_weights=False)
        return gkd(tmp_path, teacher=peft.get_peft_model(tiny_model("llama"), config))

    tally = integration.tally(assert_trains_alike(build))
    assert tally == {"a model changes what its head's Linear gives": 3}


def test_unpatch_gives_trl_its_head_back_and_no_other_trainer_lost_it(tmp_path, monkeypatch):
    calls, head = [], trl.trainer.utils._ChunkedLogProbFunction
    monkeypatch.setattr(
        head, "apply", lambda *given, own=head.apply: calls.append(1) or own(*given)
    )
    trainer, other = (
        dpo(tmp_path, given={"ref_model": tiny_model("llama")}, bf16=True) for _ in range(2)
    )
    # Accelerate now wraps the forwards of both models.
    trainer.evaluate()
    for _ in range(2):
        rowfuse.patch(trainer, fused_head=True)
    trainer.evaluate()
    assert (len(calls), integration.tally(trainer)) == (2, {"": 2})
    other.evaluate()
    assert len(calls) == 4
    rowfuse.unpatch(trainer)
    trainer.evaluate()
    assert len(calls) == 6


def test_a_head_of_trls_that_we_do_not_know_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("rowfuse._integrations.trl.PARAMETERS", trl_head.PARAMETERS[:-1])
    assert integration.fuse_loss(sft(tmp_path)) == "this version of TRL has no head that we know"


@pytest.mark.parametrize("rows", [0, 5])
@pytest.mark.parametrize("used", ["mean", "weighted", "entropy", "frozen"])
def test_the_head_is_trls_in_every_result_and_gradient(monkeypatch, rows, used):
    monkeypatch.setattr(trl_head, "rows_per_chunk", lambda *_, **__: 2)
    own = trl.trainer.utils._ChunkedLogProbFunction.apply
    tally = Counter()
    trains = used != "frozen"
    tensors = normal(rows, 8, grad=True), normal(40, 8, grad=trains), normal(40, grad=trains)
    options = indices(37, rows), 0.7, 16, 3.0, 0.6, trl_head.RESULTS[:5], None, None, 37
    upstream = torch.full([rows], 0.3, device=DEVICE) if used == "mean" else normal(rows)
    results = []
    for found in (trl_head.score(own, tally, True, *tensors, *options), own(*tensors, *options)):
        loss = (found[0] * upstream).sum() + (found[1].sum() if used == "entropy" else 0)
        wanted = [each for each in tensors if each.requires_grad]
        twice = [torch.autograd.grad(loss, wanted, retain_graph=True) for _ in range(2)]
        assert found[5] is None
        results.append([*found[:5], *twice[0], *twice[1]])
    assert tally == {"": 1}
    for ours, theirs in zip(*results, strict=True):
        assert ours.dtype == theirs.dtype
        assert_near_in_norm(ours, theirs, 1e-5)


def test_the_manuals_example_runs(tmp_path):
    dataset = datasets.Dataset.from_dict(texts("text"))
    names = run_examples(tmp_path, "TRL", dataset=dataset, tokenizer=tokenizer())
    assert integration.tally(names["trainer"]) == {"": 2}


@pytest.mark.usefixtures("fresh_compiler")
def test_what_was_compiled_with_trls_head_is_not_reused(tmp_path):
    trainer, tokens = sft(tmp_path, bf16=True), indices(VOCABULARY, 2, 5)
    model = torch.compile(trainer.accelerator.prepare(trainer.model), backend="eager")
    with torch.no_grad():
        expected = model(tokens, labels=tokens, fused_lm_head=True).log_probs
        assert integration.fuse_loss(trainer) == ""
        found = model(tokens, labels=tokens, fused_lm_head=True).log_probs
    assert_near_in_norm(found, expected, 1e-3)
    assert integration.tally(trainer) == {"": 1}
