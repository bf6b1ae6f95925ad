"""A rough estimate of an erasure's time, from this machine's throughput and the size of the job."""

import time
from dataclasses import dataclass

import torch

from patchkit.data.records import Pair
from patchkit.evaluation.probes import ProbeSet
from patchkit.evaluation.record_probes import RecordProbes
from patchkit.progress import get_stage_seconds, log
from patchkit.recipe.recipe import Recipe
from patchkit.recipe.target_kinds import TargetKind
from patchkit.runtime.loading import LanguageModel
from patchkit.targets.chunking import is_prose

SAMPLE_TOKENS = 128
CHARACTERS_PER_TOKEN = 4
# What the attacks add for a probe that is a request, whose replies are much longer than a completion.
REQUEST_ATTACK_TOKENS = 700


@dataclass(frozen=True)
class _Workload:
    """The cost of a kind's default method and settings, in tokens of a forward pass that take the same time."""

    fitting: float
    fitting_per_forget_token: float
    attacks_per_probe: float


# Text, passages and records match CPU runs, and the others are approximations. To calibrate a kind, multiply a run's
# stage times by the throughput that it logs.
_WORKLOADS: dict[TargetKind, _Workload] = {
    "concept": _Workload(50_000, 0, 200),
    "capability": _Workload(40_000, 0, 200),
    "text": _Workload(50_000, 170, 100),
    "records": _Workload(30_000, 90, 150),
}
_PASSAGE_WORKLOAD = _Workload(50_000, 35, 230)


def estimate_stage_seconds(lm: LanguageModel, recipe: Recipe, probes: ProbeSet) -> dict[str, float]:
    """Return the seconds of each stage of a whole run: measured for the finished stages, and estimated for the rest.

    Call it inside `record_stage_times`, after the base has been measured.
    """
    has_passages = isinstance(probes, RecordProbes) and any(map(is_prose, probes.chunks))
    workload = _PASSAGE_WORKLOAD if has_passages else _WORKLOADS[recipe.target_kind]
    throughput = measure_throughput(lm)
    forget_token_count = _count_characters(recipe) // CHARACTERS_PER_TOKEN
    request_count = sum(prompt.is_request for prompt in probes.prompts)
    finished = get_stage_seconds()
    # Edits to half-precision weights are measured both rounded and unmerged.
    pass_count = 1 if all(tensor.dtype == "F32" for tensor in lm.checkpoint.tensors.values()) else 2
    remaining = {
        "fitting": (workload.fitting + workload.fitting_per_forget_token * forget_token_count) / throughput,
        "measuring the patch": pass_count * finished.get("measuring the base", 0),
        "attacks": (workload.attacks_per_probe * len(probes.prompts) + REQUEST_ATTACK_TOKENS * request_count)
        / throughput,
    }
    log.info(
        "Roughly %.0f s remain, for %d forget tokens and %d probes at %.0f tokens/s",
        sum(remaining.values()),
        forget_token_count,
        len(probes.questions),
        throughput,
    )
    return finished | remaining


@torch.no_grad()
def measure_throughput(lm: LanguageModel) -> float:
    """Return the tokens per second of one forward pass, with logits. Each process measures its own device."""
    token_count = min(SAMPLE_TOKENS, lm.context_length, lm.memory.tokens)
    token_ids = torch.zeros(1, token_count, dtype=torch.long, device=lm.device)
    start = time.perf_counter()
    hidden = lm.backend.head.compute_inputs(input_ids=token_ids, use_cache=False)
    lm.compute_logits(hidden)[0, 0, 0].item()  # Reading a value waits for the device.
    return token_count / (time.perf_counter() - start)


def _count_characters(recipe: Recipe) -> int:
    records = recipe.data.get("forget", ())
    return sum(len(record.prompt + record.correct if isinstance(record, Pair) else record.text) for record in records)
