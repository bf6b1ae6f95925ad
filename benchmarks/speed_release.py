"""Time `compute` on a concept, a text and a capability, in this environment and in one that has another release.

Both get the example recipes' data and their own default settings. `fit_seconds` is the time under `fit_patch`.
The scores are from each release's own evaluation. An interrupted run resumes.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from profiler import profile_thread

import patchkit

ROOT = Path(__file__).resolve().parents[1]
RECIPES = {
    "concept": ROOT / "recipes" / "harry-potter" / "recipe.json",
    "text": ROOT / "recipes" / "licence" / "recipe.json",
    "capability": ROOT / "recipes" / "capabilities" / "indirect-object.json",
}
PROFILE_LENGTH = 60


def time_compute(kind):
    recipe = json.loads(RECIPES[kind].read_bytes())
    recipe["data"] = {role: str(RECIPES[kind].parent / name) for role, name in recipe["data"].items()}
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as directory, profile_thread() as seconds:
        outcome = patchkit.compute(recipe, Path(directory) / "patch")
    return {
        "version": patchkit.__version__,
        "total_seconds": round(time.perf_counter() - start, 1),
        "verdict": outcome.verdict,
        "scores": {row["name"]: row["score"]["value"] for row in outcome.evaluation["measurements"] if row["score"]},
        "profile_seconds": {scope: round(value, 1) for scope, value in seconds.most_common(PROFILE_LENGTH)},
    }


def time_in_subprocess(python, kind):
    return json.loads(subprocess.run([python, __file__, "--child", kind], stdout=subprocess.PIPE, check=True).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pythons", nargs="+", default=[sys.executable], help="each environment's interpreter")
    parser.add_argument("--kinds", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--output", type=Path, default=ROOT / "out" / "speed-release.json")
    parser.add_argument("--child", choices=RECIPES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        print(json.dumps(time_compute(arguments.child)))
        return
    # The other release need not have what `common` imports.
    from common import Results

    results = Results(arguments.output)
    for kind in arguments.kinds:
        for python in arguments.pythons:
            result = results.get(f"{kind} {python}", time_in_subprocess, python, kind)
            summary = dict(result)
            profile = summary.pop("profile_seconds")
            summary["fit_seconds"] = next(profile[scope] for scope in profile if scope.endswith(":fit_patch"))
            print(kind, json.dumps(summary))


if __name__ == "__main__":
    main()
