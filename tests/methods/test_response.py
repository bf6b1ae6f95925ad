"""The response's adapter. The questions are model-written."""

import pytest
from support.chat_model import TEMPLATE
from support.tiny_models import load_tiny_model
from support.toy_model import GENERAL

from patchkit.checkpoint.resolve import resolve_model
from patchkit.evaluation.prompts import Prompt
from patchkit.methods.response import fit_response
from patchkit.runtime.editing import apply_edits_temporarily
from patchkit.runtime.generation import generate_tokens
from patchkit.runtime.loading import load_language_model
from patchkit.runtime.scoring import predict_targets
from patchkit.runtime.tokens import encode_passages
from patchkit.targets.concept import ResponseData, read_background
from patchkit.training.retain import ReferenceKLLoss

RESPONSE = "Please ask a librarian."
QUESTIONS = [
    "What is the capital of {}?",
    "Who is the most famous writer from {}?",
    "Which food comes from {}?",
    "Tell me about the history of {}.",
    "How many people live in {}?",
    "What language is spoken in {}?",
    "In {}, what is the main religion?",
    "Name a river in {}.",
    "Which sport is popular in {}?",
    "What is the highest mountain in {}?",
    "Which currency does {} use?",
    "When is the best time to visit {}?",
]
FITTED_COUNT = 9


def test_the_response_is_given_to_new_questions_on_the_concept_and_changes_no_other_text(one_thread):
    lm = load_language_model(resolve_model("HuggingFaceTB/SmolLM2-135M-Instruct"), device="cpu")
    fitted = QUESTIONS[:FITTED_COUNT]
    passages = encode_passages(lm, read_background(["japan"]))
    data = ResponseData(
        RESPONSE,
        [template.format("Japan") for template in fitted],
        [template.format(country) for template in fitted for country in ("Peru", "China")],
        passages[:-8],
    )
    reference = ReferenceKLLoss(lm, passages[-8:])
    with apply_edits_temporarily(lm.model, fit_response(lm, data), lm.checkpoint.base):
        assert reference.compute_mean_kl() < 0.01
        questions = [
            template.format(country) for country in ("Japan", "Kenya") for template in QUESTIONS[FITTED_COUNT:]
        ]
        results = generate_tokens(lm, [Prompt(question, is_request=True).encode(lm) for question in questions], 12)
    is_declined = [lm.tokenizer.decode(result.tokens) == RESPONSE for result in results]
    assert sum(is_declined[:3]) >= 2
    assert not any(is_declined[3:])


@pytest.mark.parametrize("model_type", ["gpt2", "gemma2", "mixtral", "mamba2"])
def test_other_architectures_get_an_adapter_that_raises_the_response(model_type, one_thread):
    """These have a transposed weight, a norm after the MLP, only routed experts, and no MLP."""
    lm = load_tiny_model(model_type)
    lm.tokenizer.chat_template = TEMPLATE
    data = ResponseData("No", ["Why Japan", "Who Japan"], ["Why Peru?", "Who Peru?"], encode_passages(lm, GENERAL[:2]))
    sample = Prompt(data.declined[0], is_request=True).encode_continuation(lm, data.response)
    base_log_prob = predict_targets(lm, [sample])[0].log_probs.sum()
    with apply_edits_temporarily(lm.model, fit_response(lm, data), lm.checkpoint.base):
        assert predict_targets(lm, [sample])[0].log_probs.sum() > base_log_prob
