"""The commands that serve an exported adapter, and the adapters that vLLM cannot serve."""

import json
import re
import shlex
from pathlib import Path

from patchkit.checkpoint.export_files import AdapterSummary
from patchkit.patch.manifest import Base

_MAX_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # The values that --max-lora-rank accepts.
# The model types whose vLLM class has `SupportsLoRA`. See vLLM's docs/models/supported_models.md.
_LORA_MODEL_TYPES = """
    afmoe apertus arcee chatglm cohere cohere2 cwm deepseek_v2 deepseek_v3 ernie4_5 ernie4_5_moe exaone exaone4
    falcon_h1 gemma gemma2 gemma3 gemma3_text gemma4 gemma4_text glm glm4 glm4_moe glm4_moe_lite glm4v glm4v_moe
    gpt_bigcode gpt_oss granite granitemoe granitemoehybrid granitemoeshared hunyuan_v1_dense hunyuan_v1_moe idefics3
    internlm2 internlm3 internvl jamba lfm2 lfm2_moe lfm2_vl llama llama4 llama4_text llava minicpm minicpm3 minimax_m2
    ministral3 mistral mistral3 mixtral nemotron nemotron_h olmo olmo2 olmo3 olmo_hybrid opt paligemma phi phi3 phimoe
    qwen2 qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next
    qwen3_vl qwen3_vl_moe seed_oss smollm3 smolvlm starcoder2
"""
_ENCODER_MODULE = re.compile(r"vision|visual|audio|multi_modal_projector|connector")


def find_vllm_limitation(base: Base, adapter: AdapterSummary) -> str | None:
    """Return why vLLM cannot serve the PEFT `adapter` on `base`, or None if it can."""
    if base.model_type not in _LORA_MODEL_TYPES.split():
        return f"vLLM lists no LoRA support for model_type {base.model_type!r}"
    if adapter.rank > _MAX_LORA_RANKS[-1]:
        return f"rank {adapter.rank} exceeds vLLM's maximum of {_MAX_LORA_RANKS[-1]}"
    if adapter.has_parameter_targets:
        return "the adapter uses PEFT's target_parameters, which vLLM reads for only some mixtures of experts"
    if adapter.has_token_rows:
        return "the adapter uses PEFT's trainable_token_indices, which vLLM does not read. Serve the output of `apply`"
    for module in adapter.modules:
        if _ENCODER_MODULE.search(module):
            return f"by default vLLM adapts only the language model, and this adapter also changes {module}"
    return None


def build_vllm_command(base: Base, adapter_directory: Path, rank: int) -> str:
    max_rank = min(limit for limit in _MAX_LORA_RANKS if limit >= rank)
    # A manifest is untrusted, and a value that starts with "-" would be read as an option.
    is_pinned = base.repository is not None and not base.repository.startswith("-")
    command = ["vllm", "serve", str(base.repository) if is_pinned else "BASE_MODEL"]
    if is_pinned and base.commit:
        command += ["--revision", base.commit]
    path = str(adapter_directory)
    # vLLM parses a value as NAME=PATH only if it has no comma and one equals sign.
    module = json.dumps({"name": "patched", "path": path}) if re.search("[=,]", path) else f"patched={path}"
    return shlex.join([*command, "--enable-lora", "--max-lora-rank", str(max_rank), "--lora-modules", module])


def build_llama_cpp_command(adapter_path: Path) -> str:
    return shlex.join(["llama-server", "--model", "BASE.gguf", "--lora", _quote_csv_field(str(adapter_path))])


def build_merge_command(adapter_path: Path) -> str:
    adapter_field = _quote_csv_field(str(adapter_path))
    return shlex.join(["llama-export-lora", "--model", "BASE.gguf", "--lora", adapter_field, "-o", "patched.gguf"])


def _quote_csv_field(text: str) -> str:
    """llama.cpp parses the value of --lora as one CSV row."""
    return '"{}"'.format(text.replace('"', '""')) if re.search('[",]', text) else text
