"""The files of a merged model. Its record contains each patch's documents, but never deltas or undo data."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from patchkit.checkpoint.apply import apply
from patchkit.checkpoint.file_layout import CONFIG_FILE
from patchkit.checkpoint.loader_files import is_loader_file
from patchkit.checkpoint.reader import Checkpoint
from patchkit.checkpoint.record import RECORD_FILE, AppliedPatchRecord, read_record, write_record
from patchkit.checkpoint.side_files import classify_files
from patchkit.errors import Refused, format_truncated_list
from patchkit.progress import log
from patchkit.provenance import signing
from patchkit.provenance.local_paths import find_path_settings, is_config_file, read_config_file, remove_origin_settings
from patchkit.provenance.statement import CARD_FILE, LEGAL_FILE, SIGNATURE_FILE
from patchkit.publishing.custom_code import find_custom_code
from patchkit.publishing.staging import PublicationSource
from patchkit.storage.digests import digest_file


def write_merged_model(
    source: PublicationSource, base: Checkpoint, output_directory: Path, key: signing.PrivateKey | None
) -> tuple[dict[str, Path], list[str]]:
    """Write the patched model. Return the files to publish, and the names of those that differ from the base's."""
    side_files, excluded = classify_files(base.directory, [*base.weight_files, RECORD_FILE, CARD_FILE])
    loader_files = list(filter(is_loader_file, side_files))
    config_files = list(filter(is_config_file, loader_files))
    if base.repository is None:
        _refuse_local_paths(base, config_files)
    code_files = find_custom_code(
        base.directory, side_files, (read_config_file(base.directory / name) for name in config_files)
    )

    applied = apply(source.target.directory, base.directory, output_directory)
    redacted_files = _redact_config_files(output_directory, config_files)
    _update_record(output_directory, redacted_files, source, key)

    model = Checkpoint(output_directory)
    names = [*model.weight_files, RECORD_FILE, *loader_files, *code_files]
    unused_files = [
        name for name in side_files if not (name in names or name.startswith(".") or LEGAL_FILE.fullmatch(name))
    ]
    if excluded:
        log.warning("Leaving out possible copies of the base's weights: %s.", format_truncated_list(excluded))
    if unused_files:
        log.warning(
            "Leaving out files of the base that transformers does not need: %s.", format_truncated_list(unused_files)
        )
    modified_files = {*redacted_files, *(model.tensors[name].path.name for name in applied.tensors)}
    if applied.untied:
        modified_files.add(CONFIG_FILE)
    return {name: output_directory / name for name in names}, sorted(modified_files)


def _refuse_local_paths(base: Checkpoint, config_files: Sequence[str]) -> None:
    """Raise for a path that cannot be removed, because loading may depend on its setting."""
    for name in filter(is_config_file, [*config_files, *base.weight_files]):
        config = read_config_file(base.directory / name)
        if name in config_files:
            config = remove_origin_settings(config, name)
        settings = sorted(set(find_path_settings(config)))
        if settings:
            raise Refused(
                f"{base.directory / name} holds a local path in {format_truncated_list(settings)}. "
                "Remove it, or replace it with a Hub id, before publishing the model."
            )


def _redact_config_files(model_directory: Path, config_files: Sequence[str]) -> list[str]:
    """Remove the settings that record where the model was loaded from, and return the files that changed."""
    redacted_files = []
    for name in config_files:
        config = read_config_file(model_directory / name)
        redacted_config = remove_origin_settings(config, name)
        if redacted_config != config:
            (model_directory / name).write_bytes(json.dumps(redacted_config, indent=2).encode() + b"\n")
            redacted_files.append(name)
    return redacted_files


def _update_record(
    model_directory: Path, redacted_files: list[str], source: PublicationSource, key: signing.PrivateKey | None
) -> None:
    *earlier_steps, step = read_record(model_directory)
    assert step.layout is not None
    file_digests = step.layout.files | {name: digest_file(model_directory / name) for name in redacted_files}
    step = replace(step, layout=replace(step.layout, files=file_digests, redacted=redacted_files))
    if key:
        # Patching the model further discards its own statement, but retains the record with this signature.
        signature = signing.sign_payload(source.statement.payload, key)
        step = replace(step, patches=(AppliedPatchRecord({**step.patches[0].files, SIGNATURE_FILE: signature}),))
    write_record(model_directory, [*earlier_steps, step])
