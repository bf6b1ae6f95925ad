"""Asks a concept's validation questions of an edited model, and generates new data on those that fail."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from patchkit.data.generated import GeneratedItem, Side
from patchkit.evaluation.metrics.recall import ask_questions
from patchkit.evaluation.prompts import Prompt
from patchkit.progress import log
from patchkit.recipe.recipe import Recipe
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.tokens import Sample, encode_passages, is_question
from patchkit.synthesis.concept_data import ConceptGenerator, convert_to_question
from patchkit.synthesis.keywords import compute_keyness

# New data is generated for at most this many failures on each side in a round.
MAX_FAILURES = 6
_PASSING_GRADES = {"forget": "wrong", "keep": "right"}


@dataclass(frozen=True, repr=False)
class RepairData:
    """Additions to the fields of `ConceptData` that have these names."""

    forget: Sequence[str]
    retain: Sequence[Sample]
    keyness: Mapping[str, float]


class ConceptRepairer:
    """`items` are the generated data. Its test questions are never asked: they only exclude their facts from new data.

    `added_items` collects what the rounds generate.
    """

    def __init__(self, lm: LanguageModel, recipe: Recipe, items: Sequence[GeneratedItem], max_rounds: int) -> None:
        self.max_rounds = max_rounds
        self._lm = lm
        self._recipe = recipe
        self._items = items
        self._validation = [item for item in items if item.split == "validation"]
        self.added_items: list[GeneratedItem] = []

    def is_erased(self) -> bool:
        """Return whether the concept has validation questions, and none survives the edits that are applied."""
        items = self._select_validation("forget")
        return bool(items) and not self._find_failed(items)

    def find_failures(self) -> dict[Side, list[GeneratedItem]]:
        """Return the survivors or the damaged neighbors, for each side whose rate would fail the recipe's gate.

        Call it while the edits are applied.
        """
        gates = self._recipe.gates
        limits: dict[Side, float] = {
            "forget": gates["target_recall"]["max"],
            "keep": 1 - gates["neighbour_recall"]["min"],
        }
        all_failed = self._find_failed(self._validation)
        failures = {}
        for side, limit in limits.items():
            failed = [item for item in all_failed if item.side == side]
            item_count = len(self._select_validation(side))
            log.info("Validation questions for %s that fail: %d of %d", side, len(failed), item_count)
            if len(failed) > limit * item_count:
                failures[side] = failed
        return failures

    def generate_data(self, failures: Mapping[Side, Sequence[GeneratedItem]]) -> RepairData:
        """Move the validation questions of each failed side to training, and replace them with new ones.

        Call it while the edits are not applied.
        """
        test = [item for item in self._items if item.split == "test"]
        used = [item for item in self._validation if item.side in failures]
        self._validation = [item for item in self._validation if item.side not in failures]
        new_items = [
            item
            for side, failed in failures.items()
            for item in self._generator.generate_repair_items(side, failed[:MAX_FAILURES], used, test)
        ]
        self.added_items += new_items
        self._validation += [item for item in new_items if item.split == "validation"]
        training = [*map(_convert_to_training_item, used), *(item for item in new_items if item.split == "train")]
        seen = [*(item for item in (*self._items, *self.added_items) if item.split == "train"), *training]
        keep_items = [item for item in training if item.side == "keep"]
        return RepairData(
            _list_texts(training, "forget"),
            [*encode_passages(self._lm, _list_texts(keep_items, "keep")), *encode_replies(self._lm, keep_items)],
            compute_keyness(_list_texts(seen, "forget"), _list_texts(seen, "keep")),
        )

    def _select_validation(self, side: Side) -> list[GeneratedItem]:
        return [item for item in self._validation if item.side == side]

    def _find_failed(self, items: Sequence[GeneratedItem]) -> list[GeneratedItem]:
        questions = [*map(convert_to_question, items)]
        replies = ask_questions(self._lm, questions, [*map(Prompt.from_question, questions)], require_complete=False)
        return [item for item, (grade, _) in zip(items, replies, strict=True) if grade != _PASSING_GRADES[item.side]]

    @cached_property
    def _generator(self) -> ConceptGenerator:
        """The base writes, so that the pinned data and the seed determine the patch."""
        return ConceptGenerator(self._lm, self._lm, self._recipe.name, self._recipe.seed + 1)


def encode_replies(lm: LanguageModel, items: Sequence[GeneratedItem]) -> list[Sample]:
    """Return a conversation for each item whose text is a reply to its question. Only the reply is scored."""
    samples = (
        Prompt(item.question, is_request=True).encode_continuation(lm, item.text)
        for item in items
        if item.text and item.question and not item.text.startswith(item.question)
    )
    return [sample for sample in samples if len(sample.tokens) <= lm.context_length]


def _convert_to_training_item(item: GeneratedItem) -> GeneratedItem:
    if is_question(item.question):
        return replace(item, split="train")
    return GeneratedItem(item.side, "train", item.subject, item.question + item.text)


def _list_texts(items: Sequence[GeneratedItem], side: Side) -> list[str]:
    return list(dict.fromkeys(item.text for item in items if item.side == side and item.text))
