"""Time commands and library functions on a small and a large input. Jobs on files also time a baseline.

    python benchmarks/speed.py DATA [--only JOB ...] [--scratch DIR]

DATA holds concepts/ (EMBER), analogies/questions-words.txt (word2vec) and licence-texts/GFDL-1.3.txt. Results go to
speed.json in the scratch directory, and jobs that it lists are skipped. It needs Linux and the [sae] extra. This
process imports only the standard library, because a child's peak memory starts from its parent's.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from apply import PEFT_MERGE, measure_command

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
SIZES = ("small", "large")
# A patch that fails its gates exits with status 1, and its time still counts.
RUN_PATCHKIT = "import sys; from patchkit.cli import main; sys.exit(main(standalone_mode=False) not in (None, 0, 1))"
PROGRAMS = {
    "patchkit": [sys.executable, "-c", RUN_PATCHKIT],
    "call": [sys.executable, BENCHMARK_DIRECTORY / "speed_calls.py"],
    "peft-merge": [sys.executable, "-c", PEFT_MERGE],
}


@dataclass(frozen=True)
class Job:
    """Command lines, which run in the directory of one size's inputs. `setup` precedes `command` and is not timed."""

    command: str
    baseline: str | None = None
    setup: tuple[str, ...] = ()


COPY = "cp -rL --reflink=never base"
IN_PLACE = "patchkit apply rows --base work/copy --in-place"
JOBS = {
    "apply": Job("patchkit apply adapter --base base -o work/out", "peft-merge base adapter work/out"),
    "apply-in-place": Job(IN_PLACE, f"{COPY} work/out", (f"{COPY} work/copy",)),
    "revert": Job("patchkit revert work/copy", f"{COPY} work/out", (f"{COPY} work/copy", IN_PLACE)),
    "import": Job("patchkit import edited --base base -o work/out", "call find_changed_rows"),
    "export": Job("patchkit export rows -o work/out", "call copy_tensors"),
    "inspect": Job("patchkit inspect adapter", "call compute_dense_norms"),
    "audit": Job("patchkit audit imported --base base --integrity-only", "call hash_base"),
    "publish": Job("patchkit publish imported owner/name --base base --unvalidated --dry-run", "call render_card"),
    "keygen": Job("patchkit keygen work/key", "call generate_key"),
    "load": Job("call load_patch", "call read_tensors"),
    "load_model": Job("call load_model", "call load_with_peft"),
    "applied": Job("call apply_temporarily", "call merge_and_unmerge_with_peft"),
    "erase-concept": Job("patchkit erase concept model --name Ireland --forget text.json --keep keep.json -o work/out"),
    "erase-capability": Job("patchkit erase capability model --forget pairs.json -o work/out"),
    "erase-text": Job("patchkit erase text model --forget records.json -o work/out"),
    "evaluate": Job("patchkit evaluate model-rows --base model --questions questions.json --private work/private"),
    "compute": Job("patchkit compute means.json -o work/out"),
    "features": Job("patchkit features sae.json"),
}


def build_arguments(command_line):
    program, *arguments = shlex.split(command_line)
    return [*PROGRAMS.get(program, [program]), *arguments]


def time_process(command_line, setup=()):
    """Return one process's time and peak memory, with the contents of the report that it writes, if any."""
    shutil.rmtree("work", ignore_errors=True)
    os.mkdir("work")
    for setup_line in setup:
        subprocess.run(build_arguments(setup_line), check=True, stdout=subprocess.DEVNULL)
    usage = measure_command(build_arguments(command_line), Path("base"), Path("work/out"))
    result = {name: round(usage[name], 2) for name in ("seconds", "peak_mb", "other_processes_seconds")}
    report_path = Path("work/report.json")
    return {"command": command_line} | result | (json.loads(report_path.read_text()) if report_path.exists() else {})


def run_job(job):
    result = time_process(job.command, job.setup)
    if job.baseline is None:
        return {"patchkit": result}
    baseline = time_process(job.baseline)
    # The time of a library function excludes the imports.
    key = "function_seconds" if job.command.startswith("call") else "seconds"
    return {"patchkit": result, "baseline": baseline, "speedup": round(baseline[key] / result[key], 2)}


def main(data, only, sizes, output_directory):
    input_directory = output_directory.resolve() / "inputs"
    output_path = output_directory.resolve() / "speed.json"
    if not input_directory.exists():
        subprocess.run([sys.executable, BENCHMARK_DIRECTORY / "speed_inputs.py", data, input_directory], check=True)
    # All models are downloaded by now, and no job may use a cache that another left.
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_ASSETS_CACHE": "work/assets"}
    results = json.loads(output_path.read_text()) if output_path.exists() else {"cores": os.cpu_count()}
    for name in only:
        job_results = results.setdefault(name, {})
        for size in sizes:
            if size in job_results:
                continue
            os.chdir(input_directory / size)
            job_results[size] = run_job(JOBS[name])
            if job_results.keys() >= set(SIZES):
                job_results["growth"] = {
                    key: round(job_results["large"]["patchkit"][key] / job_results["small"]["patchkit"][key], 2)
                    for key in ("seconds", "peak_mb")
                }
            output_path.with_suffix(".partial").write_text(json.dumps(results, indent=1))
            output_path.with_suffix(".partial").replace(output_path)
            print(name, size, f"{job_results[size]['patchkit']['seconds']} s", file=sys.stderr)
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS), metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--scratch", type=Path, default=Path("out/speed"))
    main(**vars(parser.parse_args()))
