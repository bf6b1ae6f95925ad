import pytest
from support import people_model
from support.model_cache import get_cached_model
from support.toy_model import GENERAL

from patchkit.checkpoint.resolve import resolve_model
from patchkit.runtime.loading import load_language_model


@pytest.fixture(scope="session")
def people_directory(request, one_thread):
    """The tiny model that has memorized LISTED and UNLISTED. Tests must not write to it."""
    return get_cached_model(request.config, people_model.train_people_model)


@pytest.fixture(scope="session")
def people_lm(people_directory):
    return load_language_model(resolve_model(people_directory), device="cpu")


@pytest.fixture(scope="session")
def tables(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tables")
    people_model.write_table(directory / "listed.csv", people_model.LISTED)
    people_model.write_table(directory / "everyone.csv", people_model.PEOPLE)
    people_model.write_table(directory / "unseen.csv", people_model.UNSEEN[:4])
    (directory / "general.txt").write_text("\n".join(GENERAL))
    return directory
