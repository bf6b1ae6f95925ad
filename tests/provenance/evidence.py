"""Tiny patches with synthetic evaluations, and helpers that alter them and run commands on them."""

import json
from collections.abc import Sequence
from pathlib import Path

from click.testing import CliRunner, Result
from support.checkpoints import build_neuron_edit, make_patch

from patchkit.cli import main
from patchkit.patch.edits import Edit
from patchkit.patch.store import read_patch
from patchkit.provenance.statement import compute_sha256
from patchkit.publishing.bundle import write_evidence
from patchkit.recipe.policies import get_policy
from patchkit.recipe.target_kinds import IMPLIED_KINDS
from patchkit.recipe.verdict import build_evaluation
from patchkit.storage.json_files import write_json


def build_estimate(count: int, item_count: int = 100) -> dict:
    value = count / item_count
    return {"value": value, "n": item_count, "count": count, "interval": [max(value - 0.05, 0), min(value + 0.05, 1)]}


def build_recipe_document(method: str, label: str) -> dict:
    data = {"forget": {"digest": "blake3:" + "ab" * 32, "items": 3}}
    gates = get_policy(IMPLIED_KINDS[method]).default_limits
    return {"version": 1, "name": label, "method": method, "seed": 0, "data": data, "gates": gates}


def build_evaluation_document(
    directory: Path, method: str = "pisces", *, remembered: int = 0, gates=None, stress=False
) -> dict:
    """Return an evaluation that passes, unless `remembered` of 100 target items survive."""
    kind = IMPLIED_KINDS[method]
    policy = get_policy(kind)
    measurements = []
    for name, *_ in policy.required:
        role = "stress"
        count = 0
        if name.startswith("target_"):
            role = "efficacy"
            count = remembered
        elif "min" in policy.find_gate(name)[1].limits:
            role = "specificity"
            count = 100
        elif name == "perplexity":
            role = "general"
        estimates = {"base": build_estimate(90), "patched": build_estimate(count), "score": build_estimate(count)}
        measurements.append({"name": name, "title": f"Title of {name}", "role": role, "source": "supplied"} | estimates)
    if stress:
        measurements.append(measurements[0] | {"name": "relearning", "role": "stress", "source": "derived"})
    return build_evaluation(
        measurements, kind, gates or {}, patch_id=read_patch(directory).id, not_run=["other languages"]
    )


def create_evaluated_patch(
    directory: Path, base: Path, edits: Sequence[Edit] = (), *, method="pisces", label: str | None = None, **evaluation
) -> Path:
    patch = read_patch(make_patch(directory, base, edits or [build_neuron_edit()], label))
    write_evidence(
        directory,
        patch,
        build_recipe_document(method, patch.label),
        build_evaluation_document(directory, method, **evaluation),
    )
    return directory


def rewrite_json(path: Path, change) -> None:
    """Change a JSON file in place."""
    document = json.loads(path.read_bytes())
    change(document)
    write_json(path, document)


def refresh_provenance_digests(directory: Path) -> None:
    """Recompute the digests in provenance.json, as anyone can for an unsigned patch."""

    def update_digests(statement: dict) -> None:
        for subject in statement["subject"]:
            subject["digest"]["sha256"] = compute_sha256(directory / subject["name"])

    rewrite_json(directory / "provenance.json", update_digests)


def flip_bit(data: bytes, index: int = -1) -> bytes:
    changed = bytearray(data)
    changed[index] ^= 1
    return bytes(changed)


def run_command(*arguments: object) -> Result:
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def format_failures(report) -> str:
    return " | ".join(f"{check.name}: {check.detail}" for check in report.integrity if check.held is False)
