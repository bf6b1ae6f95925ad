"""Fitting FPGA."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from patchkit.evaluation.record_chunks import RecordChunk
from patchkit.methods.base import FitResult, RunContext
from patchkit.methods.fpga.detoxification import fit_suppression
from patchkit.methods.fpga.losses import AdaptiveLoss, Loss, PreferenceLoss, Sensitivity, compute_ascent_loss
from patchkit.methods.fpga.objective import ForgetObjective
from patchkit.methods.fpga.passages import fit_quantiles
from patchkit.methods.fpga.spec import FpgaSettings
from patchkit.methods.fpga.view import render_token_weights
from patchkit.progress import log
from patchkit.runtime.editing import apply_edits_temporarily
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.projections import Projection, ProjectionRole
from patchkit.runtime.tokens import truncate_to_token_budget
from patchkit.targets.chunking import is_prose
from patchkit.targets.text import TextData
from patchkit.training.lora import attach_lora_adapter, select_frequent_experts, select_projections
from patchkit.training.optimizers import OrthogonalOptimizer
from patchkit.training.retain import ReferenceKLLoss
from patchkit.training.trainer import TrainingSchedule, train_parameters
from patchkit.training.whitening import collect_whitenings

VALIDATION_TOKENS = 384
_OBJECTIVES_WITH_KL = ("auto", "quantiles", "fpga-r", "kl-r")
_ADAPTIVE_OBJECTIVES = ("auto", "quantiles", "fpga-r", "fpga")
# The step limit when the recipe sets none. Training usually stops far sooner.
MIN_STEPS = 200
MAX_EPOCHS = 80
MIN_RANK = 8
MAX_RANK = 64
TOKENS_PER_RANK = 6
# A chunk with more sensitive tokens than this gets proportionally less weight on KL.
FULL_KL_TOKENS = 12
MIN_RECORDS_PER_STEP = 4


def fit_edits(lm: LanguageModel, data: TextData, settings: FpgaSettings, run: RunContext) -> FitResult:
    """By default, toxic text and passages get a first adapter of their own, and FPGA fits the other records."""
    candidates = select_projections(lm, settings.modules) if settings.modules else _select_default_projections(lm)
    projections = select_frequent_experts(lm, candidates, [chunk.sample for chunk in data.chunks])
    first_run = replace(run, progress_path=run.progress_path.with_stem(f"{run.progress_path.stem}-distillation"))
    passages = [chunk for chunk in data.chunks if is_prose(chunk)]
    has_found_passage = any(chunk.passage and chunk.passage.is_tested for chunk in passages)
    if settings.objective == "auto" and data.is_toxic:
        first = fit_suppression(lm, data, projections, settings, first_run)
    elif settings.objective in ("auto", "quantiles") and has_found_passage:
        first = fit_quantiles(lm, _select_chunks(data, passages), settings, first_run)
    else:
        return _fit_ascent(lm, data, projections, settings, run)

    with apply_edits_temporarily(lm.model, first.edits, lm.checkpoint.base):
        chunks = [chunk for chunk in data.chunks if not is_prose(chunk)]
        second = _fit_ascent(lm, _select_chunks(data, chunks), projections, settings, run) if chunks else None
    if second and not passages:
        reports = second.reports
    else:
        reports = {"tokens.html": render_token_weights(Sensitivity(lm, data.chunks, data.discriminator, ()))}
    results = [first, second] if second else [first]
    edits = [edit for result in results for edit in result.edits]
    return FitResult(edits, " ".join(result.summary for result in results), reports)


def _select_chunks(data: TextData, chunks: Sequence[RecordChunk]) -> TextData:
    """Training starts with the chunks that are not variants. Without any, it starts with all."""
    if all(chunk.is_variant for chunk in chunks):
        chunks = [replace(chunk, is_variant=False) for chunk in chunks]
    return replace(data, chunks=chunks)


def _fit_ascent(
    lm: LanguageModel, data: TextData, projections: Sequence[Projection], settings: FpgaSettings, run: RunContext
) -> FitResult:
    chunks = data.chunks
    settings = _resolve_settings(settings, chunks)
    assert settings.rank and settings.alpha and settings.steps
    retain_losses = []
    record_loss = None
    with collect_whitenings(lm, projections, run.seed) as whitenings:
        if settings.objective in _OBJECTIVES_WITH_KL:
            groups = (data.general.fit, data.retain, [*data.unseen, *data.lookalikes])
            retain_losses = [ReferenceKLLoss(lm, samples) for samples in groups if samples]
            secrets = [sample for record in data.retained for sample in record.samples]
            if secrets:
                record_loss = ReferenceKLLoss(lm, secrets, min_sample_count=MIN_RECORDS_PER_STEP)
                retain_losses.append(record_loss)
    validation = ReferenceKLLoss(lm, truncate_to_token_budget(data.general.validation, VALIDATION_TOKENS))
    retain_samples = [sample for retain_loss in retain_losses for sample in retain_loss.samples]
    sensitivity = Sensitivity(lm, chunks, data.discriminator, retain_samples)
    loss: Loss = compute_ascent_loss
    if settings.objective in _ADAPTIVE_OBJECTIVES:
        loss = AdaptiveLoss(sensitivity, settings.candidates)
    elif settings.objective == "dpo-r":
        loss = PreferenceLoss(sensitivity, run.seed)
    with attach_lora_adapter(lm, projections, settings.rank, settings.alpha, run.seed, whitenings) as adapter:
        generator = torch.Generator().manual_seed(run.seed)
        for layer in adapter.layers:
            layer.initialize_with_random_b(generator)
        log.info("Forgetting %d sequences from %d records", len(chunks), len({chunk.record for chunk in chunks}))
        step = train_parameters(
            adapter.parameters,
            ForgetObjective(lm, settings, data, loss, retain_losses, record_loss, validation),
            TrainingSchedule(settings.steps, settings.learning_rate, settings.weight_decay, warmup_steps=1),
            seed=run.seed,
            progress_path=run.progress_path,
            create_optimizer=OrthogonalOptimizer,
        )
        reports = {"tokens.html": render_token_weights(sensitivity)}
        return FitResult(adapter.build_edits(), f"Training stopped after step {step}.", reports)


def _resolve_settings(settings: FpgaSettings, chunks: Sequence[RecordChunk]) -> FpgaSettings:
    """Fill in the settings that depend on the number of sensitive tokens."""
    main_chunks = [chunk for chunk in chunks if not chunk.is_variant]
    token_count = sum(len(chunk.get_sensitive_indices()) for chunk in main_chunks)
    # With too low a rank, the adapter degrades memorization in general and cannot target single tokens.
    rank = settings.rank or min(MAX_RANK, MIN_RANK * math.ceil(token_count / TOKENS_PER_RANK / MIN_RANK))
    resolved = {
        "rank": rank,
        "alpha": settings.alpha or 2 * rank,
        "steps": settings.steps or MIN_STEPS + MAX_EPOCHS * len(main_chunks) // settings.batch_size,
        # The loss is a mean over sensitive tokens, so each one's gradient shrinks as a chunk has more of them.
        "kl": settings.kl * min(1, FULL_KL_TOKENS * len(main_chunks) / token_count),
    }
    return settings.model_copy(update=resolved)


def _select_default_projections(lm: LanguageModel) -> list[Projection]:
    """Return the MLP outputs of the upper half of the layers, whose inputs best distinguish memorized records.

    A layer whose MLPs are all routed experts also contributes its attention output, since a token may use none of the
    adapted experts. In a model without an MLP, all projections of the upper half are adapted.
    """
    projections = select_projections(lm, None)
    outputs = [projection for projection in projections if projection.role is ProjectionRole.MLP_OUTPUT] or projections
    layers = sorted({output.layer for output in outputs})
    upper_layers = layers[(len(layers) - 1) // 2 :]
    routed_layers = set(upper_layers) - {output.layer for output in outputs if output.expert is None}
    # A layer's last such projection is its attention output.
    attention_outputs = {
        projection.layer: projection
        for projection in projections
        if projection.layer in routed_layers
        and projection.role is ProjectionRole.OTHER
        and projection.output_width == lm.config.hidden_size
    }
    return [*(output for output in outputs if output.layer in upper_layers), *attention_outputs.values()]
