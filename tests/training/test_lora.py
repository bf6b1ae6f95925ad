from collections import Counter

import pytest
import torch
from peft import LoraConfig, get_peft_model
from support.tiny_models import load_tiny_model

from patchkit.runtime.tokens import Sample
from patchkit.training.lora import (
    MAX_EXPERTS_PER_LAYER,
    attach_lora_adapter,
    select_frequent_experts,
    select_projections,
)

pytestmark = pytest.mark.usefixtures("one_thread")


def test_a_seed_gives_the_initial_factors_of_peft():
    lm = load_tiny_model("llama")
    with attach_lora_adapter(lm, select_projections(lm, ["v_proj", "down_proj"]), 2, 4, seed=3) as adapter:
        factors = [layer.a for layer in adapter.layers]
    torch.manual_seed(3)
    model = get_peft_model(lm.model, LoraConfig(r=2, target_modules=["v_proj", "down_proj"]))
    torch.testing.assert_close(factors, [value for name, value in model.named_parameters() if "lora_A" in name])


def test_only_the_experts_that_scored_positions_use_most_are_adapted():
    lm = load_tiny_model("qwen2_moe", num_experts=64)
    tokens = tuple(range(100, 200))
    counts = Counter()
    experts_module = lm.model.model.layers[1].mlp.experts
    with experts_module.register_forward_pre_hook(lambda _, args: counts.update(args[1][39:].flatten().tolist())):
        lm.model(input_ids=torch.tensor([tokens[:-1]]))
    candidates = select_projections(lm, ["down_proj"])
    projections = select_frequent_experts(lm, candidates, [Sample(tokens, start=40)])
    shared_expert, *experts = [projection.expert for projection in projections if projection.layer == 1]
    assert shared_expert is None
    assert len(experts) == MAX_EXPERTS_PER_LAYER < len(counts)
    assert sorted(counts[expert] for expert in experts) == sorted(counts.values())[-MAX_EXPERTS_PER_LAYER:]
