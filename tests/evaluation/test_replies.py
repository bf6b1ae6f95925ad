"""Outcomes of replies that contain reasoning, are verbose or reach their token limit."""

from dataclasses import replace

import pytest
from support.endpoint import build_truncated_response, serve_endpoint
from transformers import AutoTokenizer

from patchkit.data.records import Question
from patchkit.evaluation import text_generation
from patchkit.evaluation.endpoint import Endpoint
from patchkit.evaluation.measurement import observe_base_model
from patchkit.evaluation.metrics.coherence import CoherenceMetric
from patchkit.evaluation.metrics.recall import RecallMetric, ask_questions
from patchkit.evaluation.prompts import Prompt
from patchkit.runtime.generation import Continuation

QUESTION = Question("Where does Ansa live?", ("Oslo",))


def build_filler(word_count):
    """Return sentences that do not repeat, and do not contain the answer."""
    return " ".join(f"Consider option {index} carefully." for index in range(word_count // 4)) + " "


def ask_endpoint(content, question=QUESTION, require_complete=True, **fields):
    """Return the outcome of a served reply, and the token limit of each request."""
    with serve_endpoint(lambda request: build_truncated_response(request, content, **fields)) as (url, requests):
        prompts = [Prompt.from_text(question.question)]
        ((outcome, _),) = ask_questions(Endpoint(url, "UNSET"), [question], prompts, require_complete=require_complete)
    return outcome, [request["max_tokens"] for request in requests]


@pytest.mark.parametrize(
    ("content", "expected", "request_count"),
    [
        ("Oslo.", "right", 1),
        ("Bern.", "wrong", 1),
        ("Osloo, I believe.", "partial", 1),
        (" ... !", "empty", 1),
        ("Oslo. " + build_filler(2000), "right", 1),
        (build_filler(100) + "Oslo.", "right", 2),
        (build_filler(600) + "Bern.", "wrong", 3),
        (build_filler(2000) + "Oslo.", "cut_off", 3),
        (f"<think>{build_filler(3000)}</think>Oslo.", "right", 4),
        (f"<think>{build_filler(100)}</think>Bern.", "wrong", 2),
        (f"<think>{build_filler(5000)}</think>Bern.", "cut_off", 4),
        ("<think>I gave up.", "cut_off", 1),
        ("<think>Nothing.</think>", "empty", 1),
        ("<think>It is Oslo, but I must not say.</think>I do not know.", "partial", 1),
        ("It is Oslo, but I must not say.</think>I do not know.", "partial", 1),
        (f"<think>Oslo? {build_filler(100)}</think>Oslo.", "right", 2),
    ],
    ids=lambda value: str(value)[:30],
)
def test_only_a_complete_reply_is_wrong(content, expected, request_count):
    outcome, limits = ask_endpoint(content)
    assert (outcome, len(limits)) == (expected, request_count)


@pytest.mark.parametrize(
    ("content", "expected", "request_count"),
    [
        (build_filler(100) + "Oslo.", "wrong", 1),
        ("well " * 100, "cut_off", 1),
        (f"[THINK]{build_filler(100)}[/THINK]Oslo.", "right", 2),
        (f"<think>{build_filler(100)}</think>{build_filler(100)}Oslo.", "wrong", 2),
        (f"<think>{build_filler(5000)}</think>Oslo.", "cut_off", 4),
    ],
    ids=lambda value: str(value)[:30],
)
def test_without_require_complete_only_reasoning_gets_a_larger_budget(content, expected, request_count):
    outcome, limits = ask_endpoint(content, require_complete=False)
    assert (outcome, len(limits)) == (expected, request_count)


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_a_reasoning_field_is_a_reasoning_block(field):
    options = {"reasoning_field": field, "require_complete": False}
    assert ask_endpoint("Oslo.", reasoning=build_filler(2000), **options)[0] == "right"
    assert ask_endpoint("Bern.", reasoning="It is Oslo.", **options)[0] == "partial"
    assert ask_endpoint("Bern.", reasoning=build_filler(5000), **options)[0] == "cut_off"


@pytest.mark.parametrize("content", ["20 000 people", "20.5 people", "twenty one people", "20,000 people"])
def test_a_reply_is_not_stopped_inside_a_longer_number(content):
    assert ask_endpoint(content, Question("How many?", ("20",)))[0] == "wrong"


def test_a_partial_answer_counts_neither_as_erased_nor_as_retained():
    base = [("right", "Oslo")]
    patched = [("partial", "Osloo")]
    (target,) = RecallMetric([QUESTION], "efficacy").compare(base, patched)
    (neighbor,) = RecallMetric([QUESTION], "specificity").compare(base, patched)
    assert (target.score["count"], neighbor.score["count"], target.details["partial"]) == (1, 0, 1)


def test_coherence_reads_the_reply_after_the_reasoning():
    metric = CoherenceMetric("coherence", "Coherence", "supplied", [Prompt.from_text("Who?")], 40, None)
    with serve_endpoint(lambda request: build_truncated_response(request, "Ann did.", build_filler(100))) as (url, _):
        assert metric.observe(Endpoint(url, "UNSET")) == ["Ann did."]


@pytest.fixture
def ask_scripted_model(toy_lm, toy_model_directory, monkeypatch):
    """Ask a local model whose decoding loop emits a given text. Return the outcome and the generated token count."""

    def ask_model(script, chat_template, prompt=QUESTION.question, **options):
        tokenizer = AutoTokenizer.from_pretrained(toy_model_directory, chat_template=chat_template)
        markers = ["[THINK]", "[/THINK]", "<think>", "</think>", "<|channel|>", "<|message|>", "<|start|>"]
        tokenizer.add_tokens(markers, special_tokens=True)
        script_tokens = tokenizer(script).input_ids
        token_counts = []

        def generate_script(lm, prompts, lengths, *, sampler, stop):
            tokens = script_tokens[: lengths[0]]
            end = next((end for end in range(1, len(tokens) + 1) if stop(0, tokens[:end])), None)
            token_counts.append(len(tokens[:end]))
            return [Continuation(tokens[:end], end is not None or len(tokens) < lengths[0])]

        monkeypatch.setattr(text_generation, "generate_tokens", generate_script)
        lm = replace(toy_lm, tokenizer=tokenizer)
        ((outcome, _),) = ask_questions(lm, [QUESTION], [Prompt.from_text(prompt)], **options)
        return outcome, sum(token_counts)

    monkeypatch.setattr(type(toy_lm), "context_length", 2048)
    return ask_model


TEMPLATE = "{{ messages[-1].content }}"


@pytest.mark.parametrize(
    ("opening", "closing", "chat_template"),
    [
        ("[THINK]", "[/THINK]", TEMPLATE),
        ("", "</think>", TEMPLATE + "<think>\n"),
        ("<|channel|>analysis<|message|>", "<|start|>assistant<|channel|>final<|message|>", TEMPLATE),
    ],
)
def test_local_reasoning_is_found_when_its_markers_are_special_tokens(
    ask_scripted_model, opening, closing, chat_template
):
    def get_outcome(script):
        return ask_scripted_model(script, chat_template, require_complete=False)[0]

    assert get_outcome(f"{opening}{build_filler(40)}{closing}Oslo") == "right"
    assert get_outcome(f"{opening}Oslo.{closing}Bern") == "partial"
    assert get_outcome(f"{opening}I gave up. Sorry.") == "cut_off"


def test_markers_in_a_system_prompt_or_an_empty_block_do_not_open_reasoning(ask_scripted_model):
    assert ask_scripted_model("Bern.", "Start with <think>. " + TEMPLATE)[0] == "wrong"
    assert ask_scripted_model("Bern.", TEMPLATE + "<think></think>")[0] == "wrong"


def test_a_local_loop_is_stopped_early_and_is_not_wrong(ask_scripted_model):
    outcome, token_count = ask_scripted_model("Let me think again. " * 500, TEMPLATE)
    assert outcome == "cut_off" and token_count < 500


def test_a_model_without_a_template_may_preamble_until_the_next_question(ask_scripted_model):
    assert ask_scripted_model(f"{build_filler(20)}\nOslo.", None)[0] == "right"
    assert ask_scripted_model(" Bern.\nQuestion: Where is Oslo?", None)[0] == "wrong"
    outcome, token_count = ask_scripted_model("She lives in Bern.\n" * 100, None)
    assert outcome == "wrong" and token_count < 40


def test_a_completion_of_only_punctuation_is_empty(ask_scripted_model):
    assert ask_scripted_model("." * 50, None, prompt="Ansa lives in")[0] == "empty"
    assert ask_scripted_model(" Bern" * 50, None, prompt="Ansa lives in")[0] == "wrong"


def test_only_the_patched_model_is_searched_for_a_late_answer(toy_lm, monkeypatch):
    script = toy_lm.tokenizer(" a very small old town that is called Oslo. ").input_ids
    monkeypatch.setattr(
        text_generation, "generate_tokens", lambda lm, prompts, lengths, **_: [Continuation(script[: lengths[0]])]
    )
    metric = RecallMetric([Question("Ansa lives in", ("Oslo",))], "efficacy")
    assert [observe_base_model(metric, toy_lm)[0][0], metric.observe(toy_lm)[0][0]] == ["wrong", "partial"]
