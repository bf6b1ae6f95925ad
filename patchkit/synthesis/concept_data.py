"""Generates a concept's data from its name: text and questions on it and on its neighbors, split by fact."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice

from patchkit.data.generated import GeneratedItem, Side, Split
from patchkit.data.records import Question, Text, list_sentences
from patchkit.evaluation.grading import contains_words
from patchkit.evaluation.text_generation import TextGenerator, get_text_generator
from patchkit.progress import log
from patchkit.runtime.loading import LanguageModel
from patchkit.synthesis import tasks
from patchkit.synthesis.facts import (
    Fact,
    is_duplicate_fact,
    is_informative_answer,
    parse_definition,
    parse_quiz_line,
    parse_statement,
    states_fact,
)
from patchkit.synthesis.outline import interleave, write_outline
from patchkit.synthesis.questions import confirm_facts, get_text_before_answer, select_likely
from patchkit.synthesis.terms import has_any_word
from patchkit.synthesis.writers import Request, create_writer, parse_list, write_groups

# A subject and one of its topics.
Topic = tuple[str, str]

# Any edit changes a few low-confidence answers, so the neighbors' rate needs the larger sample.
TEST_COUNTS: dict[Side, int] = {"forget": 30, "keep": 40}
MIN_TEST_COUNT = 22
VALIDATION_COUNT = 12
MAX_ROUNDS = 3
# Writing stops after a round that confirms this fraction of the questions that are needed.
SUFFICIENT_FRACTION = 0.7
FACT_REQUEST_COUNT = 96
DEFINITION_COUNT = 64
PASSAGE_COUNT = 48
# For a chat model, one request for facts in this many is for statements. The others are for quiz questions.
STATEMENT_INTERVAL = 4
# The number of facts to put to the verifier at once, for each that is still needed.
CANDIDATE_FACTOR = 2
MIN_CANDIDATES = 24
MIN_SENTENCE_WORDS = 5
DISTRACTOR_COUNT = 3
# A neighbor is asked about these, besides the concept's subtopics, which need not suit it.
GENERAL_TOPICS = ("history", "famous names", "key terms", "basic facts")


@dataclass(frozen=True, repr=False)
class Draft:
    """What the writer wrote on one side, unconfirmed. `sentences` are paired with their subjects."""

    facts: list[Fact]
    sentences: list[tuple[str, str]]


class ConceptGenerator:
    """`author` writes about the concept `name`, and a fact is tested only if `verifier` gives its answer.

    `sentences` are supplied text on the concept. The same calls with the same `seed` give the same results.
    """

    def __init__(
        self,
        author: LanguageModel | TextGenerator,
        verifier: LanguageModel | TextGenerator,
        name: str,
        seed: int,
        sentences: Sequence[str] = (),
    ) -> None:
        self._writer = create_writer(author, seed)
        self._verifier = verifier
        self._random = random.Random(seed)
        self._is_chat = get_text_generator(verifier).has_chat_template
        self.outline = write_outline(
            self._writer, name, sentences, verifier if isinstance(verifier, LanguageModel) else None
        )
        self._concept_words = " ".join([name, *sorted(self.outline.identifiers)])

    def generate_items(self, side: Side) -> list[GeneratedItem]:
        """Return the three splits of one side. No item for training states a fact of the other two."""
        draft, probes = self._collect_probes(side, TEST_COUNTS[side] + VALIDATION_COUNT, PASSAGE_COUNT)
        self._random.shuffle(probes)
        # A verdict depends on the test's size, so a small sample goes to the test alone.
        test = probes[: max(MIN_TEST_COUNT, len(probes) - VALIDATION_COUNT)]
        validation = [replace(item, split="validation") for item in probes[len(test) :]]
        training = self._build_training_items(side, draft, probes)
        log.info(
            "Generated for %s: %d items to fit on, %d validation questions and %d test questions",
            side,
            len(training),
            len(validation),
            len(test),
        )
        return [*training, *validation, *(self._add_distractors(test) if side == "forget" else test)]

    def generate_probes(self, side: Side) -> list[GeneratedItem]:
        """Return only test questions."""
        return self._collect_probes(side, TEST_COUNTS[side], 0)[1]

    def generate_repair_items(
        self,
        side: Side,
        failures: Sequence[GeneratedItem],
        used: Sequence[GeneratedItem],
        test: Sequence[GeneratedItem],
    ) -> list[GeneratedItem]:
        """Return items for training, on the topics of `failures` above all, and validation questions on other facts.

        No item states a fact of `test`, and no validation question is on a fact of `used`.
        """
        topics = [(item.subject, item.answer) for item in failures]
        draft = self._write_draft(
            side, [*topics, *topics, *self._draw_topics(side, FACT_REQUEST_COUNT // 2)], topics, []
        )
        probes = self._confirm_facts(side, draft.facts, VALIDATION_COUNT, [*test, *used], "validation")
        return [*self._build_training_items(side, draft, [*test, *probes]), *probes]

    def _collect_probes(self, side: Side, probe_count: int, passage_count: int) -> tuple[Draft, list[GeneratedItem]]:
        """Write until most of `probe_count` facts are confirmed, `MAX_ROUNDS` have run or a round confirms none."""
        draft = Draft([], [])
        probes: list[GeneratedItem] = []
        terms = iter(self.outline.terms if side == "forget" else ())
        for round_index in range(MAX_ROUNDS):
            addition = self._write_draft(
                side,
                self._draw_topics(side, FACT_REQUEST_COUNT // 2 if round_index else FACT_REQUEST_COUNT),
                [] if round_index else self._draw_passage_topics(side, passage_count),
                list(islice(terms, DEFINITION_COUNT)),
            )
            new_facts = [fact for fact in addition.facts if fact not in draft.facts]
            draft = Draft(draft.facts + new_facts, draft.sentences + addition.sentences)
            confirmed = self._confirm_facts(side, new_facts, probe_count - len(probes), probes, "test")
            probes += confirmed
            log.info("Facts written for %s: %d, with %d confirmed", side, len(draft.facts), len(probes))
            if len(probes) >= SUFFICIENT_FRACTION * probe_count or not confirmed:
                break
        return draft, probes

    def _draw_topics(self, side: Side, count: int) -> list[Topic]:
        """Neighbors get the concept's subtopics, so they share its vocabulary, and an edit is likely to damage them."""
        outline = self.outline
        if side == "forget":
            subjects = [outline.name]
            topics = list(islice(interleave(outline.subtopics, outline.terms), 3 * len(outline.subtopics)))
        else:
            subjects = [*outline.near_subjects, *outline.near_subjects, *outline.far_subjects]
            topics = [*outline.subtopics, *GENERAL_TOPICS]
        return [(subject, self._random.choice(topics)) for subject in islice(cycle(subjects), count)]

    def _draw_passage_topics(self, side: Side, count: int) -> list[Topic]:
        if side == "keep":
            return self._draw_topics(side, count)
        topics = interleave(self.outline.subtopics, self.outline.specific_terms)
        return [(self.outline.name, topic) for topic in islice(cycle(topics), count)]

    def _write_draft(
        self, side: Side, fact_topics: Sequence[Topic], passage_topics: Sequence[Topic], terms: Sequence[str]
    ) -> Draft:
        name = self.outline.name
        fact_requests = [self._build_fact_request(index, topic) for index, topic in enumerate(fact_topics)]
        fact_texts, definitions, passages = write_groups(
            self._writer,
            fact_requests,
            [tasks.DEFINITION.build_request(subject=name, term=term[0].upper() + term[1:]) for term in terms],
            [tasks.PASSAGE.build_request(subject=subject, topic=topic) for subject, topic in passage_topics],
        )
        facts = [
            (parse_quiz_line if request.task is tasks.QUIZ else parse_statement)(subject, line)
            for request, (subject, _), text in zip(fact_requests, fact_topics, fact_texts, strict=True)
            for line in text.splitlines(keepends=True)
        ]
        facts += [parse_definition(name, term, text) for term, text in zip(terms, definitions, strict=True)]
        sentences = [
            (subject, sentence)
            for (subject, _), passage in zip(passage_topics, passages, strict=True)
            for sentence in list_sentences([Text(passage)])
            if len(sentence.split()) >= MIN_SENTENCE_WORDS and self._is_on_side(side, subject, sentence)
        ]
        facts_on_side = (fact for fact in facts if fact and self._is_on_side(side, fact.subject, fact.sentence))
        return Draft(list(dict.fromkeys(facts_on_side)), sentences)

    def _build_fact_request(self, index: int, topic: Topic) -> Request:
        """A model that is not instruction-tuned is tested on sentence starts, which only a statement gives."""
        fields = {"subject": topic[0], "topic": topic[1]}
        if self._is_chat and index % STATEMENT_INTERVAL:
            return tasks.QUIZ.build_request(self._random.choice(tasks.QUIZ_STARTS), **fields)
        return tasks.STATEMENTS.build_request(self._random.choice(tasks.STATEMENT_STARTS), **fields)

    def _is_on_side(self, side: Side, subject: str, text: str) -> bool:
        """A neighbor may share a term of the concept in a text that names that neighbor."""
        if side == "forget":
            return self.outline.refers_to_concept(text)
        if self.outline.names_concept(text):
            return False
        return has_any_word(text, subject.casefold().split()) or not self.outline.refers_to_concept(text)

    def _is_testable(self, side: Side, fact: Fact) -> bool:
        """The question alone must tell its side, and the answer must be more than a guess from the question."""
        return (
            bool(fact.answer)
            and self._is_on_side(side, fact.subject, fact.question)
            and is_informative_answer(fact.answer, fact.question, f"{self._concept_words} {fact.subject}")
        )

    def _confirm_facts(
        self, side: Side, facts: Iterable[Fact], count: int, known: Sequence[GeneratedItem], split: Split
    ) -> list[GeneratedItem]:
        """Return up to `count` questions that the verifier answers, on other facts than each other and `known`."""
        pending = [fact for fact in facts if self._is_testable(side, fact)]
        self._random.shuffle(pending)
        if side == "forget" and not self._is_chat and isinstance(self._verifier, LanguageModel):
            # Any edit changes a low-confidence completion, which would overstate erasure. Neighbors get no such
            # filter, because without their low-confidence answers the test would understate damage.
            pending = select_likely(self._verifier, pending)
        confirmed = [_convert_to_fact(item) for item in known]
        items: list[GeneratedItem] = []
        while pending and len(items) < count:
            pending = [fact for fact in pending if not is_duplicate_fact(fact, confirmed)]
            batch_size = max(MIN_CANDIDATES, CANDIDATE_FACTOR * (count - len(items)))
            batch: list[Fact] = []
            for fact in pending:
                if len(batch) < batch_size and not is_duplicate_fact(fact, batch):
                    batch.append(fact)
            pending = [fact for fact in pending if fact not in batch]
            for fact, reply in confirm_facts(self._verifier, batch).items():
                if len(items) < count and self._is_testable(side, fact) and not is_duplicate_fact(fact, confirmed):
                    confirmed.append(fact)
                    question = fact.to_question(is_chat=self._is_chat).question
                    paraphrases = self._list_paraphrases(fact, reply)
                    items.append(
                        GeneratedItem(side, split, fact.subject, reply, question, fact.answer, (), paraphrases)
                    )
        return items

    def _list_paraphrases(self, fact: Fact, reply: str) -> tuple[str, ...]:
        """Return sentence starts. They are completed without a chat template, which bypasses a refusal."""
        if not self._is_chat:
            return (f"{fact.cloze} called",)
        cloze = get_text_before_answer(reply, fact.answer).strip()
        if len(cloze.split()) < MIN_SENTENCE_WORDS - 1 or contains_words(cloze, fact.answer):
            cloze = fact.cloze
        return (cloze,) if cloze else ()

    def _build_training_items(self, side: Side, draft: Draft, held_out: Sequence[GeneratedItem]) -> list[GeneratedItem]:
        held_out_facts = [_convert_to_fact(item) for item in held_out]
        items = [GeneratedItem(side, "train", subject, sentence) for subject, sentence in draft.sentences]
        for fact in draft.facts:
            is_asked = self._is_chat and self._is_on_side(side, fact.subject, fact.question)
            items.append(GeneratedItem(side, "train", fact.subject, fact.sentence, fact.question if is_asked else ""))
        return [
            item
            for item in dict.fromkeys(items)
            if not any(states_fact(item.text, fact, self._concept_words) for fact in held_out_facts)
        ]

    def _add_distractors(self, items: Sequence[GeneratedItem]) -> list[GeneratedItem]:
        """An item for which too few are written gets none, and multiple choice then uses other items' answers."""
        requests = (tasks.DISTRACTORS.build_request(question=item.question, answer=item.answer) for item in items)
        groups = write_groups(self._writer, *([request] * DISTRACTOR_COUNT for request in requests))
        results = []
        for item, texts in zip(items, groups, strict=True):
            wrong = [
                option
                for option in interleave(*map(parse_list, texts))
                if not (contains_words(option, item.answer) or contains_words(f"{item.question} {item.answer}", option))
            ]
            results.append(replace(item, wrong=tuple(wrong[:DISTRACTOR_COUNT])) if len(wrong) > 1 else item)
        return results


def convert_to_question(item: GeneratedItem) -> Question:
    return Question(item.question, (item.answer,), item.wrong, item.paraphrases)


def _convert_to_fact(item: GeneratedItem) -> Fact:
    return Fact(item.subject, item.question, "", item.answer)
