"""Running low-rank edits beside the weights, as PEFT and vLLM do, so that nothing is rounded into them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from patchkit.patch.edits import LowRank
from patchkit.runtime.loading import LanguageModel


@contextmanager
def apply_edits_unmerged(lm: LanguageModel, edits: Sequence[LowRank]) -> Iterator[None]:
    def add(a: Tensor, b: Tensor, _: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return (output + inputs[0].float() @ a.T @ b.T).to(output.dtype)

    with ExitStack() as hooks:
        for edit in edits:
            module = lm.model.get_submodule(edit.module)
            a, b = (torch.tensor(factor, device=module.weight.device) for factor in (edit.a, edit.b))
            hooks.enter_context(module.register_forward_hook(partial(add, a, b)))
        yield
