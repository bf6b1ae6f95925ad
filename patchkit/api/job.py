"""The stages of computing a patch on a loaded base: check, fit, measure and write."""

import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from patchkit import __version__
from patchkit.api import fitting
from patchkit.api.generation import complete_recipe
from patchkit.api.measuring import collect_examples, measure_base
from patchkit.api.outcome import Outcome
from patchkit.api.patch_files import build_base_fields, list_data_paths, list_restricting_paths, write_private_files
from patchkit.api.preflight import Preflight, get_inconclusive_remedy
from patchkit.api.preparation import prepare_recipe, recheck_earlier
from patchkit.api.private_directory import Sources, open_private_directory
from patchkit.api.time_estimate import estimate_stage_seconds
from patchkit.checkpoint.reader import Checkpoint
from patchkit.errors import Refused
from patchkit.evaluation.evaluator import Evaluator
from patchkit.evaluation.measurement import Measurement
from patchkit.evaluation.probes import ProbeSet
from patchkit.methods.base import FitResult
from patchkit.patch.manifest import Patch
from patchkit.patch.store import RECIPE_FILE, write_patch
from patchkit.progress import log, time_stage
from patchkit.provenance.claims import Claims, read_optional_json
from patchkit.publishing.bundle import write_evidence
from patchkit.recipe.recipe import Recipe
from patchkit.runtime import distributed
from patchkit.runtime.loading import load_language_model
from patchkit.storage.atomic import create_directory_atomically
from patchkit.storage.digests import digest_json
from patchkit.targets.base import Target


class Job:
    """`earlier` is the patch to build on, from `earlier_directory`, and `sources` locate its data."""

    def __init__(
        self,
        recipe: Recipe,
        checkpoint: Checkpoint,
        earlier: Patch | None,
        earlier_directory: Path | None,
        sources: Mapping[str, Sources],
        *,
        device: str | None,
        dtype: str | None,
    ) -> None:
        self._recipe = recipe
        self._earlier = earlier
        self._earlier_directory = earlier_directory
        self._sources = sources
        with time_stage("loading"):
            self._lm = load_language_model(checkpoint, device=device, dtype=dtype)
            self._identity = checkpoint.base.identity
        self._pins = {
            "model": checkpoint.hub_reference,
            "after": earlier.id if earlier else None,
        }
        distributed.require_agreement([self._compute_digest(), sorted(sources)])

    def check(self, data_directory: Path | None, generator: str | Path | None) -> Outcome:
        """Return the outcome of a dry run."""
        _, evaluator, probes = self._prepare(data_directory, generator, None)
        measurements = evaluator.compare_base()
        preflight = Preflight(
            self._recipe.describe_data(),
            [_describe_base_result(measurement) for measurement in measurements if measurement.base],
            evaluator.find_obstacles(measurements),
            evaluator.notes,
            estimate_stage_seconds(self._lm, self._recipe, probes),
        )
        return Outcome(evaluator.build_document([], None), base=self._lm.checkpoint.directory, preflight=preflight)

    def run(
        self, data_directory: Path | None, generator: str | Path | None, output: Path, *, allow_inconclusive: bool
    ) -> Outcome:
        lm = self._lm
        private_directory = distributed.run_on_main_process(lambda: open_private_directory(output))
        target, evaluator, probes = self._prepare(data_directory, generator, private_directory)
        # Listed records are erased even if some are not found, since `evaluate --allow-not-found` can still pass them.
        _report_obstacles(evaluator, is_fatal=not (allow_inconclusive or self._recipe.is_private))
        estimate_stage_seconds(lm, self._recipe, probes)

        progress_path = private_directory / f"progress-{self._compute_digest()[-16:]}.safetensors"
        patch, fit = fitting.fit_patch(lm, self._recipe, target, self._earlier, progress_path)
        evaluator.notes.append(fit.summary)
        measurements = evaluator.measure_patch(lm, patch)
        evaluation = evaluator.build_document(measurements, patch)

        def write_outputs() -> None:
            resolved = self._write_private_files(output, patch, fit, measurements)
            with create_directory_atomically(
                output, sources=list_restricting_paths(self._recipe)
            ) as temporary_directory:
                write_patch(patch, temporary_directory)
                write_evidence(temporary_directory, patch, resolved, evaluation)
            for path in private_directory.glob(f"{progress_path.stem}*"):
                path.unlink()

        distributed.run_on_main_process(write_outputs)
        return Outcome(evaluation, patch, output, base=lm.checkpoint.directory)

    def _compute_digest(self) -> str:
        """Another release may train differently, so its saved progress is not resumed."""
        resolved = self._recipe.to_resolved(**self._pins, key=None)
        return digest_json([resolved, self._identity, str(self._lm.model.dtype), __version__])

    def _prepare(
        self, data_directory: Path | None, generator: str | Path | None, private_directory: Path | None
    ) -> tuple[Target, Evaluator, ProbeSet]:
        """Build the tests and run them on the base, so that a probe which the model cannot take costs no training."""
        lineage = self._earlier.lineage if self._earlier else []
        erased_names = [entry["label"] for entry in lineage]
        self._recipe = complete_recipe(self._lm, self._recipe, generator, private_directory, erased_names)
        target, evaluator = prepare_recipe(self._lm, self._recipe)
        recheck_earlier(self._lm, target, evaluator, lineage, self._sources, data_directory)
        probes = measure_base(evaluator, self._lm, target, self._recipe.seed, private_directory=private_directory)
        return target, evaluator, probes

    def _write_private_files(
        self, output: Path, patch: Patch, fit: FitResult, measurements: Sequence[Measurement]
    ) -> dict[str, Any]:
        """Return the resolved recipe, whose digests are keyed by a secret that only these files hold."""
        recipe = self._recipe
        base = self._lm.checkpoint
        key = secrets.token_bytes(32) if recipe.is_private else None
        resolved = recipe.to_resolved(**self._pins, key=key) | build_base_fields(base, patch, self._read_earlier())
        resolved["settings"] |= {name: resolved["settings"][name] | pinned for name, pinned in fit.pins.items()}
        sources = {**self._sources, patch.id: Sources(resolved, list_data_paths(recipe), key.hex() if key else None)}
        examples = collect_examples(measurements)
        write_private_files(output, sources, recipe, base, examples, after=self._earlier_directory, reports=fit.reports)
        return resolved

    def _read_earlier(self) -> Claims | None:
        if self._earlier is None or self._earlier_directory is None:
            return None
        return Claims(self._earlier.manifest, read_optional_json(self._earlier_directory, RECIPE_FILE))


def _describe_base_result(measurement: Measurement) -> dict[str, Any]:
    usable_item_count = measurement.score["n"] if measurement.score else 0
    return {"name": measurement.name, "base": measurement.base, "usable_items": usable_item_count}


def _report_obstacles(evaluator: Evaluator, *, is_fatal: bool) -> None:
    obstacles = evaluator.find_obstacles(evaluator.compare_base())
    if not obstacles:
        return
    lines = [*obstacles.values(), *dict.fromkeys(map(get_inconclusive_remedy, obstacles))]
    if is_fatal:
        lines.append("--allow-inconclusive trains anyway.")
        raise Refused("\n  ".join(["Nothing was trained, because no patch could pass:", *lines]))
    log.warning("\n  ".join(["Training continues, but the patch cannot pass:", *lines]))
