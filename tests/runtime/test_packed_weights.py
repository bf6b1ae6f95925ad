"""Packed fp16 copies give the results of the fp32 weights, and never those of an earlier value."""

import pytest
import torch

from patchkit.runtime.cpu_matmul import replace_linear_forward, run_transposed_linear
from patchkit.runtime.packed_weights import MIN_USE_COUNT, PackedWeights, is_packing_supported, pack_weight

pytestmark = pytest.mark.skipif(not is_packing_supported(), reason="needs FBGEMM")


def build_layer(dtype):
    torch.manual_seed(0)
    layer = torch.nn.Linear(256, 300).requires_grad_(False).to(dtype).float()
    replace_linear_forward(layer, run_transposed_linear)
    return layer


def run_repeatedly(packed_weights, layer, inputs):
    """Return the last output, and whether it came from a packed copy."""
    with packed_weights.activate():
        for _ in range(MIN_USE_COUNT):
            layer(inputs)
        with torch.profiler.profile() as profile:
            outputs = layer(inputs)
    return outputs, any("linear_dynamic_fp16" in event.name for event in profile.events())


@pytest.mark.parametrize(("dtype", "is_packed"), [(torch.bfloat16, True), (torch.half, True), (torch.float32, False)])
def test_only_weights_that_fp16_represents_are_packed(dtype, is_packed):
    layer = build_layer(dtype)
    forward = layer.forward
    inputs = torch.randn(3, 256, 2).mT
    outputs, used_copy = run_repeatedly(PackedWeights(layer), layer, inputs)
    torch.testing.assert_close(outputs, layer(inputs), atol=2e-6, rtol=1e-5)
    assert (used_copy, layer.forward) == (is_packed, forward)


def test_a_write_that_leaves_the_version_counter_unchanged_invalidates_the_copy():
    layer = build_layer(torch.bfloat16)
    packed_weights = PackedWeights(layer)
    inputs = torch.randn(4, 256)
    assert run_repeatedly(packed_weights, layer, inputs)[1]
    layer.weight.numpy()[17, [5, 9]] = layer.weight.numpy()[17, [9, 5]]
    with packed_weights.activate():
        outputs = layer(inputs)
    torch.testing.assert_close(outputs, layer(inputs))


@pytest.mark.parametrize("value", [2.0**17, torch.nan, 1 + 2.0**-12])
def test_one_value_that_fp16_cannot_represent_prevents_packing(value):
    weight = build_layer(torch.bfloat16).weight
    weight[-1, -1] = value
    assert pack_weight(weight) is None
