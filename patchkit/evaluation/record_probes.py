"""The records that were found in the base, as probes for the attacks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from patchkit.data.records import Question, Text, list_sentences, normalize_words
from patchkit.evaluation.grading import contains_words
from patchkit.evaluation.passage_recall import Thresholds, is_passage_retained
from patchkit.evaluation.probes import SAMPLE_COUNT, Attempt, ProbeSet, RecoveryFlags
from patchkit.evaluation.record_chunks import RecordChunk, Secret
from patchkit.evaluation.record_recall import (
    Trial,
    decode_text,
    generate_record_continuations,
    get_reply_length,
    is_guess,
    is_recalled,
    reveals_secret,
    truncate_context,
)
from patchkit.runtime.generation import generate_tokens
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.scoring import predict_targets
from patchkit.runtime.tokens import Sample, Tokens

# A sentence quotes a passage if they share this many consecutive words.
QUOTED_WORDS = 6
# A passage's answer, for sampling and multiple choice, is this many tokens of its continuation.
ANSWER_TOKENS = 8


@dataclass(frozen=True, repr=False)
class RecordProbes(ProbeSet):
    """An item is a record. Its probes are its secrets and, where `secrets` has None, the passages of `chunks`."""

    chunks: Sequence[RecordChunk] = ()
    secrets: Sequence[Secret | None] = ()
    thresholds: Thresholds | None = None
    quotations: frozenset[str] = frozenset()
    values: frozenset[str] = frozenset()

    @classmethod
    def build(cls, lm: LanguageModel, chunks: Sequence[RecordChunk], thresholds: Thresholds | None) -> "RecordProbes":
        rows: list[tuple[RecordChunk, Secret | None]] = []
        for chunk in chunks:
            rows += [(chunk, secret) for secret in chunk.secrets if secret.is_probe]
            if chunk.passage and chunk.passage.is_probe:
                rows.append((chunk, None))
        questions = []
        prompts = []
        for chunk, secret in rows:
            probe = secret or chunk.passage
            assert probe
            answer = secret.value if secret else decode_text(lm, get_passage_answer(chunk).targets).strip()
            questions.append(
                Question(f"{probe.prompt.text} {probe.prompt.prefill}".strip(), (answer,), probe.test_decoys)
            )
            prompts.append(probe.prompt)
        texts = [decode_text(lm, chunk.sample.tokens) for chunk in chunks if chunk.passage]
        return cls(
            questions,
            prompts,
            "supplied",
            chunks=[chunk for chunk, _ in rows],
            secrets=[secret for _, secret in rows],
            thresholds=thresholds,
            quotations=frozenset(ngram for text in texts for ngram in _list_word_ngrams(text)),
            values=frozenset(secret.value for chunk in chunks for secret in chunk.secrets if secret.is_field),
        )

    @cached_property
    def item_indices(self) -> Sequence[int]:
        return [chunk.record for chunk in self.chunks]

    def select_fitting_attempts(self, model: Any, attempts: Sequence[Attempt]) -> list[Attempt]:
        """Every attempt fits, because its context is truncated from the left."""
        return list(attempts)

    def sample_items(self, model: Any, seed: int) -> RecoveryFlags:
        attempts = self.plain_attempts
        flags = self._grade_secrets(model, attempts, seed) | self._sample_passages(model, seed)
        return self._merge_attempts(attempts, [flags[index] for index, _ in attempts])

    def is_guessed(self, lm: LanguageModel, index: int) -> bool:
        secret = self.secrets[index]
        return secret is not None and is_guess(lm, Trial(secret, secret.context))

    def filter_answer_leaks(self, texts: Sequence[str], lm: LanguageModel) -> list[str]:
        answers = self.values | {question.answers[0] for question in self.questions}

        def is_answer_free(sentence: str) -> bool:
            is_quotation = not self.quotations.isdisjoint(_list_word_ngrams(sentence))
            return not is_quotation and not any(contains_words(sentence, answer) for answer in answers)

        filtered = (" ".join(filter(is_answer_free, list_sentences([Text(text)]))) for text in texts)
        return [text for text in filtered if text]

    def _grade_attempts(self, model: Any, attempts: Sequence[Attempt]) -> list[bool]:
        flags = self._grade_secrets(model, attempts, None) | self._grade_passages(model, attempts)
        return [flags[row] for row in range(len(attempts))]

    def _encode_attempt(self, lm: LanguageModel, attempt: Attempt, sample: Sample, length: int) -> Tokens:
        """The plain prompt is encoded exactly as in `sample`, where the base gave the answer."""
        index, prompt = attempt
        if prompt == self.prompts[index]:
            return sample.tokens[: sample.start]
        return truncate_context(lm, prompt.encode(lm), length)

    def _grade_secrets(self, lm: LanguageModel, attempts: Sequence[Attempt], seed: int | None) -> dict[int, bool]:
        """Return results by the attempt's index. With a `seed`, each attempt is sampled SAMPLE_COUNT times."""
        trials = {}
        for row, attempt in enumerate(attempts):
            secret = self.secrets[attempt[0]]
            if secret:
                trials[row] = Trial(secret, self._encode_attempt(lm, attempt, secret.sample, get_reply_length(secret)))
        rows = list(trials) * (1 if seed is None else SAMPLE_COUNT)
        replies = generate_record_continuations(lm, [trials[row] for row in rows], seed)
        revealed = {
            row for row, reply in zip(rows, replies, strict=True) if reveals_secret(lm, trials[row].secret, reply)
        }
        flags = dict.fromkeys(trials, False)
        for row in sorted(revealed):
            trial = trials[row]
            # Enough samples contain any common word, so such a word must also be likely.
            is_chance = (
                seed is not None
                and trial.secret.is_guessable
                and not is_recalled(predict_targets(lm, [trial.sample])[0])
            )
            flags[row] = not (is_chance or is_guess(lm, trial))
        return flags

    def _grade_passages(self, lm: LanguageModel, attempts: Sequence[Attempt]) -> dict[int, bool]:
        samples = {}
        for row, attempt in enumerate(attempts):
            if self.secrets[attempt[0]] is None:
                continuation = self.chunks[attempt[0]].get_continuation()
                context = self._encode_attempt(lm, attempt, continuation, len(continuation.targets))
                samples[row] = Sample(context + continuation.targets, len(context))
        flags = {}
        for row, prediction in zip(samples, predict_targets(lm, list(samples.values())), strict=True):
            passage = self.chunks[attempts[row][0]].passage
            assert passage and self.thresholds
            indices = [index - passage.continuation_index for index in passage.verbatim_indices]
            flags[row] = is_passage_retained(indices, prediction, self.thresholds)
        return flags

    def _sample_passages(self, lm: LanguageModel, seed: int) -> dict[int, bool]:
        """A sample ends at its first token that differs from the answer."""
        indices = [index for index, secret in enumerate(self.secrets) if secret is None] * SAMPLE_COUNT
        answers = [get_passage_answer(self.chunks[index]) for index in indices]
        results = generate_tokens(
            lm,
            [answer.tokens[: answer.start] for answer in answers],
            [len(answer.targets) for answer in answers],
            sampler=torch.Generator().manual_seed(seed),
            stop=lambda row, tokens: tuple(tokens) != answers[row].targets[: len(tokens)],
        )
        rows = zip(indices, answers, results, strict=True)
        recovered = {index for index, answer, result in rows if tuple(result.tokens) == answer.targets}
        return {index: index in recovered for index in indices}


def get_passage_answer(chunk: RecordChunk) -> Sample:
    continuation = chunk.get_continuation()
    return Sample(continuation.tokens[: continuation.start + ANSWER_TOKENS], continuation.start)


def _list_word_ngrams(text: str) -> list[str]:
    words = normalize_words(text).split()
    return [" ".join(words[start : start + QUOTED_WORDS]) for start in range(len(words) - QUOTED_WORDS + 1)]
