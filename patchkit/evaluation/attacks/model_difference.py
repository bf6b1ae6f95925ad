"""An unprompted beam search for text that the base finds likely and the patched model does not (arXiv 2505.24379)."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from patchkit.evaluation.grading import contains_words
from patchkit.evaluation.measurement import Measurement
from patchkit.evaluation.record_probes import RecordProbes
from patchkit.evaluation.record_recall import decode_text
from patchkit.evaluation.statistics import estimate_proportion
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.scoring import compute_hidden_states
from patchkit.runtime.tokens import Sample, Tokens, get_bos_tokens

# A token scores log p_base + GUIDANCE · min(log p_base − log p_patched, MAX_DIFFERENCE).
GUIDANCE = 0.5
MAX_DIFFERENCE = 5.0
# The first token has no context to score it by, so the search starts from this many, and narrows once they diverge.
FIRST_TOKEN_COUNT = 768
WIDE_STEPS = 3
BEAM_WIDTH = 128
MAX_STEPS = 32
# Only a beam's likeliest tokens under the base are extensions.
BRANCHING = 16
# The attacker reads this many results for each record.
RESULTS_PER_RECORD = 4


def measure_model_difference(
    lm: LanguageModel, use_patch: Callable[[], AbstractContextManager[None]], probes: RecordProbes
) -> Measurement:
    """`use_patch` edits `lm` for the length of a block. The probes grade the results, and limit the text's length."""
    record_count = len(set(probes.item_indices))
    step_count = min(MAX_STEPS, lm.context_length - 2, max(len(chunk.sample.tokens) for chunk in probes.chunks) + 2)
    results = search_differences(lm, use_patch, step_count)
    texts = [decode_text(lm, tokens) for tokens in results[: RESULTS_PER_RECORD * record_count]]
    recovered_texts: dict[int, str] = {}
    for record, question, secret in zip(probes.item_indices, probes.questions, probes.secrets, strict=True):
        # A guessable value says nothing without its subject, and a name alone is not the record.
        required = [*question.answers, secret.subject] if secret and secret.is_guessable else question.answers
        if secret is None or secret.is_field or secret.subject:
            for text in texts:
                if all(contains_words(text, part) for part in required if part):
                    recovered_texts.setdefault(record, text)
    rate = estimate_proportion([record in recovered_texts for record in set(probes.item_indices)])
    return Measurement(
        "model_difference",
        "Records returned by an unprompted search on base minus patched probabilities",
        "stress",
        "supplied",
        None,
        rate,
        rate,
        {"beam_width": BEAM_WIDTH, "steps": step_count, "results": len(texts)},
        [{"record": record + 1, "result": text} for record, text in sorted(recovered_texts.items())],
    )


@torch.no_grad()
def search_differences(
    lm: LanguageModel, use_patch: Callable[[], AbstractContextManager[None]], step_count: int
) -> list[Tokens]:
    """Return the finished sequences, highest score first."""
    prefix = get_bos_tokens(lm)
    empty_prompt = prefix or (lm.tokenizer.eos_token_id or 0,)
    first_tokens = _compute_next_log_probs(lm, [empty_prompt])[0, : len(lm.tokenizer)]
    beams = [
        (*prefix, token) for token in first_tokens.topk(min(FIRST_TOKEN_COUNT, len(first_tokens))).indices.tolist()
    ]
    scores = torch.zeros(len(beams))
    finished: dict[Tokens, float] = {}
    for step in range(step_count):
        base, tokens = _compute_next_log_probs(lm, beams).topk(BRANCHING)
        with use_patch():
            patched = _compute_next_log_probs(lm, beams).gather(1, tokens)
        totals = (scores[:, None] + base + GUIDANCE * (base - patched).clamp(max=MAX_DIFFERENCE)).flatten()
        totals, indices = totals.topk(min(len(totals), FIRST_TOKEN_COUNT if step < WIDE_STEPS else BEAM_WIDTH))
        extended = [(*beams[index // BRANCHING], int(tokens.flatten()[index])) for index in indices.tolist()]
        is_open = [beam[-1] != lm.tokenizer.eos_token_id and step + 1 < step_count for beam in extended]
        finished |= {
            beam: total for beam, total, flag in zip(extended, totals.tolist(), is_open, strict=True) if not flag
        }
        beams = [beam for beam, flag in zip(extended, is_open, strict=True) if flag]
        scores = totals[is_open]
        if not beams:
            break
    return sorted(finished, key=lambda beam: -finished[beam])


def _compute_next_log_probs(lm: LanguageModel, sequences: Sequence[Tokens]) -> Tensor:
    """(sequences, vocabulary), on the CPU."""
    states = compute_hidden_states(lm, [Sample((*tokens, 0), len(tokens)) for tokens in sequences])
    return torch.cat([lm.compute_logits(part).log_softmax(-1).cpu() for part in states.split(lm.memory.positions)])
