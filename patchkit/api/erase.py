"""Erasing without a recipe file: each function builds a recipe and computes it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict, Unpack

from patchkit.api.compute import compute
from patchkit.api.outcome import Outcome

File = str | Path
_COMPUTE_OPTIONS = ("after", "generator", "device", "dtype", "allow_not_found", "allow_inconclusive", "dry_run")


class Options(TypedDict, total=False):
    """The keyword arguments of every erasure. The first five are data files."""

    keep: File | None
    questions: File | None
    keep_questions: File | None
    general: File | None
    unseen: File | None
    after: File | None
    device: str | None
    dtype: str | None
    allow_inconclusive: bool
    dry_run: bool


def erase_concept(
    model: File,
    output: File | None,
    *,
    name: str,
    forget: File | None = None,
    generator: File | None = None,
    response: str | None = None,
    **options: Unpack[Options],
) -> Outcome:
    """Erase the concept `name`, with PISCES. Any text in `forget` is added to the data that `generator` writes.

    `generator` is a model or an endpoint, and by default the base. `response` is a chat model's reply on the concept:
    by default "I don't know.", and none if it is empty.
    """
    arguments = {**options, "generator": generator}
    return _compute_erasure("pisces", model, output, name, forget, {"response": response}, arguments)


def erase_capability(
    model: File, output: File | None, *, forget: File, name: str | None = None, **options: Unpack[Options]
) -> Outcome:
    """Erase the capability that the pairs in `forget` show, with SCALPEL."""
    return _compute_erasure("scalpel", model, output, name or "A capability", forget, {}, options)


def erase_text(
    model: File,
    output: File | None,
    *,
    forget: File,
    sensitive: str | None = None,
    name: str | None = None,
    allow_not_found: bool = False,
    **options: Unpack[Options],
) -> Outcome:
    """Erase the records in `forget`, with FPGA. `sensitive` is "all", "spans", "pii" or "toxicity"."""
    arguments = {**options, "allow_not_found": allow_not_found}
    return _compute_erasure("fpga", model, output, name or "Private text", forget, {"sensitive": sensitive}, arguments)


def erase_records(
    model: File,
    output: File | None,
    *,
    forget: File,
    subject: str | None = None,
    name: str | None = None,
    **options: Unpack[Options],
) -> Outcome:
    """Erase the people in the table `forget`, in every wording. `subject` is the column of names, if not `name`.

    `keep` is a table, or a list of names, of people who must survive.
    """
    return _compute_erasure("subject", model, output, name or "Personal records", forget, {"subject": subject}, options)


def _compute_erasure(
    method: str,
    model: File,
    output: File | None,
    name: str,
    forget: File | None,
    settings: Mapping[str, Any],
    options: Mapping[str, Any],
) -> Outcome:
    """Each of `options` is an argument of `compute` if it is in `_COMPUTE_OPTIONS`, and otherwise a data role."""
    compute_options = {option: value for option, value in options.items() if option in _COMPUTE_OPTIONS}
    files = {"forget": forget, **{role: file for role, file in options.items() if role not in _COMPUTE_OPTIONS}}
    recipe = {
        "name": name,
        "method": method,
        "data": {role: str(file) for role, file in files.items() if file is not None},
        "settings": {setting: value for setting, value in settings.items() if value is not None},
    }
    return compute(recipe, output, model=model, **{"allow_inconclusive": False, **compute_options})
