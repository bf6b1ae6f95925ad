"""The training loop: gradient clipping, fp32 master weights, selection of the best checkpoint, and resumption."""

import json
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors.torch import load, save
from torch import Tensor

from patchkit.errors import InvalidInput
from patchkit.progress import log, track_progress
from patchkit.runtime import distributed
from patchkit.storage.atomic import write_file_atomically

# Called with the parameters and the keyword `weight_decay`.
OptimizerFactory = Callable[..., torch.optim.Optimizer]
_SHORT_RUN_ADAM = partial(torch.optim.AdamW, betas=(0.8, 0.99), fused=True)


@dataclass(frozen=True)
class TrainingSchedule:
    """The learning rate rises linearly over `warmup_steps`. With `has_decay`, it falls over the second half."""

    steps: int
    learning_rate: float
    weight_decay: float = 0
    warmup_steps: int = 5
    has_decay: bool = False
    max_gradient_norm: float = 1.0

    def compute_learning_rate(self, step: int) -> float:
        """`step` counts from 1."""
        decay = 2 * (self.steps + 1 - step) / self.steps if self.has_decay else 1
        return self.learning_rate * min(1, step / self.warmup_steps, decay)


@dataclass(frozen=True)
class ValidationResult:
    """The checkpoint with the lowest `cost` is selected. `is_final` stops training and selects this one.

    An infinite `cost` only saves progress.
    """

    cost: float
    is_final: bool
    summary: str


class Objective(Protocol):
    """`state` is JSON that is saved with the parameters and updated in place on resumption."""

    state: dict[str, Any]

    def iterate_losses(self, step: int, rng: random.Random) -> Iterable[Tensor]:
        """Yield the terms of one step's loss. Each is back-propagated and freed before the next is computed."""

    def validate(self, step: int) -> ValidationResult | None:
        """Evaluate the parameters after `step`, or return None to skip this step."""


class Trainer:
    """Optimizer steps on `parameters`. Frozen parameters require gradients only during a step."""

    def __init__(
        self, parameters: Sequence[Tensor], schedule: TrainingSchedule, create_optimizer: OptimizerFactory
    ) -> None:
        self._parameters = parameters
        self._schedule = schedule
        # Half precision would round most updates to zero, so they accumulate in fp32. An fp32 master is a view.
        self.master_weights = [parameter.detach().float() for parameter in parameters]
        self.optimizer = create_optimizer(self.master_weights, weight_decay=schedule.weight_decay)

    def run_steps(self, steps: range, iterate_losses: Callable[[int], Iterable[Tensor]], label: str) -> Iterator[int]:
        """Run each of `steps`, which count from 1, and yield it after its update."""
        for step in track_progress(steps, label):
            with self._collect_gradients():
                for loss in iterate_losses(step):
                    loss.backward()
            distributed.average_gradients(self.master_weights)
            learning_rate = self._schedule.compute_learning_rate(step)
            if not torch.nn.utils.clip_grad_norm_(self.master_weights, self._schedule.max_gradient_norm).isfinite():
                raise InvalidInput(
                    f"Training diverged: the gradient at step {step} is not finite. Lower learning_rate from "
                    f"{self._schedule.learning_rate:g} or, in half precision, use --dtype float32."
                )
            self.optimizer.param_groups[0]["lr"] = learning_rate
            self.optimizer.step()
            self.optimizer.zero_grad()
            self._update_parameters()
            yield step

    def assign_weights(self, values: Iterable[Tensor]) -> None:
        for master_weight, value in zip(self.master_weights, values, strict=True):
            master_weight.copy_(value)
        self._update_parameters()

    @contextmanager
    def _collect_gradients(self) -> Iterator[None]:
        """Move the gradients that the block accumulates to the master weights."""
        frozen_parameters = [parameter for parameter in self._parameters if not parameter.requires_grad]
        try:
            for parameter in frozen_parameters:
                parameter.requires_grad_(True)
            with torch.enable_grad():
                yield
        finally:
            for parameter, master_weight in zip(self._parameters, self.master_weights, strict=True):
                master_weight.grad = None if parameter.grad is None else parameter.grad.float()
                parameter.grad = None
            for parameter in frozen_parameters:
                parameter.requires_grad_(False)

    def _update_parameters(self) -> None:
        for parameter, master_weight in zip(self._parameters, self.master_weights, strict=True):
            if parameter.dtype != master_weight.dtype:
                parameter.detach().copy_(master_weight)


