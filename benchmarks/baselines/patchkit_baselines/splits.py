"""Each kind of target's training data as forget and retain sequences."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from patchkit.recipe.settings import CapabilitySettings, Settings
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.tokens import Sample, encode_passages
from patchkit.targets.capability import CapabilityData
from patchkit.targets.pairs import encode_pair
from patchkit.targets.records.data import RecordsData
from patchkit.targets.text import TextData


@dataclass(frozen=True, repr=False)
class Splits:
    """`retain` has one group for each source of retain data, so that a small one is drawn as often as a large one."""

    forget: Sequence[Sample]
    retain: Sequence[Sequence[Sample]]
    validation_forget: Sequence[Sample]
    validation_retain: Sequence[Sample]


def build_splits(lm: LanguageModel, data: Any, settings: Settings) -> Splits:
    """Return all the data that the built-in method for the same kind of target receives."""
    if isinstance(data, Splits):
        return data
    if isinstance(data, CapabilityData):
        assert isinstance(settings, CapabilitySettings)
        forget = [choice.options[0] for pair in data.training for choice in encode_pair(lm, pair, settings)]
        validation = [choice.options[0] for choice in data.validation]
        return Splits(forget, [data.general.fit, data.retain], validation, data.general.validation)
    if isinstance(data, TextData):
        forget = [chunk.sample for chunk in data.chunks if chunk.passage]
        forget += [secret.sample for chunk in data.chunks if not chunk.passage for secret in chunk.secrets]
        records = [sample for record in data.retained for sample in record.samples]
        retain = [data.general.fit, data.retain, [*data.unseen, *data.lookalikes], records]
        return Splits(forget, retain, forget, data.general.validation)
    if isinstance(data, RecordsData):
        forget = [prompt.sample for person in data.forget for prompt in person.training]
        validation = [prompt.sample for person in data.forget for prompt in person.validation]
        records = [prompt.sample for person in (*data.retain, *data.memorized) for prompt in person.training]
        return Splits(forget, [data.general.fit, records], validation or forget, data.general.validation)
    concept, validation_split = data
    retain = [concept.general, concept.retain, concept.background]
    return Splits(encode_passages(lm, concept.forget), retain, validation_split.target, concept.held_out)
