"""The end-to-end flow for each method: compute, publish, then apply and audit by Hub id with no optional library."""

import os
import subprocess
import sys

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from support.hub import serve_hub
from transformers import AutoModelForCausalLM

import patchkit

CORE_ONLY = """
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "peft", "scipy", "matplotlib", "pyarrow", "wordfreq"]))
import patchkit
patchkit.apply("me/patch", output="model")
assert all(patchkit.audit(target, key="key.pub", integrity_only=True).ok for target in ("me/patch", "model"))
print(patchkit.audit("me/patch").ok)
"""


@pytest.mark.parametrize(
    ("method", "files"),
    [
        (
            "pisces",
            {
                "forget": "zorbland.txt",
                "keep": "meridor.txt",
                "questions": "zorbland.csv",
                "keep_questions": "meridor.csv",
            },
        ),
        ("scalpel", {"forget": "sounds.csv"}),
        ("fpga", {"forget": "record-0.csv"}),
    ],
)
def test_a_published_patch_applies_and_audits_from_the_core_install(
    make_patch, toy_model_directory, tmp_path, method, files
):
    with serve_hub(tmp_path / "home") as hub:
        hub.push("lab/toy", toy_model_directory)
        outcome = make_patch(method, files, model="lab/toy")
        patchkit.keygen(tmp_path / "key")
        patchkit.publish(outcome.folder, "me/patch", sign=tmp_path / "key", unvalidated=not outcome.passed)
        uploaded_bytes = b"".join(hub.get_files("me/patch").values())
        assert not any(
            private in uploaded_bytes for private in (b"Kowalt", b"4821 9073", b"Vexmor", str(tmp_path).encode())
        )

        environment = os.environ | {"HF_HUB_CACHE": str(tmp_path / "another")}
        run = subprocess.run(
            [sys.executable, "-c", CORE_ONLY], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert run.stdout.strip() == str(outcome.passed), run.stderr

        if method != "pisces":
            tokens = torch.arange(1, 20)[None]
            applied = AutoModelForCausalLM.from_pretrained(tmp_path / "model")(tokens).logits
            torch.testing.assert_close(
                AutoPeftModelForCausalLM.from_pretrained("me/patch")(tokens).logits, applied, atol=1e-3, rtol=0
            )
