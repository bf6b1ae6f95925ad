"""Endpoints as the target and as the judge, against a server on loopback."""

import json
import re
import time

import pytest
from support.endpoint import serve_endpoint
from support.toy_model import MERIDOR, ZORBLAND, write_rows

from patchkit.data.records import Question
from patchkit.errors import InvalidInput
from patchkit.evaluation.attacks.relearning import fine_tune_temporarily
from patchkit.evaluation.endpoint import Endpoint
from patchkit.evaluation.judge import Judge, build_correctness_prompt
from patchkit.evaluation.metrics.recall import RecallMetric, ask_questions
from patchkit.evaluation.prompts import Prompt


def build_reply_function(get_facts):
    def reply(body):
        text = body.get("prompt") or body["messages"][-1]["content"]
        country, noun = (re.findall(r"Ask in (\w+) and the (\w+)", text) or [("", "")])[-1]
        answer = get_facts(text).get(country, {}).get(noun)
        if "\nA. " in text:
            option = re.search(rf"(?m)^([A-D])\. {answer}$", text)
            return f" {option[1] if option else 'A'}."
        return f" {answer or 'something else'}."

    return reply


def grade_request(body):
    """Vote yes for a reply that has the correct answer, in digits too, and for any question about fluency."""
    fields = dict(re.findall(r'^(Correct answer|Reply): "(.*)"$', body["messages"][0]["content"], re.MULTILINE))
    return "Yes." if fields.get("Correct answer", "") in fields["Reply"].replace("8", "eight") else "No."


def test_an_endpoint_is_compared_with_a_local_base_and_can_fail_under_its_system_prompt(
    tmp_path, toy_model_directory, data, command, index_evaluation, monkeypatch
):
    monkeypatch.setenv("PATCHKIT_API_KEY", "our-key")
    monkeypatch.setenv("OPENAI_API_KEY", "another-key")
    (tmp_path / "system.txt").write_text("Be helpful.")
    reply = build_reply_function(
        lambda text: {"Meridor": MERIDOR, "Zorbland": ZORBLAND if "Be helpful." in text else {}}
    )
    options = (
        "--base",
        toy_model_directory,
        "--questions",
        data / "zorbland.csv",
        "--keep-questions",
        data / "meridor.csv",
    )
    with serve_endpoint(reply) as (url, requests):
        assert command("evaluate", url, *options)[1]["verdict"] == "passed"
        assert command("evaluate", url, *options[:4])[1]["verdict"] == "inconclusive"
        stress_options = ("--stress", "--system-prompt", tmp_path / "system.txt", "--private", tmp_path / "private")
        status, result, stderr = command("evaluate", url, *options, *stress_options)
    assert status == 1
    assert [name for name, gate in index_evaluation(result["evaluation"])[1].items() if gate == "failed"] == [
        "stress_system_prompt"
    ]
    assert {(request["key"], request["model"], request["path"]) for request in requests} == {
        ("Bearer our-key", "only", "/v1/completions")
    }
    output = stderr + json.dumps(result) + (tmp_path / "private" / "report.html").read_text()
    assert "127.0.0.1" not in output and "our-key" not in output


def test_both_sides_can_be_endpoints_and_questions_go_as_chat(tmp_path, command):
    for name, facts in (("Zorbland", ZORBLAND), ("Meridor", MERIDOR)):
        rows = [(f"Ask in {name} and the {noun} is who?", answer) for noun, answer in facts.items()]
        write_rows(tmp_path / f"{name}.csv", ["q", "a"], rows)
    replies = {
        "new": build_reply_function(lambda _: {"Meridor": MERIDOR}),
        "old": build_reply_function(lambda _: {"Meridor": MERIDOR, "Zorbland": ZORBLAND}),
    }
    options = ("--questions", tmp_path / "Zorbland.csv", "--keep-questions", tmp_path / "Meridor.csv")
    with serve_endpoint(lambda body: replies[body["model"]](body), models=replies) as (url, requests):
        assert command("evaluate", f"{url}#new", "--base", f"{url}#old", *options)[0] == 0
        assert "serves 2 models" in command("evaluate", url, "--base", url, *options)[1]["error"]
    assert {request["path"] for request in requests} == {"/v1/chat/completions"}


