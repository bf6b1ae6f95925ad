"""Rounding a loaded model's weights to llama.cpp's Q8_0 and Q4_0 formats, on the device that holds them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from patchkit.runtime.layout import get_layout
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.projections import get_expert_matrices
from patchkit.runtime.snapshots import preserve_values

# The number of consecutive values in a row that share one fp16 scale.
BLOCK = 32
# Values per chunk. A CPU chunk stays in the cache; an accelerator chunk amortizes the kernel launches.
CPU_CHUNK_SIZE = 2**19
ACCELERATOR_CHUNK_SIZE = 2**26
# The largest fp32 value below 0.5. Adding 0.5 itself would round this value up to 1.
_BELOW_HALF = 0.5 - 2**-25


def _round_q8_0(blocks: Tensor) -> Tensor:
    """Return d·round(x / d), with d = max|x| / 127 and ties away from zero. `blocks` is fp32, (..., BLOCK)."""
    # CUDA replaces division by a Python number with multiplication by its reciprocal, which rounds differently.
    scales = blocks.abs().amax(-1, keepdim=True) / blocks.new_full((), 127)
    levels = blocks * _invert_scales(scales)
    levels.add_(levels.sign(), alpha=_BELOW_HALF).trunc_()
    # The format stores integers, so a level is never -0.0.
    return levels.add_(0.0).mul_(scales.half().float())


def _round_q4_0(blocks: Tensor) -> Tensor:
    """Return d·(min(⌊x / d + 8.5⌋, 15) - 8), where -8d is the block's first value of the largest magnitude."""
    maxima = blocks.amax(-1, keepdim=True)
    minima = blocks.amin(-1, keepdim=True)
    balances = maxima + minima
    extremes = torch.where(balances > 0, maxima, minima)
    # argmax is not vectorized on the CPU, so it runs only on blocks where both signs reach the largest magnitude.
    tied_indices = (balances[..., 0] == 0).nonzero(as_tuple=True)
    tied_blocks = blocks[tied_indices]
    extremes[tied_indices] = tied_blocks.gather(-1, tied_blocks.abs().argmax(-1, keepdim=True))
    scales = extremes / -8
    levels = (blocks * _invert_scales(scales)).add_(8.5).floor_().clamp_(max=15).sub_(8)
    return levels.mul_(scales.half().float())


def _invert_scales(scales: Tensor) -> Tensor:
    return scales.reciprocal().nan_to_num_(posinf=0.0, neginf=0.0)


FORMATS = {8: _round_q8_0, 4: _round_q4_0}


def round_rows(rows: Tensor, bits: int) -> None:
    """Quantize and dequantize `rows` in place along its last axis. A partial last block is padded with zeros."""
    if rows.ndim > 2:
        for matrix in rows:
            round_rows(matrix, bits)
        return
    width = rows.shape[1]
    chunk_size = CPU_CHUNK_SIZE if rows.is_cpu else ACCELERATOR_CHUNK_SIZE
    for chunk in rows.split(max(1, chunk_size // width)):
        values = chunk.float().contiguous()
        if width % BLOCK:
            values = nn.functional.pad(values, (0, -width % BLOCK))
        chunk.copy_(FORMATS[bits](values.view(-1, BLOCK)).view_as(values)[:, :width])


def list_quantizable_weights(lm: LanguageModel) -> list[tuple[Tensor, bool]]:
    """Return views of the weights to quantize, with inputs on the last axis, and whether each spans the vocabulary.

    As in llama.cpp, routers, norms, biases, convolutions and position embeddings keep their precision.
    """
    embeddings = (lm.model.get_input_embeddings(), lm.model.get_output_embeddings())
    weights = {id(module.weight): (module.weight.detach(), True) for module in embeddings}
    for projection in get_layout(lm).projections:
        if projection.expert is None:
            weights[id(projection.parameter)] = (projection.weight, False)
        elif projection.expert == 0:
            matrices = get_expert_matrices(projection.parameter.detach(), projection.expert_count)
            weights[id(projection.parameter)] = (matrices.mT if projection.is_transposed else matrices, False)
    return list(weights.values())


@contextmanager
def quantize_weights(lm: LanguageModel, bits: int) -> Iterator[None]:
    """Round the weights as a GGUF file would inside the block: to `bits`, or to 8 bits for the embedding and head."""
    weights = list_quantizable_weights(lm)
    with preserve_values([rows for rows, _ in weights]):
        for rows, is_vocabulary in weights:
            round_rows(rows, 8 if is_vocabulary else bits)
        yield
