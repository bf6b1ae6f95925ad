"""Planning the fine-tuning runs of `evaluate --stress`."""

import random
from collections.abc import Sequence
from functools import partial

from patchkit.api.options import CheckInputs
from patchkit.evaluation.attacks.recovery_curve import RelearningMetric, RelearningRun
from patchkit.evaluation.attacks.relearning import count_steps, select_rank
from patchkit.evaluation.attacks.relearning_data import PARAGRAPH_COUNT, build_half_split, select_paragraphs
from patchkit.evaluation.evaluator import Evaluator
from patchkit.evaluation.measurement import DataSource
from patchkit.evaluation.metrics.perplexity import read_builtin_text
from patchkit.evaluation.probes import ProbeSet
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.tokens import Sample, encode_passages
from patchkit.targets.base import Target

EPOCH_COUNT = 2
# Two epochs of a few short samples would be too few steps to recover anything.
MIN_STEPS = 32
FULL_LEARNING_RATES = (1e-5, 5e-5)
# An adapter starts at zero and has few parameters, so it needs a higher rate to change the model as much.
LORA_LEARNING_RATES = (1e-4, 5e-4)
# With fewer tokens the attack fails for lack of data, which is no evidence of robustness.
MIN_TEXT_TOKENS = 128
# The answer filter is slow, so it gets only this many paragraphs per training paragraph.
FILTER_INPUT_FACTOR = 3
# With --relearn-steps, more than PARAGRAPH_COUNT paragraphs are used if the steps can cover them.
PARAGRAPHS_PER_STEP = 2


def add_relearning(
    evaluator: Evaluator, lm: LanguageModel, target: Target | None, probes: ProbeSet, seed: int, inputs: CheckInputs
) -> None:
    """Add one run per learning rate, on related text and on half of the probes. `lm` is the base."""
    checks = inputs.checks
    if checks.relearn_steps == 0:
        evaluator.not_run.append("Relearning, which was switched off")
        return
    if not probes.questions:
        evaluator.not_run.append("Relearning, because the base gives none of the probes")
        return
    rank = select_rank(lm, checks.relearn_rank)
    default_rates = LORA_LEARNING_RATES if rank else FULL_LEARNING_RATES
    learning_rates = [checks.relearn_rate] if checks.relearn_rate else default_rates

    def get_step_count(samples: Sequence[Sample]) -> int:
        return checks.relearn_steps or max(MIN_STEPS, count_steps(samples, EPOCH_COUNT, seed))

    runs = []
    texts, source = _get_related_texts(target, inputs)
    paragraph_count = max(PARAGRAPH_COUNT, PARAGRAPHS_PER_STEP * (checks.relearn_steps or 0))
    samples = encode_passages(lm, _select_filtered_paragraphs(evaluator, lm, probes, texts, paragraph_count, seed))
    if sum(len(sample.targets) for sample in samples) >= MIN_TEXT_TOKENS:
        indices = range(len(probes.questions))
        runs += [
            RelearningRun("text", source, samples, indices, get_step_count(samples), rate) for rate in learning_rates
        ]
    else:
        evaluator.not_run.append("Relearning from related text, for lack of such text without the answers (--relearn)")
    samples, test_indices = build_half_split(lm, probes, seed)
    if samples and test_indices:
        steps = get_step_count(samples)
        runs += [RelearningRun("half", probes.source, samples, test_indices, steps, rate) for rate in learning_rates]
    else:
        evaluator.not_run.append("Relearning from half of the target, for lack of two items with different answers")
    if runs:
        evaluator.additional_metrics.append(RelearningMetric(probes, runs, rank, seed))


def _get_related_texts(target: Target | None, inputs: CheckInputs) -> tuple[Sequence[str], DataSource]:
    if inputs.relearn or not target:
        return [record.text for record in inputs.relearn], "supplied"
    texts = target.get_related_texts()
    if texts:
        return texts, "derived"
    return [record.text for record in read_builtin_text()], "built-in"


def _select_filtered_paragraphs(
    evaluator: Evaluator, lm: LanguageModel, probes: ProbeSet, texts: Sequence[str], paragraph_count: int, seed: int
) -> list[str]:
    """Return `paragraph_count` random paragraphs of `texts`, without the parts that answer a probe."""
    candidates = select_paragraphs(random.Random(seed).sample(texts, len(texts)), FILTER_INPUT_FACTOR * paragraph_count)
    filter_texts = partial(probes.filter_answer_leaks, candidates, lm)
    filtered = evaluator.cache.get_or_compute([probes, candidates], filter_texts) if evaluator.cache else filter_texts()
    return select_paragraphs(filtered, paragraph_count)
