"""Fitting PISCES."""

import json
from collections.abc import Mapping, Sized
from dataclasses import replace

from patchkit.data.generated import Side
from patchkit.methods.base import FitResult, RunContext
from patchkit.methods.pisces import means, sae
from patchkit.methods.pisces.contrast import ContrastFitter, NoPredictedMentions
from patchkit.methods.pisces.spec import ContrastSettings, PiscesSettings
from patchkit.methods.pisces.token_edits import build_token_edits
from patchkit.methods.pisces.token_selection import TokenSelection, TokenSelector
from patchkit.methods.search import search_trials
from patchkit.progress import log
from patchkit.runtime.editing import apply_edits_temporarily
from patchkit.runtime.loading import LanguageModel
from patchkit.targets.concept import ConceptData, ConceptValidation

DEFAULT_TOKEN_ROWS = 500
# The erased tokens alone can suffice only if this fraction of the concept's passages has one.
MIN_COVERAGE = 0.75
TOKENS_FILE = "tokens.json"


def fit_edits(
    lm: LanguageModel, data: tuple[ConceptData, ConceptValidation], settings: PiscesSettings, run: RunContext
) -> FitResult:
    concept, validation = data
    if settings.disentangler == "contrast":
        return _fit_contrast(lm, concept, validation, settings.contrast, run)
    if settings.disentangler == "sae":
        sweeps = sae.iterate_trials(lm, concept, settings.sae, run)
    else:
        sweeps = means.iterate_trials(lm, concept, settings.means, run)
    return search_trials(lm, sweeps, validation, run.progress_path)


def _fit_contrast(
    lm: LanguageModel, concept: ConceptData, validation: ConceptValidation, settings: ContrastSettings, run: RunContext
) -> FitResult:
    """MLP vectors are shared with neighboring subjects, so they are edited only if the tokens are not enough."""
    repairer = validation.repairer
    token_count = settings.token_rows
    if token_count is None:
        token_count = DEFAULT_TOKEN_ROWS if repairer else 0
    selection = TokenSelector(lm, concept).select_tokens(token_count) if token_count else None
    if selection:
        log.info("Erasing %d tokens, found in %.0f%% of the passages", len(selection.erased), 100 * selection.coverage)
    # Training lowers the related tokens in the concept's contexts alone, so their rows stay as they are.
    token_fit = _fit_tokens(lm, selection, 0)
    if not (repairer and selection and selection.coverage >= MIN_COVERAGE) or settings.always_edit_vectors:
        return _fit_vectors(lm, concept, validation, settings, run, token_fit)

    def find_failures(fit: FitResult) -> Mapping[Side, Sized]:
        with apply_edits_temporarily(lm.model, fit.edits, lm.checkpoint.base):
            return repairer.find_failures()

    for removal in sorted(settings.removals):
        fit = _fit_tokens(lm, selection, removal) if removal else token_fit
        if "forget" not in find_failures(fit):
            return fit
    fit = _fit_vectors(lm, concept, validation, settings, run, token_fit)
    # Repair may have replaced the validation questions, so both fits are asked again.
    before, after = map(find_failures, (token_fit, fit))
    if "keep" not in after and len(after.get("forget", ())) < len(before.get("forget", ())):
        return fit
    summary = f"{token_fit.summary} An edit of MLP vectors did no better on the validation questions, and was dropped."
    return replace(token_fit, summary=summary, reports=fit.reports)


def _fit_vectors(
    lm: LanguageModel,
    concept: ConceptData,
    validation: ConceptValidation,
    settings: ContrastSettings,
    run: RunContext,
    token_fit: FitResult,
) -> FitResult:
    """Return `token_fit` with the edits of the MLP vectors added."""
    try:
        fitter = ContrastFitter(lm, concept, settings, run, token_fit.edits)
    except NoPredictedMentions:
        if token_fit.edits:
            return token_fit
        raise
    fit = search_trials(
        lm, fitter.iterate_sweeps(), validation, run.progress_path, fitter.repair_trial, token_fit.edits
    )
    return replace(
        fit, summary=f"{token_fit.summary} {fit.summary}".strip(), reports={**token_fit.reports, **fit.reports}
    )


def _fit_tokens(lm: LanguageModel, selection: TokenSelection | None, removal: float) -> FitResult:
    if not (selection and selection.related):
        return FitResult([], "")
    groups = {"erased": selection.erased, "related": selection.related}
    texts = {name: [lm.tokenizer.decode(token) for token in tokens] for name, tokens in groups.items()}
    summary = f"Of {len(selection.related)} tokens that are related to the concept, {len(selection.erased)} are erased."
    if removal:
        summary += f" The others lose {removal:g} times their component along the concept's direction."
    reports = {TOKENS_FILE: json.dumps(texts, indent=2, ensure_ascii=False)}
    return FitResult(build_token_edits(lm, selection, removal), summary, reports)
