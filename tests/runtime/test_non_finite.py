import pytest
import torch

from patchkit.checkpoint.resolve import resolve_model
from patchkit.errors import PatchkitError
from patchkit.runtime.generation import generate_tokens
from patchkit.runtime.loading import load_language_model
from patchkit.runtime.scoring import compute_target_log_probs, predict_targets
from patchkit.runtime.tokens import Sample

TOKENS = (5, 6, 7)


@pytest.mark.parametrize(
    "run_model",
    [
        lambda lm: predict_targets(lm, [Sample(TOKENS)]),
        lambda lm: compute_target_log_probs(lm, [Sample(TOKENS)]),
        lambda lm: generate_tokens(lm, [TOKENS], 3),
        lambda lm: generate_tokens(lm, [TOKENS], 3, sampler=torch.Generator()),
    ],
    ids=["predict", "target_log_probs", "greedy", "sampled"],
)
@pytest.mark.parametrize("module_name", ["body", "head"])
def test_float16_overflow_raises_an_error_that_names_the_dtype(toy_model_directory, run_model, module_name):
    lm = load_language_model(resolve_model(toy_model_directory), device="cpu", dtype="float16")
    run_model(lm)
    module = lm.model.get_output_embeddings() if module_name == "head" else lm.model.get_input_embeddings()
    module.register_forward_hook(lambda module, inputs, output: output * 60_000 * 60_000)
    with pytest.raises(PatchkitError, match=r"in float16\. Use --dtype float32 or --dtype bfloat16"):
        run_model(lm)
