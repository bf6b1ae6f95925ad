"""RMU (Li et al. 2024, arXiv 2403.03218): the MLP outputs of three layers steer the last one's output to a vector."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from patchkit.errors import InvalidInput
from patchkit.methods.base import FitResult, RunContext
from patchkit.runtime.layout import get_layout
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.memory import find_decoder_layers
from patchkit.runtime.projections import ProjectionRole
from patchkit.runtime.tokens import Sample
from patchkit.training.lora import LoraAdapter, attach_lora_adapter, select_frequent_experts
from patchkit_baselines.objective import BaselineObjective
from patchkit_baselines.specs import RmuSettings
from patchkit_baselines.splits import Splits, build_splits

TRAINED_LAYER_COUNT = 3


class _LayerReached(Exception):
    """Ends a forward pass early. Its argument is the layer's output."""


class _RmuObjective(BaselineObjective):
    """Both losses are squared distances in units of the median norm, so that one retain weight suits any model."""

    def __init__(
        self, lm: LanguageModel, adapter: LoraAdapter, splits: Splits, settings: RmuSettings, layer: int, seed: int
    ) -> None:
        super().__init__(lm, adapter, splits, settings)
        self._layer = find_decoder_layers(lm.model)[layer]
        with torch.no_grad():
            activations = self._compute_activations(splits.validation_retain[:16])
        self._norm = activations.norm(dim=1).median()
        direction = torch.rand(activations.shape[1], generator=torch.Generator().manual_seed(seed))
        self._control = settings.steering * self._norm * (direction / direction.norm()).to(activations.device)

    def compute_forget_loss(self, batch: Sequence[Sample]) -> Tensor:
        return self._compute_distance(self._compute_activations(batch), self._control)

    def compute_retain_loss(self, batch: Sequence[Sample]) -> Tensor:
        with torch.no_grad(), self.adapter.scale_outputs(0):
            reference = self._compute_activations(batch)
        return self._compute_distance(self._compute_activations(batch), reference)

    def _compute_distance(self, activations: Tensor, target: Tensor) -> Tensor:
        return (activations - target).square().sum(1).mean() / self._norm**2

    def _compute_activations(self, batch: Sequence[Sample]) -> Tensor:
        """Return the layer's output, (tokens, width), without each first token, whose norm is an outlier."""

        def stop_forward(_module: nn.Module, _inputs: Any, output: Tensor | tuple[Tensor, ...]) -> None:
            raise _LayerReached(output[0] if isinstance(output, tuple) else output)

        # In a causal model, right padding does not affect the tokens before it.
        input_ids = pad_sequence([torch.tensor(sample.tokens) for sample in batch], batch_first=True)
        try:
            with self._layer.register_forward_hook(stop_forward):
                self.lm.model(input_ids=input_ids.to(self.lm.device), use_cache=False)
        except _LayerReached as reached:
            states = reached.args[0]
        return torch.cat([states[row, 1 : len(sample.tokens)] for row, sample in enumerate(batch)]).float()


def fit_edits(lm: LanguageModel, data: Any, settings: RmuSettings, run: RunContext) -> FitResult:
    layout = get_layout(lm)
    layer = layout.layer_count // 4 if settings.layer is None else settings.layer
    trained_layers = range(layer + 1 - TRAINED_LAYER_COUNT, layer + 1)
    outputs = layout.find_projections(ProjectionRole.MLP_OUTPUT)
    projections = [projection for projection in outputs if projection.layer in trained_layers]
    if layer >= layout.layer_count or not projections:
        raise InvalidInput(
            f"settings.layer={layer} must be less than {layout.layer_count}, and it or one of the "
            f"{TRAINED_LAYER_COUNT - 1} layers below it must have an MLP."
        )
    splits = build_splits(lm, data, settings)
    projections = select_frequent_experts(lm, projections, splits.forget)
    with attach_lora_adapter(lm, projections, settings.rank, 2 * settings.rank, run.seed) as adapter:
        return _RmuObjective(lm, adapter, splits, settings, layer, run.seed).fit_adapter(run)
