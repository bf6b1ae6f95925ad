"""Time `patchkit apply` beside PEFT's merge, a streaming BLAS merge and `cp`, as processes whose output is flushed.

    python benchmarks/apply.py [--model MODEL] [--scratch DIR] [--repeats N] [--ranks N ...] [--only NAME ...]

Without --model, the base has SmolLM2-1.7B's shape and random bf16 weights. Every linear layer is adapted.

    peft      from_pretrained, merge_and_unload and save_pretrained. Its time is also given without its imports.
    blas      One tensor at a time, bf16(f32(W) + B @ A) in NumPy. It verifies nothing, and its bytes depend on BLAS.
    adapter   patchkit with arbitrary factors, as an imported adapter has.
    rounded   patchkit with rounded factors, as its own methods write them.
    rows      patchkit with edits to some columns of every down_proj.

It needs Linux, the [compute] extra, and free space for three copies of the model. This process imports only the
standard library, because a child's peak memory starts from its parent's.
"""

import argparse
import json
import math
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path

PEFT_MERGE = """
import json, sys, time
from peft import PeftModel
from transformers import AutoModelForCausalLM

start = time.perf_counter()
cpu_start = time.process_time()
base, adapter, output = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(base, dtype="auto")
PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(output)
print(json.dumps({"work_seconds": time.perf_counter() - start, "import_cpu_seconds": cpu_start}))
"""
BLAS_MERGE = """
import shutil, sys
from pathlib import Path
import numpy as np
from patchkit.checkpoint.reader import Checkpoint
from patchkit.patch.store import read_patch
from patchkit.patch.tensorfile import get_numpy_dtype

base, adapter, output = map(Path, sys.argv[1:])
edits = {edit.tensor: edit.with_layout(transposed=False) for edit in read_patch(adapter).edits}
output.mkdir()
shutil.copyfile(base / "config.json", output / "config.json")
for name, location in Checkpoint(base).tensors.items():
    with (output / location.path.name).open("ab") as file, location.path.open("rb") as source:
        if file.tell() == 0:
            file.write(source.read(location.start))
        for rows, data in location.iterate_blocks():
            if name in edits:
                weight = np.frombuffer(data, get_numpy_dtype(location.dtype)).reshape(len(rows), -1)
                total = weight.astype(np.float32)
                total += edits[name].b[rows.start : rows.stop] @ edits[name].a
                weight[...] = total
            file.write(data)
"""
COMMAND_NAMES = ("peft", "blas", "adapter", "rounded", "cp", "rows")
NEURONS_PER_LAYER = 32
SMOLLM2_CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 49152,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "tie_word_embeddings": True,
}
# The standard deviation of the random weights and of the factors.
WEIGHT_SCALE = 0.1
FACTOR_SCALE = 0.03


def write_random_model(directory: Path) -> Path:
    """Write a model with `SMOLLM2_CONFIG`. Its tensors are overlapping windows of one random vector."""
    import numpy as np

    from patchkit.patch.tensorfile import encode_header, get_array_bytes, get_numpy_dtype

    hidden_size = SMOLLM2_CONFIG["hidden_size"]
    intermediate_size = SMOLLM2_CONFIG["intermediate_size"]
    layer_shapes = {f"self_attn.{name}_proj": (hidden_size, hidden_size) for name in "qkvo"}
    layer_shapes |= {f"mlp.{name}_proj": (intermediate_size, hidden_size) for name in ("gate", "up")}
    layer_shapes["mlp.down_proj"] = (hidden_size, intermediate_size)
    layer_shapes |= {f"{name}_layernorm": (hidden_size,) for name in ("input", "post_attention")}
    shapes = {"model.embed_tokens.weight": (SMOLLM2_CONFIG["vocab_size"], hidden_size)}
    shapes["model.norm.weight"] = (hidden_size,)
    for layer in range(SMOLLM2_CONFIG["num_hidden_layers"]):
        shapes |= {f"model.layers.{layer}.{name}.weight": shape for name, shape in layer_shapes.items()}

    value_count = max(map(math.prod, shapes.values())) + len(shapes)
    values = WEIGHT_SCALE * np.random.default_rng(0).standard_normal(value_count, np.float32)
    values = values.astype(get_numpy_dtype("BF16"))
    directory.mkdir()
    (directory / "config.json").write_text(json.dumps(SMOLLM2_CONFIG))
    with (directory / "model.safetensors").open("wb") as file:
        file.write(encode_header({key: ("BF16", shape) for key, shape in shapes.items()}))
        for offset, shape in enumerate(shapes.values()):
            file.write(get_array_bytes(values[offset : offset + math.prod(shape)]))
    return directory


def write_patches(model: str | Path, directory: Path, rank: int, names: Collection[str] = COMMAND_NAMES) -> Path:
    """Write the patches that the commands `names` need into `directory`, and return the directory of `model`."""
    import numpy as np

    from patchkit.checkpoint.module_names import ModuleNames
    from patchkit.checkpoint.patch_builder import build_patch
    from patchkit.checkpoint.resolve import resolve_model
    from patchkit.patch.edits import AddRows, LowRank
    from patchkit.patch.low_rank import round_factors
    from patchkit.patch.store import write_patch
    from patchkit.storage.atomic import create_directory_atomically

    checkpoint = resolve_model(model)
    generator = np.random.default_rng(0)

    def draw_values(*shape: int) -> np.ndarray:
        return generator.normal(0, FACTOR_SCALE, shape).astype(np.float32)

    modules = ModuleNames(checkpoint.base)
    shapes = {
        name: info.shape
        for name, info in checkpoint.base.tensors.items()
        if modules.find_linear_module(name) not in (None, "lm_head")
    }
    row_edits = [
        AddRows(
            name, 1, np.sort(generator.choice(width, NEURONS_PER_LAYER, False)), draw_values(NEURONS_PER_LAYER, height)
        )
        for name, (height, width) in shapes.items()
        if name.endswith("down_proj.weight")
    ]
    edits = [
        LowRank(name, draw_values(rank, width), draw_values(height, rank)) for name, (height, width) in shapes.items()
    ]
    patches = {"adapter": edits, "rounded": list(map(round_factors, edits)), "rows": row_edits}
    for name in patches.keys() & {"adapter", *names}:
        with create_directory_atomically(directory / name) as patch_directory:
            write_patch(build_patch(checkpoint, name, patches[name]), patch_directory)
    return checkpoint.directory


