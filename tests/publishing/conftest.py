import pytest
from provenance.evidence import create_evaluated_patch
from support.checkpoints import write_llama
from support.hub import serve_hub

from patchkit.checkpoint.resolve import resolve_model
from patchkit.storage import hub_client


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(hub_client, "RETRY_DELAYS_SECONDS", (0, 0))
    with serve_hub(tmp_path / "home") as server:
        yield server


@pytest.fixture
def base(hub, tmp_path):
    """A tiny model, as downloaded from lab/tiny."""
    hub.push("lab/tiny", write_llama(tmp_path / "tiny"))
    return resolve_model("lab/tiny").directory


@pytest.fixture
def patch(tmp_path, base):
    return create_evaluated_patch(tmp_path / "chess", base)
