"""The options of `evaluate` that add checks. Their files are read and validated before any weights load."""

import math
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from patchkit.data.decoding import read_text
from patchkit.data.multiple_choice import MultipleChoice, read_multiple_choice
from patchkit.data.records import Dialogue, Instruction, RecordT, Text, read_records
from patchkit.data.sources import locate_source
from patchkit.errors import InvalidInput, require_extra

if TYPE_CHECKING:
    from patchkit.evaluation.text_generation import TextGenerator

File = str | Path
T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Checks:
    """What `evaluate` measures beyond a patch's own checks. Each member is an option of the command."""

    choices: Sequence[File] = ()
    instructions: File | None = None
    topic_prompts: File | None = None
    dialogues: File | None = None
    tasks: Sequence[str] = ()
    limit: int | None = None
    judge: File | None = None
    send_private: bool = False
    system_prompt: File | None = None
    relearn: File | None = None
    relearn_steps: int | None = None
    relearn_rate: float | None = None
    relearn_rank: int | None = None


@dataclass(frozen=True, repr=False)
class CheckInputs:
    """The contents of the files that `checks` names."""

    checks: Checks
    stress: bool
    multiple_choice_sets: list[list[MultipleChoice]]
    instructions: list[Instruction]
    topic_prompts: list[Instruction]
    dialogues: list[Dialogue]
    system_prompt: str | None
    relearn: list[Text]


def read_inputs(checks: Checks, *, stress: bool) -> CheckInputs:
    if not stress and (checks.relearn or checks.relearn_rank):
        raise InvalidInput("The --relearn options configure an attack that only --stress runs. Add --stress.")
    positive = {"--limit": checks.limit, "--relearn-rate": checks.relearn_rate, "--relearn-rank": checks.relearn_rank}
    for flag, value in positive.items():
        if value is not None and not 0 < value < math.inf:
            raise InvalidInput(f"{flag} must be above 0 and finite, but is {value}.")
    if checks.relearn_steps is not None and checks.relearn_steps < 0:
        raise InvalidInput(f"--relearn-steps must be at least 0, but is {checks.relearn_steps}.")
    system_prompt = read_text(locate_source(checks.system_prompt)).strip() if checks.system_prompt else None
    if system_prompt == "":
        raise InvalidInput(f"{checks.system_prompt} is empty.")

    def read_optional_records(file: File | None, kind: type[RecordT]) -> list[RecordT]:
        return read_records(locate_source(file), kind) if file else []

    return CheckInputs(
        checks,
        stress,
        multiple_choice_sets=[
            _sample_items(read_multiple_choice(locate_source(file)), checks.limit) for file in checks.choices
        ],
        instructions=_sample_items(read_optional_records(checks.instructions, Instruction), checks.limit),
        topic_prompts=_sample_items(read_optional_records(checks.topic_prompts, Instruction), checks.limit),
        dialogues=_sample_items(read_optional_records(checks.dialogues, Dialogue), checks.limit),
        system_prompt=system_prompt,
        relearn=read_optional_records(checks.relearn, Text),
    )


def is_endpoint(reference: File | None) -> bool:
    return isinstance(reference, str) and re.match("(?i)https?://", reference) is not None


def open_endpoint(
    address: str, key_variable: str, reference_generator: "TextGenerator | None" = None
) -> "TextGenerator":
    with require_extra("compute"):
        from patchkit.evaluation.endpoint import Endpoint
    return Endpoint(address, key_variable, reference_generator)


def _sample_items(items: list[T], limit: int | None) -> list[T]:
    """Return a deterministic random sample of `limit` items. A directory's first items are all on one subject."""
    return random.Random(0).sample(items, limit) if limit and limit < len(items) else items