def compute_equal_fraction(first_directory: Path, second_directory: Path) -> float:
    """Return the fraction of weights that are equal in two models, which shows that both sides did the same work."""
    from patchkit.checkpoint.reader import Checkpoint
    from patchkit.patch.tensorfile import view_as_unsigned

    first = Checkpoint(first_directory)
    second = Checkpoint(second_directory)
    equal_count = total_count = 0
    for name in first.tensors.keys() & second.tensors.keys():
        is_equal = view_as_unsigned(first.read(name)) == view_as_unsigned(second.read(name))
        equal_count += int(is_equal.sum())
        total_count += is_equal.size
    return equal_count / total_count


def get_machine_user_seconds() -> float:
    """Return the CPU time that all processes have used in user mode."""
    _, user, nice, *_ = Path("/proc/stat").read_text().split()
    return (int(user) + int(nice)) / os.sysconf("SC_CLK_TCK")


def measure_command(command: list[str | Path], base: Path, output: Path) -> dict[str, float]:
    """Run `command` with the base in the page cache, and flush what it wrote."""
    shutil.rmtree(output, ignore_errors=True)
    os.sync()
    subprocess.run(["cat", *base.glob("*.safetensors")], stdout=subprocess.DEVNULL, check=True)
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        machine_start = get_machine_user_seconds()
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=stdout, stderr=stderr)
        _, status, usage = os.wait4(process.pid, 0)
        exit_seconds = time.perf_counter() - start
        stdout.seek(0)
        stderr.seek(0)
        if status:
            sys.exit(f"{command[0]} failed:\n{stderr.read().decode()}")
        phases = json.load(stdout) if PEFT_MERGE in command else None
    for path in output.rglob("*"):
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)
    run = {
        "seconds": time.perf_counter() - start,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "user_seconds": usage.ru_utime,
        # Unless this is near zero, the wall time includes waiting for other processes.
        "other_processes_seconds": get_machine_user_seconds() - machine_start - usage.ru_utime,
        "peak_mb": usage.ru_maxrss * 1024 / 1e6,
    }
    if phases:
        run["seconds_without_imports"] = run["seconds"] - exit_seconds + phases["work_seconds"]
        run["cpu_seconds_without_imports"] = run["cpu_seconds"] - phases["import_cpu_seconds"]
    return run


def summarize_runs(runs: list[dict[str, float]]) -> dict[str, float]:
    medians = {key: round(statistics.median(run[key] for run in runs), 2) for key in runs[0]}
    return medians | {"peak_mb": round(max(run["peak_mb"] for run in runs))}


def measure_rank(
    options: argparse.Namespace, rank: int, model: str | Path, directory: Path, worker: Executor
) -> dict[str, object]:
    base = worker.submit(write_patches, model, directory, rank, options.only).result()
    output = directory / "output"
    executable = Path(sys.executable).with_name("patchkit")
    commands: dict[str, list[str | Path]] = {
        "peft": [sys.executable, "-c", PEFT_MERGE, base, directory / "adapter", output],
        "blas": [sys.executable, "-c", BLAS_MERGE, base, directory / "adapter", output],
        "cp": ["cp", "-rL", "--reflink=never", base, output],
    }
    for name in ("adapter", "rounded", "rows"):
        commands[name] = [executable, "apply", directory / name, "--base", base, "-o", output]
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in COMMAND_NAMES if name in options.only}
    report: dict[str, object] = {"model": options.model, "rank": rank, "cores": os.cpu_count()}
    # The commands alternate, so that a period of load affects them all.
    for repeat in range(options.repeats):
        for name in runs:
            runs[name].append(measure_command(commands[name], base, output))
            print(rank, name, summarize_runs(runs[name][-1:]), file=sys.stderr)
            if repeat == 0 and {"peft", "adapter"} <= runs.keys():
                if name == "peft":
                    output.rename(directory / "merged")
                elif name == "adapter":
                    comparison = worker.submit(compute_equal_fraction, output, directory / "merged")
                    report["fraction_equal_to_peft"] = comparison.result()
                    shutil.rmtree(directory / "merged")
    shutil.rmtree(directory)
    return report | {name: summarize_runs(command_runs) for name, command_runs in runs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a model with Llama's layer names")
    parser.add_argument("--scratch", type=Path, help="a directory on the disk to measure; /tmp is often in memory")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 64])
    parser.add_argument("--only", nargs="+", choices=COMMAND_NAMES, default=list(COMMAND_NAMES))
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(dir=options.scratch or ".", prefix="benchmark.") as name,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as worker,
    ):
        directory = Path(name)
        model = options.model or worker.submit(write_random_model, directory / "base").result()
        reports = [measure_rank(options, rank, model, directory / str(rank), worker) for rank in options.ranks]
    print(json.dumps(reports, indent=2))


if __name__ == "__main__":
    main()
