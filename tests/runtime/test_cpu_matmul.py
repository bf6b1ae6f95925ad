from copy import deepcopy

import pytest
import torch
from transformers.pytorch_utils import Conv1D

from patchkit.runtime.cpu_matmul import (
    replace_linear_forward,
    run_linear_by_size,
    run_onednn_linear,
    run_transposed_linear,
)

pytestmark = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs an x86 build of torch")


class DoubledLinear(torch.nn.Linear):
    def forward(self, inputs):
        return 2 * super().forward(inputs)


@pytest.mark.parametrize("forward", [run_linear_by_size, run_onednn_linear, run_transposed_linear])
@pytest.mark.parametrize("row_count", [0, 1, 20, 300])
@pytest.mark.parametrize("is_trained", [False, True])
def test_outputs_and_gradients_equal_those_of_the_stock_layers(monkeypatch, forward, row_count, is_trained):
    monkeypatch.setattr("patchkit.runtime.cpu_matmul.MIN_ONEDNN_ELEMENTS", 100)
    torch.manual_seed(0)
    layers = [torch.nn.Linear(24, 40), Conv1D(32, 40), DoubledLinear(32, 8), torch.nn.Linear(8, 1, bias=False)]
    stock_model = torch.nn.Sequential(*layers).requires_grad_(is_trained)
    fast_model = deepcopy(stock_model)
    replace_linear_forward(fast_model, forward)
    inputs = torch.randn(1, 24, row_count).mT.requires_grad_()
    results = []
    for model in (stock_model, fast_model):
        outputs = model(inputs)
        leaves = [inputs, *model.parameters()] if is_trained else [inputs]
        results.append([outputs, *torch.autograd.grad(outputs.square().sum(), leaves)])
    torch.testing.assert_close(*results)
