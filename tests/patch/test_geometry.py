"""Norms and correlations that are computed from factors equal those of the dense deltas."""

import numpy as np
import pytest
from support.checkpoints import draw_random_array, write_checkpoint

from patchkit import inspect
from patchkit.checkpoint.patch_builder import build_patch
from patchkit.checkpoint.reader import Checkpoint
from patchkit.patch.arithmetic import apply_edits
from patchkit.patch.edits import AddRows, LowRank


def test_edits_to_stacked_experts_have_the_norms_and_correlations_of_their_deltas(tmp_path):
    name = "layers.0.mlp.experts.down_proj"
    base = Checkpoint(write_checkpoint(tmp_path / "base", {name: draw_random_array(3, 4, 5)}, {"model_type": "novel"}))
    groups = [
        [
            LowRank(name, draw_random_array(2, 5), draw_random_array(4, 2), expert=1),
            AddRows(name, 0, np.array([0, 2]), draw_random_array(2, 4, 5)),
        ],
        [AddRows(name, 1, np.array([3]), draw_random_array(1, 4), expert=1)],
    ]
    result = inspect([build_patch(base, "Private text", edits) for edits in groups])
    deltas = [apply_edits(np.zeros((3, 4, 5), np.float32), edits).ravel() for edits in groups]
    np.testing.assert_allclose(result.correlations, np.corrcoef(deltas), atol=1e-5)
    assert result.patches[0].changes[0].norm == pytest.approx(np.linalg.norm(deltas[0]))
    assert result.patches[0].title != result.patches[1].title
