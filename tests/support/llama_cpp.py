"""Converting tiny models to GGUF, and serving them with llama.cpp's own programs on a loopback port.

llama.cpp's packages do not include its converter. This one shares no code with patchkit's export, and the tests check
its output against transformers.
"""

import json
import re
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from urllib.error import URLError
from urllib.request import ProxyHandler, Request, build_opener

import gguf
import numpy as np
from safetensors.numpy import load_file

IS_INSTALLED = all(map(shutil.which, ("llama-server", "llama-quantize", "llama-export-lora")))
STARTUP_TIMEOUT_SECONDS = 120
_OPENER = build_opener(ProxyHandler({}))


def convert_to_gguf(directory: Path, path: Path) -> Path:
    """Write an fp32 GPT-2, Llama or Mixtral checkpoint with a byte-level BPE tokenizer as GGUF."""
    config = json.loads((directory / "config.json").read_text())
    tensors = load_file(directory / "model.safetensors")
    if config["model_type"] == "gpt2":
        writer = gguf.GGUFWriter(path, "gpt2")
        converted_tensors = _convert_gpt2(writer, config, tensors)
    else:
        writer = gguf.GGUFWriter(path, "llama")
        converted_tensors = _convert_llama(writer, config, tensors)
    write_vocabulary(writer, directory, config["vocab_size"])
    for name, tensor in converted_tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(tensor))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_vocabulary(writer: gguf.GGUFWriter, directory: Path, vocabulary_size: int) -> None:
    tokenizer = json.loads((directory / "tokenizer.json").read_text())
    tokens = {index: token for token, index in tokenizer["model"]["vocab"].items()}
    end_token_id = tokenizer["added_tokens"][0]["id"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([tokens.get(index, f"[unused{index}]") for index in range(vocabulary_size)])
    writer.add_token_types(
        [gguf.TokenType.CONTROL if index == end_token_id else gguf.TokenType.NORMAL for index in range(vocabulary_size)]
    )
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(end_token_id)
    writer.add_eos_token_id(end_token_id)
    writer.add_add_bos_token(False)


def quantize_model(path: Path, output_path: Path) -> Path:
    subprocess.run(["llama-quantize", path, output_path, "Q4_0", "1"], check=True, capture_output=True)
    return output_path


@contextmanager
def run_server(command: Sequence[str | Path]) -> Iterator[str]:
    """Run a `llama-server` command with one thread, and yield its URL once it has loaded the model."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    options = f"--host 127.0.0.1 --port {port} --threads 1 --parallel 1 --ctx-size 256 --no-warmup --cache-ram 0"
    with TemporaryFile() as log, subprocess.Popen([*command, *options.split()], stdout=log, stderr=log) as process:
        try:
            deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
            while not _is_ready(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"llama-server did not start:\n{log.read().decode(errors='replace')}")
                time.sleep(0.05)
            yield url
        finally:
            process.kill()


def fetch_log_probabilities(url: str, token_ids: Sequence[int], vocabulary_size: int, **options: object) -> np.ndarray:
    """Return the server's log-probability of each token after `token_ids`."""
    body = {"prompt": list(token_ids), "n_predict": 1, "n_probs": vocabulary_size, "cache_prompt": False, **options}
    # The server omits probabilities if it samples an incomplete UTF-8 character, so it must sample this one.
    body["grammar"] = 'root ::= "a"'
    request = Request(f"{url}/completion", json.dumps(body).encode(), {"Content-Type": "application/json"})
    with _OPENER.open(request, timeout=STARTUP_TIMEOUT_SECONDS) as response:
        entries = json.load(response)["completion_probabilities"][0]["top_logprobs"]
    return np.array([entry["logprob"] for entry in sorted(entries, key=lambda entry: entry["id"])])


def _is_ready(url: str) -> bool:
    try:
        with _OPENER.open(f"{url}/health", timeout=5):
            return True
    except (URLError, OSError):
        return False


def _convert_gpt2(writer: gguf.GGUFWriter, config: dict, tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    writer.add_block_count(config["n_layer"])
    writer.add_context_length(config["n_positions"])
    writer.add_embedding_length(config["n_embd"])
    writer.add_feed_forward_length(4 * config["n_embd"])
    writer.add_head_count(config["n_head"])
    writer.add_layer_norm_eps(config["layer_norm_epsilon"])
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, config["n_layer"])
    return {
        name_map.get_name(key, (".weight", ".bias")): tensor.T if ".c_" in key else tensor
        for key, tensor in tensors.items()
    }


def _convert_llama(writer: gguf.GGUFWriter, config: dict, tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    if "num_local_experts" in config:
        writer.add_expert_count(config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    converted_tensors = {}
    for key, tensor in tensors.items():
        expert_match = re.fullmatch(r"model\.layers\.(\d+)\.block_sparse_moe\.experts\.\d+\.w(\d)\.weight", key)
        if expert_match:
            projection = {"1": "gate", "2": "down", "3": "up"}[expert_match[2]]
            keys = [re.sub(r"experts\.\d+", f"experts.{index}", key) for index in range(config["num_local_experts"])]
            name = f"blk.{expert_match[1]}.ffn_{projection}_exps.weight"
            converted_tensors[name] = np.stack([tensors[expert_key] for expert_key in keys])
            continue
        if key.endswith(("q_proj.weight", "k_proj.weight")):
            heads = tensor.reshape(-1, config["head_dim"], tensor.shape[1])
            tensor = np.stack(np.split(heads, 2, axis=1), axis=2).reshape(tensor.shape)
        converted_tensors[name_map.get_name(key, (".weight",))] = tensor
    return converted_tensors
