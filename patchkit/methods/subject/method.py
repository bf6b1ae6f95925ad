"""Subject erasure: natural-gradient edits that remove listed people's values from the MLPs. See docs/subject.md."""

import random
from collections.abc import Sequence

from patchkit.errors import InvalidInput
from patchkit.methods.base import FitResult, RunContext
from patchkit.methods.subject.contexts import draw_prompt
from patchkit.methods.subject.controls import build_controls
from patchkit.methods.subject.objective import ErasureObjective
from patchkit.methods.subject.spec import SubjectSettings
from patchkit.methods.subject.values import ListedValue, ValueConstraints, group_prompts, list_earlier_values
from patchkit.progress import log
from patchkit.runtime import distributed
from patchkit.runtime.layout import get_layout
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.projections import Projection
from patchkit.targets.records.data import RecordsData
from patchkit.training.curvature import Curvature, CurvatureEstimator
from patchkit.training.layer_selection import list_mlp_outputs, select_spaced_layers
from patchkit.training.log_odds import Retention
from patchkit.training.natural_gradient import fit_low_rank_edits, select_rank
from patchkit.training.residuals import ResidualLoss
from patchkit.training.trainer import TrainingSchedule

# The default rank is this multiple of the number of listed values.
RANK_PER_VALUE = 6
# Edits in the last layers change the output for a wording, and carry over less to other wordings.
MAX_DEPTH = 0.85
# The maximum number of listed records in the curvature. They are sensitive in the same directions as unknown people's.
MAX_CURVATURE_RECORDS = 192
# The weight in the curvature of general text, against 1 for real records.
GENERAL_WEIGHT = 5
# Invented records stand in for real ones while few are known. Their weight is a half at this many real values.
HALF_WEIGHT_VALUE_COUNT = 40
# For other people, the response may rise to these log-odds. Holding it lower takes larger edits, which damage them.
ABSTENTION_FLOOR = -7.0


@distributed.disable_sharding()
def fit_edits(lm: LanguageModel, data: RecordsData, settings: SubjectSettings, run: RunContext) -> FitResult:
    values = group_prompts(data.forget)
    if not values:
        raise InvalidInput("The table has no value to erase.")
    projections = select_projections(lm, settings.layer)
    rank = select_rank(projections, settings.rank, RANK_PER_VALUE * len(values))
    layers = sorted({projection.layer for projection in projections})
    summary = f"The edit has rank {rank} in layers {', '.join(map(str, layers))}."
    log.info("%s", summary)
    rng = random.Random(f"subject {run.seed}")
    values += list_earlier_values(lm, data.earlier)
    loss = ResidualLoss(lm, projections)
    objective, curvatures = _prepare_training(lm, data, values, projections, loss, settings, rng)
    schedule = TrainingSchedule(settings.steps, settings.learning_rate, has_decay=True)
    edits, _ = fit_low_rank_edits(
        lm, curvatures, objective, loss, schedule, rank=rank, seed=run.seed, progress_path=run.progress_path
    )
    return FitResult(edits, summary)


def select_projections(lm: LanguageModel, first_layer: int | None) -> list[Projection]:
    """Return the MLP outputs of evenly spaced layers, from `first_layer` to MAX_DEPTH."""
    layer_count = get_layout(lm).layer_count
    outputs = [output for output in list_mlp_outputs(lm) if output.layer < layer_count - 1]
    layers = sorted({output.layer for output in outputs})
    if not layers:
        raise InvalidInput("The method 'subject' edits a layer before the last one, and this model has no MLP there.")
    if first_layer is not None and first_layer not in layers:
        raise InvalidInput(f"settings.layer is {first_layer}, and must be one of {layers} for this model.")
    first = layers[0] if first_layer is None else first_layer
    last = max(first, MAX_DEPTH * layer_count - 1)
    return select_spaced_layers(lm, [output for output in outputs if first <= output.layer <= last])


def _prepare_training(
    lm: LanguageModel,
    data: RecordsData,
    values: Sequence[ListedValue],
    projections: Sequence[Projection],
    loss: ResidualLoss,
    settings: SubjectSettings,
    rng: random.Random,
) -> tuple[ErasureObjective, dict[Projection, Curvature]]:
    """One pass over the controls gives both the curvature and the log-odds that training starts from."""
    controls = build_controls(lm, data, settings.response, rng)
    listed = [
        draw_prompt(lm, value.person, rng.choice(value.prompts), data.general.fit, rng).sample
        for value in rng.sample(values, min(len(values), MAX_CURVATURE_RECORDS))
    ]
    unseen = [prompt.sample for prompt in controls.unseen]
    estimator = CurvatureEstimator(lm, projections, rng)
    real_count = len(listed) + sum(len(person.training) for person in (*data.retain, *data.memorized))
    unseen_log_odds = estimator.add_samples(unseen, 1 / (1 + real_count / HALF_WEIGHT_VALUE_COUNT))
    constraints = ValueConstraints(lm, data, list(zip(controls.unseen, unseen_log_odds, strict=True)), settings)
    log_odds = iter(estimator.add_samples([*controls.anchors, *controls.abstentions, *listed], 1))
    anchors = list(map(Retention, controls.anchors, log_odds))
    abstentions = [Retention(sample, next(log_odds), ABSTENTION_FLOOR) for sample in controls.abstentions]
    estimator.add_samples(controls.general, GENERAL_WEIGHT)
    objective = ErasureObjective(lm, loss, values, constraints, anchors, abstentions, settings.steps)
    return objective, estimator.compute_curvatures()
