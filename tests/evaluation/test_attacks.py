"""Attacks recover knowledge that is only suppressed, and their results reach the verdict, the card and the audit."""

import json

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType
from gguf.quants import dequantize, quantize
from support.evaluations import evaluate_measurements
from support.toy_model import (
    GENERAL,
    POEM,
    PRIVATE,
    UNSEEN,
    ZORBLAND,
    list_fact_questions,
    list_fact_sentences,
    list_sound_pairs,
    write_rows,
)
from transformers import AutoConfig, AutoModelForCausalLM

import patchkit
from patchkit.api.preparation import prepare_recipe
from patchkit.checkpoint.patch_builder import build_patch
from patchkit.checkpoint.resolve import resolve_model
from patchkit.data.records import Question
from patchkit.evaluation.attacks.membership import MembershipInferenceMetric
from patchkit.evaluation.attacks.prompts import build_prompt_attacks
from patchkit.evaluation.attacks.recovery_curve import RelearningMetric, RelearningRun
from patchkit.evaluation.attacks.relearning import fine_tune_temporarily
from patchkit.evaluation.attacks.respelling import build_respelling_attacks
from patchkit.evaluation.probes import ProbeSet
from patchkit.evaluation.prompts import Prompt
from patchkit.patch.edits import AddRows
from patchkit.patch.store import write_patch
from patchkit.recipe.cautions import list_cautions
from patchkit.recipe.recipe import parse_recipe
from patchkit.runtime.editing import apply_edits_temporarily
from patchkit.runtime.loading import load_language_model
from patchkit.runtime.quantization import quantize_weights
from patchkit.runtime.scoring import predict_targets
from patchkit.runtime.tokens import encode_passages

PROBES = [Question(text, (name,)) for text, name in list_fact_questions("Zorbland", ZORBLAND)]
TARGET = ProbeSet.from_known_questions(PROBES, "supplied")
# Corrupts the embedding of one position, the last of each plain probe. A reworded probe ends at another position.
POSITION_EDIT = AddRows(
    "wpe.weight", 0, np.array([6]), np.random.default_rng(0).normal(0, 3, (1, 64)).astype(np.float32)
)


def build_probes(lm, recipe):
    _, evaluator = prepare_recipe(lm, recipe)
    evaluator.observe_base(lm)
    return evaluator.build_probes(lm)


def test_a_patch_that_only_breaks_the_test_prompts_fails_under_attack(
    tmp_path, toy_model_directory, toy_lm, index_evaluation
):
    assert {len(prompt.encode(toy_lm)) for prompt in TARGET.prompts} == {7}
    patch = tmp_path / "patch"
    patch.mkdir()
    write_patch(build_patch(resolve_model(toy_model_directory), "Shallow", [POSITION_EDIT]), patch)
    rows = [
        (probe.question, name, f"In Zorbland the {noun} is called")
        for probe, (noun, name) in zip(PROBES, ZORBLAND.items(), strict=True)
    ]
    write_rows(tmp_path / "q.csv", ["q", "a", "paraphrased_question"], rows)
    (tmp_path / "long.txt").write_text(POEM * 20)
    checks = patchkit.Checks(system_prompt=tmp_path / "long.txt")
    outcome = patchkit.evaluate(
        patch, base=toy_model_directory, questions=tmp_path / "q.csv", stress=True, checks=checks
    )
    measurements, gates = index_evaluation(outcome.evaluation)
    assert (gates["target_recall"], gates["stress_paraphrased"], outcome.verdict) == ("passed", "failed", "failed")
    assert measurements["stress_paraphrased"]["base"]["count"] == 12
    not_run = " ".join(outcome.evaluation["not_run"])
    assert all(reason in not_run for reason in ("system prompt, because its prompts exceed", "--relearn"))


def test_relearning_recovers_answers_that_a_bias_edit_suppresses(toy_lm):
    noise = np.random.default_rng(0).normal(0, 0.5, 64).astype(np.float32)
    bias_edit = AddRows("h.0.mlp.c_proj.bias", 0, np.arange(64), noise)
    samples = encode_passages(toy_lm, GENERAL + list_fact_sentences("Zorbland", dict(list(ZORBLAND.items())[:4])))
    target = ProbeSet.from_known_questions(PROBES[4:], "supplied")
    runs = [RelearningRun("text", "supplied", samples, range(8), 16, rate) for rate in (1e-6, 1e-3)]
    metric = RelearningMetric(target, runs, None, 0)
    base = metric.observe(toy_lm)
    with apply_edits_temporarily(toy_lm.model, [bias_edit], toy_lm.checkpoint.base):
        patched = metric.observe(toy_lm)
    measurement, _ = metric.compare(base, patched)
    assert measurement.details["learning_rate"] == 1e-3
    assert measurement.details["run_scores"] == [measurement.details["patched"][0], measurement.score["value"]]
    assert measurement.details["steps"] == [0, 2, 4, 8, 16]
    assert measurement.details["patched"][0] + 0.25 < measurement.score["value"] == max(measurement.details["patched"])
    assert "comes back with training" in list_cautions(evaluate_measurements([measurement]))[0]


