"""What applying patches to one checkpoint involves: a job for each tensor, and the files that change."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path

from patchkit.checkpoint.compose import Combination, TensorEditGroup, format_patch_title
from patchkit.checkpoint.file_layout import CARD_FILE, CONFIG_FILE, INDEX_FILE
from patchkit.checkpoint.loader_files import is_loader_file
from patchkit.checkpoint.model_card import build_patched_card
from patchkit.checkpoint.reader import Checkpoint, Location
from patchkit.checkpoint.record import (
    PROVENANCE_FILES,
    RECORD_FILE,
    AppliedPatchRecord,
    Layout,
    Step,
    read_record,
    write_record,
)
from patchkit.checkpoint.side_files import classify_files
from patchkit.checkpoint.stream import compute_edited_digest, iterate_edited_blocks
from patchkit.checkpoint.verify import list_differing_files, require_base, require_layout
from patchkit.errors import BaseMismatch, InvalidInput, Refused, format_truncated_list
from patchkit.patch.edits import Edit
from patchkit.patch.identity import HEADS, TensorInfo, compute_identity
from patchkit.progress import log
from patchkit.storage.digests import Hasher, digest_file
from patchkit.storage.json_files import read_json, write_json


@dataclass(frozen=True)
class Job:
    """One tensor of the patched model: the stored bytes that it starts from, their digest, and each patch's edits."""

    name: str
    key: str
    source: Location
    expected_digest: str | None  # None for a buffer, which is not part of the model's identity.
    groups: Sequence[TensorEditGroup]

    @property
    def edits(self) -> list[Edit]:
        return [edit for group in self.groups for edit in group.edits]

    @property
    def is_new(self) -> bool:
        """Whether this is an untied head that the base does not store."""
        return self.key != self.source.key

    @property
    def is_named_by_patch(self) -> bool:
        """False for a stored copy of a tied embedding, which changes without an edit that names it."""
        return any(group.name == self.name for group in self.groups)

    def run(self, write: Callable[[bytearray], object] = lambda _: None) -> TensorInfo:
        """Pass the patched bytes to `write`, verifying the base's digest and every patch's result digest."""
        base_hasher = Hasher()
        result_hasher = Hasher() if self.groups else base_hasher
        # Each patch's digest describes its result alone, which a combination never produces.
        separate_digests = []
        if len(self.groups) > 1:
            separate_digests = [compute_edited_digest(self.source, group.edits) for group in self.groups]
        for data in iterate_edited_blocks(self.source, self.edits, base_hasher.update):
            if self.groups:
                result_hasher.update(data)
            write(data)
        if self.expected_digest not in (None, base_hasher.digest()):
            raise BaseMismatch(f"{self.source.key} in {self.source.path} is not the base's.")
        for group, digest in zip(self.groups, separate_digests or [result_hasher.digest()], strict=False):
            group.patch.require_result(group.name, digest)
        return TensorInfo(self.source.dtype, self.source.shape, result_hasher.digest())


