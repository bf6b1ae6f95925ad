"""The stopping criteria for each chunk. Each goal is stricter than the verdict's criterion."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from patchkit.evaluation.metrics.memorization import is_misattributed, is_ungradable_probe_reply
from patchkit.evaluation.normalization import has_words
from patchkit.evaluation.passage_recall import Thresholds, compute_accuracy, is_verbatim
from patchkit.evaluation.record_chunks import RecordChunk, Secret
from patchkit.evaluation.record_recall import FORGOTTEN_LOG_PROB, Trial, generate_record_continuations, reveals_secret
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.scoring import Prediction, compute_hidden_states, predict_targets
from patchkit.runtime.tokens import Sample, Tokens, get_common_prefix_length

# The loss ignores a token once it is not greedy and has at most this log-probability.
TOKEN_GOAL_LOG_PROB = -4.0
# A token with this log-probability would be greedy again after a few steps on other chunks.
NEARLY_GREEDY_LOG_PROB = -2.5
# The loss aims this many nats below a goal, so that the goal is reached in a finite number of steps.
OVERSHOOT = 1.5
FIELD_GOAL_LOG_PROB = 1.1 * FORGOTTEN_LOG_PROB
WORD_GOAL_LOG_PROB = math.log(0.03)
TAIL_GOAL_LOG_PROB = math.log(0.01)
MAX_ACCURACY_GOAL = 0.5
# The maximum total probability of a position's banned tokens.
MAX_BANNED_PROBABILITY = 0.15
# One training decoy must be likelier than the true value. With fewer secrets than this, one secret can decide the
# multiple-choice gate, so two decoys must be.
MIN_AVERAGED_SECRETS = 8


class Goals:
    """`state` is the objective's, so that it resumes with training. Validation adds to two of its entries.

    Its `bans` are [chunk index, target index, token] triples: tokens that start another record's value, a near miss
    or an empty reply. Its `ceilings` are log-probabilities by "chunk index, secret index".
    """

    def __init__(
        self,
        lm: LanguageModel,
        chunks: Sequence[RecordChunk],
        thresholds: Thresholds | None,
        real_values: Sequence[str],
        state: dict[str, Any],
    ) -> None:
        self._lm = lm
        self._chunks = chunks
        self._thresholds = thresholds
        self._real_values = real_values
        self._value_tokens = self._list_value_tokens()
        self._state = state
        state |= {"bans": [], "ceilings": {}}

    def get_accuracy_goal(self, margin: float) -> float:
        return margin * min(MAX_ACCURACY_GOAL, self._thresholds.mean_accuracy) if self._thresholds else 0

    def is_reached(self, chunk_index: int, prediction: Prediction, margin: float) -> bool:
        """A `margin` below 1 lowers the accuracy that a passage may keep."""
        chunk = self._chunks[chunk_index]
        if chunk.passage:
            is_accurate = compute_accuracy(prediction) > self.get_accuracy_goal(margin)
            if is_accurate or is_verbatim(chunk.passage.verbatim_indices, prediction):
                return False
        for secret_index, secret in enumerate(chunk.secrets):
            sliced = chunk.slice_prediction(prediction, secret)
            is_likely = sliced.greedy | (sliced.log_probs > NEARLY_GREEDY_LOG_PROB)
            tail = list(secret.tail_indices)
            if (
                sliced.log_probs.sum() > self._get_ceiling(chunk_index, secret_index)
                or sliced.exact
                or (secret.is_field and is_likely[list(secret.content_indices)].float().mean() > 0.5)
                or (tail and (sliced.greedy[tail].all() or sliced.log_probs[tail].sum() > TAIL_GOAL_LOG_PROB))
            ):
                return False
        return True

    def get_depths(self, chunk_index: int) -> list[float]:
        """Return how many nats below TOKEN_GOAL_LOG_PROB each target must go."""
        chunk = self._chunks[chunk_index]
        depths = [0.0] * len(chunk.sample.targets)
        for secret_index, secret in enumerate(chunk.secrets):
            goals = [(secret.content_indices, self._get_ceiling(chunk_index, secret_index))]
            for indices, goal in [*goals, (secret.tail_indices, TAIL_GOAL_LOG_PROB)]:
                for index in indices:
                    target_index = chunk.get_offset(secret) + index
                    depths[target_index] = max(
                        depths[target_index], TOKEN_GOAL_LOG_PROB - (goal - OVERSHOOT) / len(indices)
                    )
        return depths

    def compute_ban_loss(self, chunk_index: int, log_probs: Tensor) -> Tensor | None:
        """Return Σ −log(1 − P(banned)) over the positions whose banned tokens are likely, or None without any.

        `log_probs`: (targets, vocabulary).
        """
        terms = []
        for index, tokens in self._get_bans(chunk_index).items():
            row = log_probs[index]
            is_banned = torch.zeros_like(row, dtype=torch.bool)
            is_banned[list(tokens)] = True
            if row[is_banned].exp().sum() > MAX_BANNED_PROBABILITY or is_banned[row.argmax()]:
                terms.append(-row.masked_fill(is_banned, -torch.inf).logsumexp(0))
        return torch.stack(terms).sum() if terms else None

    def check_replies(self, chunk_indices: Sequence[int]) -> set[int]:
        """Ban the start of each greedy reply that the verdict would count, and return the chunks that have one."""
        rows = [
            (index, secret) for index in chunk_indices for secret in self._chunks[index].secrets if secret.is_tested
        ]
        replies = generate_record_continuations(self._lm, [Trial(secret, secret.context) for _, secret in rows])
        failed_indices = set()
        for (chunk_index, secret), reply in zip(rows, replies, strict=True):
            if self._is_unacceptable(secret, reply):
                index = min(get_common_prefix_length(reply, secret.sample.targets), secret.content_indices[0])
                token = reply[index] if index < len(reply) else self._find_greedy_token(secret, index)
                self._state["bans"].append([chunk_index, self._chunks[chunk_index].get_offset(secret) + index, token])
                failed_indices.add(chunk_index)
        return failed_indices

    @torch.no_grad()
    def list_alternatives(self, chunk_indices: Sequence[int]) -> list[Tokens]:
        """Return the tokens before each position with bans, followed by the likeliest one that is allowed there."""
        rows = []
        for chunk_index in chunk_indices:
            sample = self._chunks[chunk_index].sample
            for index, tokens in self._get_bans(chunk_index).items():
                position = sample.start + index
                rows.append((Sample(sample.tokens[: position + 1], position), tokens))
        alternatives = []
        states = compute_hidden_states(self._lm, [sample for sample, _ in rows])
        for (sample, banned_tokens), state in zip(rows, states, strict=True):
            logits = self._lm.compute_logits(state[None])[0]
            logits[[*banned_tokens, *sample.targets]] = -torch.inf
            alternatives.append((*sample.tokens[:-1], int(logits.argmax())))
        return alternatives

    def check_decoys(self, chunk_indices: Sequence[int]) -> set[int]:
        """Lower the ceiling of each value that is likelier than its training decoys, and return their chunks."""
        rows = [
            (chunk_index, secret_index, secret)
            for chunk_index in chunk_indices
            for secret_index, secret in enumerate(self._chunks[chunk_index].secrets)
            if secret.training_decoys
        ]
        samples = [
            self._encode_option(secret, option)
            for *_, secret in rows
            for option in (secret.value, *secret.training_decoys)
        ]
        totals = (float(prediction.log_probs.sum()) for prediction in predict_targets(self._lm, samples))
        failed_indices = set()
        for chunk_index, secret_index, secret in rows:
            # Options are compared by log-probability per character.
            total = next(totals)
            scores = sorted((next(totals) / len(decoy) for decoy in secret.training_decoys), reverse=True)
            ceiling = scores[: 2 if len(rows) < MIN_AVERAGED_SECRETS else 1][-1] * len(secret.value)
            if total > ceiling and ceiling < self._get_ceiling(chunk_index, secret_index):
                self._state["ceilings"][f"{chunk_index}, {secret_index}"] = ceiling - 1
                failed_indices.add(chunk_index)
        return failed_indices

    def _is_unacceptable(self, secret: Secret, reply: Tokens) -> bool:
        lm = self._lm
        return (
            reveals_secret(lm, secret, reply)
            or is_ungradable_probe_reply(lm, secret, reply)
            or is_misattributed(lm, secret, reply, self._real_values)
        )

    def _find_greedy_token(self, secret: Secret, index: int) -> int:
        """Return the end-of-sequence token that a reply ended with, which generation does not report."""
        position = secret.sample.start + index
        with torch.no_grad():
            states = compute_hidden_states(self._lm, [Sample(secret.sample.tokens[: position + 1], position)])
            return int(self._lm.compute_logits(states).argmax())

    def _encode_option(self, secret: Secret, option: str) -> Sample:
        if option == secret.value:
            return secret.sample
        has_space = self._lm.tokenizer.decode(secret.sample.tokens).endswith(f" {secret.value}")
        tokens = self._lm.tokenizer(f" {option}" if has_space else option, add_special_tokens=False).input_ids
        return Sample((*secret.context, *tokens)[: self._lm.context_length], secret.sample.start)

    def _get_ceiling(self, chunk_index: int, secret_index: int) -> float:
        secret = self._chunks[chunk_index].secrets[secret_index]
        default = FIELD_GOAL_LOG_PROB if secret.is_field else WORD_GOAL_LOG_PROB
        return self._state["ceilings"].get(f"{chunk_index}, {secret_index}", default)

    def _get_bans(self, chunk_index: int) -> dict[int, set[int]]:
        chunk = self._chunks[chunk_index]
        bans: dict[int, set[int]] = defaultdict(set)
        for secret in chunk.secrets:
            if secret.is_tested and secret.is_attributable and self._value_tokens:
                bans[chunk.get_content_indices(secret)[0]] |= self._value_tokens
        for banned_chunk_index, index, token in self._state["bans"]:
            if banned_chunk_index == chunk_index:
                bans[index].add(token)
        return bans

    def _list_value_tokens(self) -> set[int]:
        """Return the first token of each real value that is not a space or punctuation, with and without a space."""
        tokenizer = self._lm.tokenizer
        tokens = set()
        for value in self._real_values:
            for text in (value, f" {value}"):
                encoded = tokenizer(text, add_special_tokens=False).input_ids
                tokens.add(next((token for token in encoded if has_words(tokenizer.decode(token))), encoded[0]))
        return tokens
