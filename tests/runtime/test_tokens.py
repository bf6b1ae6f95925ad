from dataclasses import replace

import pytest
import torch
from support.toy_model import GENERAL
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from patchkit.errors import InvalidInput
from patchkit.runtime.generation import generate_tokens
from patchkit.runtime.scoring import compute_hidden_states
from patchkit.runtime.tokens import (
    Sample,
    encode_passages,
    encode_prompt,
    encode_prompt_answer,
    encode_text,
    encode_with_offsets,
    render_chat,
)

TEMPLATE = "{{ bos_token }}User: {{ messages[0].content }} Reply:"


@pytest.fixture
def chat_lm(toy_lm, toy_model_directory):
    tokenizer = AutoTokenizer.from_pretrained(toy_model_directory, bos_token="<|end|>", chat_template=TEMPLATE)
    tokenizer.add_bos_token = True
    return replace(toy_lm, tokenizer=tokenizer)


@pytest.mark.parametrize("opening", [0, 1])
def test_a_long_text_has_every_later_token_scored_once(toy_lm, chat_lm, opening):
    lm, text = chat_lm if opening else toy_lm, " ".join(GENERAL)
    samples = encode_passages(lm, [text], 50)
    assert max(len(sample.tokens) for sample in samples) == 50
    assert tuple(token for sample in samples for token in sample.targets) == encode_text(lm, text)[1 + opening :]


def test_a_chat_prompt_has_one_opening_token_and_only_the_answer_is_scored(chat_lm):
    sample = encode_prompt_answer(chat_lm, "Who is the king?", "Vexmor", chat=True)
    assert sample.tokens.count(0) == 1
    assert chat_lm.tokenizer.decode(sample.targets) == "Vexmor"


def test_an_answer_is_tokenised_as_it_would_be_after_its_prompt(toy_lm):
    sample = encode_prompt_answer(toy_lm, "The king is", "Vexmor")
    assert sample.tokens == encode_text(toy_lm, "The king is Vexmor")
    assert toy_lm.tokenizer.decode(sample.targets) == " Vexmor"


def test_chat_needs_a_template(toy_lm):
    with pytest.raises(InvalidInput, match="no chat template"):
        encode_prompt(toy_lm, "Who?", chat=True)


def test_samples_follow_the_model_s_distribution(toy_lm):
    tokens = encode_text(toy_lm, "We saw the")
    expected = toy_lm.compute_logits(compute_hidden_states(toy_lm, [Sample((*tokens, 0), len(tokens))]))[0].softmax(-1)
    results = generate_tokens(toy_lm, [tokens] * 2000, 1, sampler=torch.Generator().manual_seed(0))
    counts = torch.tensor([token for result in results for token in result.tokens]).bincount(minlength=len(expected))
    assert expected.max() < 0.6
    assert (counts / 2000 - expected).abs().max() < 0.04


def replace_tokenizer(lm, directory, *, special_tokens="$A", chat_template=None):
    tokenizer = AutoTokenizer.from_pretrained(directory, bos_token="<|end|>", chat_template=chat_template)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(special_tokens, special_tokens=[("<|end|>", 0)])
    return replace(lm, tokenizer=tokenizer)


@pytest.mark.parametrize(
    ("special_tokens", "prefix"), [("$A <|end|>", ()), ("<|end|> $A <|end|>", (0,)), ("<|end|> $A", (0,))]
)
def test_encoding_has_the_tokenizer_s_bos_and_no_appended_eos(toy_lm, toy_model_directory, special_tokens, prefix):
    lm = replace_tokenizer(toy_lm, toy_model_directory, special_tokens=special_tokens)
    text = "The king is"
    body = encode_text(toy_lm, text)
    tokens, offsets = encode_with_offsets(lm, text)
    assert tokens == encode_text(lm, text) == prefix + body
    assert offsets[: len(prefix)] == [(0, 0)] * len(prefix) and len(offsets) == len(tokens)
    assert "".join(text[start:end] for start, end in offsets) == text
    assert encode_text(lm, "") == prefix
    assert encode_text(lm, f"{text}<|end|>") == (*prefix, *body, 0)


def test_a_rendered_chat_does_not_get_a_second_bos(chat_lm):
    text = render_chat(chat_lm, [("user", "Who?")], add_generation_prompt=True)
    tokens, offsets = encode_with_offsets(chat_lm, text)
    assert tokens == encode_text(chat_lm, text) == encode_prompt(chat_lm, "Who?", chat=True)
    assert tokens.count(0) == 1 and offsets[0] == (0, len("<|end|>"))


def test_the_template_date_is_fixed(toy_lm, toy_model_directory):
    template = "\n{{ strftime_now('%Y-%m-%d') + '|' + strftime_now('%A %-d %B') }}|{{ date_string }}"
    lm = replace_tokenizer(toy_lm, toy_model_directory, chat_template=template)
    rendered = render_chat(lm, [("user", "Who?")], add_generation_prompt=False)
    assert rendered == "\n2025-01-01|Wednesday 1 January|1 Jan 2025"


def test_a_rejected_system_message_is_prepended_to_the_first_user_message(toy_lm, toy_model_directory):
    template = (
        "{% for message in messages %}"
        "{% if message.role not in ('user', 'assistant') %}{{ raise_exception('Unknown role') }}{% endif %}"
        "[{{ message.content }}]{% endfor %}"
    )
    lm = replace_tokenizer(toy_lm, toy_model_directory, chat_template=template)
    messages = [("system", "Be brief."), ("user", "Who?"), ("assistant", "Ann")]
    assert render_chat(lm, messages, add_generation_prompt=False) == "[Be brief.\n\nWho?][Ann]"
    with pytest.raises(InvalidInput, match="roles user, tool"):
        render_chat(lm, [("user", "Who?"), ("tool", "Ann")], add_generation_prompt=False)