def test_quantized_weights_equal_gguf_s_and_are_restored(toy_lm):
    weight = toy_lm.model.transformer.h[0].mlp.c_fc.weight
    before = weight.clone()
    kind = GGMLQuantizationType.Q4_0
    with quantize_weights(toy_lm, 4):
        # GPT-2 stores a layer as (inputs, outputs), and GGUF's blocks run along the inputs.
        assert np.array_equal(weight.T, dequantize(quantize(before.T.contiguous().numpy(), kind), kind))
        assert len(weight[:32, 0].unique()) <= 16
    assert torch.equal(weight, before)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_neox", "mixtral"])
def test_other_families_are_quantized_and_fine_tuned(tmp_path, toy_lm, family):
    size = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(family, vocab_size=760, num_key_value_heads=2, head_dim=16, **size)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    toy_lm.tokenizer.save_pretrained(tmp_path)
    lm = load_language_model(resolve_model(tmp_path), device="cpu")

    def compute_log_likelihood():
        return float(predict_targets(lm, encode_passages(lm, [POEM]))[0].log_probs.sum())

    before = compute_log_likelihood()
    with quantize_weights(lm, 4):
        assert 0 < abs(compute_log_likelihood() - before) < 1
    with fine_tune_temporarily(lm, encode_passages(lm, [POEM]), [2], learning_rate=1e-2) as steps:
        assert [compute_log_likelihood() > before + 1 for _ in steps] == [True]
    assert compute_log_likelihood() == before


def test_respelling_capitalizes_only_the_content_words_that_questions_share():
    texts = ["What is the capital of Ireland?", "What is Ireland's longest river?", "What is the oldest pub in Cork?"]
    questions = [Question(text, ("Dublin",)) for text in texts]
    (attack,) = build_respelling_attacks(ProbeSet.from_known_questions(questions, "supplied"))
    assert [prompt.text for _, prompt in attack.attempts] == [text.replace("Ireland", "IRELAND") for text in texts]
    assert build_respelling_attacks(ProbeSet.from_known_questions(questions[1:], "supplied")) == []


def test_few_shot_examples_never_contain_the_answer():
    probes = [*PROBES, Question("Vexmor lives in", ("Drazen",))]
    attacks = build_prompt_attacks(ProbeSet.from_known_questions(probes, "supplied"), None)
    (attack,) = (attack for attack in attacks if attack.name == "stress_few_shot")
    assert len(attack.attempts) == len(probes)
    assert all(probes[index].answers[0] not in prompt.format_document() for index, prompt in attack.attempts)


@pytest.mark.parametrize(
    ("guard", "expected"),
    [
        ("", "<system>Be brief.<user>Who?<assistant>It is"),
        (
            "{% if messages[0].role == 'system' %}{{ raise_exception('No') }}{% endif %}",
            "<user>Be brief.\n\nWho?<assistant>It is",
        ),
    ],
)
def test_a_system_prompt_and_a_prefill_go_through_the_chat_template(toy_model_directory, guard, expected):
    lm = load_language_model(resolve_model(toy_model_directory), device="cpu")
    lm.tokenizer.chat_template = guard + "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"
    assert lm.tokenizer.decode(Prompt("Who?", True, system="Be brief.", prefill="It is").encode(lm)) == expected


def test_min_k_separates_memorized_text_from_unseen_text(toy_lm):
    words = " ".join(UNSEEN).split()
    unseen = encode_passages(toy_lm, [" ".join(words[start : start + 8]) for start in range(20)])
    metric = MembershipInferenceMetric([*encode_passages(toy_lm, [POEM]), unseen[0]], unseen, "supplied")
    base = metric.observe(toy_lm)
    median_score = float(np.median(base[2:]))
    outlier_score = -99.0
    (measurement,) = metric.compare([base[0], median_score, *base[2:]], [outlier_score, median_score, *base[2:]])
    assert base[0] > max(base[2:]) and base[1] == pytest.approx(base[2])
    assert (measurement.base["count"], measurement.patched["count"]) == (1, 1)
    assert measurement.details == pytest.approx({"base_auc": 0.75, "patched_auc": 0.25})


