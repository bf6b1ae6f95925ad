"""Recomputes a patch under other conditions, and compares the two patches."""

import json

import numpy as np

from patchkit.patch.arithmetic import apply_edits
from patchkit.patch.edits import get_untied_sources, group_by_tensor


def build_default_recipe(outcome, model):
    """Return a recipe with default settings, for the data that `outcome` was computed from."""
    (sources,) = json.loads((outcome.folder.with_name("patch.private") / "sources.json").read_text()).values()
    data = dict(zip(sources["recipe"]["data"], sources["paths"], strict=True))
    return {"name": outcome.patch.label, "method": sources["recipe"]["method"], "model": str(model), "data": data}


def compute_cosine_similarity(first, second):
    """Return the cosine similarity of two patches' weight deltas."""
    first_deltas = _compute_deltas(first)
    second_deltas = _compute_deltas(second)
    return (
        _compute_inner_product(first_deltas, second_deltas)
        / (_compute_inner_product(first_deltas, first_deltas) * _compute_inner_product(second_deltas, second_deltas))
        ** 0.5
    )


def _compute_deltas(patch):
    groups = group_by_tensor(patch.edits)
    sources = get_untied_sources(patch.edits)
    zeros = {name: np.zeros(patch.base.tensors[sources.get(name, name)].shape, "f") for name in groups}
    return {name: apply_edits(zeros[name], edits).astype("d") for name, edits in groups.items()}


def _compute_inner_product(first_deltas, second_deltas):
    return sum(np.vdot(first_deltas[name], second_deltas[name]) for name in first_deltas.keys() & second_deltas.keys())
