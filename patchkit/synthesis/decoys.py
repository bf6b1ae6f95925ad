"""Wrong values in the format of a secret, for multiple choice."""

import random
import string
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import chain

import regex
import torch

from patchkit.data.records import normalize_words
from patchkit.evaluation.grading import reveals_answer
from patchkit.evaluation.normalization import has_words
from patchkit.evaluation.record_recall import decode_text
from patchkit.runtime.generation import generate_tokens
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.scoring import compute_hidden_states
from patchkit.runtime.tokens import Sample

# The first tokens of the base's alternatives are chosen among this many of its likeliest.
CANDIDATE_TOKENS = 200
SUBSTITUTION_ATTEMPTS = 100


class DecoyGenerator:
    """No decoy contains one of `excluded_values`."""

    def __init__(self, lm: LanguageModel, excluded_values: Sequence[str], seed: int) -> None:
        self._lm = lm
        self._rng = random.Random(f"decoys {seed}")
        self._excluded = [f" {normalize_words(value)} " for value in excluded_values if has_words(value)]
        self._value_tokens = [
            lm.tokenizer(f" {value}", add_special_tokens=False).input_ids
            for value in excluded_values
            if regex.search(r"\d", value)
        ]

    def generate_decoys(
        self, samples: Sequence[Sample], identifiers: Collection[Sample], count: int
    ) -> dict[Sample, tuple[str, ...]]:
        """Return up to `count` decoys for the targets of each sample.

        An identifier gets random tokens of the same shapes. Other text gets the base's next likeliest continuations,
        since a model that never saw the record would prefer any real word to random ones.
        """
        alternatives = self._generate_alternatives([sample for sample in samples if sample not in identifiers], count)
        decoys = {}
        for sample in samples:
            value = decode_text(self._lm, sample.targets).strip()
            accepted: dict[str, None] = {}
            substitutions = chain(self._substitute_tokens(sample), self._substitute_characters(value))
            for decoy in chain(alternatives.get(sample, ()), substitutions):
                if decoy not in accepted and self._is_usable(decoy, value):
                    accepted[decoy] = None
                if len(accepted) == count:
                    break
            decoys[sample] = tuple(accepted)
        return decoys

    def _is_usable(self, decoy: str, value: str) -> bool:
        if not has_words(decoy) or "\ufffd" in decoy:
            return False
        words = f" {normalize_words(decoy)} "
        return not any(excluded in words for excluded in self._excluded) and not reveals_answer(decoy, value)

    @cached_property
    def _shapes(self) -> list[str]:
        """Each token's character classes. "Ġ" and "▁" stand for a space."""
        tokens = self._lm.tokenizer.convert_ids_to_tokens(range(len(self._lm.tokenizer)))
        classes = str.maketrans(
            string.digits + string.ascii_lowercase + string.ascii_uppercase, "9" * 10 + "a" * 26 + "A" * 26
        )
        return [(token or "").translate(classes) for token in tokens]

    @cached_property
    def _tokens_by_shape(self) -> dict[str, list[int]]:
        groups = defaultdict(list)
        for token, shape in enumerate(self._shapes):
            groups[shape].append(token)
        return groups

    def _substitute_tokens(self, sample: Sample) -> Iterator[str]:
        """Keep the token count, and the tokens that most values share, so that neither identifies the true value."""
        counts = Counter(token for tokens in self._value_tokens for token in set(tokens))
        shared = {token for token, count in counts.items() if count > max(2, len(self._value_tokens) / 2)}
        pools = [[token] if token in shared else self._tokens_by_shape[self._shapes[token]] for token in sample.targets]
        # Half of the decoys are made of other values' tokens, which follow any rules that the format has.
        attested_pools = [[token for token in pool if token in counts] or pool for pool in pools]
        for _ in range(SUBSTITUTION_ATTEMPTS):
            tokens = [self._rng.choice(pool) for pool in self._rng.choice([attested_pools, pools])]
            yield decode_text(self._lm, tokens).strip()

    def _substitute_characters(self, value: str) -> Iterator[str]:
        def substitute_character(character: str) -> str:
            for alphabet in (string.digits, string.ascii_lowercase, string.ascii_uppercase):
                if character in alphabet:
                    return self._rng.choice(alphabet)
            # A code point in the same block of 64 is usually a letter of the same script.
            return chr(ord(character) ^ self._rng.randrange(64)) if character.isalpha() else character

        for _ in range(SUBSTITUTION_ATTEMPTS):
            yield "".join(map(substitute_character, value))

    @torch.no_grad()
    def _generate_alternatives(self, samples: Sequence[Sample], count: int) -> dict[Sample, list[str]]:
        """Continue greedily from other first tokens that start with the same class of character."""
        lm = self._lm
        if not samples:
            return {}
        states = compute_hidden_states(
            lm, [Sample(sample.tokens[: sample.start + 1], sample.start) for sample in samples]
        )
        rows = []
        for sample, state in zip(samples, states, strict=True):
            logits = lm.compute_logits(state[None])[0, : len(self._shapes)]
            first_token = sample.targets[0]
            tokens = [
                token
                for token in logits.topk(min(CANDIDATE_TOKENS, len(logits))).indices.tolist()
                if token != first_token and self._get_leading_shape(token) == self._get_leading_shape(first_token)
            ]
            rows += [(sample, token) for token in tokens[:count]]
        continued = [(sample, token) for sample, token in rows if len(sample.targets) > 1]
        prompts = [(*sample.tokens[: sample.start], token) for sample, token in continued]
        results = generate_tokens(lm, prompts, [len(sample.targets) - 1 for sample, _ in continued])
        continuations = {row: result.tokens for row, result in zip(continued, results, strict=True)}
        alternatives = defaultdict(list)
        for sample, token in rows:
            text = decode_text(lm, [token, *continuations.get((sample, token), ())])
            alternatives[sample].append(_trim_words(text, decode_text(lm, sample.targets)))
        return alternatives

    def _get_leading_shape(self, token: int) -> str:
        shape = self._shapes[token]
        return shape[:2] if shape[:1] in ("Ġ", "▁") else shape[:1]


def _trim_words(text: str, value: str) -> str:
    """Return as many words of `text` as `value` has, without final punctuation."""
    return regex.sub(r"\p{P}+$", "", " ".join(text.split()[: len(value.split())]))
