import shutil

import pytest

from patchkit.patch.store import get_private_directory


@pytest.fixture
def copy_patch(tmp_path):
    """Return a function that copies a session's patch and its private directory, so that a test can change them."""

    def copy_outcome(outcome):
        directory = tmp_path / "patch"
        shutil.copytree(outcome.folder, directory)
        shutil.copytree(get_private_directory(outcome.folder), get_private_directory(directory))
        return directory

    return copy_outcome


@pytest.fixture
def index_evaluation():
    """Return a function that gives an evaluation's measurements and its gates' outcomes, each by name."""

    def index(evaluation):
        outcomes = {gate["name"]: gate["outcome"] for gate in evaluation["gates"]}
        return {measurement["name"]: measurement for measurement in evaluation["measurements"]}, outcomes

    return index
