"""The files beside the weights that transformers reads when it loads a model, tokenizer or processor."""

import re

from patchkit.checkpoint.file_layout import DESCRIBING_FILES

# From transformers 5.23: the file name constants in `utils`, and every tokenizer's `vocab_files_names`.
_FILE_NAMES = (
    *DESCRIBING_FILES,
    "audio_tokenizer_config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "bpe.codes",
    "byte_maps.json",
    "dict.txt",
    "emoji.json",
    "entity_vocab.json",
    "normalizer.json",
    "prophetnet.tokenizer",
    "sentencepiece.bpe.model",
    "sentencepiece.model",
    "source.spm",
    "spiece.model",
    "spm.model",
    "spm_char.model",
    "target.spm",
    "target_vocab.json",
    "tekken.json",
    "tiktoken.model",
    "vocab-src.json",
    "vocab-tgt.json",
    "word_pronunciation.json",
    "word_shape.json",
)
_FILE_PATTERNS = (
    *map(re.escape, _FILE_NAMES),
    r"additional_chat_templates/[^/]*\.jinja",
    r"(config|tokenizer)\.[\d.]+\.json",  # Selected by `configuration_files` and `fast_tokenizer_files`.
    r"tokenizer\.model\.v\w+",
    r"[^/]+\.tiktoken",
)
# A processor stores each secondary tokenizer in a directory that is named after its attribute.
_TOKENIZER_DIRECTORY = r"\w+_tokenizer"
_LOADER_FILE = re.compile(rf"({_TOKENIZER_DIRECTORY}/)?({'|'.join(_FILE_PATTERNS)})")
_LOADER_DIRECTORY = re.compile(rf"{_TOKENIZER_DIRECTORY}|({_TOKENIZER_DIRECTORY}/)?additional_chat_templates")


def is_loader_file(name: str) -> bool:
    """Whether transformers reads the file at `name`, a POSIX path relative to the model directory."""
    return _LOADER_FILE.fullmatch(name) is not None


def is_loader_directory(name: str) -> bool:
    return _LOADER_DIRECTORY.fullmatch(name) is not None
