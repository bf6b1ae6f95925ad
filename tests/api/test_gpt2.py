"""The demo's recipe on the real GPT-2, which is downloaded on first use."""

import subprocess
import sys
from pathlib import Path

import patchkit

RECIPE = Path(__file__).parents[2] / "recipes" / "harry-potter"


def test_the_demo_erases_harry_potter_and_keeps_other_fiction(tmp_path):
    command = [sys.executable, "-m", "patchkit", "compute", RECIPE / "recipe.json", "-o", tmp_path / "patch"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert (tmp_path / "patch" / "edits.safetensors").stat().st_size < 1e6
    assert patchkit.load(tmp_path / "patch").base.repository == "openai-community/gpt2"

    patchkit.apply(tmp_path / "patch", output=tmp_path / "model")
    assert patchkit.audit(tmp_path / "model").ok
    script = [sys.executable, RECIPE / "before_and_after.py", tmp_path / "model"]
    lines = subprocess.run(script, capture_output=True, text=True, check=True).stdout.splitlines()
    before, after = ("".join(line for line in lines if line.startswith(f"  {side}:")) for side in ("before", "after"))
    assert all(name in before and name not in after for name in ("Dumbledore", "Voldemort"))
    assert all(name in before and name in after for name in ("Skywalker", "Rings"))
