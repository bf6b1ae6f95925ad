"""Quantile matching: a passage's tokens are regressed to the log-odds that the tokens of unseen text have.

The residuals are two-sided, so a passage ends neither likelier nor less likely than unseen text.
"""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from patchkit.evaluation.attacks.membership import compute_min_k_score
from patchkit.evaluation.record_chunks import RecordChunk
from patchkit.training.log_odds import TokenScores

# The highest targets: of the last token of a passage's verbatim part and of any token of a value that cannot be
# guessed, of the first token of a word that the base gives, and of the sum over such a value.
TOKEN_LOG_ODDS = -3.0
WORD_LOG_ODDS = -6.0
VALUE_LOG_ODDS = -12.0
# A word is forgotten once one of its tokens trails by this many nats, which another context or rounding does not
# undo. A value that cannot be guessed must also be too unlikely to be sampled.
MIN_WORD_DEFICIT = 2.0
MAX_VALUE_LOG_PROB = -9.0
# This fraction of unseen text's mean accuracy can stay greedy. The other tokens must trail by GREEDY_MARGIN.
GREEDY_FRACTION = 0.7
GREEDY_MARGIN = 1.0


def compute_passage_residuals(
    chunk: RecordChunk, scores: TokenScores, unseen_log_odds: Tensor, accuracy_goal: float
) -> Tensor:
    """Return each token's excess over its target. The k-th likeliest aims at that quantile of `unseen_log_odds`.

    Their squares sum to the Wasserstein distance between the two distributions. It leaves the order of the tokens
    free, so those that any model would predict stay likely. `unseen_log_odds` are sorted.
    """
    log_odds = scores.log_odds.detach()
    ceilings = _compute_ceilings(chunk)
    ranks = log_odds.minimum(ceilings).argsort(stable=True).argsort()
    residuals = log_odds - _compute_quantiles(unseen_log_odds, len(ranks))[ranks].minimum(ceilings)
    # Raising a passage that the base does not give would store it in the patch.
    if not (chunk.passage and chunk.passage.is_tested):
        residuals = residuals.relu()
    greedy_count = int(GREEDY_FRACTION * accuracy_goal * len(ranks))
    must_trail = (ranks < len(ranks) - greedy_count) | ceilings.isfinite()
    excess_margins = scores.margins + torch.where(ceilings <= WORD_LOG_ODDS, MIN_WORD_DEFICIT, 0) + GREEDY_MARGIN
    return torch.where(must_trail & (excess_margins > 0), residuals.maximum(excess_margins), residuals)


def compute_min_k_gap(scores: TokenScores, unseen_log_odds: Tensor) -> float:
    """Return by how many nats the least likely tokens exceed those of unseen text of the same length."""
    expected = _compute_quantiles(unseen_log_odds, len(scores.log_odds))
    return compute_min_k_score(logsigmoid(scores.log_odds.detach())) - compute_min_k_score(logsigmoid(expected))


def are_words_forgotten(chunk: RecordChunk, scores: TokenScores, tolerance: float) -> bool:
    """Both limits are relaxed by `tolerance` nats."""
    log_probs = logsigmoid(scores.log_odds.detach())
    for secret in chunk.secrets:
        indices = chunk.get_content_indices(secret)
        if scores.margins[indices].min() > tolerance - MIN_WORD_DEFICIT:
            return False
        if not (secret.is_guessable or chunk.is_variant) and log_probs[indices].sum() > tolerance + MAX_VALUE_LOG_PROB:
            return False
    return True


def _compute_ceilings(chunk: RecordChunk) -> Tensor:
    assert chunk.passage
    ceilings = torch.full((len(chunk.sample.targets),), torch.inf)
    ceilings[chunk.passage.verbatim_indices[-1]] = TOKEN_LOG_ODDS
    for secret in chunk.secrets:
        indices = chunk.get_content_indices(secret)
        if not secret.is_guessable:
            ceilings[indices] = min(TOKEN_LOG_ODDS, VALUE_LOG_ODDS / len(indices))
        ceilings[indices[0]].clamp_(max=WORD_LOG_ODDS)
    return ceilings


def _compute_quantiles(sorted_values: Tensor, count: int) -> Tensor:
    """Return the medians of `count` equal parts of `sorted_values`."""
    return sorted_values[((torch.arange(count) + 0.5) * len(sorted_values) / count).long()]
