"""Derives a model's tensor digests from the manifests in its record of applied patches."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from patchkit.checkpoint.record import RECORD_FILE, Step
from patchkit.errors import InvalidInput
from patchkit.patch.edits import Untie, get_initial_tensors
from patchkit.patch.identity import TensorInfo, compute_identity, select_parameters
from patchkit.patch.manifest import Base


def get_step_base(step: Step) -> Base:
    """Return the model that `step` was applied to, preferably from a patch that pins it on the Hub."""
    bases = [Base.from_json(patch.manifest["base"]) for patch in step.patches]
    return next((base for base in bases if base.repository), bases[0])


def get_untied_tensors(step: Step) -> dict[str, str]:
    edits = (edit for patch in step.patches for edit in patch.manifest["edits"])
    return {edit["tensor"]: edit["source"] for edit in edits if edit["kind"] == "untie"}


def get_expected_digests(step: Step) -> dict[str, list[str]]:
    """Return, for each edited tensor, the digest that each patch which edits it would produce alone."""
    results = [patch.manifest["result"]["tensors"] for patch in step.patches]
    sources = get_untied_tensors(step)
    return {
        name: list(filter(None, (result.get(name) or result.get(sources.get(name)) for result in results)))
        for name in sorted(set().union(*results))
    }


def compute_step_tensors(step: Step, base_tensors: Mapping[str, TensorInfo]) -> Mapping[str, TensorInfo]:
    """Return the parameters after `step`. For a tensor that several patches edit, only the step has the digest."""
    tensors = get_initial_tensors([Untie(*pair) for pair in get_untied_tensors(step).items()], base_tensors)
    for name, digests in get_expected_digests(step).items():
        recorded_digest = step.tensors.get(name)
        if name not in tensors or recorded_digest is None or (len(digests) == 1 and digests != [recorded_digest]):
            raise InvalidInput(f"{RECORD_FILE} and its patches disagree about {name}.")
        tensors[name] = replace(tensors[name], digest=recorded_digest)
    return select_parameters(tensors)


def replay_steps(steps: Sequence[Step]) -> Mapping[str, TensorInfo]:
    """Return the parameters after the last step. Raise unless each step starts from the previous one's result."""
    tensors = get_step_base(steps[0]).tensors
    for step in steps:
        identity = compute_identity(tensors)
        for patch in step.patches:
            base = patch.manifest["base"]
            if {step.base, base["identity"], Base.from_json(base).identity} != {identity}:
                raise InvalidInput(f"{RECORD_FILE} applies {patch.label!r} to a model that is not its base.")
        tensors = compute_step_tensors(step, tensors)
        if compute_identity(tensors) != step.result:
            raise InvalidInput(f"{RECORD_FILE} states a result that its patches do not give.")
    return tensors
