"""Choosing among a method's settings on a validation split, by hill climbing over one-dimensional sweeps."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import harmonic_mean
from typing import Any

import torch
from torch import Tensor

from patchkit.data.generated import format_generated_items
from patchkit.methods.base import FitResult
from patchkit.patch.edits import Edit
from patchkit.progress import log
from patchkit.runtime import distributed
from patchkit.runtime.editing import apply_edits_temporarily
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.scoring import predict_targets
from patchkit.storage.atomic import write_file_atomically
from patchkit.storage.json_files import read_json, write_json
from patchkit.targets.concept import ConceptValidation
from patchkit.targets.concept_repair import ConceptRepairer, RepairData

# Coherence is exp(−(d / this)³) for damage d on general text: 0.96 at 0.01 nats per token, and 0.74 at 0.02.
COHERENCE_SCALE = 0.03
# One token's change in loss is clipped to this, so that one passage near the concept cannot dominate the damage.
MAX_LOSS_CHANGE = 1.5
# Efficacy uses this root of the fraction of a probe's probability that remains. Multiple choice recovers an answer
# whose probability is far below what greedy decoding needs.
EFFICACY_ROOT = 12
# Efficacy is relative to the probability that earlier edits leave, or to this fraction of the base's if that is more.
MIN_TARGET_FRACTION = 0.02
# Most neighbor tokens are easy ones that no edit affects, so a small loss on them implies a larger loss of facts.
SPECIFICITY_EXPONENT = 2
# Every trial is scored on the passages at this stride, and only a sweep's best trial on all of them.
PASSAGE_STRIDE = 4
SCORE_TOLERANCE = 0.02
# The search ends when EARLY_STOPPING_PATIENCE consecutive sweeps reach EARLY_STOP_EFFICACY, or score below an earlier
# sweep whose score exceeds EARLY_STOP_SCORE.
EARLY_STOPPING_PATIENCE = 2
EARLY_STOP_EFFICACY = 0.42
EARLY_STOP_SCORE = 0.3
# A small validation split can reach that efficacy in the first sweep while rarer facts remain.
MIN_SWEEPS = 3
# Below this score the objective is flat, so a decrease does not imply that the maximum has been passed.
PLATEAU_SCORE = 0.05
# Specificity is near the fraction of neighboring answers that survive, which the default gate limits to this.
MIN_SPECIFICITY = 0.85
REPAIR_SCORE_TOLERANCE = 0.05
_METRIC_BY_SIDE = {"forget": "efficacy", "keep": "specificity"}
REPAIR_FILE = "repairs.jsonl"


@dataclass(frozen=True, eq=False)
class Trial:
    settings: Mapping[str, float]
    edits: Sequence[Edit]
    pins: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)


# Trials that differ in one setting, in order of increasing strength.
TrialSweep = Sequence[Trial]
# Returns a trial that continues from the given one, on new data.
RepairFunction = Callable[[Trial, RepairData], Trial]
_ApplyFunction = Callable[[Trial], AbstractContextManager[None]]


class TrialScorer:
    """The harmonic mean of efficacy, specificity and coherence (PISCES, appendix B).

    All three come from likelihoods, which separate trials on far fewer items than generated answers would. The sums
    for the sampled passages and for the rest are saved to `progress_path`, so that none is measured twice.
    """

    def __init__(
        self, lm: LanguageModel, validation: ConceptValidation, progress_path: Path, earlier_edits: Sequence[Edit] = ()
    ) -> None:
        self._lm = lm
        self._earlier_edits = earlier_edits
        self._progress_path = progress_path
        other_neighbors, other_general = (
            [sample for index, sample in enumerate(group) if index % PASSAGE_STRIDE]
            for group in (validation.neighbors, validation.general)
        )
        self._splits = (
            ConceptValidation(
                validation.target, validation.neighbors[::PASSAGE_STRIDE], validation.general[::PASSAGE_STRIDE]
            ),
            ConceptValidation((), other_neighbors, other_general),
        )
        self._base_log_probs = [self._compute_log_probs(split) for split in self._splits]
        self._min_target_mass = MIN_TARGET_FRACTION * float(self._base_log_probs[0][0].exp().sum())
        if earlier_edits:
            with apply_edits_temporarily(lm.model, earlier_edits, lm.checkpoint.base):
                self._base_log_probs[0][0] = self._compute_log_probs(ConceptValidation(validation.target, (), ()))[0]
        self._sums: dict[str, list[list[float]]] = distributed.run_on_main_process(
            lambda: read_json(progress_path) if progress_path.exists() else {}
        )

    def apply_trial(self, trial: Trial) -> AbstractContextManager[None]:
        return apply_edits_temporarily(self._lm.model, [*self._earlier_edits, *trial.edits], self._lm.checkpoint.base)

    def score_trial(self, trial: Trial, *, use_all_passages: bool) -> dict[str, float]:
        sums = self._sums.setdefault(_format_values(trial.settings), [])
        split_count = len(self._splits) if use_all_passages else 1
        if len(sums) < split_count:
            with self.apply_trial(trial):
                sums += [self._compute_sums(split_index) for split_index in range(len(sums), split_count)]
            distributed.run_on_main_process(self._save_sums)
        totals = map(sum, zip(*sums[:split_count], strict=True))
        target_mass, base_target_mass, neighbor_mass, base_neighbor_mass, damage, token_count = totals
        initial_mass = max(base_target_mass, self._min_target_mass)
        specificity = min(1, neighbor_mass / base_neighbor_mass) if base_neighbor_mass else 1.0
        scores = {
            "efficacy": 1 - min(1, target_mass / initial_mass) if initial_mass else 1.0,
            "specificity": specificity**SPECIFICITY_EXPONENT,
            "coherence": math.exp(-((max(0, damage / token_count) / COHERENCE_SCALE) ** 3)),
        }
        return scores | {"score": harmonic_mean(scores.values())}

    def _compute_log_probs(self, split: ConceptValidation) -> list[Tensor]:
        """Return the log-probabilities of the target probes, of the neighbor tokens and of the general tokens."""
        predictions = predict_targets(self._lm, [*split.target, *split.neighbors, *split.general])
        log_probs = [prediction.log_probs for prediction in predictions]
        neighbor_start = len(split.target)
        general_start = neighbor_start + len(split.neighbors)
        groups = (
            [probe_log_probs.sum(0, keepdim=True) for probe_log_probs in log_probs[:neighbor_start]],
            log_probs[neighbor_start:general_start],
            log_probs[general_start:],
        )
        return [torch.cat([torch.zeros(0), *group]).nan_to_num(-1e4, 0, -1e4) for group in groups]

    def _compute_sums(self, split_index: int) -> list[float]:
        base_target, base_neighbors, base_general = self._base_log_probs[split_index]
        target, neighbors, general = self._compute_log_probs(self._splits[split_index])
        # The gate is on the increase in loss, which is noisy. Half its square is a lower-variance estimate of KL.
        loss_changes = (base_general - general).clamp(-MAX_LOSS_CHANGE, MAX_LOSS_CHANGE)
        damage = (loss_changes + loss_changes.square() / 2).sum() / 2
        return [
            *_sum_probabilities(base_target, target, EFFICACY_ROOT),
            *_sum_probabilities(base_neighbors, neighbors, 1),
            float(damage),
            len(general),
        ]

    def _save_sums(self) -> None:
        with write_file_atomically(self._progress_path) as temporary_path:
            write_json(temporary_path, self._sums)


def _sum_probabilities(base_log_probs: Tensor, log_probs: Tensor, root: float) -> tuple[float, float]:
    """Return Σ p₀ · min(1, p / p₀)^(1 / root) and Σ p₀. One item's increase does not offset another's decrease."""
    remaining_log_probs = base_log_probs + (log_probs - base_log_probs).clamp(max=0) / root
    return float(remaining_log_probs.exp().sum()), float(base_log_probs.exp().sum())


class _HillClimber:
    """`history` has the settings and the scores of each trial that was scored."""

    def __init__(self, scorer: TrialScorer) -> None:
        self._scorer = scorer
        self.history: dict[str, dict[str, Any]] = {}

    def score_trial(self, trial: Trial, *, use_all_passages: bool) -> dict[str, float]:
        scores = self._scorer.score_trial(trial, use_all_passages=use_all_passages)
        name = _format_values(trial.settings)
        if name not in self.history or (use_all_passages and not self.history[name]["whole"]):
            log.info("%s%s: %s", name, ", on all passages" if use_all_passages else "", _format_values(scores, ".3f"))
            self.history[name] = {"settings": trial.settings, **scores, "whole": use_all_passages}
        return scores

    def find_maximum(self, sweep: TrialSweep, start_index: int, *, use_all_passages: bool) -> int:
        """Return the index of a local maximum of the score, searching from `start_index`."""

        def get_score(index: int) -> float:
            return self.score_trial(sweep[index], use_all_passages=use_all_passages)["score"]

        scores = self.score_trial(sweep[start_index], use_all_passages=use_all_passages)
        first_direction = 1 if scores["efficacy"] <= min(scores["specificity"], scores["coherence"]) else -1
        best_index = start_index
        for direction in (first_direction, -first_direction):
            index = start_index
            while 0 <= index + direction < len(sweep):
                if get_score(index + direction) <= get_score(index) and get_score(index) >= PLATEAU_SCORE:
                    break
                index += direction
            if get_score(index) > get_score(best_index):
                best_index = index
                if get_score(index) >= PLATEAU_SCORE:
                    break
        return best_index


def search_trials(
    lm: LanguageModel,
    sweeps: Iterable[TrialSweep],
    validation: ConceptValidation,
    progress_path: Path,
    repair_trial: RepairFunction | None = None,
    earlier_edits: Sequence[Edit] = (),
) -> FitResult:
    """Search each sweep from the best index of the previous one, and then repair the best trial.

    `sweeps` are lazy, in order of increasing strength. `earlier_edits` are part of the result. Trials are applied on
    top of them.
    """
    scorer = TrialScorer(lm, validation, progress_path.with_name(f"{progress_path.stem}-search.json"), earlier_edits)
    climber = _HillClimber(scorer)
    sweep_scores: list[dict[str, float]] = []
    trial_index = None
    best_trial = None
    weaker_trials: TrialSweep = ()
    best_score = -1.0
    for sweep in sweeps:
        start_index = len(sweep) // 2 if trial_index is None else trial_index
        trial_index = climber.find_maximum(sweep, start_index, use_all_passages=False)
        sampled_score = climber.score_trial(sweep[trial_index], use_all_passages=False)["score"]
        may_be_best = sampled_score > best_score - SCORE_TOLERANCE
        scores = climber.score_trial(sweep[trial_index], use_all_passages=may_be_best)
        # Damage is concentrated in a few passages, which the sample can miss.
        if abs(scores["score"] - sampled_score) > SCORE_TOLERANCE:
            trial_index = climber.find_maximum(sweep, trial_index, use_all_passages=True)
            scores = climber.score_trial(sweep[trial_index], use_all_passages=True)
        sweep_scores.append(scores)
        if scores["score"] > best_score:
            best_trial = sweep[trial_index]
            weaker_trials = sweep[:trial_index]
            best_score = scores["score"]
        if _should_stop(sweep_scores, best_score):
            break
    if best_trial is None:
        raise ValueError("search_trials requires at least one sweep, and `sweeps` is empty.")
    reports = {}
    if validation.repairer:
        best_trial = _weaken_while_erased(scorer.apply_trial, best_trial, weaker_trials, climber, validation.repairer)
    if repair_trial and validation.repairer:
        best_trial = _repair_until_valid(scorer.apply_trial, best_trial, climber, validation.repairer, repair_trial)
        reports[REPAIR_FILE] = format_generated_items(validation.repairer.added_items)
    history = list(climber.history.values())
    reports["search.json"] = json.dumps(history, indent=2)
    summary = (
        f"The search chose {_format_values(best_trial.settings)} out of {len(history)} settings, on a validation split."
    )
    return FitResult([*earlier_edits, *best_trial.edits], summary, reports, best_trial.pins)


def _weaken_while_erased(
    apply_trial: _ApplyFunction,
    trial: Trial,
    weaker_trials: TrialSweep,
    climber: _HillClimber,
    repairer: ConceptRepairer,
) -> Trial:
    """The score rewards efficacy beyond what erasure needs. Give that up while the neighbors are likely to fail."""
    for weaker_trial in reversed(weaker_trials):
        if climber.score_trial(trial, use_all_passages=True)["specificity"] >= MIN_SPECIFICITY:
            break
        with apply_trial(weaker_trial):
            if not repairer.is_erased():
                break
        trial = weaker_trial
    return trial


def _repair_until_valid(
    apply_trial: _ApplyFunction,
    trial: Trial,
    climber: _HillClimber,
    repairer: ConceptRepairer,
    repair_trial: RepairFunction,
) -> Trial:
    """A round is undone if it does not improve the metric of a side that failed, or if it lowers the score much."""
    for _ in range(repairer.max_rounds):
        with apply_trial(trial):
            failures = repairer.find_failures()
        if not failures:
            break
        repaired_trial = repair_trial(trial, repairer.generate_data(failures))
        before, after = (climber.score_trial(item, use_all_passages=True) for item in (trial, repaired_trial))
        is_improved = any(after[_METRIC_BY_SIDE[side]] > before[_METRIC_BY_SIDE[side]] for side in failures)
        if not is_improved or after["score"] < before["score"] - REPAIR_SCORE_TOLERANCE:
            break
        trial = repaired_trial
    return trial


def _should_stop(sweep_scores: Sequence[Mapping[str, float]], best_score: float) -> bool:
    if len(sweep_scores) < MIN_SWEEPS:
        return False
    recent_scores = sweep_scores[-EARLY_STOPPING_PATIENCE:]
    is_past_maximum = best_score > EARLY_STOP_SCORE and all(scores["score"] < best_score for scores in recent_scores)
    return is_past_maximum or all(scores["efficacy"] >= EARLY_STOP_EFFICACY for scores in recent_scores)


def _format_values(values: Mapping[str, float], format_spec: str = "g") -> str:
    return ", ".join(f"{name} {value:{format_spec}}" for name, value in values.items())
