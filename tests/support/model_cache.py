"""Tiny models that are trained once for each version of the support code and of the libraries."""

import inspect
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

from patchkit.storage.atomic import create_directory_atomically
from patchkit.storage.digests import digest_json


def get_cached_model(config, train):
    """Return the directory that `train(directory)` wrote, from pytest's cache if it is there."""
    module = inspect.getmodule(train)
    constants = {name: value for name, value in vars(module).items() if name.isupper()}
    versions = [version(name) for name in ("torch", "transformers", "tokenizers")]
    key = digest_json([Path(module.__file__).read_text("utf-8"), repr(constants), versions])[-16:]
    directory = config.cache.mkdir("models") / key
    with FileLock(directory.with_suffix(".lock")):
        if not directory.exists():
            with create_directory_atomically(directory) as temporary_directory:
                train(temporary_directory)
    return directory
