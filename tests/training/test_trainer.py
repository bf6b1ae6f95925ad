import pytest
import torch

from patchkit.errors import InvalidInput
from patchkit.training.trainer import TrainingSchedule, ValidationResult, train_parameters


class LinearObjective:
    """The loss is `slope` times the weight, so that each Adam step is the learning rate."""

    def __init__(self, weight, costs, slope=1.0):
        self.state = {}
        self._weight = weight
        self._costs = costs
        self._slope = slope

    def iterate_losses(self, step, rng):
        yield self._slope * self._weight.sum()

    def validate(self, step):
        return ValidationResult(self._costs[step], False, "") if step in self._costs else None


def test_the_checkpoint_with_the_lowest_cost_is_restored(tmp_path):
    weight = torch.zeros(1, requires_grad=True)
    objective = LinearObjective(weight, {2: 5, 3: 1, 5: 2})
    schedule = TrainingSchedule(5, 0.1, warmup_steps=1)
    assert train_parameters([weight], objective, schedule, seed=0, progress_path=tmp_path / "progress") == 3
    assert weight.item() == pytest.approx(-0.3)
    assert [path.name for path in tmp_path.iterdir()] == ["progress"]


def test_updates_below_the_resolution_of_bfloat16_accumulate(tmp_path):
    weight = torch.ones(1, dtype=torch.bfloat16)
    schedule = TrainingSchedule(125, 0.001, warmup_steps=1)
    train_parameters([weight], LinearObjective(weight, {125: 0}), schedule, seed=0, progress_path=tmp_path / "progress")
    assert weight.item() == 0.875
    assert not weight.requires_grad


def test_a_non_finite_gradient_is_an_error(tmp_path):
    weight = torch.zeros(1, requires_grad=True)
    objective = LinearObjective(weight, {}, slope=torch.inf)
    with pytest.raises(InvalidInput, match="gradient at step 1 is not finite"):
        train_parameters([weight], objective, TrainingSchedule(1, 0.1), seed=0, progress_path=tmp_path / "progress")
