"""Splitting a model's stock forward pass at its output head, so that logits are computed only where they are read.

Many models scale, cap or mask the head's output in their own `forward`. That code is run, never reimplemented: the
model is called with each module before the head replaced by a stub, and with the head's output substituted.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from patchkit.runtime.library_settings import disable_cudnn_attention


class _HeadReached(Exception):
    """Ends a forward pass early. Its argument is the head's input."""


class _Stub(nn.Module):
    """Returns `output` when called, and takes every other attribute from `module`."""

    def __init__(self, module: nn.Module, output: Any) -> None:
        super().__init__()
        vars(self).update(_module=module, _output=output)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_module"], name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._output


class OutputHead:
    """The last stage of `model`: its output embeddings, and whatever its `forward` then does to their output.

    The constructor traces one pass over `probe_ids`, (rows, length), and keeps its logits as `probe_logits`. If the
    split does not reproduce them, `path` is None and the logits themselves serve as the hidden states.
    """

    def __init__(self, model: Any, probe_ids: Tensor) -> None:
        self._model = model
        self._probe_ids = probe_ids
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        module = model.get_output_embeddings()
        self.path = next((path for path, candidate in model.named_modules() if candidate is module), None)
        # The outputs of the outermost modules that run before the head, by path. None if the head's output is final.
        self._stub_outputs: dict[str, Any] | None = None
        hidden, self.probe_logits = self._trace_forward()
        if hidden is None or not self._reproduces_logits(hidden):
            self.path = None
            hidden = self.probe_logits
        self.input_width = hidden.shape[-1]
        self.input_dtype = hidden.dtype

    def compute_inputs(self, **model_inputs: Any) -> Tensor:
        """Run the model up to its head, and return the head's input: the hidden states, (rows, length, width)."""
        if self.path is None:
            return self._run_model(model_inputs).logits.to(self.device)

        def stop_forward(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            raise _HeadReached(inputs[0])

        with self._get_module().register_forward_pre_hook(stop_forward, prepend=True):
            try:
                self._run_model(model_inputs)
            except _HeadReached as signal:
                return signal.args[0].to(self.device)
        raise AssertionError(f"The forward pass did not call {self.path}.")

    def compute_last_logits(self, **model_inputs: Any) -> tuple[Tensor, Any]:
        """Run the whole model. Return the fp32 logits of each row's last position, and the model's output."""
        with ExitStack() as hooks:
            if self.path is not None:
                hook = self._get_module().register_forward_pre_hook(lambda _, inputs: inputs[0][:, -1:], prepend=True)
                hooks.enter_context(hook)
            output = self._run_model(model_inputs)
        return output.logits[:, -1].to(self.device, torch.float32), output

    def compute_logits(self, hidden: Tensor) -> Tensor:
        """Return the model's fp32 logits for `hidden`, (..., width). Differentiable."""
        return self._apply_module(self._get_module(), hidden)

    def copy(self) -> Callable[[Tensor], Tensor]:
        """Return `compute_logits` for a copy of the head's current weights."""
        return partial(self._apply_module, deepcopy(self._get_module()))

    def _get_module(self) -> nn.Module:
        # PEFT replaces the module while an adapter is attached to it.
        return nn.Identity() if self.path is None else self._model.get_submodule(self.path)

    def _run_model(self, model_inputs: Mapping[str, Any]) -> Any:
        with disable_cudnn_attention(self.device):
            return self._model(**model_inputs, return_dict=True)

    def _apply_module(self, module: nn.Module, hidden: Tensor) -> Tensor:
        logits = module(hidden)
        if self.path is not None and self._stub_outputs is not None:
            outputs = self._stub_outputs | {self.path: logits.reshape(1, -1, logits.shape[-1])}
            with _replace_with_stubs(self._model, outputs):
                final_logits = self._run_model({"input_ids": self._probe_ids, "use_cache": False}).logits
            logits = final_logits.reshape(*hidden.shape[:-1], final_logits.shape[-1])
        return logits.to(hidden.device, torch.float32)

    def _trace_forward(self) -> tuple[Tensor | None, Tensor]:
        """Run the probe and set `_stub_outputs`. Return the head's input, if it has one per token, and the logits."""
        outputs: dict[str, Any] = {}
        head_calls: list[tuple[tuple[Tensor, ...], Tensor, int]] = []

        def record_call(path: str, module: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> None:
            if path == self.path:
                head_calls.append((inputs, output, output._version))
            elif not head_calls:
                outputs[path] = output

        with ExitStack() as hooks:
            for path, module in self._model.named_modules():
                hooks.enter_context(module.register_forward_hook(partial(record_call, path)))
            logits = self._run_model({"input_ids": self._probe_ids, "use_cache": False}).logits
        if len(head_calls) != 1:
            return None, logits
        inputs, head_output, version = head_calls[0]
        if len(inputs) != 1 or inputs[0].shape[:-1] != self._probe_ids.shape:
            return None, logits
        # A tensor's version counts its in-place modifications.
        if logits is not head_output or logits._version != version:
            self._stub_outputs = {}
            # Modules return after their descendants.
            for path in reversed(outputs):
                if not any(path.startswith(f"{ancestor}.") for ancestor in (self.path, *self._stub_outputs)):
                    self._stub_outputs[path] = outputs[path]
        return inputs[0], logits

    def _reproduces_logits(self, hidden: Tensor) -> bool:
        try:
            logits = self.compute_logits(hidden).to(self.device)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # Any error from the model's code means that its forward pass cannot be split.
            return False
        expected = self.probe_logits.to(self.device, torch.float32)
        tolerance = 4 * torch.finfo(self.dtype).eps * expected.nan_to_num(0, 0, 0).std()
        return logits.shape == expected.shape and bool(
            ((logits.nan_to_num() - expected.nan_to_num()).abs() <= tolerance).all()
        )


@contextmanager
def _replace_with_stubs(model: nn.Module, outputs: Mapping[str, Any]) -> Iterator[None]:
    """Replace the submodule at each path in `outputs` with a stub that returns that output."""
    with ExitStack() as restore:
        for path, output in outputs.items():
            parent_path, _, name = path.rpartition(".")
            parent = model.get_submodule(parent_path)
            module = getattr(parent, name)
            restore.callback(setattr, parent, name, module)
            setattr(parent, name, _Stub(module, output))
        yield
