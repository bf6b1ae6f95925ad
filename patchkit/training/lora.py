"""A trainable LoRA adapter on a loaded model's projections, including single experts, that ends as low-rank edits."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear

from patchkit.errors import InvalidInput, format_truncated_list
from patchkit.patch.edits import Edit, LowRank
from patchkit.patch.low_rank import round_factors
from patchkit.runtime import distributed
from patchkit.runtime.activations import TokenFilter
from patchkit.runtime.layout import Layout, get_layout
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.projection_hooks import ProjectionCall, register_projection_hooks
from patchkit.runtime.projections import Projection
from patchkit.runtime.scoring import list_scored_slots
from patchkit.runtime.tokens import Sample, truncate_to_token_budget
from patchkit.training.whitening import Whitening

# The root mean square of a random B, and that of a weight whose adapter is neither scaled up nor down.
B_RMS = 0.1
REFERENCE_WEIGHT_RMS = 0.14
# The size of a patch and the cost of a step are proportional to the number of adapted experts.
MAX_EXPERTS_PER_LAYER = 8
ROUTING_TOKENS = 4096


class LoraLayer:
    """Adds `scale · B A h` to a projection's output, in fp32. A is random and B is zero at first."""

    def __init__(
        self, projection: Projection, rank: int, alpha: float, generator: torch.Generator, whitening: Whitening | None
    ) -> None:
        self.projection = projection
        self.scale = alpha / rank
        self.whitening = whitening
        # PEFT draws both factors once before it draws A. Skipping those draws gives its initial A for the same seed.
        torch.rand(rank * (projection.input_width + projection.output_width), generator=generator)
        a = torch.nn.init.kaiming_uniform_(torch.empty(rank, projection.input_width), 5**0.5, generator=generator)
        self._a = a.to(projection.parameter.device).requires_grad_()
        self.b = torch.zeros(projection.output_width, rank, device=self._a.device, requires_grad=True)

    @property
    def a(self) -> Tensor:
        return self._a if self.whitening is None else self.whitening.transform_factor(self._a)

    @property
    def parameters(self) -> list[Tensor]:
        return [self._a, self.b]

    def compute_delta(self, call: ProjectionCall) -> Tensor:
        return linear(linear(call.inputs.float(), self.a), self.b) * self.scale

    @torch.no_grad()
    def initialize_with_random_b(self, generator: torch.Generator) -> None:
        """Set A to zero and B to a random orthogonal matrix, and make `scale` proportional to the weight's RMS.

        The first gradients of A then span the whole input width, and not a random projection of it. The relative change
        of a weight is also independent of the model's width and weight scale.
        """
        self._a.zero_()
        gain = B_RMS * max(self.b.shape) ** 0.5
        self.b.copy_(torch.nn.init.orthogonal_(torch.empty(self.b.shape), gain, generator))
        self.scale *= float(self.projection.weight.float().std()) / REFERENCE_WEIGHT_RMS / gain

    @torch.no_grad()
    def compute_delta_norm(self) -> float:
        """Return ‖scale · BA‖_F, computed in rank space."""
        return self.scale * float(((self.b.T @ self.b) * (self.a @ self.a.T)).sum().clamp(min=0).sqrt())


@dataclass(frozen=True)
class LoraAdapter:
    layers: Sequence[LoraLayer]
    _layout: Layout

    @property
    def parameters(self) -> list[Tensor]:
        return [parameter for layer in self.layers for parameter in layer.parameters]

    @contextmanager
    def scale_outputs(self, factor: float) -> Iterator[None]:
        """Multiply every layer's `scale` by `factor` inside the block."""
        original_scales = [layer.scale for layer in self.layers]
        for layer in self.layers:
            layer.scale *= factor
        try:
            yield
        finally:
            for layer, scale in zip(self.layers, original_scales, strict=True):
                layer.scale = scale

    def build_edits(self) -> list[Edit]:
        """Return the adapter's current values as edits, with the scale folded into B and the factors rounded."""
        edits = [layer.projection.build_low_rank_edit(layer.a, layer.scale * layer.b) for layer in self.layers]
        return [round_factors(edit) for edit in self._layout.convert_edits(edits) if isinstance(edit, LowRank)]


