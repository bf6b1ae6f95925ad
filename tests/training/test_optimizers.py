import pytest
import torch

from patchkit.training.optimizers import OrthogonalOptimizer


def iterate_updates(gradients, learning_rate=0.01):
    weight = torch.zeros_like(gradients[0], requires_grad=True)
    optimizer = OrthogonalOptimizer([weight], weight_decay=0)
    optimizer.param_groups[0]["lr"] = learning_rate
    for gradient in gradients:
        weight.grad = gradient
        previous_weight = weight.detach().clone()
        optimizer.step()
        yield weight.detach() - previous_weight


@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_first_step_is_the_gradient_with_equal_singular_values(is_transposed):
    gradient = torch.tensor([[4.0], [2], [1]]) * torch.randn(3, 50, generator=torch.Generator().manual_seed(0))
    gradient = gradient.T.contiguous() if is_transposed else gradient
    u, _, v = torch.linalg.svd(gradient, full_matrices=False)
    (step,) = iterate_updates([gradient])
    torch.testing.assert_close(step, -0.01 * 50**0.5 * u @ v, atol=1e-4, rtol=0)


def test_steps_shrink_with_the_gradient_and_never_exceed_the_rate():
    generator = torch.Generator().manual_seed(0)
    gradients = [size * torch.randn(4, 30, generator=generator) for size in [0, 1, 1, 100, 1, 1, *[1e-3] * 10]]
    sizes = [float(step.square().mean().sqrt()) for step in iterate_updates(gradients)]
    assert sizes[0] == 0
    assert 0.0099 < max(sizes) <= 0.01
    assert sizes[-1] < 1e-4


def test_factors_in_one_optimizer_step_as_they_do_separately():
    generator = torch.Generator().manual_seed(0)
    shapes = {(4, 30): 1, (20, 4): 1e-3, (3, 30): 1, (4, 9): 1e3}
    gradients = [scale * torch.randn(shape, generator=generator) for shape, scale in shapes.items()]
    weights = [torch.zeros_like(gradient, requires_grad=True) for gradient in gradients]
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient
    optimizer = OrthogonalOptimizer(weights, weight_decay=0)
    optimizer.param_groups[0]["lr"] = 0.01
    optimizer.step()
    torch.testing.assert_close(weights, [next(iterate_updates([gradient])) for gradient in gradients])
