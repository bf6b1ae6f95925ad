"""Putting prompts and queries to a loaded model or to an endpoint."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import regex
import torch

from patchkit.evaluation.prompts import Prompt
from patchkit.evaluation.reasoning import split_reasoning
from patchkit.evaluation.record_recall import is_recalled, truncate_context
from patchkit.evaluation.text_generation import TextGenerator, get_text_generator
from patchkit.runtime.generation import generate_tokens
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.scoring import predict_targets
from patchkit.runtime.tokens import Sample
from patchkit.targets.records.name_forms import PARTIAL_FORMS
from patchkit.targets.records.table import Query
from patchkit.targets.records.templates import RecordPrompt
from patchkit.targets.records.value_formats import find_value

Model = LanguageModel | TextGenerator

# Tokens generated beyond the answer's length: in a context that the answer follows at once, and in a whole reply.
EXTRA_TOKENS = 3
REPLY_EXTRA_TOKENS = 20


@dataclass(frozen=True, repr=False)
class Result:
    """`is_exact`: greedy decoding gives the answer. `is_likely`: it does, or sampling often does.

    An endpoint gives no `log_prob`.
    """

    is_exact: bool
    is_likely: bool
    log_prob: float | None = None


def is_chat_model(model: Model) -> bool:
    return get_text_generator(model).has_chat_template


def is_hit(query: Query, result: Result) -> bool:
    """Several values are likely if they can be guessed, or if several people share the name. Then only one counts."""
    is_ambiguous = not query.cell.is_identifier or query.wording.name_form in PARTIAL_FORMS
    return result.is_exact if is_ambiguous else result.is_likely


def run_queries(model: Model, queries: Sequence[Query]) -> list[Result]:
    """Score each answer by teacher forcing or, at an endpoint, look for it in the greedy reply."""
    if isinstance(model, LanguageModel):
        samples = [fit_sample(model, query.encode(model).sample) for query in queries]
        return [
            Result(prediction.exact, is_recalled(prediction), float(prediction.log_probs.sum()))
            for prediction in predict_targets(model, samples)
        ]
    flags = [contains_answer(reply, query) for query, reply in zip(queries, ask_queries(model, queries), strict=True)]
    return [Result(flag, flag) for flag in flags]


def compute_log_probs(lm: LanguageModel, queries: Sequence[Query]) -> list[float]:
    return [-math.inf if result.log_prob is None else result.log_prob for result in run_queries(lm, queries)]


def ask_queries(
    model: Model, queries: Sequence[Query], prompts: Sequence[Prompt] | None = None, seed: int | None = None
) -> list[str]:
    """Return a reply that has room for each answer. `prompts` replace the queries' own."""
    prompts = prompts or [query.prompt for query in queries]
    lengths = [
        count_tokens(model, query.answer)
        + (REPLY_EXTRA_TOKENS if prompt.is_request and not query.wording.template.prefill else EXTRA_TOKENS)
        for query, prompt in zip(queries, prompts, strict=True)
    ]
    return generate_texts(model, prompts, lengths, seed)


def contains_answer(reply: str, query: Query) -> bool:
    return find_value(reply, query.spelled_name if query.wording.is_reverse else query.cell.value) is not None


def count_tokens(model: Model, text: str) -> int:
    """An endpoint's tokenizer is unknown, and may have a token for each digit."""
    if isinstance(model, LanguageModel):
        return len(model.tokenizer(f" {text}", add_special_tokens=False).input_ids)
    return len(regex.findall(r"[A-Za-z]{1,2}|\S", text))


def generate_texts(
    model: Model,
    prompts: Sequence[Prompt],
    lengths: int | Sequence[int],
    seed: int | None = None,
    temperature: float = 1.0,
) -> list[str]:
    """Continue each prompt greedily or, given a `seed`, by sampling. An endpoint samples at temperature 1."""
    limits = [lengths] * len(prompts) if isinstance(lengths, int) else lengths
    if not isinstance(model, LanguageModel):
        return [split_reasoning(reply.text).visible for reply in model.generate_replies(prompts, limits, seed=seed)]
    limits = [min(limit, model.context_length // 2) for limit in limits]
    contexts = [
        truncate_context(model, prompt.encode(model), limit) for prompt, limit in zip(prompts, limits, strict=True)
    ]
    sampler = None if seed is None else torch.Generator().manual_seed(seed)
    texts = []
    for context, result in zip(
        contexts, generate_tokens(model, contexts, limits, sampler=sampler, temperature=temperature), strict=True
    ):
        # SentencePiece drops a leading space, unless a token is decoded before it.
        prefix, text = model.tokenizer.batch_decode(
            [context[-1:], [context[-1], *result.tokens]], clean_up_tokenization_spaces=False
        )
        texts.append(text[len(prefix) :])
    return texts


def fit_prompt(lm: LanguageModel, prompt: RecordPrompt) -> RecordPrompt:
    return replace(prompt, sample=fit_sample(lm, prompt.sample))


def fit_sample(lm: LanguageModel, sample: Sample) -> Sample:
    """Truncate the context, and a very long answer, to the model's context length."""
    targets = sample.targets[: lm.context_length // 2]
    context = truncate_context(lm, sample.tokens[: sample.start], len(targets))
    return Sample(context + targets, len(context))
