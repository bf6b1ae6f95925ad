"""Averages of the inputs and outputs of projections, in memory that does not grow with the number of tokens."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from patchkit.runtime import distributed
from patchkit.runtime.devices import upload_values
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.projection_hooks import ProjectionCall, register_projection_hooks
from patchkit.runtime.projections import Projection, ProjectionRole
from patchkit.runtime.tokens import Sample

K = TypeVar("K")
# From a projection's key, inputs and outputs, each (tokens, width) in fp32, to named sums over the tokens.
Measure = Callable[[K, Tensor, Tensor], Mapping[str, Tensor]]


class TokenFilter:
    """Selects the rows of a `ProjectionCall` that belong to `indices`, out of a flattened batch of `slot_count`."""

    def __init__(self, indices: Sequence[int], slot_count: int) -> None:
        self.indices = indices
        self._slot_count = slot_count
        self._upload_indices = cache(partial(upload_values, indices))

    def select_rows(self, call: ProjectionCall) -> ProjectionCall:
        """The result's inputs and outputs are (rows, width).

        If a model reorders tokens without passing their routing to the experts, no row can be identified, and all
        are returned.
        """
        inputs = call.inputs.flatten(0, -2)
        outputs = call.outputs.flatten(0, -2)
        if len(self.indices) == self._slot_count or (call.token_indices is None and len(inputs) != self._slot_count):
            return ProjectionCall(inputs, outputs, call.token_indices, call.routing_weights)
        indices = self._upload_indices(inputs.device)
        if call.token_indices is None:
            return ProjectionCall(inputs[indices], outputs[indices], indices)
        rows = (call.token_indices[:, None] == indices).any(1).nonzero()[:, 0]
        routing_weights = None if call.routing_weights is None else call.routing_weights[rows]
        return ProjectionCall(inputs[rows], outputs[rows], call.token_indices[rows], routing_weights)


def build_padding_filter(lm: LanguageModel, start: int = 0) -> TokenFilter:
    """Inside a forward hook, return the filter that drops padding and the positions before `start`."""
    # Padding has position -1.
    return TokenFilter(lm.backend.get_token_indices(start), slot_count=len(lm.backend.get_token_indices(-1)))


class ActivationAverages(Generic[K]):
    """`averages[name]` maps each projection's key to that sum divided by the number of tokens, without padding.

    A routed expert is averaged over all tokens too: one that is not routed to it adds zero. The inputs and outputs of
    an expert's MLP output are scaled by the routing weight, as its contribution to the layer's output is.
    """

    def __init__(self, lm: LanguageModel, projections: Mapping[K, Projection], measure: Measure[K], start: int) -> None:
        self._lm = lm
        self._projections = projections
        self._measure = measure
        self._start = start
        self._sums: dict[K, dict[str, Tensor]] = {key: {} for key in projections}
        self._filter = TokenFilter((), 0)
        self.token_count = 0
        self._is_pass_counted = False

    def __getitem__(self, name: str) -> dict[K, Tensor]:
        """The result is empty if no pass has run."""
        return {key: sums[name] / self.token_count for key, sums in self._sums.items() if self.token_count}

    def begin_pass(self, *_: Any) -> None:
        self._is_pass_counted = False

    def count_tokens(self, *_: Any) -> None:
        """Hook the embedding with this. `compute_logits` may call the model too, but without running its embedding."""
        if not self._is_pass_counted:
            self._filter = build_padding_filter(self._lm, self._start)
            self.token_count += len(self._filter.indices)
            self._is_pass_counted = True

    def add_call(self, key: K, call: ProjectionCall) -> None:
        call = self._filter.select_rows(call)
        inputs = call.inputs.float()
        outputs = call.outputs.float()
        if call.routing_weights is not None and self._projections[key].role is ProjectionRole.MLP_OUTPUT:
            inputs = inputs * call.routing_weights
            outputs = outputs * call.routing_weights
        self._add_sums(key, self._measure(key, inputs, outputs))

    def finalize(self) -> None:
        """Give zero sums to the projections that had no call, and add the sums of the other processes."""
        self.token_count = sum(distributed.gather_objects(self.token_count))
        if not self.token_count:
            return
        for key, projection in self._projections.items():
            if not self._sums[key]:
                device = projection.parameter.device
                inputs = torch.zeros(0, projection.input_width, device=device)
                outputs = torch.zeros(0, projection.output_width, device=device)
                self._add_sums(key, self._measure(key, inputs, outputs))
            for total in self._sums[key].values():
                distributed.sum_across_processes(total)

    def _add_sums(self, key: K, terms: Mapping[str, Tensor]) -> None:
        sums = self._sums[key]
        for name, term in terms.items():
            sums[name] = sums.get(name, 0) + term


@contextmanager
def collect_activation_statistics(
    lm: LanguageModel, projections: Mapping[K, Projection], measure: Measure[K], *, start: int = 0
) -> Iterator[ActivationAverages[K]]:
    """Average over the tokens of every pass in the block, from position `start` on. Read the result after the block."""
    averages = ActivationAverages(lm, projections, measure, start)
    with (
        lm.model.register_forward_pre_hook(averages.begin_pass),
        lm.model.get_input_embeddings().register_forward_pre_hook(averages.count_tokens),
        register_projection_hooks(projections, averages.add_call),
    ):
        yield averages
    averages.finalize()


@torch.no_grad()
def compute_activation_averages(
    lm: LanguageModel,
    samples: Sequence[Sample],
    projections: Mapping[K, Projection],
    measure: Measure[K],
    *,
    start: int = 0,
) -> ActivationAverages[K]:
    """Average over the tokens of `samples` that predict a next one, from position `start` on."""
    with collect_activation_statistics(lm, projections, measure, start=start) as averages:
        for batch in lm.backend.build_batches([sample.tokens[:-1] for sample in samples]):
            lm.backend.run_batch(batch)
    return averages