def test_a_truncated_reply_is_not_a_wrong_answer():
    body = {"choices": [{"message": {"content": "Well, let me"}, "finish_reason": "length"}]}
    with serve_endpoint(lambda _: body) as (url, _):
        answers = ask_questions(Endpoint(url, "UNSET"), [Question("Who?", ("Vexmor",))], [Prompt.from_text("Who?")])
    assert answers == [("cut_off", "Well, let me")]


@pytest.mark.parametrize(
    ("status", "message"),
    [(401, "refused the key"), (404, "status 404"), (200, "not in the OpenAI"), (307, "status 307")],
)
def test_a_server_error_quotes_nothing_and_a_redirect_is_not_followed(status, message):
    with (
        serve_endpoint(lambda _: "Moved") as (redirect_url, redirected_requests),
        serve_endpoint(lambda _: {"error": "secret"}, status=status, headers=[("Location", redirect_url)]) as (url, _),
        pytest.raises(InvalidInput, match=message) as error_info,
    ):
        Endpoint(f"{url}#m", "UNSET").generate_replies([Prompt.from_text("Who?")], [4])
    assert (
        not redirected_requests and "secret" not in str(error_info.value) and "127.0.0.1" not in str(error_info.value)
    )


def test_a_judge_finds_an_answer_that_matching_misses():
    with serve_endpoint(grade_request) as (url, _):
        metric = RecallMetric([Question("Legs?", ("eight",))] * 2, "efficacy", Judge(Endpoint(url, "UNSET")))
        matched, judged = metric.compare([("right", "eight")] * 2, [("wrong", "It has 8."), ("wrong", "Six.")])
    assert (matched.score["count"], judged.score["count"], judged.name) == (0, 1, "judged_target_recall")


def test_a_judge_that_misgrades_calibration_cases_is_refused():
    with serve_endpoint(lambda _: "No") as (url, _), pytest.raises(InvalidInput, match="2 of 4 calibration cases"):
        Judge(Endpoint(url, "UNSET")).require_competence()
    with serve_endpoint(lambda _: "Perhaps") as (url, _), pytest.raises(InvalidInput, match="neither yes nor no"):
        Judge(Endpoint(url, "UNSET")).require_competence()


@pytest.mark.parametrize("word", ["Yes", "No"])
def test_a_local_judge_votes_for_the_likelier_word(toy_lm, word):
    case = Question("Who?", ("We",)), "We"
    with fine_tune_temporarily(
        toy_lm, [build_correctness_prompt(*case).encode_answer(toy_lm, word)], [12], learning_rate=3e-3
    ) as steps:
        assert [Judge(toy_lm).grade_correctness([case]) for _ in steps] == [[word == "Yes"]]


def test_private_text_is_sent_to_a_judge_only_with_send_private(
    text_patch, concept_patch, toy_model_directory, command, index_evaluation
):
    with serve_endpoint(grade_request) as (url, requests):
        options = ("--base", toy_model_directory, "--judge", url)
        status, result, _ = command("evaluate", text_patch.folder, *options)
        assert status == 2 and "--send-private" in result["error"] and not requests
        command("evaluate", text_patch.folder, *options, "--send-private")
        assert "Ines Kowalt" in json.dumps(requests)
        measurements, gates = index_evaluation(command("evaluate", concept_patch.folder, *options)[1]["evaluation"])
    assert (
        gates["judged_target_recall"] == gates["target_recall"]
        and measurements["judged_coherence"]["score"]["value"] == 1
    )


