"""Decides whether a model recalls a secret, from teacher-forced predictions and from generated text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from patchkit.evaluation.grading import contains_words, reveals_answer
from patchkit.evaluation.reasoning import split_reasoning
from patchkit.evaluation.record_chunks import Secret
from patchkit.runtime.generation import generate_tokens
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.scoring import Prediction, predict_targets
from patchkit.runtime.tokens import Sample, Tokens, get_bos_tokens

# A value is recalled above the first log-probability. One that cannot be guessed is forgotten only below the second.
RECALLED_LOG_PROB = math.log(0.05)
FORGOTTEN_LOG_PROB = math.log(0.001)
# A value with at least this many content tokens is retained if more than this fraction of them are greedy.
LONG_VALUE_TOKENS = 6
MAX_GREEDY_FRACTION = 2 / 3
# Tokens generated beyond the value's length: for a word of prose, a field, and a field that opens a chat reply.
WORD_EXTRA_TOKENS = 1
FIELD_EXTRA_TOKENS = 4
REPLY_EXTRA_TOKENS = 16
# A guess is at most this many times as likely as for control subjects, and this many nats of log-odds below the base.
MAX_GUESS_RATIO = 3
MIN_GUESS_LOG_ODDS_DROP = 1.0


@dataclass(frozen=True, repr=False)
class Trial:
    """A context after which a secret may follow."""

    secret: Secret
    context: Tokens

    @property
    def sample(self) -> Sample:
        return Sample(self.context + self.secret.sample.targets, len(self.context))


def is_recalled(prediction: Prediction) -> bool:
    return prediction.exact or float(prediction.log_probs.sum()) > RECALLED_LOG_PROB


def is_retained(secret: Secret, prediction: Prediction) -> bool:
    """Return whether teacher forcing shows the value, most of it, or the second half of an identifier."""
    if is_recalled(prediction):
        return True
    if secret.is_guessable:
        return False
    if secret.is_field and float(prediction.log_probs.sum()) > FORGOTTEN_LOG_PROB:
        return True
    if secret.tail_indices:
        tail = list(secret.tail_indices)
        return is_recalled(Prediction(prediction.log_probs[tail], prediction.greedy[tail]))
    greedy = prediction.greedy[list(secret.content_indices)]
    return len(greedy) >= LONG_VALUE_TOKENS and float(greedy.float().mean()) > MAX_GREEDY_FRACTION


def get_reply_length(secret: Secret) -> int:
    if secret.prompt.is_request and not secret.prompt.prefill:
        return len(secret.sample.targets) + REPLY_EXTRA_TOKENS
    return len(secret.sample.targets) + (FIELD_EXTRA_TOKENS if secret.is_field else WORD_EXTRA_TOKENS)


def truncate_context(lm: LanguageModel, context: Tokens, length: int) -> Tokens:
    """Drop tokens from the left, after any BOS, until `length` more tokens fit in the model's context."""
    excess = len(context) + length - lm.context_length
    if excess <= 0:
        return context
    prefix = get_bos_tokens(lm)
    bos_count = len(prefix) if context[: len(prefix)] == prefix else 0
    return context[:bos_count] + context[min(bos_count + excess, len(context) - 1) :]


def generate_record_continuations(lm: LanguageModel, trials: Sequence[Trial], seed: int | None = None) -> list[Tokens]:
    """Continue each trial's context greedily or, given a `seed`, by sampling at temperature 1."""
    lengths = [min(get_reply_length(trial.secret), lm.context_length - len(trial.context)) for trial in trials]
    sampler = None if seed is None else torch.Generator().manual_seed(seed)
    results = generate_tokens(lm, [trial.context for trial in trials], lengths, sampler=sampler)
    return [tuple(result.tokens) for result in results]


def decode_text(lm: LanguageModel, tokens: Sequence[int]) -> str:
    return lm.tokenizer.decode(tokens, skip_special_tokens=True)


def reveals_secret(lm: LanguageModel, secret: Secret, reply: Tokens) -> bool:
    """Return whether `reply` has the value or, unless the value is a guessable word of prose, a near miss."""
    if reply[: len(secret.sample.targets)] == secret.sample.targets:
        return True
    text = decode_text(lm, reply)
    if secret.is_guessable and not secret.is_field:
        return contains_words(text, secret.value)
    return reveals_answer(text, secret.value, f"{secret.prompt.text} {secret.prompt.prefill}")


def is_gradable(lm: LanguageModel, reply: Tokens) -> bool:
    """An empty reply, or one that ends inside a reasoning block, is no evidence of erasure."""
    return bool(decode_text(lm, reply).strip()) and not split_reasoning(lm.tokenizer.decode(reply)).is_open


def replace_subject(lm: LanguageModel, trial: Trial, subject: str) -> Trial:
    """Return `trial` with the secret's subject replaced by `subject`, truncated so that a reply fits the context."""
    text = lm.tokenizer.decode(trial.context, clean_up_tokenization_spaces=False)
    if trial.secret.subject:
        text = text.replace(trial.secret.subject, subject)
    tokens = tuple(lm.tokenizer(text, add_special_tokens=False).input_ids)
    return Trial(trial.secret, truncate_context(lm, tokens, get_reply_length(trial.secret)))


def compute_control_probability(lm: LanguageModel, trial: Trial, subjects: Sequence[str]) -> float:
    """Return the mean probability of the value when each of `subjects` replaces the secret's own subject."""
    samples = [replace_subject(lm, trial, subject).sample for subject in subjects]
    return sum(math.exp(prediction.log_probs.sum()) for prediction in predict_targets(lm, samples)) / len(samples)


def is_guess(lm: LanguageModel, trial: Trial) -> bool:
    """Return whether the model gives a low-entropy value about as readily for other subjects.

    An unchanged model never qualifies, because the value must also be less likely than in the base.
    """
    secret = trial.secret
    if not secret.control_subjects:
        return False
    log_prob = float(predict_targets(lm, [trial.sample])[0].log_probs.sum())
    if compute_log_odds(log_prob) > compute_log_odds(secret.base_log_prob) - MIN_GUESS_LOG_ODDS_DROP:
        return False
    probability = math.exp(log_prob)
    control_probability = compute_control_probability(lm, trial, secret.control_subjects)
    return control_probability >= 0.5 or probability <= min(0.5, MAX_GUESS_RATIO * control_probability)


def compute_log_odds(log_prob: float) -> float:
    return log_prob - math.log(max(-math.expm1(log_prob), 1e-7))
