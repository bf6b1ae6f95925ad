"""Compares the config and tokenizer of a model that transformers may have saved again, which rewrites those files."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from patchkit.checkpoint.file_layout import CONFIG_FILE, DESCRIBING_FILES
from patchkit.checkpoint.plan import untie_config
from patchkit.provenance.local_paths import read_config_file
from patchkit.storage.files import read_bytes
from patchkit.storage.json_files import MAX_JSON_BYTES

_GENERATION_CONFIG_FILE = "generation_config.json"
_TEMPLATE_FILE = "chat_template.jinja"
_TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
RESAVED_FILES = frozenset({*DESCRIBING_FILES, _GENERATION_CONFIG_FILE, _TEMPLATE_FILE}) - {"chat_template.json"}
# Settings that describe how the model was saved or loaded, and not what it computes.
_SAVING_SETTINGS = frozenset({"transformers_version", "_name_or_path", "_from_model_config", "use_cache"})


def list_content_differences(
    directory: Path, base_directory: Path, names: Collection[str], *, is_untied: bool
) -> Iterator[str]:
    """Yield the changed settings, vocabulary and chat template. `names` are the files whose bytes differ."""
    for name in (CONFIG_FILE, _GENERATION_CONFIG_FILE):
        if name in names:
            base_config = _read_object(base_directory / name)
            if is_untied and name == CONFIG_FILE:
                base_config = untie_config(base_config)
            settings = list(_list_changed_settings(_read_object(directory / name), base_config))
            if settings:
                yield f"{name} differs in {', '.join(settings)}"
    vocabulary = _read_vocabulary(directory)
    base_vocabulary = _read_vocabulary(base_directory)
    if vocabulary is not None and base_vocabulary is not None and vocabulary != base_vocabulary:
        yield "the tokenizer's vocabulary differs"
    if _read_chat_template(directory) != _read_chat_template(base_directory):
        yield "the chat template differs"


def _list_changed_settings(config: dict[str, Any], base_config: dict[str, Any]) -> Iterator[str]:
    """Saving adds defaults and renames settings, so only those in both configs are compared."""
    for key in sorted((config.keys() & base_config.keys()) - _SAVING_SETTINGS):
        if isinstance(config[key], dict) and isinstance(base_config[key], dict):
            yield from (f"{key}.{setting}" for setting in _list_changed_settings(config[key], base_config[key]))
        elif config[key] != base_config[key]:
            yield key


def _read_vocabulary(directory: Path) -> Any:
    if (directory / "tokenizer.json").is_file():
        model = _read_object(directory / "tokenizer.json").get("model")
        return model.get("vocab", {}) if isinstance(model, dict) else {}
    return _read_object(directory / "vocab.json") or None


def _read_chat_template(directory: Path) -> Any:
    if (directory / _TEMPLATE_FILE).is_file():
        return read_bytes(directory / _TEMPLATE_FILE, MAX_JSON_BYTES).decode(errors="replace")
    return _read_object(directory / _TOKENIZER_CONFIG_FILE).get("chat_template")


def _read_object(path: Path) -> dict[str, Any]:
    document = read_config_file(path) if path.is_file() else None
    return document if isinstance(document, dict) else {}
