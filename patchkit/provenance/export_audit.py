"""Auditing the adapter in an export, by rebuilding it from the patch beside it."""

import filecmp
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from patchkit.checkpoint.base_config import read_base_config
from patchkit.checkpoint.export_files import EXPORT_FILE, ExportOptions, write_export_files
from patchkit.checkpoint.peft_export import get_token_rows_key
from patchkit.checkpoint.token_rows import TokenRows, compute_token_rows, list_edited_tokens
from patchkit.checkpoint.verify import require_layout
from patchkit.errors import PatchkitError
from patchkit.patch.adapter import WEIGHTS_FILE
from patchkit.patch.manifest import Base, Patch
from patchkit.patch.store import read_patch
from patchkit.patch.tensorfile import map_file
from patchkit.provenance.checks import AuditOptions, open_base
from patchkit.provenance.report import Check, Report
from patchkit.provenance.target import AuditTarget


def check_export(report: Report, target: AuditTarget, options: AuditOptions) -> AuditTarget:
    """Check the files that `export` adds to a patch, and return `target` without them. A plain patch has none."""
    if not target.has_file(EXPORT_FILE):
        return target
    checked_names: set[str] = set()
    with report.catch_errors("adapter"), TemporaryDirectory(prefix="patchkit-") as temporary_directory:
        export_options = ExportOptions.from_json(target.read_document(EXPORT_FILE))
        patch = read_patch(target.directory)
        token_rows = _get_token_rows(report, target, patch, options) if export_options.format == "peft" else {}
        write_export_files(patch, export_options, token_rows, Path(temporary_directory))
        problems = []
        for path in sorted(Path(temporary_directory).iterdir()):
            checked_names.add(path.name)
            if not target.has_file(path.name):
                problems.append(f"{path.name} is missing")
            elif not filecmp.cmp(path, target.directory / path.name, shallow=False):
                problems.append(f"{path.name} differs from the file that the patch gives")
        if export_options.head_dim is not None:
            problems += _check_head_dim(report, export_options.head_dim, patch.base, options)
        detail = f"the {export_options.format.upper()} adapter holds exactly the patch's edits"
        report.integrity.append(Check.from_problems("adapter", problems, detail))
        report.cautions.append(
            "A server adds an adapter to whatever base it has loaded, without verifying it. The evaluation is of the "
            "patch on its exact base."
        )
    return replace(target, names=target.names - checked_names)


def _get_token_rows(report: Report, target: AuditTarget, patch: Patch, options: AuditOptions) -> TokenRows:
    """Compute the patched rows from the base. Without it, the adapter's own are returned, and are only a claim."""
    names = list_edited_tokens(patch.edits)
    if not names:
        return {}
    base = open_base(Report(report.target, report.kind), patch.base, options)
    if base:
        require_layout(base, patch.base)
        return compute_token_rows(patch.edits, base)
    report.claimed.append("That the adapter's rows of the embedding are those of the base plus the patch.")
    stored = map_file(target.directory / WEIGHTS_FILE)[1]
    return {name: stored.get(get_token_rows_key(name, patch.base), np.zeros(0, np.float32)) for name in names}


def _check_head_dim(report: Report, head_dim: int, base: Base, options: AuditOptions) -> list[str]:
    from patchkit.checkpoint.gguf_export import get_head_dim

    claim = f"That the base's attention heads have {head_dim} dimensions, as {EXPORT_FILE} states."
    if options.skip_base and options.base is None:
        report.claimed.append(claim)
        return []
    try:
        expected_head_dim = get_head_dim(read_base_config(base, options.base))
    except PatchkitError:
        report.claimed.append(claim)
        return []
    if head_dim != expected_head_dim:
        return [f"{EXPORT_FILE} has head_dim={head_dim}, and the base has head_dim={expected_head_dim}"]
    return []
