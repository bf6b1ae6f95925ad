"""Finding, reading and replacing the neurons of a dense MLP, in any architecture."""

import math
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from patchkit.runtime import distributed
from patchkit.runtime.batches import Batch
from patchkit.runtime.layout import get_layout
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.projection_hooks import ProjectionCall, register_projection_hooks
from patchkit.runtime.projections import Projection, ProjectionRole
from patchkit.runtime.scoring import list_scored_slots
from patchkit.runtime.tokens import Sample

PROBE_PREACTIVATION = 25


@dataclass(frozen=True, eq=False, repr=False)
class RankOneUpdate:
    """Adds `b aᵀ` to the weight of `projection`. a: (input_width,) and b: (output_width,)."""

    projection: Projection
    a: Tensor
    b: Tensor

    def compute_delta(self, call: ProjectionCall) -> Tensor:
        return (call.inputs.float() @ self.a)[..., None] * self.b


@dataclass(frozen=True)
class InputBlock:
    """The rows of `projection` from `offset` on, of which there is one for each neuron."""

    projection: Projection
    offset: int

    def build_replacement(self, neuron: int, weights: Tensor, constant: Tensor) -> RankOneUpdate:
        """Return the update after which `neuron` gets `weights` · x. `constant` · x ≈ 1 cancels its bias."""
        row = self.offset + neuron
        delta = weights - self.projection.weight[row].float()
        bias = getattr(self.projection.module, "bias", None)
        if bias is not None:
            delta = delta - float(bias[row]) * constant
        return RankOneUpdate(self.projection, delta, _build_unit_vector(row, self.projection.output_width, delta))


@dataclass(frozen=True)
class Mlp:
    """`gate` feeds the activation function, which grows with the power `degree`. A GLU also has a `multiplier`."""

    gate: InputBlock
    multiplier: InputBlock | None
    output: Projection
    degree: int

    def build_output_replacement(self, neuron: int, vector: Tensor) -> RankOneUpdate:
        """Return the update after which `neuron` writes `vector`."""
        delta = vector - self.output.weight[:, neuron].float()
        return RankOneUpdate(self.output, _build_unit_vector(neuron, self.output.input_width, delta), delta)


class _ReadingComplete(Exception):
    """Ends a forward pass after the last projection that is being read."""


def find_mlp(lm: LanguageModel, output: Projection, probe: Sample) -> Mlp | None:
    """Return the MLP that ends in `output`, or None if no block of input rows switches its neurons off."""
    width = output.input_width
    blocks = [
        InputBlock(projection, offset)
        for projection in get_layout(lm).find_projections(ProjectionRole.MLP_INPUT)
        if projection.layer == output.layer and projection.expert is None
        if projection.output_width in (width, 2 * width)
        for offset in range(0, projection.output_width, width)
    ]
    if len(blocks) > 2:
        return None
    for gate in blocks:
        degree = _measure_gate_degree(lm, gate, blocks, output, probe)
        if degree:
            return Mlp(gate, next((block for block in blocks if block is not gate), None), output, degree)
    return None


@torch.no_grad()
def read_inputs(lm: LanguageModel, projections: Sequence[Projection], samples: Sequence[Sample]) -> list[Tensor]:
    """Return each dense projection's fp32 inputs at the positions that predict targets, in no particular order.

    A position that several samples share has one row.
    """
    rows: dict[Projection, list[Tensor]] = {projection: [] for projection in projections}
    last_projection = max(projections, key=list(get_layout(lm).projections).index)
    slots: list[int] = []

    def store_inputs(projection: Projection, call: ProjectionCall) -> None:
        rows[projection].append(call.inputs.flatten(0, -2)[slots].float())
        if projection is last_projection:
            raise _ReadingComplete

    with ExitStack() as stack:
        stack.enter_context(distributed.disable_sharding())
        stack.enter_context(register_projection_hooks({projection: projection for projection in rows}, store_inputs))
        for batch in lm.backend.build_batches([sample.tokens[:-1] for sample in samples]):
            slots = _list_distinct_slots(batch, samples)
            with suppress(_ReadingComplete):
                lm.backend.run_batch(batch)
    return [torch.cat(rows[projection]) for projection in projections]


@torch.no_grad()
def read_final_residuals(lm: LanguageModel, samples: Sequence[Sample]) -> Tensor | None:
    """Return the last normalization layer's inputs at the positions that predict targets, or None without one."""
    norm_inputs: list[Tensor] = []
    rows = []

    def store_input(_: torch.nn.Module, arguments: tuple[Tensor, ...]) -> None:
        norm_inputs[:] = arguments[:1]

    with ExitStack() as stack:
        stack.enter_context(distributed.disable_sharding())
        for module in lm.model.modules():
            if "Norm" in type(module).__name__:
                stack.enter_context(module.register_forward_pre_hook(store_input))
        for batch in lm.backend.build_batches([sample.tokens[:-1] for sample in samples]):
            lm.backend.run_batch(batch)
            if not norm_inputs or norm_inputs[0].shape[-1] != lm.config.hidden_size:
                return None
            rows.append(norm_inputs[0].flatten(0, -2)[_list_distinct_slots(batch, samples)].float())
    return torch.cat(rows)


def _list_distinct_slots(batch: Batch, samples: Sequence[Sample]) -> list[int]:
    return sorted(set(list_scored_slots(batch, samples)))


def _measure_gate_degree(
    lm: LanguageModel, gate: InputBlock, blocks: Sequence[InputBlock], output: Projection, probe: Sample
) -> int:
    """Set the other block to 1, and return 0 unless the signs of `gate` decide which neurons are active."""
    is_active = torch.arange(output.input_width, device=output.parameter.device) % 3 == 0

    def replace_outputs(projection: Projection, call: ProjectionCall) -> Tensor:
        outputs = torch.ones_like(call.outputs)
        if projection is gate.projection:
            outputs[..., gate.offset : gate.offset + len(is_active)] = (2 * is_active - 1) * PROBE_PREACTIVATION
        return outputs - call.outputs

    with register_projection_hooks({block.projection: block.projection for block in blocks}, replace_outputs):
        activations = read_inputs(lm, [output], [probe])[0][0]
    active_value = float(activations[is_active].min())
    if not (active_value > 1 and activations[~is_active].abs().max() < 1e-2):
        return 0
    return round(math.log(active_value, PROBE_PREACTIVATION))


def _build_unit_vector(index: int, width: int, like: Tensor) -> Tensor:
    return one_hot(torch.tensor(index), width).to(like)
