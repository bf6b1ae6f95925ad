import pytest
from provenance.evidence import create_evaluated_patch
from support.checkpoints import write_llama


@pytest.fixture
def base(tmp_path):
    return write_llama(tmp_path / "base")


@pytest.fixture
def patch(tmp_path, base):
    return create_evaluated_patch(tmp_path / "chess", base)
