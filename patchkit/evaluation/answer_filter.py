"""Removes the sentences that answer a test question from the relearning text (PISCES, appendix D.2)."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModel, AutoModelForQuestionAnswering, AutoTokenizer

from patchkit.checkpoint.resolve import resolve_model
from patchkit.data.records import Question, Text, list_sentences
from patchkit.evaluation.grading import contains_words
from patchkit.progress import log, track_progress

EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
READER_MODEL = "deepset/roberta-base-squad2"
MAX_SIMILARITY = 0.34  # The paper's β.
MAX_CONFIDENCE = 0.3  # The paper's γ.
# The paper runs the reader on every pair of sentence and question.
QUESTIONS_PER_SENTENCE = 3
BATCH_SIZE = 16
MAX_TOKENS = 256
MAX_ANSWER_TOKENS = 15


def remove_answer_sentences(
    texts: Sequence[str], questions: Sequence[Question], *, device: str | torch.device = "cpu"
) -> list[str]:
    """Return `texts` without the sentences that may answer one of `questions`. A text that becomes empty is dropped.

    A sentence is removed if it contains an answer, if its embedding is similar to an answer's, or if a SQuAD reader
    extracts an answer from it to one of the `QUESTIONS_PER_SENTENCE` most similar questions.
    """
    sentence_lists = [list_sentences([Text(text)]) for text in texts]
    answers = sorted({answer for question in questions for answer in question.answers})
    distinct = list(dict.fromkeys(sentence for sentences in sentence_lists for sentence in sentences))
    candidates = [sentence for sentence in distinct if not any(contains_words(sentence, answer) for answer in answers)]
    retained = set(candidates)
    if candidates and questions:
        retained -= _find_answer_sentences(candidates, answers, [question.question for question in questions], device)
    log.info("The answer filter retained %d of %d sentences", len(retained), len(distinct))
    filtered = (" ".join(sentence for sentence in sentences if sentence in retained) for sentences in sentence_lists)
    return [text for text in filtered if text]


def _find_answer_sentences(
    sentences: Sequence[str], answers: Sequence[str], questions: Sequence[str], device: str | torch.device
) -> set[str]:
    """Return the sentences that reach `MAX_SIMILARITY` with an answer, or `MAX_CONFIDENCE` with the reader."""
    vectors = _embed_texts([*sentences, *answers, *questions], device)
    sentence_vectors, answer_vectors, question_vectors = vectors.split([len(sentences), len(answers), len(questions)])
    similarities = (sentence_vectors @ answer_vectors.T).amax(1).tolist()
    rankings = (sentence_vectors @ question_vectors.T).argsort(1, descending=True).tolist()
    removed = set()
    pairs = []
    for sentence, similarity, ranking in zip(sentences, similarities, rankings, strict=True):
        if similarity >= MAX_SIMILARITY:
            removed.add(sentence)
        else:
            pairs += [(questions[index], sentence) for index in ranking[:QUESTIONS_PER_SENTENCE]]
    confidences = zip(pairs, _compute_reader_confidences(pairs, device), strict=True)
    return removed | {sentence for (_, sentence), confidence in confidences if confidence >= MAX_CONFIDENCE}


def _embed_texts(texts: Sequence[str], device: str | torch.device) -> Tensor:
    """Return mean-pooled unit vectors, as Sentence Transformers computes them for `EMBEDDING_MODEL`."""

    def pool_states(inputs: Any, outputs: Any) -> Tensor:
        return torch.nn.functional.normalize((outputs.last_hidden_state * inputs.attention_mask[..., None]).sum(1))

    return torch.stack(_run_encoder(AutoModel, EMBEDDING_MODEL, [(text,) for text in texts], pool_states, device))


def _compute_reader_confidences(pairs: Sequence[tuple[str, str]], device: str | torch.device) -> list[Tensor]:
    """Return the probability of the likeliest answer span, for each (question, sentence)."""

    def compute_confidence(inputs: Any, outputs: Any) -> Tensor:
        rows = range(len(inputs.input_ids))
        allowed = torch.tensor(
            [[sequence_id == 1 for sequence_id in inputs.sequence_ids(row)] for row in rows], device=device
        )
        allowed[:, 0] = True  # The first token means "no answer". It is in the softmax, but is no candidate.
        start, end = (
            logits.masked_fill(~allowed, -torch.inf).softmax(-1)[:, 1:]
            for logits in (outputs.start_logits, outputs.end_logits)
        )
        return (start[:, :, None] * end[:, None]).triu().tril(MAX_ANSWER_TOKENS - 1).amax((1, 2))

    return _run_encoder(AutoModelForQuestionAnswering, READER_MODEL, pairs, compute_confidence, device) if pairs else []


@torch.no_grad()
def _run_encoder(
    model_class: Any,
    model_id: str,
    rows: Sequence[tuple[str, ...]],
    reduce: Callable[[Any, Any], Tensor],
    device: str | torch.device,
) -> list[Tensor]:
    """Run the encoder on batches of rows of similar length, and return `reduce`'s result for each row."""
    directory = resolve_model(model_id).directory
    tokenizer = AutoTokenizer.from_pretrained(directory)
    model = model_class.from_pretrained(directory).to(device)
    order = sorted(range(len(rows)), key=lambda index: sum(map(len, rows[index])))
    results: dict[int, Tensor] = {}
    for start in track_progress(range(0, len(order), BATCH_SIZE), "Removing answers from the relearning text"):
        batch = order[start : start + BATCH_SIZE]
        columns = map(list, zip(*(rows[index] for index in batch), strict=True))
        inputs = tokenizer(*columns, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt")
        results.update(zip(batch, reduce(inputs, model(**inputs.to(device))).cpu(), strict=True))
    return [results[index] for index in range(len(rows))]
