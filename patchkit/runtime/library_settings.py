"""Changing process-wide settings of torch and transformers for one block, and restoring them after it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers.utils import logging as transformers_logging


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Hide transformers' warnings and progress bars."""
    logger = transformers_logging.get_logger()
    previous_level = logger.level
    # `disable_progress_bar` would also reset huggingface-hub's settings, which cannot be restored.
    previous_hook = transformers_logging.set_tqdm_hook(_create_disabled_bar)
    logger.setLevel(transformers_logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(previous_level)
        transformers_logging.set_tqdm_hook(previous_hook)


def _create_disabled_bar(factory: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return factory(*args, **kwargs | {"disable": True})


@contextmanager
def disable_cudnn_attention(device: torch.device) -> Iterator[None]:
    """On CUDA, exclude cuDNN's attention kernel. It builds a plan per shape, and most batches have a new shape."""
    if device.type != "cuda":
        yield
        return
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)
