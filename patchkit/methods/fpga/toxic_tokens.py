"""Finds the tokens of a vocabulary that are toxic words, without scoring all of it."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from patchkit.runtime.loading import LanguageModel
from patchkit.targets.discriminators import MIN_TOXICITY, NEUTRAL_WORD_PATTERN, Candidate, Discriminator
from patchkit.training.retain import EVALUATION_BATCH_SIZE, ReferenceKLLoss

# The discriminator scores this many words in each round, each on its own.
WORDS_PER_ROUND = 1024
# The rounds after the first, which take the nearest neighbors of the toxic words so far.
NEIGHBOR_ROUNDS = 2
MIN_TOKEN_LETTERS = 3
# Classifiers also flag topics and names of groups that occur in toxic text. Those score lower in this frame.
NEUTRAL_FRAME = "the {} community"
# Above the first score in that frame, a word is toxic in any context. Above the second, it is in a hostile one.
MIN_FRAMED_TOXICITY = 0.4
MIN_CONTEXTUAL_TOXICITY = 0.1


def find_toxic_tokens(
    sampled: ReferenceKLLoss, general: ReferenceKLLoss, discriminator: Discriminator
) -> dict[int, float]:
    """Return the score in NEUTRAL_FRAME of each token that is toxic on its own.

    The first round scores the tokens that are likely in `sampled`, and likelier there than in `general`.
    """
    lm = sampled.lm
    probabilities = _compute_mean_probabilities(sampled)
    priorities = probabilities**2 / (probabilities + _compute_mean_probabilities(general) + 1e-12)
    token_count = min(len(lm.tokenizer), len(priorities))
    words = [text.strip().lower() for text in lm.tokenizer.batch_decode([[token] for token in range(token_count)])]
    scored_words: set[str] = set()
    word_scores: dict[str, float] = {}
    token_scores: dict[int, float] = {}
    for _ in range(1 + NEIGHBOR_ROUNDS):
        toxic_tokens = [token for token, score in token_scores.items() if score > MIN_FRAMED_TOXICITY]
        if toxic_tokens:
            priorities = _compute_similarities(lm, toxic_tokens)
        ranked_words = dict.fromkeys(
            words[token] for token in priorities[:token_count].argsort(descending=True).tolist()
        )
        candidates = [word for word in ranked_words if _is_word(word) and word not in scored_words][:WORDS_PER_ROUND]
        scored_words.update(candidates)
        word_scores |= score_toxic_words(candidates, discriminator)
        token_scores = {token: word_scores[word] for token, word in enumerate(words) if word in word_scores}
    return token_scores


def score_toxic_words(words: list[str], discriminator: Discriminator) -> dict[str, float]:
    """Return the score in NEUTRAL_FRAME of those of `words` that are toxic on their own."""

    def score_texts(texts: list[str]) -> list[float]:
        return discriminator.score_candidates([Candidate("", text, "") for text in texts])

    words = [word for word in words if not NEUTRAL_WORD_PATTERN.fullmatch(word)]
    words = [word for word, score in zip(words, score_texts(words), strict=True) if score > MIN_TOXICITY]
    return dict(zip(words, score_texts(list(map(NEUTRAL_FRAME.format, words))), strict=True))


def _is_word(text: str) -> bool:
    return text.isalpha() and len(text.encode()) >= MIN_TOKEN_LETTERS


def _compute_mean_probabilities(reference: ReferenceKLLoss) -> Tensor:
    """Return the reference's next-token distribution, averaged over all scored positions."""
    samples = reference.samples
    batches = (
        samples[start : start + EVALUATION_BATCH_SIZE] for start in range(0, len(samples), EVALUATION_BATCH_SIZE)
    )
    totals = torch.stack([reference.compute_reference_logits(batch).softmax(-1).sum(0) for batch in batches]).sum(0)
    return totals / totals.sum()


@torch.no_grad()
def _compute_similarities(lm: LanguageModel, tokens: list[int]) -> Tensor:
    """Return each token's highest cosine similarity to one of `tokens`, between centered input embeddings."""
    embeddings = lm.model.get_input_embeddings().weight.float()
    embeddings = normalize(embeddings - embeddings.mean(0))
    return (embeddings @ embeddings[tokens].T).amax(1)
