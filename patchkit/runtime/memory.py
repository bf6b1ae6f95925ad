"""The batch size in tokens: estimated from the device's free memory, and halved after each out-of-memory error."""

import gc
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import psutil
import torch
from accelerate.utils import get_max_memory
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size
from torch import nn
from torch.utils.checkpoint import checkpoint

from patchkit.errors import Refused
from patchkit.progress import log
from patchkit.runtime import distributed
from patchkit.runtime.library_settings import disable_cudnn_attention

T = TypeVar("T")

# Attention is quadratic in a pass's tokens, while small passes leave an accelerator idle.
CPU_TOKENS = 384
ACCELERATOR_TOKENS = 4096
MIN_TOKENS = 32
# The bytes that an adapted Llama block keeps for the backward pass, for each token and unit of width. Half precision
# saves little, because the adapters keep their inputs in fp32.
ACTIVATION_BYTES = 84
# The maximum number of tokens in one training step.
STEP_TOKENS = 2048


def get_free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        # Asking accelerate would start a context on every GPU. torch can reuse the memory that it has cached.
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "cpu":
        return psutil.virtual_memory().available
    return get_max_memory()["mps" if device.type == "mps" else device.index]


def find_decoder_layers(model: Any) -> list[Any]:
    """Return the language model's layers: its list of modules with the most parameters."""
    lists = [module for module in get_decoder(model).modules() if isinstance(module, nn.ModuleList)]
    return list(max(lists, key=lambda layers: sum(weight.numel() for weight in layers.parameters()), default=[]))


def get_decoder(model: Any) -> Any:
    """Return the part of `model` that processes text, without any vision or audio tower."""
    decoder = model.get_decoder()
    # The lookup in transformers goes by attribute name, and some models call their output head `decoder`.
    return model.base_model if decoder is model.get_output_embeddings() else decoder


class Memory:
    """`tokens` is the size of one pass through the model. `free_bytes` is what each device had free after loading."""

    def __init__(self, model: Any) -> None:
        self.tokens = CPU_TOKENS
        self.is_checkpointing = False
        self._device = model.device
        self._layers = find_decoder_layers(model)
        self.free_bytes = {
            device: get_free_memory(device) for device in {weight.device for weight in model.parameters()}
        }
        if model.device.type != "cpu":
            # Processes shard batches by index, so all must build the same ones.
            free_bytes = min(distributed.gather_objects(min(self.free_bytes.values())))
            width = model.get_input_embeddings().weight.shape[1]
            bytes_per_token = max(1, len(self._layers)) * ACTIVATION_BYTES * width
            # A pass without gradients needs far less than a training step, but its logits need memory too.
            self.tokens = max(MIN_TOKENS, min(ACCELERATOR_TOKENS, 2 * free_bytes // bytes_per_token // 32 * 32))
            if free_bytes < STEP_TOKENS * bytes_per_token:
                self._enable_checkpointing()
            log.info("Batch size: %d tokens (from free memory)", self.tokens)

    @property
    def positions(self) -> int:
        """The number of positions whose logits are computed at once."""
        return self.tokens // 3

    def retry_on_out_of_memory(self, function: Callable[[], T]) -> T:
        """Call `function`, which must be safe to repeat, with half the batch size after each out-of-memory error."""
        while True:
            try:
                return function()
            except RuntimeError as error:
                if not (isinstance(error, torch.OutOfMemoryError) or should_reduce_batch_size(error)):
                    raise
            # One process cannot retry while the others continue.
            if self.tokens <= MIN_TOKENS or distributed.get_world_size() > 1:
                raise Refused(
                    "The device is out of memory. Use --dtype bfloat16, a smaller settings.batch_size, or one process "
                    "with --device auto, which spreads the model over every GPU."
                )
            gc.collect()
            clear_device_cache()
            self.tokens = max(MIN_TOKENS, self.tokens // 2)
            self._enable_checkpointing()
            log.info("Out of memory. Trying again with %d tokens a batch and gradient checkpointing", self.tokens)

    def _enable_checkpointing(self) -> None:
        if self.is_checkpointing:
            return
        # The switch in transformers acts only in training mode, which would enable dropout and disable the cache.
        for layer in self._layers:
            layer.forward = partial(_run_checkpointed, layer.forward, self._device)
        self.is_checkpointing = True


def _run_checkpointed(forward: Callable[..., Any], device: torch.device, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)

    def run_layer(*inputs: Any) -> Any:
        # The recomputation in the backward pass must select the same attention kernel.
        with disable_cudnn_attention(device):
            return forward(*inputs, **kwargs)

    return checkpoint(run_layer, *args, use_reentrant=False, preserve_rng_state=False)
