import json
import logging
import shutil

import pytest
import torch
from huggingface_hub.utils import are_progress_bars_disabled
from support.tiny_models import get_tiny_model
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.utils import logging as transformers_logging

from patchkit.checkpoint.resolve import resolve_model
from patchkit.errors import InvalidInput
from patchkit.runtime.generation import generate_tokens
from patchkit.runtime.library_settings import disable_cudnn_attention
from patchkit.runtime.loading import load_language_model


def get_process_settings():
    return {
        "verbosity": transformers_logging.get_verbosity(),
        "progress_bars": (transformers_logging.is_progress_bar_enabled(), are_progress_bars_disabled()),
        "progress_bar_hook": transformers_logging._tqdm_hook,
        "attention": (list(AttentionInterface()), list(AttentionMaskInterface())),
        "cudnn_attention": torch.backends.cuda.cudnn_sdp_enabled(),
        "random_state": torch.get_rng_state().tolist(),
    }


def test_loading_and_generating_print_nothing_and_leave_process_settings_unchanged(capsys, caplog):
    checkpoint = resolve_model(get_tiny_model("llama"))
    capsys.readouterr()
    with caplog.at_level(logging.INFO, "transformers"):
        expected = get_process_settings()
        lm = load_language_model(checkpoint, device="cpu")
        generate_tokens(lm, [(5, 6), (7,)], 2)
        assert get_process_settings() == expected
    assert "Loading weights" not in capsys.readouterr().err


def test_cudnn_attention_is_restored_after_an_error():
    with pytest.raises(KeyError), disable_cudnn_attention(torch.device("cuda")):
        assert not torch.backends.cuda.cudnn_sdp_enabled()
        raise KeyError
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(
    ("model_type", "message"), [("t5", "encoder-decoder"), ("vit", "'vit'.* no causal language model")]
)
def test_a_model_that_is_not_causal_is_refused(tmp_path, model_type, message):
    directory = shutil.copytree(get_tiny_model("llama"), tmp_path / "model")
    (directory / "config.json").write_text(json.dumps({"model_type": model_type}))
    with pytest.raises(InvalidInput, match=message):
        load_language_model(resolve_model(directory), device="cpu")