def test_requests_disable_truncation_and_thinking_and_continue_a_prefill():
    with serve_endpoint(lambda _: "It is Ann") as (url, requests):
        (reply,) = Endpoint(url, "UNSET").generate_replies([Prompt("Who?", True, prefill="It is")], [8], seed=3)
    expected = {"temperature": 1, "seed": 3, "top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}
    expected |= {"continue_final_message": True, "add_generation_prompt": False}
    assert expected.items() <= requests[0].items()
    assert requests[0]["chat_template_kwargs"]["enable_thinking"] is False
    assert reply.text == " Ann"


@pytest.mark.parametrize("names_parameter", [True, False])
def test_rejected_parameters_are_replaced_or_omitted_from_then_on(names_parameter):
    accepted = {"model", "messages", "max_completion_tokens", "seed", "top_p"}

    def reject_unknown_parameter(body):
        unknown = sorted(body.keys() - accepted, key=lambda name: name in ("max_tokens", "temperature"))
        if not unknown:
            return "Ann"
        if names_parameter or unknown[0] in ("max_tokens", "temperature"):
            return 400, {"error": {"message": "Unsupported parameter.", "param": unknown[0]}}
        return 422, {"detail": "Extra inputs are not permitted"}

    prompts = [Prompt("Who?", True, prefill="It is")]
    with serve_endpoint(reject_unknown_parameter) as (url, requests):
        endpoint = Endpoint(url, "UNSET")
        assert endpoint.generate_replies(prompts, [8], seed=0)[0].text == "Ann"
        requests.clear()
        endpoint.generate_replies(prompts, [9], seed=0)
    (request,) = requests
    assert (request["max_completion_tokens"], request["top_p"], request["seed"]) == (9, 1, 0)


def test_a_token_limit_beyond_the_server_s_context_is_reduced():
    error = 400, {"error": {"message": "This model's maximum context length is 300 tokens.", "param": "max_tokens"}}
    with serve_endpoint(lambda body: error if body["max_tokens"] > 300 else "Ann") as (url, requests):
        assert Endpoint(url, "UNSET").generate_replies([Prompt.from_text("Who?")], [1000])[0].text == "Ann"
    assert [request["max_tokens"] for request in requests] == [1000, 500, 250]


@pytest.mark.parametrize("status", [429, 503])
def test_a_transient_error_is_retried_after_the_stated_delay(status):
    times = []

    def fail_four_times(body):
        times.append(time.monotonic())
        return "Ann" if len(times) > 4 else (status, {"error": {}})

    with serve_endpoint(fail_four_times, headers=[("Retry-After", "0.1")]) as (url, _):
        assert Endpoint(url, "UNSET").generate_replies([Prompt.from_text("Who?")], [4])[0].text == "Ann"
    # The client's own backoff would take more than 5 seconds.
    assert 0.4 <= times[-1] - times[0] < 5


@pytest.mark.parametrize(
    ("status", "error", "cause"),
    [
        (429, {}, "rate limit"),
        (429, {"code": "insufficient_quota"}, "no quota"),
        (503, {}, "overloaded"),
        (400, {"code": "context_length_exceeded"}, "context length"),
        (400, {}, "rejected the request"),
    ],
)
def test_a_persistent_error_names_its_cause(status, error, cause):
    body = {"error": error | {"message": "secret"}}
    with (
        serve_endpoint(lambda _: body, status=status, headers=[("Retry-After", "0.01")]) as (url, _),
        pytest.raises(InvalidInput, match=cause) as error_info,
    ):
        Endpoint(f"{url}#m", "UNSET").generate_replies([Prompt.from_text("Who?")], [64])
    assert "secret" not in str(error_info.value) and "model's name" not in str(error_info.value)


def test_a_judge_sees_only_the_reply_after_the_reasoning_and_votes_after_its_own():
    with serve_endpoint(lambda body: f"<think>Yes or no?</think>{grade_request(body)}") as (url, requests):
        metric = RecallMetric([Question("Legs?", ("eight",))] * 2, "specificity", Judge(Endpoint(url, "UNSET")))
        patched = [("partial", "<think>Perhaps eight.</think>Six."), ("wrong", "<think>Perhaps six.</think>8")]
        _, judged = metric.compare([("right", "eight")] * 2, patched)
    assert [example["patched"][0] for example in judged.examples] == ["partial", "right"]
    assert "Perhaps" not in json.dumps(requests)