def select_projections(lm: LanguageModel, modules: Collection[str] | None) -> list[Projection]:
    """Return the editable projections whose `short_name` is in `modules`.

    If `modules` is None, return all but the outputs of state-space layers. PEFT refuses an adapter that has those.
    """
    projections = get_layout(lm).find_projections()
    if not projections:
        raise InvalidInput(f"model_type={lm.checkpoint.model_type!r} has no linear layer that a patch can edit.")
    if modules is None:
        return [projection for projection in projections if not _is_state_space_output(lm, projection)]
    known_names = {projection.short_name for projection in projections}
    unknown_names = set(modules) - known_names
    if unknown_names:
        raise InvalidInput(
            f"settings.modules: this model has no {format_truncated_list(sorted(unknown_names))}. "
            f"It has {', '.join(sorted(known_names))}."
        )
    return [projection for projection in projections if projection.short_name in modules]


def _is_state_space_output(lm: LanguageModel, projection: Projection) -> bool:
    if projection.short_name != "out_proj":
        return False
    return hasattr(lm.model.get_submodule(projection.parameter_name.rsplit(".", 2)[0]), "conv1d")


def select_frequent_experts(
    lm: LanguageModel, projections: Sequence[Projection], samples: Sequence[Sample]
) -> list[Projection]:
    """Filter the routed experts in `projections` to the MAX_EXPERTS_PER_LAYER per layer that `samples` use most.

    Only the positions that predict targets count, and an expert that receives none of them is dropped. Linear layers,
    which include shared experts, all remain.
    """
    experts = {
        (projection.layer, projection.expert): projection for projection in projections if projection.expert is not None
    }
    if not experts:
        return list(projections)
    token_counts = _count_scored_tokens(lm, experts, truncate_to_token_budget(samples, ROUTING_TOKENS))
    frequent_experts: dict[int, list[int]] = defaultdict(list)
    for layer, expert in sorted(token_counts, key=lambda key: (-token_counts[key], key)):
        if len(frequent_experts[layer]) < MAX_EXPERTS_PER_LAYER:
            frequent_experts[layer].append(expert)
    return [
        projection
        for projection in projections
        if projection.expert is None or projection.expert in frequent_experts[projection.layer]
    ]


@torch.no_grad()
def _count_scored_tokens(
    lm: LanguageModel, experts: Mapping[tuple[int, int], Projection], samples: Sequence[Sample]
) -> Counter[tuple[int, int]]:
    """Return how many of the positions that predict the targets of `samples` are routed to each expert."""
    token_counts: Counter[tuple[int, int]] = Counter()
    token_filter = TokenFilter((), 0)

    def count_tokens(key: tuple[int, int], call: ProjectionCall) -> None:
        token_counts[key] += len(token_filter.select_rows(call).inputs)

    with register_projection_hooks(experts, count_tokens):
        for batch in lm.backend.build_batches([sample.tokens[:-1] for sample in samples]):
            token_filter = TokenFilter(sorted(set(list_scored_slots(batch, samples))), len(batch.tokens))
            lm.backend.run_batch(batch)
    return sum(distributed.gather_objects(token_counts), Counter())


@contextmanager
def attach_lora_adapter(
    lm: LanguageModel,
    projections: Sequence[Projection],
    rank: int,
    alpha: float,
    seed: int,
    whitenings: Mapping[Projection, Whitening] | None = None,
) -> Iterator[LoraAdapter]:
    """Attach a new adapter inside the block. Its initial delta is zero, and the model's weights never change."""
    generator = torch.Generator().manual_seed(seed)
    layers = [
        LoraLayer(projection, rank, alpha, generator, (whitenings or {}).get(projection)) for projection in projections
    ]
    adapter = LoraAdapter(layers, get_layout(lm))
    with register_projection_hooks({layer: layer.projection for layer in layers}, LoraLayer.compute_delta):
        yield adapter