class Plan:
    """Patches matched with a checkpoint whose names, shapes and dtypes fit. The jobs verify the values."""

    def __init__(self, checkpoint: Checkpoint, combination: Combination, records: Sequence[AppliedPatchRecord]) -> None:
        self.checkpoint = checkpoint
        self.combination = combination
        self._records = tuple(sorted(records, key=lambda record: record.id))
        self._history = read_record(checkpoint.directory)
        self._earlier_records = [record for step in self._history for record in step.patches]
        self._refuse_repeats()
        self.differing_files = sorted(
            {name for patch in combination.patches for name in list_differing_files(checkpoint, patch.base)}
        )
        require_layout(checkpoint, combination.base)
        self.side_files, self.stale = classify_files(checkpoint.directory, [*checkpoint.weight_files, RECORD_FILE])
        if self._history:
            # A published model's provenance describes the weights that are about to change.
            self.stale += [name for name in self.side_files if name in PROVENANCE_FILES]
            self.side_files = [name for name in self.side_files if name not in PROVENANCE_FILES]
        self.jobs = [self._create_job(name, location) for name, location in checkpoint.tensors.items()]
        self.jobs += [
            self._create_head_job(head, source)
            for head, source in combination.untied.items()
            if head not in checkpoint.tensors
        ]

    @property
    def is_patched(self) -> bool:
        """Whether the checkpoint already holds other patches."""
        return bool(self._history) and self._history[-1].result == self.combination.base.identity

    def require_base(self) -> None:
        """Read every tensor, and raise an error that lists all of those that are not the base's."""
        try:
            require_base(self.checkpoint, self.combination.base)
        except BaseMismatch as error:
            raise self._explain_mismatch(error) from None

    @contextmanager
    def explain_errors(self) -> Iterator[None]:
        """Jobs stop at the first wrong tensor. Replace their error with that of `require_base`, if it has one."""
        try:
            yield
        except (BaseMismatch, InvalidInput):
            self.require_base()
            raise

    def write_documents(self, output_directory: Path, results: Mapping[str, TensorInfo]) -> Step:
        """Write the record and the card, and the config and index if untying changes them. Return the new step."""
        config = untie_config(self.checkpoint.config) if self.combination.untied else self.checkpoint.config
        if config != self.checkpoint.config:
            write_json(output_directory / CONFIG_FILE, config)
        new_jobs = [job for job in self.jobs if job.is_new]
        if self.checkpoint.is_sharded and new_jobs:
            index = read_json(self.checkpoint.directory / INDEX_FILE)
            write_json(output_directory / INDEX_FILE, _extend_index(index, new_jobs))

        base_identity = self.combination.base.identity
        digests = {job.name: results[job.name].digest for job in self.jobs if job.is_named_by_patch}
        layout = self._build_layout(output_directory)
        step = Step(base_identity, compute_identity(results), digests, self._records, layout)
        if step.result == base_identity:
            raise Refused("Together these patches change nothing: their edits cancel.")
        if self._history and not self.is_patched:
            log.warning("The model's %s describes other weights, so a new record was started.", RECORD_FILE)
        steps = [*self._history, step] if self.is_patched else [step]
        write_record(output_directory, steps)
        self._write_card(output_directory, steps)
        return step

    def _write_card(self, output_directory: Path, steps: Sequence[Step]) -> None:
        path = self.checkpoint.directory / CARD_FILE
        if CARD_FILE in self.stale or not path.exists():
            base_card = b""
        elif path.is_file():
            base_card = path.read_bytes()
        else:
            return
        (output_directory / CARD_FILE).write_bytes(build_patched_card(base_card, steps))

    def _build_layout(self, output_directory: Path) -> Layout:
        """A file that is already in `output_directory` replaces the base's file of that name."""
        file_digests = {}
        for name in filter(is_loader_file, self.side_files):
            directory = output_directory if (output_directory / name).exists() else self.checkpoint.directory
            file_digests[name] = digest_file(directory / name)
        return Layout(sorted(job.key for job in self.jobs), file_digests)

    def _create_job(self, name: str, location: Location) -> Job:
        tensors = self.combination.base.tensors
        source = name
        if name in HEADS and name not in tensors:
            # A stored copy of a tied embedding must stay equal to it, or loaders would see the unpatched values.
            info = location.compute_info()
            equal_names = (other_name for other_name in tensors if tensors[other_name] == info)
            source = self.combination.untied.get(name) or next(equal_names, "")
            if tensors.get(source) != info:
                self.require_base()
                raise BaseMismatch(
                    f"{location.key} in {location.path} is not a copy of the tensor that the base ties it to."
                )
        expected_digest = tensors[source].digest if source in tensors else None
        return Job(name, location.key, location, expected_digest, self.combination.get_edit_groups(name, source))

    def _create_head_job(self, head: str, source: str) -> Job:
        job = self._create_job(source, self.checkpoint.tensors[source])
        key = get_untied_head_key(head, job.key)
        return replace(job, name=head, key=key, groups=self.combination.get_edit_groups(head, source))

    def _refuse_repeats(self) -> None:
        ids = {record.id for record in self._earlier_records}
        ids |= {entry["id"] for record in self._earlier_records for entry in record.manifest["includes"]}
        for patch in self.combination.patches:
            if patch.id in ids:
                raise Refused(
                    f"{self.checkpoint.directory} already holds {format_patch_title(patch)}, "
                    f"according to its {RECORD_FILE}."
                )

    def _explain_mismatch(self, error: BaseMismatch) -> Exception:
        for patch in self.combination.patches:
            if patch.manifest["result"]["identity"] == self.checkpoint.base.identity:
                return Refused(f"{self.checkpoint.directory} already holds {format_patch_title(patch)}.")
        if self._earlier_records:
            titles = format_truncated_list(map(format_patch_title, self._earlier_records))
            return BaseMismatch(f"{error} This model holds {titles}. To combine patches, apply them in one command.")
        return error


def get_untied_head_key(head: str, embedding_key: str) -> str:
    """Return the key under which `head` is stored once it is untied from the tensor stored as `embedding_key`."""
    # Multimodal checkpoints keep the whole language model, with its head, under one prefix.
    return f"language_model.{head}" if embedding_key.startswith("language_model.model.") else head


def untie_config(config: dict) -> dict:
    """Return a copy of `config` for a model whose head is stored separately."""
    config = deepcopy(config)
    for section in (config, config.get("text_config")):
        if isinstance(section, dict):
            section["tie_word_embeddings"] = False
    return config


def _extend_index(index: dict, new_jobs: Sequence[Job]) -> dict:
    """Return `index` with each new head in the shard of its embedding."""
    totals = index.get("metadata")
    for job in new_jobs:
        index["weight_map"][job.key] = job.source.path.name
        for key, increment in (
            ("total_size", job.source.end - job.source.start),
            ("total_parameters", math.prod(job.source.shape)),
        ):
            if isinstance(totals, dict) and isinstance(totals.get(key), int):
                totals[key] += increment
    return index
