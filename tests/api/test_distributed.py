"""Two processes on the CPU, started by torchrun, against one."""

import json
import os
import subprocess
import sys

import pytest
from support.reproducibility import build_default_recipe, compute_cosine_similarity

import patchkit

# Each process is given a separate output, as on machines that share no disk.
SCRIPT = """
import os, sys
from patchkit.cli import main
from patchkit.runtime.distributed import init_process_group

with init_process_group():
    for name in sys.argv[1:]:
        output = f"{os.environ['RANK']}/{name}"
        assert main(["compute", f"{name}.json", "-o", output, "--device", "cpu", "--json"], standalone_mode=False) < 2
"""


@pytest.fixture(scope="module")
def distributed_run(tmp_path_factory, toy_model_directory, concept_patch, capability_patch, text_patch):
    directory = tmp_path_factory.mktemp("processes")
    single_process_outcomes = {"pisces": concept_patch, "scalpel": capability_patch, "fpga": text_patch}
    for method, outcome in single_process_outcomes.items():
        (directory / f"{method}.json").write_text(json.dumps(build_default_recipe(outcome, toy_model_directory)))
    strict = build_default_recipe(text_patch, toy_model_directory) | {"gates": {"target_records": {"min_items": 2}}}
    (directory / "unpassed.json").write_text(json.dumps(strict))
    (directory / "run.py").write_text(SCRIPT)
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(
        [sys.executable, *launch, "run.py", *single_process_outcomes, "unpassed"],
        cwd=directory,
        env=os.environ | loopback | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert run.returncode == 0, run.stderr
    return directory, single_process_outcomes, run


@pytest.mark.parametrize("method", ["pisces", "scalpel", "fpga"])
def test_two_processes_compute_what_one_does(distributed_run, method):
    directory, single_process_outcomes, _ = distributed_run
    assert (
        compute_cosine_similarity(single_process_outcomes[method].patch, patchkit.load(directory / "0" / method))
        > 0.999
    )
    assert (
        json.loads((directory / "0" / method / "evaluation.json").read_text())["verdict"]
        == single_process_outcomes[method].verdict
    )


def test_only_the_first_process_writes_and_prints(distributed_run):
    directory, single_process_outcomes, run = distributed_run
    assert not (directory / "1").exists()
    verdicts = [json.loads(line)["verdict"] for line in run.stdout.splitlines()]
    assert len(verdicts) == run.stderr.count("Device:") == len(single_process_outcomes) + 1
    assert verdicts[-1] != "passed"
