"""Run commands with the model split across two simulated devices.

Each argument is one command, as JSON. A command that starts with "float64" gets devices that have that dtype. Each
result is followed by the host's waits and downloaded bytes: in total, and between consecutive optimizer steps.
"""

import json
import sys
from itertools import pairwise
from unittest.mock import patch

import pytest
import torch
from accelerate import dispatch_model
from support import devices
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import AutoModelForCausalLM

from patchkit.cli import main
from patchkit.runtime.memory import find_decoder_layers

FREE_BYTES = 2**30


def halved(model, first, second):
    """Return a device map with the last layer and what follows it on `second`. A tied head stays on `first`."""
    layers = find_decoder_layers(model)
    device = first
    device_map = {}
    for name, module in model.named_modules():
        is_unit = module in layers or not list(module.children())
        if is_unit and not any(name.startswith(f"{mapped_name}.") for mapped_name in device_map):
            device = second if module is layers[-1] else device
            is_tied = getattr(module, "weight", None) is model.get_input_embeddings().weight
            device_map[name] = first if is_tied else device
    return device_map


def install_split_loading():
    load = AutoModelForCausalLM.from_pretrained

    def from_pretrained(*arguments, device_map, **options):
        model, report = load(*arguments, **options)
        split_map = halved(model, "sim:0", "sim:1")
        return dispatch_model(model, split_map, skip_keys=model._skip_keys_device_placement), report

    devices.install_backend()
    patch.object(AutoModelForCausalLM, "from_pretrained", from_pretrained).start()
    patch("patchkit.runtime.memory.get_free_memory", lambda _: FREE_BYTES).start()
    patch("torch.accelerator.empty_cache").start()


def count_transfers(arguments):
    """Run one command, and return its counts."""
    devices.has_float64 = arguments[0] == "float64"
    if devices.has_float64:
        arguments = arguments[1:]
    devices.wait_count = 0
    readings = []
    with register_optimizer_step_post_hook(lambda *_: readings.append((devices.wait_count, devices.downloaded_bytes))):
        assert main([*arguments, "--device", "auto", "--json"], standalone_mode=False) < 2
    return {
        "waits": devices.wait_count,
        "step_waits": [after - before for (before, _), (after, _) in pairwise(readings)],
        "step_bytes": [after - before for (_, before), (_, after) in pairwise(readings)],
    }


if __name__ == "__main__":
    install_split_loading()
    with pytest.raises(RuntimeError, match="got tensors on"):
        torch.ones(2, device="sim:0") + torch.ones(2, device="sim:1")
    for command in sys.argv[1:]:
        print(json.dumps(count_transfers(json.loads(command))))
