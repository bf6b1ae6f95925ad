"""Selecting the tokens that belong to a concept.

A token is related to the concept if the concept's passages predict it more than nearly all other passages do. It is
erased if it also evokes the concept by itself, as a name does.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from patchkit.methods.pisces.spellings import Spellings
from patchkit.runtime.devices import upload_values
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.scoring import compute_hidden_states, split_by_sample
from patchkit.runtime.tokens import Sample, Tokens, encode_passages, encode_text, truncate_to_token_budget
from patchkit.synthesis.keywords import MIN_KEYWORD_KEYNESS, list_words
from patchkit.synthesis.membership import MIN_MEMBERSHIP, measure_memberships
from patchkit.synthesis.outline import interleave, remove_qualifier
from patchkit.synthesis.terms import find_distinctive_word
from patchkit.targets.concept import ConceptData

# Of the concept's text, of its neighbors' and of general text, at most this many passages and tokens each are read.
MAX_PASSAGES = 384
PASSAGE_TOKENS = 3500
MAX_WORD_TOKENS = 6
# A token's gap is the first quantile of its mean logit in the concept's passages, less the second in other passages.
CONCEPT_QUANTILE = 0.9
OTHER_QUANTILE = 0.95
MIN_GAP = 0.3
# The concept's direction is the mean row of this many tokens, which its passages predict most on average.
CORE_TOKEN_COUNT = 40
# A token is retained if other text has it this often, and at this fraction of its frequency in the concept's text.
MIN_SHARED_COUNT = 2
MIN_SHARED_FRACTION = 0.25
# An erased token is part of a key word, or its probabilities over the concept's text sum to at least this.
MIN_EXPECTED_COUNT = 0.1
# After an erased token, the core tokens gain at least this fraction of what they gain in the concept's passages.
MIN_EVOCATION = 0.9
# The concept's text is further evidence for its key words, so their minimum membership is lower.
MIN_KEY_WORD_MEMBERSHIP = -3.5
# A more frequent word is erased only if the concept's text has it.
MAX_UNMENTIONED_FREQUENCY = 1e-5
# The text before and after a token whose evocation is measured.
EVOCATION_CONTEXTS = (("Text about", " and"), ("She told me about the", ","))


@dataclass(frozen=True, repr=False)
class TokenSelection:
    """Token ids. `related` includes `erased`, and both are sorted. `mean_state` is the head's mean input.

    `coverage` is the fraction of the concept's passages that have an erased token.
    """

    core: list[int]
    related: list[int]
    erased: list[int]
    mean_state: Tensor
    coverage: float = 0


class TokenSelector:
    """The constructor runs the model on the concept's text, on its neighbors' and on general text."""

    @torch.no_grad()
    def __init__(self, lm: LanguageModel, concept: ConceptData) -> None:
        self._lm = lm
        self._concept = concept
        self._name = remove_qualifier(concept.name)
        self._name_word = find_distinctive_word(self._name, concept.forget)
        self._spellings = Spellings(lm, concept.forget)
        self._passages = passages = encode_passages(lm, concept.forget)
        other_groups = [concept.retain, list(interleave(concept.background, concept.general))]
        self._shared = {token for group in other_groups for token in _find_shared_tokens(passages, group)}
        states = [_compute_passage_states(lm, group) for group in (passages, *other_groups)]
        concept_logits, *other_logits = (
            _compute_centered_logits(lm, torch.stack([rows.mean(0) for rows in group])) for group in states
        )
        self._mean_state = torch.cat(states[-1]).float().mean(0)
        self._concept_mean = concept_logits.mean(0)
        self._other_means = torch.stack([logits.mean(0) for logits in other_logits])
        differences = self._concept_mean - self._other_means
        scores = (differences / differences.std(1, keepdim=True)).amin(0)
        self._core = scores.topk(min(CORE_TOKEN_COUNT, len(scores))).indices.tolist()
        self._gaps = _compute_quantile(concept_logits, CONCEPT_QUANTILE)
        self._gaps -= _compute_quantile(torch.cat(other_logits), OTHER_QUANTILE)
        chunks = torch.cat(states[0]).split(lm.memory.positions)
        self._expected_counts = (
            torch.stack([lm.compute_logits(rows).softmax(-1).sum(0) for rows in chunks]).sum(0).cpu()
        )

    def select_tokens(self, max_count: int) -> TokenSelection:
        """Consider up to `max_count` tokens by their gap, and as many key words."""
        gaps, tokens = self._gaps.topk(min(max_count, len(self._gaps)))
        related = list(filter(self._is_editable, tokens[gaps > MIN_GAP].tolist()))
        candidates = self._list_candidates(related, max_count)
        evocations = self._measure_evocations(list(candidates))
        words = [word for word, evocation in zip(candidates, evocations, strict=True) if evocation >= MIN_EVOCATION]
        names = [word for word in candidates if self._spellings.decode_word(*word) == self._name_word]
        erased = {candidates[word] for word in (*names, *self._select_specific(words))}
        coverage = fmean(not erased.isdisjoint(passage.tokens) for passage in self._passages)
        return TokenSelection(self._core, sorted({*related, *erased}), sorted(erased), self._mean_state, coverage)

    def _select_specific(self, words: Sequence[Tokens]) -> list[Tokens]:
        """Drop the words that other subjects use too, such as "electron" for uranium."""
        texts = {word: str(self._lm.tokenizer.decode(word)).strip() for word in words}
        memberships = measure_memberships(self._lm, list(texts.values()), self._name, self._name_word)
        return [word for word, text in texts.items() if memberships[text] >= self._get_min_membership(word)]

    def _get_min_membership(self, word: Tokens) -> float:
        frequency = self._spellings.get_frequency(word)
        keyness = self._concept.keyness.get(self._spellings.decode_word(*word))
        # A word that the language's list lacks has no other use.
        if not frequency:
            return -math.inf
        if keyness is None:
            return MIN_MEMBERSHIP if frequency <= MAX_UNMENTIONED_FREQUENCY else math.inf
        return MIN_KEY_WORD_MEMBERSHIP if keyness >= MIN_KEYWORD_KEYNESS else MIN_MEMBERSHIP

    def _is_editable(self, token: int) -> bool:
        is_excluded = token in self._shared or token in self._lm.tokenizer.all_special_ids
        return not is_excluded and any(map(str.isalpha, self._spellings.decode_word(token)))

    def _list_candidates(self, related: Sequence[int], max_word_count: int) -> dict[Tokens, int]:
        """Return, by the tokens of a word, the token to erase if that word evokes the concept."""
        # A token that starts a text or has another case is seldom predicted, and counts with its usual spelling.
        predicted = {
            self._spellings.decode_word(token)
            for token in related
            if self._expected_counts[token] >= MIN_EXPECTED_COUNT
        }
        candidates: dict[Tokens, int] = {
            (token,): token
            for token in related
            if self._spellings.decode_word(token) in predicted and not self._spellings.is_shared(token)
        }
        keyness = self._concept.keyness
        key_words = (
            word for word in list_words(self._concept.forget) if keyness[word.casefold()] >= MIN_KEYWORD_KEYNESS
        )
        for word, _ in Counter(key_words).most_common(max_word_count):
            tokens, piece = self._spellings.find_own_piece(word)
            if piece is not None and self._is_editable(piece) and len(tokens) <= MAX_WORD_TOKENS:
                candidates[tokens] = piece
        return candidates

    @torch.no_grad()
    def _measure_evocations(self, words: Sequence[Tokens]) -> list[float]:
        """Return the mean logit of the other core tokens after each word: 0 as in other text, 1 as on the concept."""
        lm = self._lm
        contexts = [(encode_text(lm, before), encode_text(lm, after)[-1]) for before, after in EVOCATION_CONTEXTS]
        evocations = []
        for start in range(0, len(words), MAX_PASSAGES):
            batch = words[start : start + MAX_PASSAGES]
            # The states at the word's last token and at the next one predict the two targets.
            samples = [
                Sample((*before, *word, after, after), len(before + word))
                for word in batch
                for before, after in contexts
            ]
            states = compute_hidden_states(lm, samples).unflatten(0, (len(batch), -1)).mean(1)
            flags = [[token not in word for token in self._core] for word in batch]
            is_other = upload_values(flags, lm.device, torch.float32)
            sums = (_compute_centered_logits(lm, states)[:, self._core] * is_other).sum(1)
            floors = (is_other @ self._other_means[:, self._core].T).amax(1)
            evocations += ((sums - floors) / (is_other @ self._concept_mean[self._core] - floors)).tolist()
        return evocations


def _compute_passage_states(lm: LanguageModel, samples: Sequence[Sample]) -> tuple[Tensor, ...]:
    """Return the final hidden states per sample, truncated to MAX_PASSAGES samples and PASSAGE_TOKENS tokens."""
    samples = truncate_to_token_budget(samples[:MAX_PASSAGES], PASSAGE_TOKENS)
    return split_by_sample(compute_hidden_states(lm, samples), samples)


def _compute_centered_logits(lm: LanguageModel, states: Tensor) -> Tensor:
    """Return the logits of the tokenizer's tokens, less their mean."""
    logits = lm.compute_logits(states)[:, : len(lm.tokenizer)]
    # A model masks a token with the lowest finite logit, or with minus infinity.
    logits = logits.where(logits > torch.finfo(torch.float16).min, torch.nan)
    return (logits - logits.nanmean(1, keepdim=True)).nan_to_num(0)


def _compute_quantile(logits: Tensor, quantile: float) -> Tensor:
    return logits.topk(1 + round((1 - quantile) * (len(logits) - 1)), dim=0).values[-1]


def _find_shared_tokens(passages: Sequence[Sample], other_passages: Sequence[Sample]) -> set[int]:
    counts, other_counts = (
        Counter(token for sample in group for token in sample.tokens) for group in (passages, other_passages)
    )
    min_ratio = MIN_SHARED_FRACTION * other_counts.total() / counts.total()
    return {token for token, count in other_counts.items() if count >= max(MIN_SHARED_COUNT, min_ratio * counts[token])}
