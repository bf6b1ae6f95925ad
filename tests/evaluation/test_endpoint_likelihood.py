"""Reading log-likelihoods from servers that force a token with `logit_bias`."""

import pytest
from support.endpoint import serve_endpoint

from patchkit.evaluation.endpoint import Endpoint
from patchkit.evaluation.prompts import Prompt
from patchkit.evaluation.text_generation import LocalGenerator

PROMPT = Prompt("In Zorbland the king is called", is_request=False)
ANSWER = "Vexmor the Great"


@pytest.mark.parametrize(
    ("logprobs", "text", "expected_per_token"),
    [
        pytest.param({"content": [{"logprob": -2.0}]}, None, -2.0, id="llama.cpp"),
        pytest.param({"token_logprobs": [-2.0]}, None, -2.0, id="vLLM"),
        pytest.param({"token_logprobs": [-1e-6]}, None, None, id="probabilities after the bias"),
        pytest.param({"token_logprobs": [-2.0]}, "other", None, id="the bias is ignored"),
        pytest.param(None, None, None, id="no probabilities"),
    ],
)
def test_only_unbiased_probabilities_of_the_forced_token_count(toy_lm, logprobs, text, expected_per_token):
    def build_response(request):
        (token,) = map(int, request["logit_bias"])
        return {"choices": [{"text": text or toy_lm.tokenizer.decode([token]), "logprobs": logprobs}]}

    with serve_endpoint(build_response) as (url, _):
        scores = Endpoint(url, "UNSET_KEY", LocalGenerator(toy_lm)).score_answers([(PROMPT, ANSWER)])
    token_count = len(PROMPT.encode_answer(toy_lm, ANSWER).targets)
    assert scores == [expected_per_token and expected_per_token * token_count]


def test_a_server_that_rejects_the_request_is_asked_once(toy_lm):
    with serve_endpoint(lambda _: (400, {"error": {"message": "logit_bias"}})) as (url, requests):
        scores = Endpoint(url, "UNSET_KEY", LocalGenerator(toy_lm)).score_answers([(PROMPT, ANSWER)] * 3)
    assert (scores, len(requests)) == ([None] * 3, 1)
