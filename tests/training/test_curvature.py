"""Steps and truncation in the whitened coordinates of a curvature."""

import pytest
import torch

from patchkit.training.curvature import Curvature


@pytest.fixture
def curvature():
    generator = torch.Generator().manual_seed(0)
    rows = (torch.randn(32, width, generator=generator) for width in (8, 5))
    return Curvature(*(torch.linalg.cholesky(matrix.T @ matrix) for matrix in rows))


@pytest.fixture
def matrix():
    return torch.randn(5, 8, generator=torch.Generator().manual_seed(1))


def test_a_whitened_step_at_full_rank_is_the_natural_gradient(curvature, matrix):
    input_moment, output_moment = (factor @ factor.T for factor in (curvature.input_factor, curvature.output_factor))
    expected = output_moment.inverse() @ matrix @ input_moment.inverse()
    assert torch.allclose(curvature.truncate_edit(curvature.whiten_gradient(matrix), 5), expected, atol=1e-6)


def test_truncation_keeps_the_largest_whitened_singular_values_and_agrees_with_the_final_factors(curvature, matrix):
    whitened = curvature.output_factor.T @ matrix @ curvature.input_factor
    singular_values = torch.linalg.svdvals(whitened)
    delta = curvature.truncate_edit(whitened, 2)
    b, a = curvature.factorize_delta(matrix, 2)
    assert torch.allclose(delta, b @ a, atol=1e-4)
    assert torch.allclose(torch.linalg.svdvals(whitened), singular_values * (torch.arange(5) < 2), atol=1e-3)