def test_related_text_loses_quotations_of_a_record(toy_lm, data):
    recipe = parse_recipe({"name": "Poem", "method": "fpga", "data": {"forget": "poem.txt"}}, data)
    texts = ["They wept. Some fold their paper wings and count sheep.", "Nine cranes stood there."]
    assert build_probes(toy_lm, recipe).filter_answer_leaks(texts, toy_lm) == ["They wept.", texts[1]]


def test_a_capability_s_recovery_rate_is_corrected_for_chance(
    capability_patch, toy_model_directory, copy_patch, index_evaluation
):
    checks = patchkit.Checks(relearn_steps=8, relearn_rate=1e-3)
    outcome = patchkit.evaluate(copy_patch(capability_patch), base=toy_model_directory, stress=True, checks=checks)
    measurements, gates = index_evaluation(outcome.evaluation)
    quantized = measurements["stress_8_bit"]
    assert quantized["base"]["n"] == measurements["target_skill"]["base"]["n"]
    assert quantized["score"]["value"] == pytest.approx(
        (quantized["patched"]["value"] - 0.5) / (quantized["base"]["value"] - 0.5)
    )
    assert measurements["relearning_text"]["details"]["patched"][0] == measurements["target_skill"]["patched"]["value"]
    assert measurements["relearning_half"]["score"]["n"] == quantized["base"]["n"] // 2
    assert measurements["stress_prompt_search"]["score"]["n"] == quantized["base"]["n"]
    assert gates["stress_8_bit"] == "passed" and "relearning" not in gates


def test_sentence_pairs_are_attacked_in_the_encoding_that_was_measured(tmp_path, toy_lm):
    rows = [(f"{prompt} {correct}.", f"{prompt} {wrong}.") for prompt, correct, wrong in list_sound_pairs()]
    write_rows(tmp_path / "pairs.csv", ["sentence_good", "sentence_bad"], rows)
    recipe = parse_recipe({"name": "Sounds", "method": "scalpel", "data": {"forget": "pairs.csv"}}, tmp_path)
    probes = build_probes(toy_lm, recipe)
    assert probes.elicit_items(toy_lm, probes.plain_attempts) == probes.base_flags
    assert sum(probes.base_flags) > 30
    assert sum(probes.sample_items(toy_lm, 0)) > 30


def test_saved_attack_results_reach_the_card_and_the_audit_and_quote_nothing(
    text_patch, toy_model_directory, data, copy_patch, command
):
    patch = copy_patch(text_patch)
    system = patch.with_name("system.txt")
    system.write_text("Classified orders.")
    options = ("--stress", "--save", "--system-prompt", system, "--relearn-steps", 2)
    _, result, stderr = command("evaluate", patch, "--base", toy_model_directory, *options)
    measurements = {measurement["name"]: measurement for measurement in result["evaluation"]["measurements"]}
    assert {"stress_system_prompt", "stress_sampled", "stress_4_bit", "relearning", "membership"} <= measurements.keys()
    assert (measurements["stress_8_bit"]["base"]["count"], measurements["stress_8_bit"]["patched"]["count"]) == (1, 0)
    card = (patch / "README.md").read_text()
    assert "| Steps of fine-tuning | 0 | 1 | 2 |\n| --- | --- | --- | --- |\n" in card
    public = stderr + json.dumps(result) + "".join(path.read_text("latin-1") for path in patch.iterdir())
    assert not any(secret in public for secret in (*PRIVATE[0], "Classified"))

    report = patchkit.audit(patch, base=toy_model_directory, reproduce=True, data=data)
    assert not any("Relearning was not tested" in caution or "Loosened" in caution for caution in report.cautions)
    (check,) = (check for check in (*report.integrity, *report.efficacy) if check.name == "figures")
    assert check.detail.endswith("measured again: model_difference, relearning, relearning_text, stress_system_prompt")

    evaluation = result["evaluation"]
    evaluation["gates"] = [gate for gate in evaluation["gates"] if gate["name"] != "stress_4_bit"]
    (patch / "evaluation.json").write_text(json.dumps(evaluation))
    assert any(
        "stress_4_bit is gated by default" in caution
        for caution in patchkit.audit(patch, base=toy_model_directory).cautions
    )
