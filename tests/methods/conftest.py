import pytest


@pytest.fixture
def interrupt_training(monkeypatch):
    """Raise KeyboardInterrupt once, at an objective's `call_count`-th step. The result lists each step that starts."""

    def install_interrupt(objective_type, call_count):
        iterate_losses = objective_type.iterate_losses
        started_steps = []

        def iterate_or_interrupt(self, step, rng):
            started_steps.append(step)
            if len(started_steps) == call_count:
                raise KeyboardInterrupt
            return iterate_losses(self, step, rng)

        monkeypatch.setattr(objective_type, "iterate_losses", iterate_or_interrupt)
        return started_steps

    return install_interrupt
