"""The `gguf` package is the oracle for llama.cpp's block formats."""

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType
from gguf.quants import dequantize, quantize
from support.devices import DEVICES

from patchkit.runtime import quantization
from patchkit.runtime.quantization import BLOCK, list_quantizable_weights, quantize_weights, round_rows

GGUF_TYPES = {8: GGMLQuantizationType.Q8_0, 4: GGMLQuantizationType.Q4_0}


def round_with_gguf(rows, bits):
    width = rows.shape[-1]
    padded = torch.nn.functional.pad(rows.float().cpu(), (0, -width % BLOCK)).contiguous().numpy()
    rounded = dequantize(quantize(padded, GGUF_TYPES[bits]), GGUF_TYPES[bits])
    return torch.from_numpy(rounded[..., :width]).to(rows.dtype)


def assert_rounds_like_gguf(rows, bits):
    expected = round_with_gguf(rows, bits)
    round_rows(rows, bits)
    assert torch.equal(rows.cpu().contiguous().view(torch.uint8), expected.contiguous().view(torch.uint8))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(2500, 256), (300, 45), (7, 5), (3, 40, 64)])
def test_random_weights_round_to_the_bytes_of_gguf(monkeypatch, device, bits, dtype, shape):
    monkeypatch.setattr(quantization, "ACCELERATOR_CHUNK_SIZE", quantization.CPU_CHUNK_SIZE)
    weight = (0.02 * torch.randn(shape, generator=torch.Generator().manual_seed(0))).to(device, dtype)
    assert_rounds_like_gguf(weight.clone(), bits)
    assert_rounds_like_gguf(weight.mT, bits)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("bits", [4, 8])
def test_ties_and_zeros_round_to_the_bytes_of_gguf(device, bits):
    rows = torch.zeros(6, BLOCK)
    rows[1] = -0.0
    rows[2, :4] = torch.tensor([0.3, -1.0, 1.0, -0.7])
    rows[3, :4] = torch.tensor([0.3, 1.0, -1.0, -0.7])
    below_half = float(np.nextafter(np.float32(0.5), np.float32(0)))
    rows[4, :8] = torch.tensor([127, 0.5, -0.5, 2.5, -2.5, below_half, -below_half, -0.1])
    rows[5] = torch.arange(-16, 16) / 2
    assert_rounds_like_gguf(rows.to(device), bits)


def test_weights_are_restored_after_an_exception(toy_lm):
    before = [weight.clone() for weight in toy_lm.model.parameters()]
    expected = [
        round_with_gguf(rows, 8 if is_vocabulary else 4) for rows, is_vocabulary in list_quantizable_weights(toy_lm)
    ]
    with pytest.raises(KeyboardInterrupt), quantize_weights(toy_lm, 4):
        assert all(map(torch.equal, [rows for rows, _ in list_quantizable_weights(toy_lm)], expected))
        assert not all(map(torch.equal, toy_lm.model.parameters(), before))
        raise KeyboardInterrupt
    assert all(map(torch.equal, toy_lm.model.parameters(), before))
