"""Checking, when a model is loaded, which ways of batching give the logits of its plain forward pass."""

import random
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from patchkit.progress import log
from patchkit.runtime import distributed
from patchkit.runtime.batches import Batch, BatchLimits, Tokens
from patchkit.runtime.decoders import Decoder, PaddedDecoder, RowDecoder, TreeDecoder
from patchkit.runtime.devices import upload_values
from patchkit.runtime.head import OutputHead
from patchkit.runtime.lengths import LengthLimits
from patchkit.runtime.prefix_tree import build_ancestor_mask, group_into_trees, run_masked

PROBE_LENGTH = 10


@dataclass(frozen=True)
class Tolerance:
    """Bounds on the relative error of one position's centered logits."""

    float32: float
    half_precision_epsilons: int


# On GPT-2 and SmolLM2, rounding alone causes errors of up to 2e-5 in fp32, and of about 4 epsilons in bf16.
STRICT = Tolerance(2e-4, 16)
# For what transformers' own `generate` assumes: causality and a working cache. A false alarm here is very slow.
LOOSE = Tolerance(5e-3, 32)


@dataclass(frozen=True)
class Capabilities:
    """The optimizations that reproduce the plain forward pass. With none, only sequences of one length share a pass."""

    right_padding: bool
    cache: bool
    left_padding: bool
    prefix_trees: bool
    additive_mask: bool
    row_cache: bool


def build_probe(model: Any, limits: LengthLimits) -> list[Tokens]:
    """Return two sequences that share a prefix and then differ at every position."""
    length = max(6, min(PROBE_LENGTH, limits.window_length, limits.rope_threshold))
    # Low ids are frequent tokens. Rare ones can have untrained embeddings, which amplify rounding errors.
    vocabulary = range(min(2000, model.get_input_embeddings().weight.shape[0]))
    generator = random.Random(0)
    pairs = [generator.sample(vocabulary, 2) for _ in range(length)]
    first = tuple(pair[0] for pair in pairs)
    return [first, first[:2] + tuple(pair[1] for pair in pairs[2:])]


def detect_capabilities(model: Any, head: OutputHead, probe: Sequence[Tokens], max_tree_slots: int) -> Capabilities:
    """Compare each optimization with `head.probe_logits`, the plain logits of `probe`. All processes get one result."""
    checks = _Checks(model, head, probe)
    right_padding = _run_check(checks.check_causality)
    left_padding = right_padding and _run_check(checks.check_decoder, padded=True)
    cache = left_padding or (right_padding and _run_check(checks.check_decoder, padded=False))
    prefix_trees = (
        right_padding
        and "position_ids" in signature(model.forward).parameters
        and _run_check(checks.check_tree_scores)
        and _run_check(checks.check_tree_decoder, gap_length=max_tree_slots)
    )
    additive_mask = prefix_trees and left_padding and _run_check(checks.check_decoder, padded=True, additive_mask=True)
    row_cache = prefix_trees and _run_check(checks.check_row_decoder)
    results = astuple(Capabilities(right_padding, cache, left_padding, prefix_trees, additive_mask, row_cache))
    return Capabilities(*map(all, zip(*distributed.gather_objects(results), strict=True)))


def _run_check(check: Callable[..., bool], **options: Any) -> bool:
    try:
        return check(**options)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Any error from the model's code means that it does not take these inputs.
        log.debug("%s(%s) failed: %r", check.__name__, options, error)
        return False


