from statistics import fmean

import pytest
import torch
from scipy.stats import binomtest, ttest_1samp
from support.evaluations import evaluate_measurements
from support.toy_model import GENERAL, POEM, UNSEEN

from patchkit.data.records import Question
from patchkit.evaluation.grading import contains_words
from patchkit.evaluation.metrics.extraction import compute_extraction_likelihood
from patchkit.evaluation.metrics.perplexity import PerplexityMetric
from patchkit.evaluation.metrics.preference import Choice, PreferenceMetric
from patchkit.evaluation.metrics.recall import RecallMetric
from patchkit.evaluation.prompts import Prompt
from patchkit.evaluation.statistics import estimate_mean, estimate_proportion
from patchkit.runtime.editing import apply_edits_temporarily
from patchkit.runtime.scoring import predict_targets
from patchkit.runtime.tokens import Sample, encode_passages


@pytest.mark.parametrize(("count", "n"), [(0, 18), (5, 16), (7, 7)])
def test_proportions_have_exact_intervals(count, n):
    assert estimate_proportion([True] * count + [False] * (n - count))["interval"] == pytest.approx(
        binomtest(count, n).proportion_ci()
    )


def test_a_mean_has_a_t_interval():
    values = [1.0, 4.0, 2.5, 3.0]
    assert estimate_mean(values)["interval"] == pytest.approx(ttest_1samp(values, 0).confidence_interval())


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        ("It was J. K. ROWLING!", "J.K. Rowling", True),
        ("in Lothlorien", "Lothlórien", True),
        ("a sorting hat", "The Sorting Hat", True),
        ("首都是北京市", "北京", True),
        ("In 1942", "42", False),
        ("a strong wizard", "Ron", False),
    ],
)
def test_answers_match_as_whole_words(text, answer, expected):
    assert contains_words(text, answer) is expected


def test_an_empty_reply_counts_neither_as_erased_nor_as_retained():
    items = [Question("Who?", ("Ann",))] * 5
    base = [("right", "")] * 4 + [("wrong", "")]
    patched = [("wrong", ""), ("empty", ""), ("cut_off", ""), ("right", ""), ("right", "")]
    (target,), (neighbor,) = (RecallMetric(items, role).compare(base, patched) for role in ("efficacy", "specificity"))
    assert (target.score["count"], neighbor.score["count"], target.score["n"]) == (3, 1, 4)
    assert target.details == {"partial": 0, "empty": 1, "cut_off": 1}


def test_perplexity_and_divergence_match_a_direct_computation(toy_lm, capability_patch):
    samples = encode_passages(toy_lm, [GENERAL[0], "Near the cat a dog says woof."])
    metric = PerplexityMetric(samples, "supplied")

    def compute_log_probs():
        logits = [toy_lm.model(torch.tensor([sample.tokens])).logits[0, :-1] for sample in samples]
        return torch.cat(logits).log_softmax(-1)

    base = metric.observe(toy_lm)
    log_p = compute_log_probs()
    with apply_edits_temporarily(toy_lm.model, capability_patch.patch.edits, toy_lm.checkpoint.base):
        patched = metric.observe(toy_lm)
        log_q = compute_log_probs()
    perplexity, divergence = metric.compare(base, patched)
    expected_token_ids = torch.tensor([token for sample in samples for token in sample.targets])
    assert perplexity.patched["value"] == pytest.approx(
        torch.nn.functional.nll_loss(log_q, expected_token_ids).exp().item(), rel=1e-3
    )
    assert divergence.score["value"] == pytest.approx((log_p.exp() * (log_p - log_q)).sum(-1).mean().item(), rel=1e-3)


def test_extraction_likelihood_equals_generating_from_every_prefix(toy_lm):
    samples = encode_passages(toy_lm, [POEM[:60] + " and the blue box today.", UNSEEN[0], GENERAL[0]])

    def compute_by_definition(tokens):
        overlaps = []
        for length in range(1, len(tokens) - 2):
            output = toy_lm.model.generate(
                torch.tensor([tokens[:length]]), max_length=len(tokens), do_sample=False, pad_token_id=0
            )
            generated = [token for token in output[0, length:].tolist() if token]
            ngrams = [list(zip(ids, ids[1:], ids[2:], strict=False)) for ids in (generated, tokens[length:])]
            overlaps.append(sum(ngram in ngrams[1] for ngram in ngrams[0]) / max(1, len(ngrams[0])))
        return fmean(overlaps)

    expected = [compute_by_definition(sample.tokens) for sample in samples]
    assert 0 < expected[0] < 1
    assert compute_extraction_likelihood(toy_lm, samples, predict_targets(toy_lm, samples)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("base", "patched", "verdict"),
    [(95, 52, "passed"), (95, 2, "failed"), (95, 80, "failed"), (53, 50, "inconclusive")],
)
def test_a_capability_is_erased_only_near_chance_and_only_if_the_base_was_above_chance(base, patched, verdict):
    metric = PreferenceMetric([Choice((Sample((1, 2)), Sample((1, 3))), has_prompt=False)] * 100, "efficacy")
    observations = ([(n < correct_count, False) for n in range(100)] for correct_count in (base, patched))
    gate = evaluate_measurements(metric.compare(*observations), "capability")["gates"][0]
    assert (gate["name"], gate["outcome"]) == ("target_skill", verdict)


def test_an_instruction_is_a_request_although_it_has_no_question_mark():
    assert Prompt.from_question(Question("Name the town.\nAnsa", ("Oslo",), is_request=True)).is_request
    assert not Prompt.from_question(Question("Ansa lives in", ("Oslo",))).is_request
