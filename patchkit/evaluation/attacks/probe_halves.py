"""Splitting probes in two, for attacks that learn from one half and are measured on the other."""

from patchkit.data.records import split_by_key
from patchkit.evaluation.probes import PreferenceProbes, ProbeSet


def split_probes(probes: ProbeSet, seed: int) -> list[list[int]]:
    """Return two lists of probe indices. An item's probes are in one list, and either list can be empty.

    Questions with the same answer may state one fact, so they are in one list too. Pairs share answers by design.
    """
    keys: dict[int, str] = {}
    for item, question in zip(probes.item_indices, probes.questions, strict=True):
        keys.setdefault(item, str(item) if isinstance(probes, PreferenceProbes) else question.answers[0])
    return split_by_key(range(len(probes.questions)), (0.5, 0.5), seed, lambda index: keys[probes.item_indices[index]])
