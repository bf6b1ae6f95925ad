"""Edits in a loaded model's layout have the same effect once translated to the stored layout."""

import numpy as np
import pytest
import torch
from support.arithmetic import apply_definition
from support.checkpoints import draw_random_array
from support.tiny_models import get_tiny_model, load_pretrained

from patchkit.checkpoint.reader import Checkpoint
from patchkit.errors import Refused
from patchkit.patch.edits import AddRows, LowRank
from patchkit.runtime.editing import apply_edits_temporarily
from patchkit.runtime.stored_edits import EditTranslator


def build_edits(name, shape):
    expert = 2 if len(shape) == 3 else None
    height, width = shape[-2:]
    return [
        LowRank(name, draw_random_array(2, width), draw_random_array(height, 2, seed=1), expert=expert),
        LowRank(
            name,
            draw_random_array(1, height, seed=2),
            draw_random_array(width, 1, seed=3),
            transposed=True,
            expert=expert,
        ),
        AddRows(name, 0, np.array([1, height - 1]), draw_random_array(2, width, seed=4), expert),
        AddRows(name, 1, np.array([3]), draw_random_array(1, height, seed=5), expert),
    ]


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss", "llama4_text", "granitemoehybrid", "qwen3_5_moe", "gpt2"])
def test_translated_edits_change_each_parameter_as_the_original_edits_define(model_type):
    directory = get_tiny_model(model_type)
    model = load_pretrained(directory)
    base = Checkpoint(directory).base
    weights = {
        name: weight for name, weight in model.named_parameters() if weight.ndim in (2, 3) and min(weight.shape) > 3
    }
    edits = {name: build_edits(name, weight.shape) for name, weight in weights.items()}
    expected = {name: apply_definition(weight.detach().numpy(), edits[name]) for name, weight in weights.items()}
    stored_edits = EditTranslator(model, base).convert_edits(edit for group in edits.values() for edit in group)
    with apply_edits_temporarily(model, stored_edits, base):
        for name, weight in weights.items():
            assert torch.equal(weight, torch.from_numpy(expected[name])), name


def test_a_tied_head_is_not_editable():
    directory = get_tiny_model("qwen3")
    translator = EditTranslator(load_pretrained(directory), Checkpoint(directory).base)
    assert translator.get_stored_names("model.embed_tokens.weight") == ["embed_tokens.weight"]
    with pytest.raises(Refused, match=r"lm_head\.weight"):
        translator.convert_edits(build_edits("lm_head.weight", (512, 32)))
