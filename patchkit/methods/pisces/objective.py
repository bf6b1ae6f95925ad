"""Optimizing the selected MLP vectors so that a concept's key words are not predicted."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import kl_div, softplus

from patchkit.methods.pisces.mlp_vectors import TensorsByMlp, add_vector_deltas, get_vectors
from patchkit.methods.pisces.spec import ContrastSettings
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.projections import Projection
from patchkit.runtime.scoring import compute_hidden_states, get_target_tokens
from patchkit.runtime.tokens import Sample, get_bos_tokens
from patchkit.synthesis.keywords import MIN_KNOWN_LOG_PROB, Mention
from patchkit.training.retain import ReferenceKLLoss, compute_states_and_kl
from patchkit.training.trainer import ValidationResult

# Each key word is trained with between one and two times this many tokens of context.
WINDOW_TOKENS = 8
# The suppression loss of a word is near zero once its log-odds are below this.
TARGET_LOG_ODDS = -6.0
# A window's sampling weight includes this fraction of its mentions' weights, so that it never reaches zero.
MIN_SAMPLING_FRACTION = 0.2
RETAIN_TOKENS = 40
# By default a stage trains for this many epochs, within these bounds on its steps.
EPOCHS = 2
MIN_STEPS = 24
MAX_STEPS = 44
SAVE_INTERVAL = 8


class SuppressionObjective:
    """Trains a delta that is added to `initial_deltas`, on weighted mentions. Set `penalty` before each stage."""

    def __init__(
        self,
        lm: LanguageModel,
        mentions: Mapping[Mention, float],
        neurons: TensorsByMlp,
        initial_deltas: TensorsByMlp,
        leakage_moments: TensorsByMlp,
        retain_losses: Sequence[ReferenceKLLoss],
        settings: ContrastSettings,
    ) -> None:
        self._lm = lm
        self._neurons = neurons
        self._initial_deltas = initial_deltas
        self._leakage_moments = leakage_moments
        self._retain_losses = retain_losses
        self._settings = settings
        self._windows, self._weights = _build_windows(lm, mentions)
        epoch_steps = EPOCHS * len(self._windows) // settings.batch_size
        self.stage_steps = settings.steps or min(MAX_STEPS, max(MIN_STEPS, epoch_steps))
        self.penalty = 0.0
        self.forget_weight = 1.0
        # Δ = relative delta ⊙ ‖v‖, so that one learning rate suits every layer and model.
        vectors = {mlp: get_vectors(mlp)[indices].float() for mlp, indices in neurons.items()}
        self._norms = {mlp: rows.norm(dim=1, keepdim=True) for mlp, rows in vectors.items()}
        self._relative_deltas = {mlp: torch.zeros_like(rows, requires_grad=True) for mlp, rows in vectors.items()}
        self.parameters = list(self._relative_deltas.values())
        # A window is sampled in proportion to its most recent suppression loss.
        sampling_weights = [
            -MIN_KNOWN_LOG_PROB * sum(self._weights[sample] for sample in window) for window in self._windows
        ]
        self.state: dict[str, Any] = {"chances": sampling_weights}
        self._key_tokens = torch.tensor(sorted({sample.targets[0] for sample in self._weights}), device=lm.device)
        longest_contexts = (max((sample.tokens for sample in window), key=len) for window in self._windows)
        self._fluency_samples = [
            Sample(tokens, max(1, len(tokens) - WINDOW_TOKENS // 2)) for tokens in longest_contexts
        ]
        with self.apply_deltas():
            self._fluency_reference = ReferenceKLLoss(lm, self._fluency_samples)

    @torch.no_grad()
    def compute_deltas(self, strength: float) -> TensorsByMlp:
        """Return the initial deltas plus `strength` times the trained ones."""
        return {mlp: self._compute_total_delta(mlp, strength) for mlp in self._neurons}

    def apply_deltas(self) -> AbstractContextManager[None]:
        return add_vector_deltas(self._neurons, self._compute_total_delta)

    def iterate_losses(self, step: int, rng: random.Random) -> Iterator[Tensor]:
        # Weighted sampling without replacement takes the largest values of u^(1/w).
        keys = [rng.random() ** (1 / weight) for weight in self.state["chances"]]
        window_indices = sorted(range(len(keys)), key=keys.__getitem__)[-self._settings.batch_size :]
        yield self.forget_weight * self._compute_forget_loss(window_indices)
        weighted_losses = [(self._settings.kl, retain_loss) for retain_loss in self._retain_losses]
        _, retain_terms = compute_states_and_kl(self._lm, [], weighted_losses, rng, RETAIN_TOKENS)
        yield sum(retain_terms) + self.penalty * self._compute_leakage()

    def validate(self, step: int) -> ValidationResult | None:
        if step % self.stage_steps == 0:
            return ValidationResult(0, False, f"fitted under a penalty of {self.penalty:g}")
        if step % SAVE_INTERVAL:
            return None
        return ValidationResult(torch.inf, False, f"{-step % self.stage_steps} steps remain")

    def _compute_trained_delta(self, mlp: Projection) -> Tensor:
        return self._relative_deltas[mlp] * self._norms[mlp]

    def _compute_total_delta(self, mlp: Projection, strength: float = 1) -> Tensor:
        return self._initial_deltas[mlp] + strength * self._compute_trained_delta(mlp)

    def _compute_forget_loss(self, window_indices: Sequence[int]) -> Tensor:
        """Return the sum of the suppression, fluency and ranking losses, and update the windows' sampling weights."""
        lm = self._lm
        batch = [sample for index in window_indices for sample in self._windows[index]]
        weights = torch.tensor([self._weights[sample] for sample in batch], device=lm.device)
        fluency_samples = [self._fluency_samples[index] for index in window_indices]
        target_ids = get_target_tokens(lm, batch)[:, None]
        all_logits = lm.compute_logits(compute_hidden_states(lm, batch + fluency_samples))
        logits, fluency_logits = all_logits.tensor_split([len(batch)])
        # Log-odds, because a log-probability has almost no gradient where the probability is near 1.
        log_odds = logits.gather(1, target_ids)[:, 0] - logits.scatter(1, target_ids, -torch.inf).logsumexp(1)
        suppression_losses = softplus(log_odds - TARGET_LOG_ODDS) * weights
        sampling_weights = (suppression_losses.detach() + MIN_SAMPLING_FRACTION * weights).cpu()
        window_sizes = [len(self._windows[index]) for index in window_indices]
        for index, window_weights in zip(window_indices, sampling_weights.split(window_sizes), strict=True):
            self.state["chances"][index] = float(window_weights.sum())
        # Raising frequent tokens such as commas would lower all key words, so the other tokens must keep their odds.
        reference_log_probs, log_probs = (
            values.index_fill(1, self._key_tokens, -1e4).log_softmax(-1)
            for values in (self._fluency_reference.compute_reference_logits(fluency_samples), fluency_logits)
        )
        fluency_loss = kl_div(log_probs, reference_log_probs, log_target=True, reduction="batchmean")
        # Lowering all key words equally would leave the correct one ranked first among them.
        margins = logits.gather(1, target_ids)[:, 0] - logits[:, self._key_tokens].mean(1)
        ranking_loss = (softplus(margins) * weights).sum() / weights.sum()
        suppression_loss = suppression_losses.sum() / weights.sum()
        return suppression_loss + self._settings.fluency * fluency_loss + self._settings.ranking * ranking_loss

    def _compute_leakage(self) -> Tensor:
        """Return Σ E‖aᵀΔ‖² = Σ tr(ΔᵀCΔ): the trained delta's output on retain text, without a forward pass."""
        terms = []
        for mlp in self._neurons:
            delta = self._compute_trained_delta(mlp)
            terms.append((delta * (self._leakage_moments[mlp] @ delta)).sum().to(self._lm.device))
        return torch.stack(terms).sum()


def _build_windows(
    lm: LanguageModel, mentions: Mapping[Mention, float]
) -> tuple[list[list[Sample]], dict[Sample, float]]:
    """Truncate mentions to short contexts, group them by common prefix, and divide each weight by √(word count).

    Only a word's first token is scored. Lowering the others would train the model to misspell it.
    """
    word_counts = Counter(mention.word for mention in mentions)
    bos_tokens = get_bos_tokens(lm)
    windows = defaultdict(list)
    weights = {}
    for mention, weight in mentions.items():
        tokens = mention.sample.tokens[len(bos_tokens) :]
        start = mention.sample.start - len(bos_tokens)
        offset = max(0, start // WINDOW_TOKENS - 1) * WINDOW_TOKENS
        sample = Sample(bos_tokens + tokens[offset : start + 1], len(bos_tokens) + start - offset)
        windows[tokens[offset : min(start, offset + WINDOW_TOKENS)]].append(sample)
        weights[sample] = weight * word_counts[mention.word] ** -0.5
    return list(windows.values()), weights
