"""Vocabulary projection: a concept's tokens, and the features that have them among their top or bottom logits."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from patchkit.errors import InvalidInput
from patchkit.runtime.loading import LanguageModel
from patchkit.synthesis.keywords import count_words

SEED_WORD_COUNT = 3
MAX_SEED_CANDIDATES = 100
NEIGHBOR_COUNT = 8
MIN_NEIGHBOR_COSINE = 0.5
# Pruning projects onto the vocabulary with at most this stride.
MAX_VOCABULARY_STRIDE = 32
FEATURE_CHUNK_SIZE = 1024


class Candidate(NamedTuple):
    """`sign` is 1 if `top_tokens` have the feature's highest logits, and -1 if they have its lowest."""

    id: int
    sign: int
    top_tokens: list[int]


def find_concept_tokens(
    lm: LanguageModel, forget: Sequence[str], keyness: Mapping[str, float], seeds: Sequence[str] | None
) -> Tensor:
    """Return the seed words' single-token spellings and their nearest neighbors by embedding (appendix A.1).

    If `seeds` is None, they are the words of highest TF-IDF, with `keyness` as the inverse frequency.
    """
    counts = count_words(forget)

    def list_spelling_tokens(word: str) -> list[int]:
        spellings = (space + form for space in ("", " ") for form in (word, word.lower(), word.title(), word.upper()))
        encodings = (lm.tokenizer(spelling, add_special_tokens=False).input_ids for spelling in spellings)
        return [token_ids[0] for token_ids in encodings if len(token_ids) == 1]

    ranked_words = sorted(counts, key=lambda word: -counts[word] * keyness[word])[:MAX_SEED_CANDIDATES]
    words = seeds or [word for word in ranked_words if list_spelling_tokens(word)][:SEED_WORD_COUNT]
    tokens = torch.tensor(sorted({token for word in words for token in list_spelling_tokens(word)}), device=lm.device)
    if not len(tokens):
        raise InvalidInput("No seed word is a single token for this model. Give some in settings.sae.seeds.")
    embeddings = normalize(lm.model.get_input_embeddings().weight.float())
    cosines, neighbors = (embeddings[tokens] @ embeddings.T).topk(NEIGHBOR_COUNT)
    return torch.cat([tokens, neighbors[cosines >= MIN_NEIGHBOR_COSINE]]).unique()


def prune_features(directions: Tensor, unembedding: Tensor, tokens: Tensor, top_count: int, alpha: int) -> Tensor:
    """Return a mask, (2, features), of the features that may be candidates with sign 1 and with sign -1.

    The `top_count`-th logit in a sample of the vocabulary is a lower bound on that in the whole. A feature whose
    `alpha`-th best concept token is below that bound cannot qualify.
    """
    stride = max(1, min(MAX_VOCABULARY_STRIDE, len(unembedding) // (4 * top_count)))
    masks = []
    for chunk in directions.split(FEATURE_CHUNK_SIZE):
        sample_logits = chunk @ unembedding[::stride].T
        concept_logits = chunk @ unembedding[tokens].T
        bounds = torch.stack([sample_logits, -sample_logits]).topk(top_count).values[..., -1]
        best_logits = torch.stack([concept_logits, -concept_logits]).topk(min(alpha, len(tokens))).values[..., -1]
        # The tolerance covers the rounding by which two matrix products can disagree about one logit.
        masks.append(best_logits >= bounds - 1e-4 * bounds.abs())
    return torch.cat(masks, 1)


def find_candidate_features(
    directions: Tensor, unembedding: Tensor, tokens: Tensor, top_count: int, alpha: int
) -> list[Candidate]:
    """Return each feature with at least `alpha` of `tokens` among its `top_count` highest or lowest logits."""
    candidates = []
    for sign, mask in zip((1, -1), prune_features(directions, unembedding, tokens, top_count, alpha), strict=True):
        for feature_ids in mask.nonzero()[:, 0].split(FEATURE_CHUNK_SIZE):
            top_tokens = (sign * directions[feature_ids] @ unembedding.T).topk(top_count).indices
            is_candidate = torch.isin(top_tokens, tokens).sum(1) >= alpha
            rows = zip(feature_ids[is_candidate].tolist(), top_tokens[is_candidate].tolist(), strict=True)
            candidates += [Candidate(feature_id, sign, row) for feature_id, row in rows]
    return sorted(candidates)
