import numpy as np
import pytest
from support.checkpoints import DOWN, HIDDEN, QUERY, WIDTH, draw_random_array, write_llama

import patchkit
from patchkit.checkpoint.patch_builder import build_patch
from patchkit.checkpoint.reader import Checkpoint
from patchkit.errors import InvalidInput
from patchkit.patch.arithmetic import apply_edits
from patchkit.patch.edits import AddRows, LowRank, group_by_tensor


@pytest.fixture
def patches(tmp_path):
    base = Checkpoint(write_llama(tmp_path / "base"))
    a, b, mixing = (
        draw_random_array(2, HIDDEN, seed=1) + 0.1,
        draw_random_array(WIDTH, 2, seed=2) + 0.1,
        np.float32([[2, 1], [1, 1]]),
    )
    edits = [
        [LowRank(DOWN, a, b)],
        [LowRank(DOWN, mixing @ a, b @ np.linalg.inv(mixing))],
        [
            AddRows(DOWN, 1, np.array([0, 5]), draw_random_array(2, WIDTH)),
            AddRows(QUERY, 0, np.array([3]), draw_random_array(1, WIDTH)),
        ],
    ]
    return [build_patch(base, f"Patch ${number}^", patch_edits) for number, patch_edits in enumerate(edits)]


def build_dense_delta(patch, name):
    return apply_edits(np.zeros(patch.base.tensors[name].shape, np.float32), group_by_tensor(patch.edits).get(name, []))


def test_norms_and_correlations_are_those_of_the_built_deltas(patches):
    result = patchkit.inspect(patches)
    flat = [np.concatenate([build_dense_delta(patch, name).ravel() for name in (DOWN, QUERY)]) for patch in patches]
    np.testing.assert_allclose(result.correlations, np.corrcoef(flat), atol=1e-5)
    assert result.correlations[0][1] == pytest.approx(1)
    modules, norms = result.patches[2].compute_layer_norms()
    assert modules == ["mlp.down_proj", "self_attn.q_proj"]
    np.testing.assert_allclose(
        norms, np.diag([np.linalg.norm(build_dense_delta(patches[2], name)) for name in (DOWN, QUERY)]), rtol=1e-5
    )


def test_the_map_keeps_the_distances_between_three_patches(patches):
    result = patchkit.inspect(patches)
    points = np.array(result.points)
    np.testing.assert_allclose(
        ((points[:, None] - points) ** 2).sum(-1), 2 - 2 * np.array(result.correlations), atol=1e-6
    )


def test_figures_are_drawn_whatever_the_labels(patches, tmp_path):
    patchkit.inspect(patches, figures=tmp_path / "figures")
    assert {path.stem for path in (tmp_path / "figures").glob("*.png")} >= {"importance-3", "correlations", "map"}


def test_patches_on_different_bases_are_not_compared(patches, concept_patch):
    with pytest.raises(InvalidInput, match="different bases"):
        patchkit.inspect([patches[0], concept_patch.folder])


def test_the_command_compares_patches_of_different_methods(command, concept_patch, capability_patch):
    status, result, _ = command("inspect", concept_patch.folder, capability_patch.folder)
    assert status == 0
    assert abs(result["correlations"][0][1]) < 0.5