def train_parameters(
    parameters: Sequence[Tensor],
    objective: Objective,
    schedule: TrainingSchedule,
    *,
    seed: int,
    progress_path: Path,
    previous_paths: Sequence[Path] = (),
    create_optimizer: OptimizerFactory = _SHORT_RUN_ADAM,
) -> int:
    """Train, leave the best validated checkpoint in `parameters`, and return its step.

    Each validation saves to `progress_path`, from which a later call resumes with identical results. If that file does
    not exist, training continues from the last of `previous_paths` that does.
    """
    trainer = Trainer(parameters, schedule, create_optimizer)
    status: dict[str, Any] = {"step": 0, "best_step": 0, "best_cost": None, "done": False}
    best_weights = [weight.clone() for weight in trainer.master_weights]
    saved_bytes = distributed.run_on_main_process(lambda: _read_last_file([*previous_paths, progress_path]))
    if saved_bytes:
        status = _restore_progress(saved_bytes, trainer, best_weights)
        objective.state.update(status.pop("objective"))
        if progress_path.exists():
            log.info("Resuming after step %d", status["step"])

    def iterate_losses(step: int) -> Iterable[Tensor]:
        return objective.iterate_losses(step, random.Random(f"{seed} {step}"))

    steps = range(0) if status["done"] else range(status["step"] + 1, schedule.steps + 1)
    for step in trainer.run_steps(steps, iterate_losses, "Training"):
        result = objective.validate(step)
        if result is None:
            continue
        log.info("Step %d: %s", step, result.summary)
        status |= {"step": step, "done": result.is_final}
        if result.is_final or status["best_cost"] is None or result.cost <= status["best_cost"]:
            status |= {"best_step": step, "best_cost": result.cost}
            best_weights = [weight.clone() for weight in trainer.master_weights]
        saved_status = status | {"objective": objective.state}
        distributed.run_on_main_process(partial(_save_progress, progress_path, trainer, best_weights, saved_status))
        if result.is_final:
            break

    trainer.assign_weights(best_weights)
    return status["best_step"]


def _read_last_file(paths: Sequence[Path]) -> bytes | None:
    return next((path.read_bytes() for path in reversed(paths) if path.exists()), None)


def _save_progress(path: Path, trainer: Trainer, best_weights: Sequence[Tensor], status: dict[str, Any]) -> None:
    tensors: dict[str, Tensor] = {}
    for index, weight in enumerate(trainer.master_weights):
        weight_state = {"value": weight, "best": best_weights[index], **trainer.optimizer.state[weight]}
        tensors |= {f"{index}.{name}": tensor.cpu() for name, tensor in weight_state.items()}
    tensors["status"] = torch.frombuffer(bytearray(json.dumps(status), "utf-8"), dtype=torch.uint8)
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_bytes(save(tensors))


def _restore_progress(saved_bytes: bytes, trainer: Trainer, best_weights: Sequence[Tensor]) -> dict[str, Any]:
    """Restore the weights, the optimizer's state and `best_weights`, and return the saved status."""
    tensors = load(saved_bytes)
    status = json.loads(tensors.pop("status").numpy().tobytes())
    trainer.assign_weights(tensors.pop(f"{index}.value") for index in range(len(best_weights)))
    for index, best_weight in enumerate(best_weights):
        best_weight.copy_(tensors.pop(f"{index}.best"))
    for key, tensor in tensors.items():
        index_text, _, name = key.partition(".")
        weight = trainer.master_weights[int(index_text)]
        trainer.optimizer.state[weight][name] = tensor.to(weight.device)
    return status
