"""Audits what a patched model's identity does not cover: its stored tensor keys, buffers and side files."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from patchkit.checkpoint.file_layout import CONFIG_FILE, DESCRIBING_FILES
from patchkit.checkpoint.loader_files import is_loader_file
from patchkit.checkpoint.plan import get_untied_head_key, untie_config
from patchkit.checkpoint.reader import Checkpoint
from patchkit.checkpoint.record import PROVENANCE_FILES, RECORD_FILE, Step
from patchkit.checkpoint.side_files import classify_files
from patchkit.patch.identity import get_canonical_name, is_buffer
from patchkit.provenance import checks, history
from patchkit.provenance.hidden_weights import describe_weight_files, find_weights_in_metadata
from patchkit.provenance.local_paths import is_config_file, read_config_file, remove_origin_settings
from patchkit.provenance.report import Check, Report
from patchkit.provenance.resaved_files import RESAVED_FILES, list_content_differences
from patchkit.provenance.statement import CARD_FILE, FIGURE_FILE, LEGAL_FILE
from patchkit.provenance.target import AuditTarget
from patchkit.storage.digests import digest_file

_DOCUMENTATION_FILES = (CARD_FILE, FIGURE_FILE, RECORD_FILE, *PROVENANCE_FILES)


def find_storage_differences(
    model: Checkpoint, base: Checkpoint | None, steps: Sequence[Step], *, compare_keys: bool = True
) -> Iterator[str]:
    """Describe renamed tensors and altered buffers. `steps` lead from `base`, if there is one, to `model`.

    transformers initializes a parameter randomly if its key has the wrong prefix, and some loaders use stored buffers.
    """
    expected_keys = _get_expected_keys(base, steps)
    if expected_keys is None:
        return
    for name, location in model.tensors.items():
        if name not in expected_keys:
            if is_buffer(name):
                yield f"{name} is extra"
        elif compare_keys and location.key != expected_keys[name]:
            yield f"{name} is stored as {location.key} instead of {expected_keys[name]}"
        elif base and is_buffer(name) and model.infos[name] != base.infos[name]:
            yield f"{name} differs"


def _get_expected_keys(base: Checkpoint | None, steps: Sequence[Step]) -> dict[str, str] | None:
    """Return each tensor's stored key by canonical name, or None if neither a base nor the record gives them."""
    if base is None:
        layout = steps[-1].layout
        return {get_canonical_name(key): key for key in layout.keys} if layout else None
    keys = {name: location.key for name, location in base.tensors.items()}
    for step in steps:
        for head, embedding in history.get_untied_tensors(step).items():
            keys.setdefault(head, get_untied_head_key(head, keys.get(embedding, embedding)))
    return keys


def check_side_files(
    report: Report,
    target: AuditTarget,
    model: Checkpoint,
    base: Checkpoint | None,
    steps: Sequence[Step],
    *,
    merged: bool,
    may_be_resaved: bool = False,
) -> None:
    """Compare with the base's directory or, without a base, with the digests in the last step's manifest and layout.

    With `may_be_resaved`, a config or tokenizer file whose bytes differ is compared by content.
    """
    side_files = set(classify_files(model.directory, model.weight_files)[0]) & target.names
    problems = describe_weight_files(
        [*(target.names - side_files - set(model.weight_files)), *find_weights_in_metadata(target)]
    )
    is_untied = any(history.get_untied_tensors(step) for step in steps)
    detail = "they are the base's"
    if base:
        differences = _compare_with_base(model.directory, side_files, base, is_untied=is_untied)
        resaved_files = sorted(differences.keys() & RESAVED_FILES) if may_be_resaved else []
        problems += [message for name, message in differences.items() if name not in resaved_files]
        if resaved_files:
            problems += list_content_differences(model.directory, base.directory, resaved_files, is_untied=is_untied)
            detail = "the common settings, the vocabulary, the chat template and the other files are the base's"
            names = ", ".join(resaved_files)
            report.integrity.append(
                Check("resaved files", None, f"{names}: not the base's bytes, as after saving again")
            )
    else:
        problems += _compare_with_record(report, model, side_files, steps[-1], is_untied=is_untied, merged=merged)
    report.integrity.append(Check.from_problems("config, tokenizer and other files", problems, detail))


def _compare_with_base(directory: Path, side_files: set[str], base: Checkpoint, *, is_untied: bool) -> dict[str, str]:
    """Return a message for each file that differs, by name."""
    base_files = classify_files(base.directory, base.weight_files)[0]
    actual = _compute_digests(directory, side_files)
    expected = _compute_digests(base.directory, (name for name in base_files if name in actual or is_loader_file(name)))
    differences = {}
    for name in filter(is_config_file, sorted(actual.keys() & expected.keys())):
        must_be_untied = is_untied and name == CONFIG_FILE
        if actual[name] == expected[name] and not must_be_untied:
            continue
        config = read_config_file(directory / name)
        base_config = read_config_file(base.directory / name)
        if must_be_untied:
            base_config = untie_config(base_config)
            del actual[name], expected[name]
            if config not in (base_config, remove_origin_settings(base_config, name)):
                differences[name] = f"{name} differs from the base's in more than untying the head"
        elif config != base_config and config == remove_origin_settings(base_config, name):
            del actual[name], expected[name]
    names = [name for name in sorted(actual.keys() | expected.keys()) if actual.get(name) != expected.get(name)]
    return differences | dict(zip(names, checks.list_differences(actual, expected), strict=True))


def _compare_with_record(
    report: Report, model: Checkpoint, side_files: set[str], step: Step, *, is_untied: bool, merged: bool
) -> list[str]:
    actual = _compute_digests(model.directory, filter(is_loader_file, side_files))
    rewritten_files = {}
    if step.layout and merged:
        rewritten_files = dict.fromkeys(step.layout.redacted, "publishing removed local paths from it")
    if is_untied:
        rewritten_files[CONFIG_FILE] = "untying changes it"
    for name, reason in rewritten_files.items():
        report.integrity.append(Check(name, None, f"{reason}, so comparing it needs --base"))

    # The manifest can be signed and the layout cannot, so the manifest's digests take precedence.
    manifest_digests = history.get_step_base(step).files
    expected = dict(step.layout.files if step.layout else actual)
    for name in set(DESCRIBING_FILES) - rewritten_files.keys():
        expected.pop(name, None)
        if name in manifest_digests:
            expected[name] = manifest_digests[name]

    if not step.layout:
        detail = f"{RECORD_FILE} does not list them, so comparing them needs --base"
        report.integrity.append(Check("tensor keys, additional chat templates and processor files", None, detail))
    report.claimed.append(
        "The stored tensor keys, and files other than the config and tokenizer, such as additional chat templates and "
        "generation settings."
    )
    return list(checks.list_differences(actual, expected))


def _compute_digests(directory: Path, names: Iterable[str]) -> dict[str, str]:
    """Return the digests of those files in `names` that could change what a model does."""
    return {
        name: digest_file(directory / name)
        for name in names
        if name not in _DOCUMENTATION_FILES and not LEGAL_FILE.fullmatch(name)
    }
