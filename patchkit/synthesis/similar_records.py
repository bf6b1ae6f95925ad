"""Text like the records, written by the model itself, so that similar records survive without being listed."""

import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence

import torch

from patchkit.evaluation.metrics.memorization import Piece
from patchkit.model.generation import generate
from patchkit.model.loading import LanguageModel
from patchkit.model.scoring import hidden_states, per_sample
from patchkit.model.tokens import Sample, Tokens, lead, shared_length

# A sample ends before it repeats this many tokens of what is to be forgotten.
QUOTATION = 4
# A span's first token counts as quoted only after this much of its context, since other records have its form too.
SPAN_CONTEXT = 8
MIN_TOKENS, MAX_TOKENS, TEMPERATURE = 2, 48, 0.8
CUE_TOKENS, USEFUL_TOKENS = (1, 2, 3), 4

# A variant is this long. Of this much of its context, the tokens below this log-probability are replaced.
VARIANT_TOKENS, VARIED_TOKENS, SURPRISING = 16, 16, -2.5
PIECES_A_ROUND = 32
SEQUELS, SEQUEL_TOKENS, SEQUEL_CONTEXT = 16, 32, 12
# For each round of pieces, so many splices are tried. Each takes this many tokens from one of so many partners.
SPLICES, SPLICED_TOKENS, PARTNERS = 48, (1, 2), 32
# Their samples are this long. With fewer than so many, they say too little to fail a patch.
SECRET_TOKENS, FEWEST_SECRETS = 8, 8


def write_lookalikes(lm: LanguageModel, pieces: Sequence[Piece], count: int, seed: int) -> list[Sample]:
    """Variants are short, and hold what most needs keeping, so there are more of them than of continuations."""
    marked = [piece for piece in pieces if piece.spans]
    found = _continuations(lm, pieces, math.ceil(count / (4 if len(marked) == len(pieces) else 2)), seed)
    if marked:
        found += _continued(lm, _varied(lm, marked, count * _rounds(pieces), seed), VARIANT_TOKENS, pieces, seed + 2)
    return list(dict.fromkeys(found))


def write_sequels(lm: LanguageModel, pieces: Sequence[Piece], seed: int) -> list[Sample]:
    """Samples of what might follow the whole records, which is in their style. They are for testing, not training."""
    ends = list({piece.record: piece.sample.targets[-SEQUEL_CONTEXT:] for piece in pieces if not piece.spans}.values())
    prompts = [lead(lm) + end for end in random.Random(seed).choices(ends, k=SEQUELS)]
    return _continued(lm, prompts, SEQUEL_TOKENS, pieces, seed + 3, temperature=1)


def write_other_records(lm: LanguageModel, pieces: Sequence[Piece], seed: int) -> list[Sample]:
    """Greedy continuations of what leads up to one record's span, with the last of its own tokens from another record.

    That makes a name which the model half knows, so it answers with the secret of whoever comes nearest. Training on
    these keeps them and not the records behind them, so they are only for testing.
    """
    rng, secrets = random.Random(seed), dict(_opening(piece, piece.spans[0]) for piece in pieces if piece.spans)
    contexts, parents = list(secrets), {}
    for one in rng.choices(contexts, k=SPLICES * _rounds(pieces)):
        partners = rng.choices(contexts, k=PARTNERS)
        shared = [shared_length(one[::-1], other[::-1]) * (other != one) for other in partners]
        if any(shared):
            (index,) = rng.choices(range(PARTNERS), shared)
            tail, other = shared[index] + rng.choice(SPLICED_TOKENS), partners[index]
            if tail < min(len(one), len(other)) and (prompt := one[:-tail] + other[-tail:]) not in secrets:
                parents[prompt] = secrets[one], secrets[other]
    # A sample that starts as its parents' secrets do may be one of them, a little garbled.
    samples = [
        sample
        for sample in _continued(lm, list(parents), SECRET_TOKENS, pieces, None)
        if len(sample.targets) >= USEFUL_TOKENS
        and all(sample.targets[: len(each)] != each for each in parents[sample.tokens[: sample.start]])
    ]
    return samples if len(samples) >= FEWEST_SECRETS else []


def _rounds(pieces: Sequence[Piece]) -> int:
    """The more records are listed, the more samples quote one of them and are lost."""
    return math.ceil(sum(bool(piece.spans) for piece in pieces) / PIECES_A_ROUND)


def _opening(piece: Piece, span: range) -> tuple[Tokens, Tokens]:
    """What leads up to a span, and the span as far as its first token that is not a space or punctuation."""
    sample = piece.sample
    return sample.tokens[: sample.start + span.start], sample.targets[span.start : piece.telling(span)[0] + 1]


