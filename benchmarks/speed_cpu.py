"""Measure this CPU's choices: bf16 against fp32, the kernels for linear layers, and huge pages for large tensors.

All times are process CPU time, as the minimum over repeats. Set OMP_NUM_THREADS to choose the thread count.
"""

import json
import os
import subprocess
import sys
import time
import timeit
from functools import partial

import torch

from patchkit.checkpoint.resolve import resolve_model
from patchkit.runtime.cpu_matmul import run_onednn_linear, run_transposed_linear
from patchkit.runtime.loading import load_language_model
from patchkit.runtime.scoring import compute_target_log_probs
from patchkit.runtime.tokens import Sample

MODEL = "distilbert/distilgpt2"


def measure_seconds(function):
    return min(timeit.repeat(function, timer=time.process_time, number=1, repeat=4))


def compare_dtypes():
    """Return bf16's time over fp32's, for the forward and backward products of 64 rows with a 768 × 768 weight."""
    ratios = {}
    for name, multiply in {"forward": torch.nn.functional.linear, "backward": torch.matmul}.items():
        half_seconds, full_seconds = (
            measure_seconds(partial(multiply, torch.randn(64, 768, dtype=dtype), torch.randn(768, 768, dtype=dtype)))
            for dtype in (torch.bfloat16, torch.float32)
        )
        ratios[name] = round(half_seconds / full_seconds, 1)
    return ratios


def compare_kernels():
    """Return each kernel's speedup over `nn.Linear` on GPT-2's output head, by row count."""
    layer = torch.nn.Linear(768, 50257, bias=False).requires_grad_(False)
    speedups = {"transposed": {}, "onednn": {}}
    for row_count in (4, 32, 128):
        inputs = torch.randn(row_count, 768)
        stock_seconds = measure_seconds(partial(layer, inputs))
        for name, forward in {"transposed": run_transposed_linear, "onednn": run_onednn_linear}.items():
            speedups[name][row_count] = round(stock_seconds / measure_seconds(partial(forward, layer, inputs)), 2)
    return speedups


def measure_training_step():
    """Return the seconds for a forward and a backward pass over 192 tokens."""
    lm = load_language_model(resolve_model(MODEL), device="cpu")
    lm.model.transformer.h[0].ln_1.weight.requires_grad_(True)
    samples = [Sample(tuple(range(start, start + 33))) for start in range(0, 600, 100)]
    return round(measure_seconds(lambda: compute_target_log_probs(lm, samples).mean().backward()), 2)


def compare_page_sizes():
    """Return `measure_training_step` with and without huge pages. torch reads the setting once per process."""
    command = [sys.executable, __file__, "training-step"]
    return {
        name: float(subprocess.check_output(command, env=os.environ | {"THP_MEM_ALLOC_ENABLE": value}))
        for name, value in {"small_pages": "0", "huge_pages": "1"}.items()
    }


if __name__ == "__main__":
    if sys.argv[1:] == ["training-step"]:
        print(measure_training_step())
    else:
        results = {
            "bf16_time_over_fp32": compare_dtypes(),
            "kernel_speedup": compare_kernels(),
            "training_step_seconds": compare_page_sizes(),
        }
        print(json.dumps(results, indent=1))
