"""Reading the config of a patch's base without downloading its weights."""

from pathlib import Path
from typing import Any

from patchkit.checkpoint.file_layout import CONFIG_FILE
from patchkit.checkpoint.reader import read_config
from patchkit.checkpoint.resolve import translate_download_errors
from patchkit.errors import BaseMismatch, InvalidInput
from patchkit.patch.manifest import Base
from patchkit.storage.files import expand_user_path


def read_base_config(base: Base, reference: str | Path | None = None) -> dict[str, Any]:
    """Return config.json of the model `reference`, or else of the model that `base` pins."""
    if reference is None:
        if base.repository is None:
            raise InvalidInput(f"This needs the {CONFIG_FILE} of the patch's base, a local model. Give --base.")
        directory = _download_config(base.repository, base.commit)
    elif isinstance(reference, Path) or expand_user_path(reference).exists():
        directory = expand_user_path(reference)
    else:
        repository, _, revision = reference.partition("@")
        directory = _download_config(repository, revision or None)
    config = read_config(directory)
    dimensions = {size for info in base.tensors.values() for size in info.shape}
    hidden_size = config.get("hidden_size")
    if config["model_type"] != base.model_type or (isinstance(hidden_size, int) and hidden_size not in dimensions):
        raise BaseMismatch(
            f"{reference or base.repository} has model_type={config['model_type']!r} and hidden_size={hidden_size}, "
            f"which do not describe the patch's {base.model_type} base."
        )
    return config


def _download_config(repository: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    with translate_download_errors(repository):
        return Path(hf_hub_download(repository, CONFIG_FILE, revision=revision)).parent
