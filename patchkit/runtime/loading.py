"""Loading a checkpoint for computation, on a device and in a dtype chosen for it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoTokenizer,
)

from patchkit.checkpoint.reader import Checkpoint
from patchkit.errors import InvalidInput
from patchkit.progress import log, time_stage
from patchkit.runtime import distributed
from patchkit.runtime.backend import ModelBackend
from patchkit.runtime.cpu_matmul import replace_linear_forward, select_linear_forward
from patchkit.runtime.library_settings import silence_transformers
from patchkit.runtime.memory import Memory, get_free_memory
from patchkit.runtime.meta_model import select_auto_class

# The largest fraction of one GPU's free memory that the weights may take.
MAX_WEIGHTS_FRACTION = 0.75
_DTYPE_NAMES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


@dataclass(frozen=True, eq=False)
class LanguageModel:
    """A frozen causal language model, with its tokenizer and its checkpoint. A multimodal model is given only text."""

    model: Any
    tokenizer: Any
    checkpoint: Checkpoint
    memory: Memory
    backend: ModelBackend

    @property
    def config(self) -> Any:
        return self.model.config.get_text_config()

    @property
    def device(self) -> torch.device:
        """The device of inputs and results. The layers of a large model may be on others."""
        return self.backend.head.device

    @property
    def context_length(self) -> int:
        """The maximum number of tokens in a sequence."""
        return self.backend.limits.context_length

    def compute_logits(self, hidden: Tensor) -> Tensor:
        """Return fp32 next-token logits for final hidden states, with any scaling or cap that the model applies."""
        return self.backend.head.compute_logits(hidden)

    def copy_head(self) -> Callable[[Tensor], Tensor]:
        """Return `compute_logits` for a copy of the output head, which later edits do not change."""
        return self.backend.head.copy()


@time_stage("loading")
def load_language_model(
    checkpoint: Checkpoint, *, device: str | None = None, dtype: str | None = None
) -> LanguageModel:
    """Load onto an accelerator in the stored dtype if there is one, and otherwise onto the CPU in fp32.

    A model that is too large for one GPU is split across all of them, as it is if `device` is "auto".
    """
    main_device = _resolve_device(None if device == "auto" else device)
    # Without hardware support, which most CPUs lack, half-precision matrix multiplication is tens of times slower.
    dtype_name = dtype or ("float32" if main_device.type == "cpu" else _get_stored_dtype(checkpoint))
    is_split = device == "auto" or (device is None and _needs_several_gpus(checkpoint, main_device, dtype_name))
    if is_split and distributed.get_world_size() > 1:
        raise InvalidInput("Each process needs the whole model on one device. For --device auto, use only one process.")
    device_label = f"every {main_device.type} device" if is_split else main_device
    log.info(
        "Device: %s (%s), %s (%s)",
        device_label,
        _describe_choice(device, "--device"),
        dtype_name,
        _describe_choice(dtype, "--dtype"),
    )
    try:
        with silence_transformers():
            model = _load_model(checkpoint, "auto" if is_split else main_device, dtype_name)
            if any(weight.is_meta for weight in model.parameters()):
                raise InvalidInput(f"{checkpoint.directory} does not fit on {device_label} in {dtype_name}.")
            tokenizer = _load_tokenizer(checkpoint)
            if main_device.type == "cpu" and dtype_name == "float32" and torch.backends.mkl.is_available():
                replace_linear_forward(model, select_linear_forward())
            memory = Memory(model)
            backend = _build_backend(checkpoint, model, memory)
    except torch.OutOfMemoryError as error:
        raise InvalidInput(
            f"{checkpoint.directory} does not fit on {device_label} in {dtype_name}. Try --device cpu."
        ) from error
    except (ValueError, RuntimeError, OSError, ImportError) as error:
        raise InvalidInput(f"Cannot load {checkpoint.directory}: {_get_first_line(error)}") from error
    if not backend.capabilities.right_padding:
        log.warning("This model's logits depend on later tokens or are not finite, so its scores are not likelihoods")
    elif not backend.capabilities.cache:
        log.info("Generating without a cache, which is slow: this model's cache does not reproduce its logits")
    return LanguageModel(model, tokenizer, checkpoint, memory, backend)


def _load_model(checkpoint: Checkpoint, device_map: str | torch.device, dtype_name: str) -> Any:
    try:
        auto_class = select_auto_class(checkpoint, trust_remote_code=False)
    except InvalidInput as error:
        raise InvalidInput(
            f"{checkpoint.directory} has model_type {checkpoint.model_type!r}, for which transformers "
            f"{transformers.__version__} has no causal language model. Custom model code is never run."
        ) from error
    config = AutoConfig.from_pretrained(checkpoint.directory, trust_remote_code=False)
    if config.is_encoder_decoder:
        raise InvalidInput(f"{checkpoint.directory} is an encoder-decoder model, and not a causal language model.")
    if getattr(config, "activation_function", None) == "gelu_new":
        config.activation_function = "gelu_pytorch_tanh"  # The same function, in one kernel.
    model, report = auto_class.from_pretrained(
        checkpoint.directory,
        config=config,
        dtype=getattr(torch, dtype_name),
        device_map=device_map,
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
        # The fused kernel has no cap on attention scores.
        attn_implementation="eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None,
    )
    if report["missing_keys"]:
        raise InvalidInput(
            f"{checkpoint.directory} is not a whole language model: it lacks {min(report['missing_keys'])}."
        )
    return model.eval().requires_grad_(False)


def _load_tokenizer(checkpoint: Checkpoint) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(checkpoint.directory, trust_remote_code=False)
    if not tokenizer("a", add_special_tokens=False).input_ids:
        raise InvalidInput(f"{checkpoint.directory} has no tokenizer. Copy the tokenizer's files into it.")
    return tokenizer


def _build_backend(checkpoint: Checkpoint, model: Any, memory: Memory) -> ModelBackend:
    try:
        return ModelBackend(model, memory)
    except (TypeError, AttributeError, LookupError, ValueError) as error:
        raise InvalidInput(
            f"{type(model).__name__} in {checkpoint.directory} does not run on text alone: {_get_first_line(error)}"
        ) from error


def _get_stored_dtype(checkpoint: Checkpoint) -> str:
    """Return the dtype of the largest floating-point tensor."""
    tensors = [tensor for tensor in checkpoint.tensors.values() if tensor.dtype in _DTYPE_NAMES]
    return _DTYPE_NAMES[max(tensors, key=lambda tensor: math.prod(tensor.shape)).dtype] if tensors else "float32"


def _needs_several_gpus(checkpoint: Checkpoint, device: torch.device, dtype_name: str) -> bool:
    if device.type != "cuda" or torch.cuda.device_count() == 1 or distributed.get_world_size() > 1:
        return False
    parameter_count = sum(math.prod(tensor.shape) for tensor in checkpoint.tensors.values())
    return parameter_count * getattr(torch, dtype_name).itemsize > MAX_WEIGHTS_FRACTION * get_free_memory(device)


def _describe_choice(value: str | None, flag: str) -> str:
    return "as asked" if value else f"chosen; override with {flag}"


def _resolve_device(name: str | None) -> torch.device:
    default = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"
    try:
        # This gives the device an index. transformers loads in threads, where a bare "cuda" is always the first GPU.
        return torch.zeros(1, device=name or default).device
    except (RuntimeError, AssertionError) as error:
        raise InvalidInput(f"Cannot use the device {str(name or default)!r}: {_get_first_line(error)}") from error


def _get_first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