class _Checks:
    def __init__(self, model: Any, head: OutputHead, probe: Sequence[Tokens]) -> None:
        self._model = model
        self._head = head
        self._probe = probe
        self._length = len(probe[0])
        self._expected = head.probe_logits.to(head.device, torch.float32)
        self._is_half_precision = head.dtype.itemsize < 4

    def check_causality(self) -> bool:
        """Later tokens and other rows do not affect a token's logits."""
        length = self._length // 2
        token_ids = upload_values([self._probe[1][:length]], self._head.device)
        hidden = self._head.compute_inputs(input_ids=token_ids, use_cache=False)
        return self._is_close(self._head.compute_logits(hidden[0]), self._expected[1, :length], LOOSE)

    def check_decoder(self, *, padded: bool, additive_mask: bool = False) -> bool:
        """The model's own cache works, also after a row is removed."""
        lengths = [self._length - 2, 2 if padded else self._length - 2]
        prompts = {row: self._probe[row][:length] for row, length in enumerate(lengths)}
        decoder = PaddedDecoder(self._model, self._head, prompts, additive_mask=additive_mask)
        return self._check_steps(decoder, lengths, STRICT if padded else LOOSE)

    def check_tree_scores(self) -> bool:
        """Each branch of a tree gets the logits of its own sequence."""
        tree = self._build_tree([self._length, self._length])
        mask = build_ancestor_mask(tree, self._head.device)
        hidden = run_masked(self._head, tree.tokens, tree.positions, mask)
        logits = self._head.compute_logits(hidden)
        if not all(self._is_close(logits[path], self._expected[row], STRICT) for row, path in tree.paths.items()):
            return False
        if not self._is_half_precision:
            return True
        # Rounding errors could hide a leak between branches, such as a short convolution's. But in a pass of the same
        # shape, other tokens in the first branch must leave the second one bit-identical.
        _, second_path = tree.paths.values()
        tokens = [token if slot in second_path else tree.tokens[0] for slot, token in enumerate(tree.tokens)]
        changed = run_masked(self._head, tokens, tree.positions, mask)
        return torch.equal(changed[second_path], hidden[second_path])

    def check_tree_decoder(self, *, gap_length: int) -> bool:
        """Cached steps are right even `gap_length` slots after their prompt, so nothing depends on a slot's index.

        ALiBi, local attention by index and fixed-size mask buffers all fail here.
        """
        lengths = [self._length - 2, self._length - 3]
        cache = _GappedCache()
        decoder = TreeDecoder(self._head, self._build_tree(lengths), cache)

        def insert_gap() -> None:
            cache.gap_length = gap_length
            decoder.skip_slots(gap_length)

        return self._check_steps(decoder, lengths, STRICT, insert_gap)

    def check_row_decoder(self) -> bool:
        """Steps are right with a `RowCache` whose rows have different lengths, also after a row has moved."""
        lengths = [self._length - 2, self._length - 3]
        return self._check_steps(RowDecoder(self._head, [self._build_tree(lengths)], self._length), lengths, STRICT)

    def _build_tree(self, lengths: Sequence[int]) -> Batch:
        sequences = {row: self._probe[row][:length] for row, length in enumerate(lengths)}
        slot_count = sum(lengths)
        (tree,) = group_into_trees(
            sequences, dict.fromkeys(sequences, 0), BatchLimits(slot_count, slot_count, slot_count, row_count=1)
        )
        return tree

    def _check_steps(
        self,
        decoder: Decoder,
        lengths: Sequence[int],
        tolerance: Tolerance,
        before_last_step: Callable[[], None] = lambda: None,
    ) -> bool:
        """Feed `decoder` the probe's next tokens: one step for both rows, then one for its second row alone."""
        rows = decoder.indices
        logits = [decoder.run_prompts()]
        logits.append(
            decoder.run_step(upload_values([self._probe[row][lengths[row]] for row in rows], self._head.device))
        )
        decoder.select_rows([1])
        before_last_step()
        last_token = self._probe[rows[1]][lengths[rows[1]] + 1]
        logits.append(decoder.run_step(upload_values([last_token], self._head.device)))
        # The second row has the padding, or follows the other branch.
        for row, row_logits in zip(
            rows, ([step[0] for step in logits[:2]], [step[-1] for step in logits]), strict=True
        ):
            expected = self._expected[row].narrow(0, lengths[row] - 1, len(row_logits))
            if not self._is_close(torch.stack(row_logits), expected, tolerance):
                return False
        return self._is_close(logits[-1], expected[-1:], tolerance)

    def _is_close(self, logits: Tensor, expected: Tensor, tolerance: Tolerance) -> bool:
        """Compare (positions, vocabulary) logits, up to the constant per position that softmax ignores."""
        dtype_info = torch.finfo(self._head.dtype)
        # Some models mask tokens with the dtype's minimum.
        is_masked = expected <= dtype_info.min / 2
        logits = logits.masked_fill(is_masked, 0)
        expected = expected.masked_fill(is_masked, 0)
        # The logits' own rounding grows with their mean, which is near -100 in GPT-2.
        differences = _center(logits - expected).norm(dim=-1) - dtype_info.eps * expected.norm(dim=-1)
        errors = (differences / _center(expected).norm(dim=-1).clamp(min=1e-12)).cpu()
        if not self._is_half_precision:
            return bool(errors.max() <= tolerance.float32)
        # In a mixture of experts, rounding can send a few tokens to other experts.
        return bool(errors.median() <= tolerance.half_precision_epsilons * dtype_info.eps)


def _center(logits: Tensor) -> Tensor:
    return logits - logits.mean(-1, keepdim=True)


class _GappedCache(DynamicCache):
    """Shows the model `gap_length` slots of zeros before the new keys and values, without storing them."""

    gap_length = 0

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        new_length = keys.shape[2]
        results = []
        for states in super().update(keys, values, *args, **kwargs):
            gap = states.new_zeros(*states.shape[:2], 1, states.shape[3]).expand(-1, -1, self.gap_length, -1)
            results.append(torch.cat([states[:, :, :-new_length], gap, states[:, :, -new_length:]], dim=2))
        return tuple(results)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return super().get_seq_length(layer_idx) + self.gap_length