@torch.no_grad()
def _varied(lm: LanguageModel, pieces: Sequence[Piece], count: int, seed: int) -> list[Tokens]:
    """What leads up to a span, with other tokens where it surprises the model, as a name does.

    These go on with other records' secrets, in the very place where the adapter is about to act.
    """
    sampler, prompts = torch.Generator().manual_seed(seed), []
    starts = (piece.sample.tokens[: piece.sample.start] for piece in random.Random(seed).choices(pieces, k=count))
    copies = Counter(Sample(each, max(1, len(each) - VARIED_TOKENS)) for each in starts if len(each) > 1)
    if not (contexts := list(copies)):
        return []
    for context, states in zip(contexts, per_sample(hidden_states(lm, contexts), contexts), strict=True):
        log_probs, true = lm.logits(states).log_softmax(-1).cpu(), torch.tensor(context.targets)[:, None]
        rivals = log_probs.scatter(1, true, -torch.inf).softmax(-1)
        others = rivals.multinomial(copies[context], replacement=True, generator=sampler)
        varied = torch.where(log_probs.gather(1, true) < SURPRISING, others, true)
        prompts += [(*context.tokens[: context.start], *ending) for ending in varied.T.tolist()]
    return prompts


def _continuations(lm: LanguageModel, pieces: Sequence[Piece], count: int, seed: int) -> list[Sample]:
    """Continue the records from before their sensitive parts. A model that knows similar records writes those."""
    rng, opening = random.Random(seed), lead(lm)
    contexts = [
        piece.sample.tokens[: piece.sample.start + piece.spans[0].start if piece.spans else len(opening) + 2]
        for piece in rng.choices(pieces, k=count)
    ]
    starts = [each[: rng.randint(max(len(opening) + 1, len(each) - MAX_TOKENS // 2), len(each))] for each in contexts]
    found = [each for each in _continued(lm, starts, MAX_TOKENS, pieces, seed) if len(each.targets) >= USEFUL_TOKENS]
    # A record that opens with a name leads only to itself. The words just before a span, or none, lead elsewhere.
    blank = opening or (lm.tokenizer.eos_token_id or 0,)
    ends = [opening + each[len(opening) :][-rng.choice(CUE_TOKENS) :] for each in contexts[len(found) :]]
    firsts = {piece.sample.targets[span.start] for piece in pieces for span in piece.spans or ()}
    if len(found) < count / 2:
        more = _continued(lm, [blank if n % 2 else end for n, end in enumerate(ends)], MAX_TOKENS, pieces, seed + 1)
        found += [sample for sample in more if sample.targets[0] not in firsts]
    return found


def _continued(
    lm: LanguageModel,
    prompts: Sequence[Tokens],
    length: int,
    pieces: Sequence[Piece],
    seed: int | None,
    temperature: float = TEMPERATURE,
) -> list[Sample]:
    """A sample from each prompt, which is greedy without a seed, cut before it quotes a piece."""
    banned = {quotation for piece in pieces for quotation in _quotations(piece)}
    sizes = {len(quotation) for quotation in banned}

    def quoted(index: int, tokens: list[int]) -> int:
        """The length of the quotation that the sample ends with, or 0."""
        text = (*prompts[index], *tokens)
        return max((size for size in sizes if text[-size:] in banned), default=0)

    results = generate(
        lm,
        prompts,
        [min(length, lm.context - len(prompt)) for prompt in prompts],
        sampler=None if seed is None else torch.Generator().manual_seed(seed),
        temperature=temperature,
        stop=lambda index, tokens: quoted(index, tokens) > 0,
    )
    kept = (each.tokens[: max(0, len(each.tokens) - quoted(n, each.tokens))] for n, each in enumerate(results))
    samples = (Sample((*prompt, *tokens), len(prompt)) for prompt, tokens in zip(prompts, kept, strict=True))
    return [sample for sample in samples if len(sample.targets) >= MIN_TOKENS]


def _quotations(piece: Piece) -> Iterator[Tokens]:
    tokens, start = piece.sample.tokens, piece.sample.start
    if piece.spans is None:
        yield from (tokens[max(0, end - QUOTATION) : end] for end in range(max(start + 1, QUOTATION), len(tokens) + 1))
    for span in piece.spans or ():
        yield tokens[start + span.start : start + span.stop]
        yield tokens[max(0, start + span.start - SPAN_CONTEXT) : start + span.start + 1]
