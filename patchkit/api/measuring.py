"""The stages that every evaluation shares, whether it follows a fit, a rebase or an audit."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from patchkit.api.attacks import add_attacks
from patchkit.api.options import CheckInputs
from patchkit.api.private_directory import CACHE_DIRECTORY
from patchkit.errors import InvalidInput
from patchkit.evaluation.cache import ObservationCache
from patchkit.evaluation.evaluator import Evaluator
from patchkit.evaluation.measurement import Measurement
from patchkit.evaluation.probes import ProbeSet
from patchkit.evaluation.text_generation import TextGenerator
from patchkit.progress import log, time_stage
from patchkit.runtime import distributed
from patchkit.runtime.loading import LanguageModel
from patchkit.targets.base import Target


def measure_base(
    evaluator: Evaluator,
    base: LanguageModel | TextGenerator,
    target: Target | None,
    seed: int,
    *,
    private_directory: Path | None = None,
    inputs: CheckInputs | None = None,
    attacked_model: LanguageModel | TextGenerator | None = None,
    add_checks: Callable[[ProbeSet], None] | None = None,
) -> ProbeSet:
    """Observe `base`, add the attacks on the probes that it gives, and return those probes.

    Observations are cached in `private_directory`. `inputs` are those of `evaluate`. `attacked_model`, by default
    `base`, decides which attacks can run. `add_checks` adds further metrics that depend on the probes.
    """
    # With a cache, one process could skip a pass that the others are blocked on.
    if private_directory and isinstance(base, LanguageModel) and distributed.get_world_size() == 1:
        evaluator.cache = ObservationCache(private_directory / CACHE_DIRECTORY, base)
    log.info("Measuring the base")
    evaluator.observe_base(base)
    with time_stage("preparing attacks"):
        probes = evaluator.build_probes(base)
        if add_checks:
            add_checks(probes)
        add_attacks(evaluator, attacked_model or base, target, probes, seed, inputs)
    evaluator.observe_base(base)
    if evaluator.cache and evaluator.cache.hit_count:
        log.info("Results for the base that came from the cache: %d", evaluator.cache.hit_count)
    return probes


def observe_model(evaluator: Evaluator, lm: LanguageModel, base_vocabulary: Mapping[str, int]) -> list[Any]:
    """Observe `lm`, a separately stored model, on items that were encoded with `base_vocabulary`."""
    if lm.tokenizer.get_vocab() != base_vocabulary:
        raise InvalidInput("The model and its base have different vocabularies, so they cannot be compared.")
    return evaluator.observe(lm, "the model")


def collect_examples(measurements: Sequence[Measurement]) -> dict[str, Any]:
    """Return the examples, which quote the data, by the name of their measurement."""
    return {measurement.name: measurement.examples for measurement in measurements if measurement.examples}
