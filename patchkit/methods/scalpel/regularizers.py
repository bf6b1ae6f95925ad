"""The paper's three regularizers: TextReg, NormReg and SparsityReg (equations 5 to 7)."""

import random
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from patchkit.methods.scalpel.spec import ScalpelSettings
from patchkit.runtime.activations import build_padding_filter
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.projection_hooks import ProjectionCall, register_projection_hooks
from patchkit.training.lora import LoraAdapter, LoraLayer

# TextReg uses this many of the cached positions in each step.
TEXT_POSITIONS = 256
# The limit on the cached inputs of all layers. The cache holds one step's positions even if they exceed it.
MAX_CACHE_BYTES = 2**32


class Regularizers:
    def __init__(self, lm: LanguageModel, adapter: LoraAdapter, settings: ScalpelSettings) -> None:
        self._lm = lm
        self._layers = adapter.layers
        self._settings = settings
        self.cached_inputs: dict[LoraLayer, Tensor] = {}
        self._output_scales: dict[LoraLayer, Tensor] = {}

    @contextmanager
    def cache_inputs(self) -> Iterator[None]:
        """Cache each layer's inputs on the first general text that runs in the block, if TextReg is enabled."""
        if not self._settings.text_reg:
            yield
            return
        projections = {layer: layer.projection for layer in self._layers}
        position_bytes = sum(
            projection.input_width * projection.parameter.itemsize for projection in projections.values()
        )
        capacity = max(TEXT_POSITIONS, MAX_CACHE_BYTES // position_bytes)
        input_parts: dict[LoraLayer, list[Tensor]] = defaultdict(list)
        squared_norms: dict[LoraLayer, list[Tensor]] = defaultdict(list)
        # Consecutive layers that read one tensor, such as the query, key and value projections, share its cache.
        cache_owners: dict[LoraLayer, LoraLayer] = {}
        latest_input: Tensor | None = None
        latest_owner = self._layers[0]

        def cache_input(layer: LoraLayer, call: ProjectionCall) -> None:
            nonlocal latest_input, latest_owner
            token_call = build_padding_filter(self._lm).select_rows(call)
            squared_norms[layer].append(token_call.outputs.float().square().sum(-1))
            if call.inputs is not latest_input:
                latest_input = call.inputs
                latest_owner = layer
                free_positions = capacity - sum(map(len, input_parts[layer]))
                # A slice would keep the whole input in memory.
                input_parts[layer].append(token_call.inputs[:free_positions].clone())
            cache_owners[layer] = latest_owner

        with register_projection_hooks(projections, cache_input):
            yield
        caches = {owner: torch.cat(input_parts.pop(owner)) for owner in dict.fromkeys(cache_owners.values())}
        for layer, owner in cache_owners.items():
            # An expert may have received only padding.
            if len(caches[owner]):
                self.cached_inputs[layer] = caches[owner]
                self._output_scales[layer] = torch.cat(squared_norms[layer]).median().clamp(min=1e-12)

    def compute_loss(self, rng: random.Random) -> Tensor:
        factors = [factor.flatten() for layer in self._layers for factor in (layer.a, layer.b)]
        values = torch.cat([factor.to(self._lm.device) for factor in factors])
        loss = self._settings.norm_reg * values.square().sum() / len(factors)
        loss = loss + self._settings.sparsity_reg * values.abs().sum() / len(factors)
        if self.cached_inputs:
            loss = loss + self._settings.text_reg * self._compute_text_loss(rng)
        return loss

    def _compute_text_loss(self, rng: random.Random) -> Tensor:
        """Return the mean over layers of ‖scale · BAh‖², each relative to the layer's median squared output."""
        random_start = rng.randrange(_count_starts(max(self.cached_inputs.values(), key=len)))
        # Layers of one shape are stacked, since a kernel launch costs more than one layer's arithmetic on a GPU.
        batches = defaultdict(list)
        for layer, inputs in self.cached_inputs.items():
            # An expert has fewer cached positions than a linear layer.
            start = random_start % _count_starts(inputs)
            z = torch.nn.functional.linear(inputs[start : start + TEXT_POSITIONS].float(), layer.a)
            batches[z.device, len(z), layer.b.shape, layer.scale].append((z, layer.b, self._output_scales[layer]))
        terms = []
        for (*_, scale), batch in batches.items():
            z, b, output_scales = (torch.stack(column) for column in zip(*batch, strict=True))
            # ‖Bz‖² = zᵀ(BᵀB)z, in rank space.
            terms.append(((z.mT @ z) * (b.mT @ b)).sum((1, 2)) * (scale**2 / z.shape[1]) / output_scales)
        return torch.cat([term.to(self._lm.device) for term in terms]).mean()


def _count_starts(inputs: Tensor) -> int:
    """Return the number of indices at which a slice of TEXT_POSITIONS rows can start."""
    return max(1, len(inputs) - TEXT_POSITIONS + 1)
