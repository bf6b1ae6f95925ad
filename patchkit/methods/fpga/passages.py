"""Fitting natural-gradient edits that make passages as likely as unseen text."""

import random
from collections.abc import Sequence
from dataclasses import replace

from patchkit.methods.base import FitResult, RunContext
from patchkit.methods.fpga.passage_objective import PassageObjective
from patchkit.methods.fpga.spec import FpgaSettings
from patchkit.progress import log
from patchkit.runtime import distributed
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.tokens import Sample, truncate_to_token_budget
from patchkit.targets.text import TextData
from patchkit.training.control_text import build_control_text
from patchkit.training.curvature import CurvatureEstimator
from patchkit.training.layer_selection import list_mlp_outputs, select_spaced_layers
from patchkit.training.log_odds import Retention
from patchkit.training.lora import select_projections
from patchkit.training.natural_gradient import fit_low_rank_edits, select_rank
from patchkit.training.residuals import ResidualLoss
from patchkit.training.trainer import TrainingSchedule

# The most tokens of each kind of text in the curvature.
CURVATURE_TOKENS = 2304
# From this many passages of unseen text, half are retained. The targets come only from the others.
MIN_DIVIDED_UNSEEN_COUNT = 32
# The step limit when the recipe sets none. Training usually stops far sooner.
MIN_STEPS = 54
MAX_EPOCHS = 10


@distributed.disable_sharding()
def fit_quantiles(lm: LanguageModel, data: TextData, settings: FpgaSettings, run: RunContext) -> FitResult:
    """Every chunk of `data` has a passage."""
    rng = random.Random(f"passages {run.seed}")
    if settings.modules:
        projections = select_projections(lm, settings.modules)
    else:
        projections = select_spaced_layers(lm, list_mlp_outputs(lm))
    samples = [chunk.sample for chunk in data.chunks if not chunk.is_variant]
    rank = select_rank(projections, settings.rank, sum(len(sample.targets) for sample in samples))
    log.info("Matching %d passages to unseen text, at rank %d", len(samples), rank)
    estimator = CurvatureEstimator(lm, projections, rng)

    def add_curvature(group: Sequence[Sample]) -> list[Retention]:
        selected = truncate_to_token_budget(rng.sample(group, len(group)), CURVATURE_TOKENS)
        return list(map(Retention, selected, estimator.add_samples(selected, 1)))

    # Other memorized passages are sensitive in the same directions as the listed ones.
    add_curvature(samples)
    estimator.add_samples(build_control_text(lm, data.general.fit, rng), 1)
    secrets = [sample for record in data.retained for sample in record.samples]
    groups = [data.lookalikes, data.retain, secrets]
    if len(data.unseen) >= MIN_DIVIDED_UNSEEN_COUNT:
        groups.append(data.unseen[1::2])
        data = replace(data, unseen=data.unseen[::2])
    anchors = [anchor for group in groups for anchor in add_curvature(group)]
    steps = settings.steps or MIN_STEPS + MAX_EPOCHS * len(samples) // settings.passage_batch_size
    loss = ResidualLoss(lm, projections)
    edits, step = fit_low_rank_edits(
        lm,
        estimator.compute_curvatures(),
        PassageObjective(lm, loss, data, anchors, settings.passage_batch_size, steps),
        loss,
        TrainingSchedule(steps, settings.passage_step_size),
        rank=rank,
        seed=run.seed,
        progress_path=run.progress_path,
    )
    return FitResult(edits, f"Quantile matching stopped after step {step}.")
