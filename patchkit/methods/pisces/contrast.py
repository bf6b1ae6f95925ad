"""The default disentangler's edit of MLP vectors, which needs no sparse autoencoder.

It selects the neurons that are active on the concept and not on retain text, and ablates their output in closed form.
Adam then optimizes the same MLP vectors until the concept's key words are not predicted. Both steps penalize the change
of the output on retain text.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import islice

from patchkit.errors import InvalidInput
from patchkit.methods.base import RunContext
from patchkit.methods.pisces.ablation import scale_to_kl_budget, solve_ablation_update
from patchkit.methods.pisces.mlp_vectors import TensorsByMlp, build_vector_edits, find_mlps
from patchkit.methods.pisces.moments import measure_moments
from patchkit.methods.pisces.neurons import measure_activations
from patchkit.methods.pisces.objective import SuppressionObjective
from patchkit.methods.pisces.spec import ContrastSettings
from patchkit.methods.search import Trial, TrialSweep
from patchkit.patch.edits import Edit
from patchkit.progress import log
from patchkit.runtime.activations import collect_activation_statistics
from patchkit.runtime.editing import apply_edits_temporarily
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.scoring import predict_targets
from patchkit.synthesis.keywords import Mention, weigh_key_mentions
from patchkit.targets.concept import ConceptData
from patchkit.targets.concept_repair import RepairData
from patchkit.training.retain import ReferenceKLLoss
from patchkit.training.trainer import TrainingSchedule, train_parameters

# A mention is not trained on if the log-probability of its first token is below this.
MIN_MENTION_LOG_PROB = -4.0
# A round of repair has these fractions of a stage's steps and learning rate.
REPAIR_STEP_FRACTION = 0.5
REPAIR_RATE_FRACTION = 0.5
MIN_REPLAYED_MENTIONS = 64
# If only neighbors failed, the forget loss has this weight, which should hold the erasure and not deepen it.
RETAIN_REPAIR_FORGET_WEIGHT = 0.1


class NoPredictedMentions(InvalidInput):
    """The model predicts no key word of the concept, so there is nothing to train on."""


class ContrastFitter:
    """The constructor selects the neurons and solves for their ablation. Every step runs on top of `token_edits`."""

    def __init__(
        self,
        lm: LanguageModel,
        concept: ConceptData,
        settings: ContrastSettings,
        run: RunContext,
        token_edits: Sequence[Edit],
    ) -> None:
        self._lm = lm
        self._apply_token_edits = partial(apply_edits_temporarily, lm.model, token_edits, lm.checkpoint.base)
        self._settings = settings
        self._run = run
        with self._apply_token_edits():
            self._mentions, concept_squares = _find_mentions(lm, concept, settings)
            moments = measure_moments(lm, concept, concept_squares, settings.vectors)
            self._neurons = moments.selection.neurons
            layer_count = len({mlp.layer for mlp in self._neurons})
            log.info("Editing %d MLP vectors in %d layers", sum(map(len, self._neurons.values())), layer_count)
            ablation = solve_ablation_update(self._neurons, moments.concept, moments.retain)
            self._ablation = scale_to_kl_budget(lm, self._neurons, ablation, concept.held_out, settings.ablation)
        self._retain_losses = moments.retain_losses
        output_scales = moments.selection.output_scales
        self._leakage_moments = {mlp: moment / output_scales[mlp] for mlp, moment in moments.retain.items()}
        self._deltas: dict[Trial, TensorsByMlp] = {}

    def iterate_sweeps(self) -> Iterator[TrialSweep]:
        """Yield a sweep for each of `settings.penalties`. Each stage of training continues from the previous one."""
        objective = self._build_objective(self._mentions, self._ablation, self._retain_losses)
        # Each stage has its own file, so that a resumed search can yield that stage's edits again.
        stage_names = [str(stage) for stage in range(len(self._settings.penalties))]
        for stage, penalty in enumerate(self._settings.penalties):
            objective.penalty = penalty
            self._train(objective, (stage + 1) * objective.stage_steps, 1, stage_names[: stage + 1])
            yield [
                self._build_trial({"penalty": penalty, "strength": strength}, objective.compute_deltas(strength))
                for strength in sorted(self._settings.strengths)
            ]

    def repair_trial(self, trial: Trial, data: RepairData) -> Trial:
        """Continue from `trial` on `data`. The KL terms are still from the base, so they can undo its damage."""
        round_number = int(trial.settings.get("repairs", 0)) + 1
        weights = weigh_key_mentions(self._lm, data.forget, data.keyness, self._settings.keyness)
        with self._apply_token_edits():
            new_mentions = _select_predicted(self._lm, weights)
            if data.retain:
                self._retain_losses.append(ReferenceKLLoss(self._lm, data.retain))
        # Earlier mentions are trained too, or else the KL terms would restore them.
        mentions = dict(islice(self._mentions.items(), max(MIN_REPLAYED_MENTIONS, len(new_mentions)))) | new_mentions
        self._mentions = new_mentions | self._mentions
        objective = self._build_objective(mentions, self._deltas[trial], self._retain_losses)
        objective.penalty = trial.settings["penalty"]
        if not data.forget:
            objective.forget_weight = RETAIN_REPAIR_FORGET_WEIGHT
        objective.stage_steps = max(1, round(REPAIR_STEP_FRACTION * objective.stage_steps))
        self._train(objective, objective.stage_steps, REPAIR_RATE_FRACTION, [f"repair-{round_number}"])
        return self._build_trial({**trial.settings, "repairs": round_number}, objective.compute_deltas(1))

    def _build_objective(
        self, mentions: Mapping[Mention, float], start: TensorsByMlp, retain_losses: Sequence[ReferenceKLLoss]
    ) -> SuppressionObjective:
        with self._apply_token_edits():
            return SuppressionObjective(
                self._lm, mentions, self._neurons, start, self._leakage_moments, retain_losses, self._settings
            )

    def _train(self, objective: SuppressionObjective, steps: int, rate_fraction: float, names: Sequence[str]) -> None:
        """Progress is saved under the last of `names`, and training continues from the others."""
        learning_rate = rate_fraction * self._settings.learning_rate / self._lm.config.hidden_size**0.5
        progress_path = self._run.progress_path
        *previous_paths, path = (progress_path.with_stem(f"{progress_path.stem}-{name}") for name in names)
        with self._apply_token_edits(), objective.apply_deltas():
            train_parameters(
                objective.parameters,
                objective,
                TrainingSchedule(steps, learning_rate, warmup_steps=1, has_decay=True),
                seed=self._run.seed,
                progress_path=path,
                previous_paths=previous_paths,
            )

    def _build_trial(self, settings: Mapping[str, float], deltas: TensorsByMlp) -> Trial:
        trial = Trial(settings, build_vector_edits(self._lm, self._neurons, deltas))
        self._deltas[trial] = deltas
        return trial


def _select_predicted(lm: LanguageModel, mentions: Mapping[Mention, float]) -> dict[Mention, float]:
    predictions = predict_targets(lm, [mention.first_token_sample for mention in mentions])
    return {
        mention: weight
        for (mention, weight), prediction in zip(mentions.items(), predictions, strict=True)
        if prediction.log_probs[0] > MIN_MENTION_LOG_PROB
    }


def _find_mentions(
    lm: LanguageModel, concept: ConceptData, settings: ContrastSettings
) -> tuple[dict[Mention, float], TensorsByMlp]:
    """Return the weights of the mentions that the model predicts, and the neurons' mean squared activations."""
    mlps = {mlp: mlp for mlp in find_mlps(lm)}
    mentions = weigh_key_mentions(lm, concept.forget, concept.keyness, settings.keyness)
    if not mentions:
        raise InvalidInput(
            "No word is much more frequent in the forget text than in general text "
            f"(settings.contrast.keyness={settings.keyness:g}). Give text about one concept."
        )
    log.info("Finding the neurons that are selective for the concept")
    with collect_activation_statistics(lm, mlps, measure_activations) as concept_averages:
        predicted_mentions = _select_predicted(lm, mentions)
    if not predicted_mentions:
        raise NoPredictedMentions(
            f"The model predicts none of the forget text's key words: all {len(mentions)} mentions have a "
            f"log-probability below {MIN_MENTION_LOG_PROB:g}. It does not seem to know the concept."
        )
    return predicted_mentions, concept_averages["square"]
