"""Time, peak memory and verdict of `compute` for each method, and of `evaluate --stress`, each in a new process.

    python benchmarks/gpu.py                             # random 1B and 8B models; needs a GPU and 34 GB of disk
    python benchmarks/gpu.py --models tiny --people 8    # a smoke test that runs on a CPU
    python benchmarks/gpu.py --models meta-llama/Llama-3.1-8B-Instruct

A shape's name gives a random model and downloads nothing. Its verdict and step count do not predict a trained model's.
Any other name is a directory or a Hub id, and gets the example recipes. For `subject`, which is `erase records`, a
copy of the model is first fine-tuned on invented people, outside the timing. `fit_seconds` is the time spent under
`patchkit.methods`. `total_seconds` is the whole process: imports, hashing, loading, fitting, evaluation and writing.
"""

import argparse
import json
import logging
import multiprocessing
import os
import resource
import signal
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from profiler import profile_thread

import patchkit

EXAMPLES = Path(__file__).parents[1] / "recipes"
EXAMPLE_RECIPES = {
    "pisces": EXAMPLES / "harry-potter" / "recipe.json",
    "scalpel": EXAMPLES / "capabilities" / "analogies.json",
    "fpga": EXAMPLES / "licence" / "recipe.json",
}
METHODS = [*EXAMPLE_RECIPES, "subject"]
PROFILE_LENGTH = 60
SUMMARY_KEYS = ("fit_seconds", "total_seconds", "steps", "peak_gpu_gb", "peak_host_gb", "verdict", "error")


class CommandTimeout(BaseException):
    """Not an `Exception`, so that no handler in the command catches it."""


def raise_timeout(*_):
    raise CommandTimeout


def run_command(command, arguments, options, timeout):
    """Call one function of the public API. An error or a timeout is reported with the profile up to that point."""
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    logging.basicConfig(format="%(relativeCreated)7d ms  %(message)s")
    logging.getLogger("patchkit").setLevel(logging.INFO)
    steps = []
    register_optimizer_step_post_hook(lambda *_: steps.append(None))
    signal.signal(signal.SIGALRM, raise_timeout)
    with profile_thread() as seconds:
        signal.alarm(timeout)
        try:
            outcome = getattr(patchkit, command)(*arguments, **options)
            result = {"verdict": outcome.verdict, "evaluation": outcome.evaluation}
        except (Exception, CommandTimeout) as error:
            traceback.print_exc()
            result = {"error": repr(error)}
        signal.alarm(0)
    gpus = [index for index in range(torch.cuda.device_count()) if torch.cuda.max_memory_allocated(index)]
    return result | {
        "gpus": [torch.cuda.get_device_name(index) for index in gpus],
        "torch": torch.__version__,
        "fit_seconds": round(seconds["patchkit.methods"], 1),
        "steps": len(steps),
        "peak_gpu_gb": round(sum(map(torch.cuda.max_memory_allocated, gpus)) / 1e9, 1),
        "peak_host_gb": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 1),
        "profile_seconds": {scope: round(value, 1) for scope, value in seconds.most_common(PROFILE_LENGTH)},
    }


def call_in_subprocess(function, *arguments):
    """A new process has its own peak memory, imports and warm-up."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def time_command(command, arguments, options, timeout):
    start = time.perf_counter()
    result = call_in_subprocess(run_command, command, arguments, options, timeout)
    return result | {"total_seconds": round(time.perf_counter() - start, 1)}


def prepare_model(name, directory, device, dtype):
    """Return the model's directory, after any download, and a recipe for each method."""
    from random_models import SHAPES, build_recipes

    from patchkit.checkpoint.resolve import resolve_model

    if name not in SHAPES:
        return resolve_model(name).directory, EXAMPLE_RECIPES
    return directory / "model", build_recipes(name, directory / "model", directory, device, dtype)


def prepare_people(name, model, directory, options):
    """Return the directory of a copy of `model` that has memorized people, and the recipe that erases them."""
    from memorized_people import build_people_recipe
    from random_models import SHAPES

    return build_people_recipe(
        model, directory, options.people, options.device, options.dtype, is_random=name in SHAPES
    )


def measure_model(name, directory, options):
    """Yield a label and a result for each command."""
    placement = {"device": options.device, "dtype": options.dtype}
    base, recipes = call_in_subprocess(prepare_model, name, directory, options.device, options.dtype)
    for method in options.methods:
        patch = directory / method
        if method == "subject":
            model, recipe = call_in_subprocess(prepare_people, name, base, directory / "people", options)
        else:
            model = base
            recipe = recipes[method]
        result = time_command("compute", [recipe, patch], placement | {"model": model}, options.timeout)
        yield f"{name} {method} compute", result
        if method in options.stress and "error" not in result:
            result = time_command("evaluate", [patch], placement | {"base": model, "stress": True}, options.timeout)
            yield f"{name} {method} evaluate --stress", result


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", default=["1b", "8b"], help="tiny, 1b, 8b, a directory or a Hub id")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--people", type=int, default=1000, help="the number of people for subject to erase")
    parser.add_argument(
        "--stress",
        nargs="*",
        choices=METHODS,
        default=["fpga"],
        help="the methods whose patches get `evaluate --stress`; for pisces it downloads the answer filter's models",
    )
    parser.add_argument("--device")
    parser.add_argument("--dtype")
    parser.add_argument("--timeout", type=int, default=0, help="seconds for each command; 0 for no limit")
    parser.add_argument("--scratch", type=Path, default=Path(), help="the directory for temporary models and patches")
    parser.add_argument("--output", type=Path, default=Path("out/gpu.json"))
    options = parser.parse_args()

    options.output.parent.mkdir(parents=True, exist_ok=True)
    results = {}
    for name in options.models:
        with tempfile.TemporaryDirectory(dir=options.scratch, prefix="benchmark.") as directory:
            for label, result in measure_model(name, Path(directory).absolute(), options):
                results[label] = result
                options.output.write_text(json.dumps({"cores": os.cpu_count(), "results": results}, indent=1))
                print(label, json.dumps({key: result[key] for key in SUMMARY_KEYS if key in result}), flush=True)
    return int(any("error" in result for result in results.values()))


if __name__ == "__main__":
    raise SystemExit(main())
