"""Failed Xet uploads are retried and explained like other requests. hf_xet talks only to the loopback Hub."""

import os
import subprocess
import sys

import pytest
from support.hub import Fault

# hf_xet reads its settings once in each process.
PUBLISH_SCRIPT = """
from patchkit.cli import main
from patchkit.storage import hub_client
hub_client.RETRY_DELAYS_SECONDS = (0, 0)
main()
"""


@pytest.mark.parametrize(
    ("token_status", "storage_status", "attempt_count", "message"),
    [
        (None, 503, 3, "answered 503"),
        (None, 403, 1, "write access"),
        (None, 200, 3, "no usable reply"),
        (401, 503, 1, "hf auth login"),
        (429, 503, 3, "answered 429"),
    ],
)
def test_a_failed_upload_is_one_line(hub, patch, tmp_path, token_status, storage_status, attempt_count, message):
    pytest.importorskip("hf_xet")
    hub.xet_storage_status = storage_status
    hub.faults += [Fault("xet-write-token", status=token_status) for _ in range(50)]
    environment = os.environ | {
        "HF_HUB_DISABLE_XET": "0",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "HF_XET_CACHE": str(tmp_path / "xet"),
        "HF_XET_CLIENT_RETRY_MAX_ATTEMPTS": "1",
        "HF_XET_CLIENT_RETRY_BASE_DELAY": "10ms",
    }
    command = [sys.executable, "-c", PUBLISH_SCRIPT, "publish", patch, "me/erased"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 2, result.stderr
    assert message in result.stderr.splitlines()[-1]
    assert hub.url not in result.stderr
    assert sum("validate-yaml" in request for request, _ in hub.requests) == attempt_count
    assert hub.get_files("me/erased") == {}
