"""Observations of the base model, stored between runs. They quote the data, so their directory must be private."""

import pickle
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from importlib.metadata import PackageNotFoundError, version
from io import BytesIO
from pathlib import Path
from typing import Any, TypeVar

import torch

from patchkit.evaluation.measurement import Metric, PrefixedMetric, observe_base_model
from patchkit.evaluation.metrics.memorization import RecordObservation
from patchkit.evaluation.metrics.perplexity import PerplexityMetric
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.scoring import Prediction
from patchkit.storage.atomic import write_file_atomically
from patchkit.storage.digests import digest_chunks, digest_json

T = TypeVar("T")

# Metrics use code from most subpackages, so the key covers all of them.
PACKAGE_DIRECTORY = Path(__file__).parents[1]
# The distributions that tokenize, run, quantize or fine-tune a model, or grade its replies.
DEPENDENCIES = (
    "gguf",
    "numpy",
    "peft",
    "rapidfuzz",
    "regex",
    "text2num",
    "tokenizers",
    "torch",
    "transformers",
    "wordfreq",
)


class _UnkeyableValue(Exception):
    """A value whose content cannot be part of a cache key, such as a function."""


class ObservationCache:
    """An entry's key is a digest of the weights, the inputs, patchkit's source and the `DEPENDENCIES`' versions."""

    def __init__(self, directory: Path, lm: LanguageModel) -> None:
        directory.mkdir(mode=0o700, exist_ok=True)
        self._directory = directory
        self._lm = lm
        self.hit_count = 0
        self._context = [
            lm.checkpoint.base.identity,
            dict(lm.checkpoint.base.files),
            [str(lm.device), str(lm.model.dtype)],
            digest_chunks(path.read_bytes() for path in sorted(PACKAGE_DIRECTORY.rglob("*.py"))),
            [_get_version(distribution) for distribution in DEPENDENCIES],
            # Entries that were copied with someone else's patch have another path or inode, so they are never read.
            [str(directory.resolve()), directory.stat().st_ino],
        ]

    def observe(self, metric: Metric) -> Any:
        """Return the base's observation. Only a dataclass declares its inputs, so no other metric is cached."""
        if isinstance(metric, PrefixedMetric):
            return self.observe(metric.metric)
        if isinstance(metric, PerplexityMetric):
            return metric.build_observation(
                self._lm, self.get_or_compute(metric, lambda: metric.compute_states(self._lm))
            )
        return self.get_or_compute(metric, lambda: observe_base_model(metric, self._lm))

    def get_or_compute(self, inputs: Any, compute: Callable[[], T]) -> T:
        """Return the value that is stored for `inputs`, or else the result of `compute`, which is then stored."""
        try:
            key = digest_json([self._context, _convert_to_json(inputs)])
        except _UnkeyableValue:
            return compute()
        path = self._directory / f"{key.partition(':')[2]}.pt"
        try:
            with torch.serialization.safe_globals([Prediction, RecordObservation]):
                value = torch.load(path, weights_only=True)
        except (OSError, EOFError, RuntimeError, LookupError, ValueError, pickle.UnpicklingError):
            value = compute()
            # torch.save reports a full disk as an internal error, so it writes to memory.
            buffer = BytesIO()
            torch.save(value, buffer)
            with write_file_atomically(path) as temporary_path:
                temporary_path.write_bytes(buffer.getbuffer())
        else:
            self.hit_count += 1
        return value


def _get_version(distribution: str) -> str | None:
    try:
        return version(distribution)
    except PackageNotFoundError:
        return None


def _convert_to_json(value: Any) -> Any:
    """A dataclass field with `compare=False` is omitted, so it must not affect the observation."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {name: _convert_to_json(member) for name, member in value.items()}
    if isinstance(value, list | tuple | range):
        return [_convert_to_json(member) for member in value]
    if isinstance(value, set | frozenset):
        return _convert_to_json(sorted(value))
    if is_dataclass(value):
        members = (getattr(value, field.name) for field in fields(value) if field.compare)
        return [type(value).__module__, type(value).__name__, *map(_convert_to_json, members)]
    raise _UnkeyableValue
