"""Writing a patched model as a new directory."""

import json
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path

from patchkit.checkpoint.disk import flush_path, flush_periodically, flush_tree, require_space
from patchkit.checkpoint.file_layout import CONFIG_FILE, INDEX_FILE
from patchkit.checkpoint.parallel import map_in_parallel
from patchkit.checkpoint.plan import Job, Plan
from patchkit.checkpoint.record import Step
from patchkit.errors import Refused
from patchkit.patch.identity import TensorInfo
from patchkit.patch.tensorfile import encode_header
from patchkit.storage.atomic import create_directory_atomically


def write_model(plan: Plan, output: Path, patch_paths: Sequence[Path]) -> Step:
    """Write the patched model to `output`, which appears only once all of it is checked and on the disk.

    It is no more readable than the base and `patch_paths`.
    """
    source = plan.checkpoint.directory
    if output.resolve().is_relative_to(source.resolve()):
        raise Refused(f"{output} is inside the base's directory. Choose another path.")
    with create_directory_atomically(output, sources=[source, *patch_paths]) as temporary_directory:
        require_space(temporary_directory, sum(job.source.end - job.source.start for job in plan.jobs))
        step = plan.write_documents(
            temporary_directory, run_jobs(plan, temporary_directory, {job.source.path for job in plan.jobs})
        )
        # The config comes last, so that what a killed run leaves behind cannot be loaded.
        copied_names = list(plan.side_files)
        if plan.checkpoint.is_sharded:
            copied_names.append(INDEX_FILE)
        for name in sorted(copied_names, key=lambda name: name == CONFIG_FILE):
            if not (temporary_directory / name).exists():
                (temporary_directory / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source / name, temporary_directory / name)
        flush_tree(temporary_directory)
    flush_path(output.parent)
    return step


def run_jobs(plan: Plan, output_directory: Path, files: Collection[Path]) -> dict[str, TensorInfo]:
    """Run and verify every job, and write the patched versions of the weight `files` into `output_directory`."""
    offsets: dict[str, int] = {}
    for path in files:
        jobs = [job for job in plan.jobs if job.source.path == path]
        offset = (output_directory / path.name).write_bytes(_build_header(path, jobs))
        for job in jobs:
            offsets[job.name] = offset
            offset += job.source.end - job.source.start

    def run_job(job: Job) -> TensorInfo:
        return (
            write_job(job, output_directory / job.source.path.name, offsets[job.name])
            if job.name in offsets
            else job.run()
        )

    with plan.explain_errors(), flush_periodically([output_directory / path.name for path in files]):
        results = map_in_parallel(run_job, plan.jobs, "Checking and patching")
    return {job.name: result for job, result in zip(plan.jobs, results, strict=True)}


def write_job(job: Job, path: Path, start: int) -> TensorInfo:
    with path.open("r+b") as file:
        file.seek(start)
        return job.run(file.write)


def _build_header(path: Path, jobs: Sequence[Job]) -> bytes:
    """Return the file's original header, byte for byte, unless it gains an untied head."""
    with path.open("rb") as file:
        header = file.read(jobs[0].source.start)
    if not any(job.is_new for job in jobs):
        return header
    tensors = {job.key: (job.source.dtype, job.source.shape) for job in jobs}
    return encode_header(tensors, json.loads(header[8:]).get("__metadata__"))
