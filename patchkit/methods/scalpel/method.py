"""Fitting SCALPEL."""

import math
import random
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from patchkit.evaluation.metrics.preference import Choice, compute_chance_accuracy
from patchkit.methods.base import FitResult, RunContext
from patchkit.methods.scalpel.calibration import calibrate_scale
from patchkit.methods.scalpel.examples import encode_with_examples, read_retain_prompts
from patchkit.methods.scalpel.neurons import RankOneUpdate
from patchkit.methods.scalpel.objective import EqualizationObjective, measure_choices
from patchkit.methods.scalpel.saturation import build_detector_data, fit_saturating_neurons
from patchkit.methods.scalpel.spec import ScalpelSettings
from patchkit.progress import log
from patchkit.runtime.layout import get_layout
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.projection_hooks import register_projection_hooks
from patchkit.runtime.projections import Projection
from patchkit.targets.capability import CapabilityData
from patchkit.targets.pairs import encode_pair, is_chat_pair
from patchkit.training.lora import LoraAdapter, attach_lora_adapter, select_frequent_experts, select_projections
from patchkit.training.trainer import TrainingSchedule, train_parameters

# A round's error is the larger of accuracy's distance from chance and the fraction of correct answers that are
# generated. Training continues for another round while it exceeds MAX_ERROR.
MAX_ROUNDS = 3
MAX_ERROR = 0.07
CALIBRATION_PAIRS = 256
WARMUP_FRACTION = 0.125
MIN_LAYERS = 6
DETECTOR_PAIRS = 96
# The KL on general text, in nats a token, that the saturating neurons may add.
MAX_NEURON_KL = 0.002


@dataclass(frozen=True, repr=False)
class _Candidate:
    result: FitResult
    error: float
    delta_norms: dict[Projection, float]


def fit_edits(lm: LanguageModel, data: CapabilityData, settings: ScalpelSettings, run: RunContext) -> FitResult:
    pairs = data.training[: MAX_ROUNDS * settings.steps * settings.batch_size]
    choices = [encode_pair(lm, pair, settings)[0] for pair in pairs]
    # The pairs that training reaches last, or never, are the most representative of new ones.
    calibration = [*data.validation, *reversed(choices)][: max(CALIBRATION_PAIRS, len(data.validation))]
    warmup_steps = math.ceil(WARMUP_FRACTION * settings.steps)
    schedule = TrainingSchedule(
        settings.steps, settings.learning_rate, settings.weight_decay, warmup_steps, has_decay=True
    )

    def fit_adapter(projections: Sequence[Projection], stem: str) -> _Candidate:
        """Return the first round within MAX_ERROR, or else the one with the lowest error."""
        candidates = []
        with attach_lora_adapter(lm, projections, settings.rank, settings.alpha, run.seed) as adapter:
            log.info(
                "Training a rank-%d adapter on %d layers with %d pairs", settings.rank, len(projections), len(pairs)
            )
            objective = EqualizationObjective(lm, adapter, settings, pairs, data, run.seed)
            for round_index in range(MAX_ROUNDS):
                objective.round_index = round_index
                progress_path = run.progress_path.with_stem(f"{stem}-{round_index}")
                step = round_index * settings.steps + train_parameters(
                    adapter.parameters, objective, schedule, seed=run.seed, progress_path=progress_path
                )
                scale, distance = calibrate_scale(lm, adapter, calibration)
                log.info("Scaled by %.2f, the adapter leaves accuracy %.2f from chance", scale, distance)
                with adapter.scale_outputs(scale):
                    error = max(distance, measure_choices(lm, data.validation)[1])
                    # The neurons can be removed, so they must not hide an adapter that leaves the capability.
                    if error <= MAX_ERROR:
                        updates = _fit_neurons(lm, data, settings, objective, calibration, run.seed)
                        return _build_candidate(lm, adapter, step, error, updates)
                    candidates.append(_build_candidate(lm, adapter, step, error))
        return min(candidates, key=lambda candidate: candidate.error)

    correct_options = [choice.options[0] for choice in choices]
    projections = select_frequent_experts(lm, _select_early_projections(lm, settings), correct_options)
    if settings.top_modules and settings.top_modules < len(projections):
        delta_norms = fit_adapter(projections, f"{run.progress_path.stem}-all").delta_norms
        top_projections = sorted(projections, key=delta_norms.__getitem__)[-settings.top_modules :]
        projections = [projection for projection in projections if projection in top_projections]
    return fit_adapter(projections, run.progress_path.stem).result


def _select_early_projections(lm: LanguageModel, settings: ScalpelSettings) -> list[Projection]:
    projections = select_projections(lm, settings.modules)
    layers = sorted({projection.layer for projection in projections})
    early_layers = layers[: max(MIN_LAYERS, math.ceil(settings.layer_fraction * len(layers)))]
    return [projection for projection in projections if projection.layer in early_layers]


def _fit_neurons(
    lm: LanguageModel,
    data: CapabilityData,
    settings: ScalpelSettings,
    objective: EqualizationObjective,
    calibration: Sequence[Choice],
    seed: int,
) -> list[RankOneUpdate]:
    """Return the updates for saturating neurons, if they leave accuracy at chance and general text unharmed."""
    # A minimal pair is ordinary text, so no detector can tell it from text that must be retained.
    pairs = [pair for pair in data.training if pair.prompt][:DETECTOR_PAIRS]
    if not (settings.saturation and pairs) or settings.modules or settings.top_modules:
        return []
    prompts = read_retain_prompts(lm)
    if any(is_chat_pair(lm, pair, settings) for pair in pairs):
        prompts += read_retain_prompts(lm, chat=True)
    choices = encode_with_examples(lm, pairs, settings, random.Random(seed))
    texts = [*data.general.fit, *data.retain]
    detector_data = build_detector_data(choices, texts, data.general.validation, prompts, seed)
    updates = fit_saturating_neurons(lm, detector_data, settings.saturation)
    if not updates:
        return []
    adapter_kl = objective.general_reference.compute_mean_kl()
    with ExitStack() as hooks:
        for update in updates:
            hooks.enter_context(register_projection_hooks({update: update.projection}, RankOneUpdate.compute_delta))
        accuracy, generation_rate = measure_choices(lm, calibration)
        added_kl = objective.general_reference.compute_mean_kl() - adapter_kl
    distance = abs(accuracy - compute_chance_accuracy(calibration))
    log.info("The saturating neurons leave accuracy %.2f from chance, and add %.4f to general KL", distance, added_kl)
    return updates if max(distance, generation_rate) <= MAX_ERROR and added_kl <= MAX_NEURON_KL else []


def _build_candidate(
    lm: LanguageModel, adapter: LoraAdapter, step: int, error: float, updates: Sequence[RankOneUpdate] = ()
) -> _Candidate:
    neuron_edits = [update.projection.build_low_rank_edit(update.a[None], update.b[:, None]) for update in updates]
    edits = [*adapter.build_edits(), *get_layout(lm).convert_edits(neuron_edits)]
    summary = f"The checkpoint after step {step} was chosen on a development split."
    if updates:
        layers = ", ".join(map(str, sorted({update.projection.layer for update in updates})))
        summary += f" Neurons saturate the residual stream where they detect the task, in these layers: {layers}."
    delta_norms = {layer.projection: layer.compute_delta_norm() for layer in adapter.layers}
    return _Candidate(FitResult(edits, summary), error, delta_norms)
