import json
import shutil

import pytest
from click.testing import CliRunner
from support.model_cache import get_cached_model

import patchkit
from patchkit.cli import main


@pytest.fixture(scope="session")
def one_thread():
    """Tiny models run faster without threads, and give the same numbers on any number of cores."""
    import torch

    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def toy_model_directory(request, tmp_path_factory, one_thread):
    from support.toy_model import train_toy_model

    cached_directory = get_cached_model(request.config, train_toy_model)
    return shutil.copytree(cached_directory, tmp_path_factory.mktemp("toy"), dirs_exist_ok=True)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    from support.toy_model import write_data

    directory = tmp_path_factory.mktemp("data")
    write_data(directory)
    return directory


@pytest.fixture(scope="session")
def toy_lm(toy_model_directory):
    from patchkit.checkpoint.resolve import resolve_model
    from patchkit.runtime.loading import load_language_model

    return load_language_model(resolve_model(toy_model_directory), device="cpu")


@pytest.fixture(scope="session")
def make_patch(tmp_path_factory, toy_model_directory, data):
    """Compute a patch for the toy model from files in `data`."""

    def make(method, files, *, model=toy_model_directory, after=None, output=None, **members):
        files = {role: str(data / name) for role, name in (files | {"general": "general.txt"}).items()}
        recipe = {"name": f"A {method} test", "method": method, "data": files, **members}
        output = output or tmp_path_factory.mktemp(method) / "patch"
        return patchkit.compute(recipe, output, model=model, after=after, device="cpu")

    return make


@pytest.fixture(scope="session")
def concept_patch(make_patch):
    files = {
        "forget": "zorbland.txt",
        "keep": "meridor.txt",
        "questions": "zorbland.csv",
        "keep_questions": "meridor.csv",
    }
    return make_patch("pisces", files)


@pytest.fixture(scope="session")
def capability_patch(make_patch):
    return make_patch("scalpel", {"forget": "sounds.csv"})


@pytest.fixture(scope="session")
def text_patch(make_patch):
    return make_patch("fpga", {"forget": "record-0.csv", "keep": "other-records.txt"})


@pytest.fixture
def command():
    """Run the command line with --json, and return its exit status, its object and its stderr."""

    def run(*arguments):
        result = CliRunner().invoke(main, [*map(str, arguments), "--json"], catch_exceptions=False)
        return result.exit_code, json.loads(result.stdout), result.stderr

    return run
