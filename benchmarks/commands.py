"""Running the `patchkit` command in a new process, as a user does."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class CommandRun:
    """`result` is the command's JSON, and `log` its standard error."""

    result: dict
    log: str
    seconds: float
    cpu_seconds: float

    @property
    def stage_seconds(self):
        stages = self.log.rpartition("Time: ")[2].partition("\n")[0]
        return {name: float(value) for name, value in re.findall(r"(\w[\w ]*) ([\d.]+) s", stages)}

    def summarize(self):
        """Return the verdict, the scores and the times of a command that evaluates a patch."""
        evaluation = self.result["evaluation"]
        return {
            "verdict": evaluation["verdict"],
            "gates_not_passed": [gate["reason"] for gate in evaluation["gates"] if gate["outcome"] != "passed"],
            "scores": {row["name"]: row["score"] and row["score"]["value"] for row in evaluation["measurements"]},
            "seconds": round(self.seconds, 1),
            "cpu_seconds": round(self.cpu_seconds, 1),
            "stage_seconds": self.stage_seconds,
        }


def run_patchkit(*arguments):
    """Pass the log through to standard error. Raise `CalledProcessError` if the command gives no result."""
    command = [sys.executable, "-m", "patchkit", *map(str, arguments), "--json"]
    start = time.monotonic()
    cpu_start = _get_child_cpu_seconds()
    lines = []
    with tempfile.TemporaryFile() as output:
        with subprocess.Popen(command, stdout=output, stderr=subprocess.PIPE, text=True) as process:
            for line in process.stderr:
                print(line, end="", file=sys.stderr, flush=True)
                lines.append(line)
        if process.returncode not in (0, 1) or not output.tell():
            raise subprocess.CalledProcessError(process.returncode, command)
        output.seek(0)
        result = json.load(output)
    return CommandRun(result, "".join(lines), time.monotonic() - start, _get_child_cpu_seconds() - cpu_start)


def _get_child_cpu_seconds():
    times = os.times()
    return times.children_user + times.children_system
