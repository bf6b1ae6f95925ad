"""Check every model type that `export --format gguf` accepts against llama.cpp's converter and server.

python benchmarks/gguf_adapters.py LLAMA_CPP_SOURCE [MODEL_TYPE ...]

A tiny random model gets an edit on every matrix that the export accepts. llama.cpp's converter then converts the base
and the output of `apply`. `llama-server`, which must be on PATH, has to give the same log-probabilities for the base
with the adapter as for the patched model. The exit status is 1 if it does not.
"""

import argparse
import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.llama_cpp import fetch_log_probabilities, run_server, write_vocabulary
from support.model_types import DENSE, MODEL_CONFIGS
from support.random_edits import build_gguf_edits
from support.tiny_models import build_tokenizer, get_tiny_model

import patchkit
from patchkit.checkpoint.gguf_layout import GGUF_ARCHITECTURES
from patchkit.checkpoint.patch_builder import build_patch
from patchkit.checkpoint.reader import Checkpoint

TOKEN_IDS = [3, 50, 7, 110, 13, 170, 19, 230]
# The difference that the adapter leaves, as a fraction of the difference that the patch makes.
MAX_RELATIVE_ERROR = 0.02
VOCABULARY_SIZE = len(build_tokenizer())


def _build_layer_pattern(layer_type: str, period: int) -> dict[str, object]:
    return {"num_hidden_layers": period, "layer_types": [layer_type] * (period - 1) + ["full_attention"]}


# Shapes that llama.cpp assumes because every published model of the type has them.
_CONFIG_OVERRIDES = {
    "gemma3": _build_layer_pattern("sliding_attention", 6),
    "gemma3_text": _build_layer_pattern("sliding_attention", 6),
    "olmo3": _build_layer_pattern("sliding_attention", 4),
    "qwen3_5": _build_layer_pattern("linear_attention", 4),
    "qwen3_5_text": _build_layer_pattern("linear_attention", 4),
    "granitemoe": {"num_experts_per_tok": 2, "num_local_experts": 4},
    "olmoe": {"num_experts_per_tok": 2, "num_experts": 4, "num_key_value_heads": 4},
    "phi": {"intermediate_size": 128},
}
# Keys of published configs that the converter requires, and that transformers no longer writes.
_LEGACY_CONFIG = {"gpt2": {"n_ctx": 512}, "gpt_neox": {"rotary_pct": 0.25}}


def convert_model(directory: Path, path: Path) -> Path:
    """Run llama.cpp's converter, except for its tokenizer step, which accepts only published tokenizers."""
    import conversion
    import gguf

    config = json.loads((directory / "config.json").read_text())
    converter_type = conversion.get_model_class(config["architectures"][0])
    # For Qwen3.5: the tiny model has no multi-token prediction, and older servers cannot read merged projections.
    converter_type.no_mtp = True
    converter_type._SHARED_INPUT_MERGES = ()
    converter = converter_type(directory, gguf.LlamaFileType.ALL_F32, path, model_name="tiny")
    converter.hparams |= _LEGACY_CONFIG.get(config["model_type"], {})
    converter.set_vocab = lambda: write_vocabulary(converter.gguf_writer, directory, VOCABULARY_SIZE)
    converter.write()
    return path


def measure_error(model_type: str, directory: Path) -> tuple[int, float]:
    """Return the number of adapted GGUF tensors, and the relative error of the served adapter."""
    settings = ({} if model_type in MODEL_CONFIGS else DENSE) | _CONFIG_OVERRIDES.get(model_type, {})
    base = get_tiny_model(model_type, **settings | {"vocab_size": VOCABULARY_SIZE})
    checkpoint = Checkpoint(base)
    patch = build_patch(checkpoint, model_type, build_gguf_edits(checkpoint.base))
    exported = patchkit.export(patch, directory / "adapter", format="gguf", base=base)
    patchkit.apply(exported.folder, base, directory / "patched")
    base_path = convert_model(base, directory / "base.gguf")
    with run_server(["llama-server", "--model", base_path, "--lora", exported.folder / "adapter.gguf"]) as url:
        adapted = fetch_log_probabilities(url, TOKEN_IDS, VOCABULARY_SIZE)
        unpatched = fetch_log_probabilities(url, TOKEN_IDS, VOCABULARY_SIZE, lora=[{"id": 0, "scale": 0}])
    with run_server(
        ["llama-server", "--model", convert_model(directory / "patched", directory / "merged.gguf")]
    ) as url:
        expected = fetch_log_probabilities(url, TOKEN_IDS, VOCABULARY_SIZE)
    return len(exported.modules), float(np.linalg.norm(adapted - expected) / np.linalg.norm(unpatched - expected))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("model_types", nargs="*", default=list(GGUF_ARCHITECTURES))
    options = parser.parse_args()
    sys.path.insert(0, str(options.source))
    failure_count = 0
    for model_type in options.model_types:
        with TemporaryDirectory() as directory:
            try:
                tensor_count, error = measure_error(model_type, Path(directory))
            except Exception as exception:
                print(f"{model_type}: {type(exception).__name__}: {str(exception)[-600:]}")
                failure_count += 1
                continue
        print(f"{model_type}: {tensor_count} tensors, relative error {error:.1e}")
        failure_count += not error <= MAX_RELATIVE_ERROR
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
