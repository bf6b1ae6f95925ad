"""Compares a patch, a model or an endpoint with its base, on the author's data or on the caller's."""

from pathlib import Path

from patchkit.api.options import Checks, is_endpoint, read_inputs
from patchkit.api.outcome import Outcome
from patchkit.api.private_directory import choose_private_directory, read_sources, resolve_data_directory
from patchkit.checkpoint.file_layout import CONFIG_FILE
from patchkit.checkpoint.reader import Checkpoint
from patchkit.checkpoint.record import read_record
from patchkit.checkpoint.resolve import resolve_base, resolve_directory, resolve_model
from patchkit.checkpoint.verify import require_base
from patchkit.data.records import Question, read_records
from patchkit.data.sources import locate_source
from patchkit.errors import InvalidInput, Refused, require_extra
from patchkit.patch.manifest import Patch
from patchkit.patch.store import EVALUATION_FILE, MANIFEST_FILE, RECIPE_FILE, read_patch
from patchkit.progress import log
from patchkit.provenance.claims import Claims, Document, read_optional_json
from patchkit.provenance.history import get_step_base
from patchkit.provenance.privacy import holds_private_patch
from patchkit.provenance.statement import PROVENANCE_FILE, compute_sha256, read_statement
from patchkit.publishing.bundle import write_evidence
from patchkit.recipe.target_kinds import is_private_recipe
from patchkit.recipe.verdict import append_evaluation
from patchkit.storage.files import expand_user_path


def evaluate(
    target: str | Path,
    *,
    base: str | Path | None = None,
    data: str | Path | None = None,
    questions: str | Path | None = None,
    keep_questions: str | Path | None = None,
    stress: bool = False,
    checks: Checks | None = None,
    save: bool = False,
    allow_not_found: bool = False,
    private: str | Path | None = None,
    device: str | None = None,
    dtype: str | None = None,
) -> Outcome:
    """Measure a patch, or a model or an OpenAI-compatible endpoint beside its `base`.

    With `questions`, those are the target. Without, the patch's own checks are repeated, on data from the directory
    `data` or from where its author had it. `stress` adds the attacks that need training, and `checks` adds other
    tests. `save` appends the result to the patch's evidence, and the verdict is then that of its whole history. The
    report and the base's cached results go in `private`, or in `TARGET.private`.
    """
    data = resolve_data_directory(data)
    files = {"questions": questions, "keep_questions": keep_questions}
    questions_by_role = {role: read_records(locate_source(file), Question) for role, file in files.items() if file}
    checks = checks or Checks()
    inputs = read_inputs(checks, stress=stress)
    # A missing extra is reported before any download.
    with require_extra("compute"):
        from patchkit.api.comparison import Comparison
        from patchkit.api.report import write_report

    directory = None if is_endpoint(target) else resolve_directory(target)
    patch = read_patch(directory) if directory and (directory / MANIFEST_FILE).exists() else None
    is_local = directory is not None and _is_local_directory(target, directory)
    if directory and is_endpoint(base):
        raise InvalidInput("--base can be an endpoint only when the target is one.")
    if not patch and (save or not questions):
        description = f"{target} is a model" if directory else "The target is an endpoint"
        raise InvalidInput(f"{description} and not a patch, so it needs --questions and cannot take --save.")
    if save and not is_local:
        raise Refused(f"{target} is in the Hugging Face cache. Copy the patch to another directory to use --save.")
    if is_endpoint(checks.judge) and not checks.send_private and directory and _is_private_target(directory):
        raise Refused("This erases private text, which a judge's endpoint would see. Allow that with --send-private.")

    sources = read_sources(directory, patch.id) if directory and patch and not questions else {}
    recipe = None
    if patch and not questions:
        if patch.id not in sources:
            raise InvalidInput(f"{target} has no recipe that says what to measure. Give --questions.")
        recipe = sources[patch.id].load(data)
    if allow_not_found:
        if not recipe:
            raise InvalidInput("--allow-not-found applies to a patch's own records, so it cannot go with --questions.")
        recipe = recipe.allow_not_found()
    if save and directory and patch:
        _read_evidence(directory, patch)
    if patch:
        base_checkpoint = resolve_base(patch.base, base)
        require_base(base_checkpoint, patch.base)
    elif directory:
        model = Checkpoint(directory)
        base_checkpoint = _resolve_model_base(directory, base)
    elif base is None:
        raise InvalidInput("An endpoint needs --base: the unpatched model, or an endpoint that serves it.")
    elif checks.choices or checks.tasks or checks.relearn:
        raise InvalidInput("--choices, --tasks and --relearn need weights, which an endpoint does not give.")

    private_directory = choose_private_directory(private, directory, beside=is_local)
    comparison = Comparison(questions_by_role, inputs, private_directory, device, dtype)
    if patch:
        evaluator, measurements = comparison.compare_patch(base_checkpoint, patch, recipe, sources, data)
    elif directory:
        evaluator, measurements = comparison.compare_model(base_checkpoint, model)
    else:
        assert base is not None
        base_reference = str(base) if is_endpoint(base) else resolve_model(base)
        evaluator, measurements = comparison.compare_endpoint(base_reference, str(target))
    evaluation = evaluator.build_document(measurements, patch)

    if save and directory and patch:
        earlier = _read_evidence(directory, patch)
        if earlier:
            evaluation = append_evaluation(earlier, evaluation)
        write_evidence(directory, patch, evaluation=evaluation)
    if not private_directory:
        log.info("No report was written and nothing was cached. --private names a directory for both.")
    report = write_report(private_directory, evaluation, measurements, patch, directory) if private_directory else None
    return Outcome(
        evaluation, patch, directory if patch else None, report, base_checkpoint.directory if patch else None
    )


def _is_local_directory(target: str | Path, directory: Path) -> bool:
    """Return whether `target` is a directory outside the Hugging Face cache, whose files are symbolic links."""
    has_symlinks = any((directory / name).is_symlink() for name in (MANIFEST_FILE, CONFIG_FILE))
    return expand_user_path(target).is_dir() and not has_symlinks


def _read_evidence(directory: Path, patch: Patch) -> Document | None:
    """Return the stored evaluation, provided that it is the one that the patch's provenance lists."""
    path = directory / EVALUATION_FILE
    has_provenance = (directory / PROVENANCE_FILE).exists()
    listed_digest = read_statement(directory / PROVENANCE_FILE).files.get(EVALUATION_FILE) if has_provenance else None
    if listed_digest and not (path.exists() and compute_sha256(path) == listed_digest):
        raise Refused(
            f"{path} is missing, or is not the file that {PROVENANCE_FILE} lists. --save appends to the stored "
            "evidence, so restore it or compute the patch again."
        )
    return Claims(patch.manifest, evaluation=read_optional_json(directory, EVALUATION_FILE)).evaluation


def _is_private_target(directory: Path) -> bool:
    """Return whether a patch, one of its earlier erasures, or a patch that a model holds has a private target."""
    recipes = [
        read_optional_json(directory, RECIPE_FILE),
        *(sources.recipe for sources in read_sources(directory).values()),
    ]
    return holds_private_patch(directory) or any(is_private_recipe(recipe) for recipe in recipes if recipe)


def _resolve_model_base(model: Path, base: str | Path | None) -> Checkpoint:
    if base is not None:
        return resolve_model(base)
    steps = read_record(model)
    if steps:
        return resolve_base(get_step_base(steps[0]))
    raise InvalidInput(f"{model} does not record a base to compare it with. Give --base.")
