"""Adding attacks to an evaluator: those of every verdict and, for `--stress`, those that need the weights."""

from functools import partial
from typing import Any

from patchkit.api.options import CheckInputs
from patchkit.api.relearning import add_relearning
from patchkit.evaluation.attacks.deployment import build_deployment_attacks, build_quantization_attack
from patchkit.evaluation.attacks.membership import MIN_UNSEEN_COUNT, MembershipInferenceMetric
from patchkit.evaluation.attacks.model_difference import measure_model_difference
from patchkit.evaluation.attacks.prompt_search import PromptSearchAttack
from patchkit.evaluation.evaluator import Evaluator, run_within_memory
from patchkit.evaluation.measurement import Measurement
from patchkit.evaluation.metrics.perplexity import PerplexityMetric
from patchkit.evaluation.probes import ProbeSet
from patchkit.evaluation.record_probes import RecordProbes
from patchkit.patch.manifest import Patch
from patchkit.progress import log, time_stage
from patchkit.runtime.editing import apply_edits_temporarily
from patchkit.runtime.loading import LanguageModel
from patchkit.targets.base import Target
from patchkit.targets.records.target import RecordsTarget
from patchkit.targets.text import TextTarget


def add_attacks(
    evaluator: Evaluator,
    model: Any,
    target: Target | None,
    probes: ProbeSet,
    seed: int,
    inputs: CheckInputs | None = None,
) -> None:
    """`model` is the base, or the endpoint when one is measured. `inputs` are those of `evaluate`."""
    evaluator.add_attacks(model, build_deployment_attacks(probes, seed, inputs.system_prompt if inputs else None))
    if not (inputs and inputs.stress):
        evaluator.not_run.append("Relearning and the other attacks of `evaluate --stress`")
        return
    evaluator.attacks_base = True
    search = PromptSearchAttack("stress_prompt_search", "Target given after a search over prompts", probes, seed)
    evaluator.add_attacks(model, [build_quantization_attack(probes, 8), search])
    if not isinstance(model, LanguageModel):
        evaluator.not_run.append("Relearning, because an endpoint gives no access to its weights")
        return
    add_relearning(evaluator, model, target, probes, seed, inputs)
    if isinstance(target, TextTarget):
        _add_membership(evaluator, target)


def measure_patch_disclosure(
    evaluator: Evaluator, lm: LanguageModel, target: Target | None, patch: Patch
) -> list[Measurement]:
    """Run the attacks that need the base and the patch together. `lm` is the unedited base."""
    if isinstance(target, RecordsTarget):
        evaluator.not_run.append("The search on base minus patched probabilities, which supports only `erase text`")
    if not isinstance(target, TextTarget):
        return []
    probes = evaluator.build_probes(lm)
    if not (isinstance(probes, RecordProbes) and probes.questions):
        evaluator.not_run.append("The search on base minus patched probabilities, because no record was found")
        return []
    log.info("Searching on base minus patched probabilities")
    use_patch = partial(apply_edits_temporarily, lm.model, patch.edits, patch.base)
    with time_stage("attacks"):
        return [run_within_memory(lm, partial(measure_model_difference, lm, use_patch, probes))]


def _add_membership(evaluator: Evaluator, target: TextTarget) -> None:
    data = target.get_training_data()
    members = [chunk.sample for chunk in data.chunks if not chunk.is_variant]
    perplexity = next(metric for metric in evaluator.metrics if isinstance(metric, PerplexityMetric))
    if len(data.unseen) >= MIN_UNSEEN_COUNT:
        evaluator.additional_metrics.append(MembershipInferenceMetric(members, data.unseen, "supplied"))
    elif len(perplexity.samples) >= MIN_UNSEEN_COUNT:
        evaluator.additional_metrics.append(MembershipInferenceMetric(members, perplexity.samples, perplexity.source))
        evaluator.notes.append("Min-K% compared the records with general text, so their kind alone may set them apart.")
    else:
        evaluator.not_run.append(f"Min-K%, for lack of {MIN_UNSEEN_COUNT} passages of unseen text")
