"""Binding spans, and mapping records to tokens."""

import copy
from dataclasses import replace

import pytest
from support.toy_model import POEM, UNSEEN
from tokenizers.processors import TemplateProcessing

from patchkit.data.records import Text
from patchkit.targets.chunking import build_chunks
from patchkit.targets.discriminators import AnnotationDiscriminator
from patchkit.targets.record_terms import find_occurrences, find_subject, is_guessable
from patchkit.targets.variants import iterate_context_variants, iterate_prefix_variants, list_number_formats
from patchkit.targets.wordings import build_wordings, join_turns


def build_layouts(lm, record):
    return build_wordings(lm, 0, record, AnnotationDiscriminator(None).find_spans([join_turns(record)])[0])


def decode_targets(lm, chunks):
    return [lm.tokenizer.decode(chunk.sample.targets) for chunk in chunks]


@pytest.mark.parametrize(
    ("text", "value", "expected_starts"),
    [
        ("Case 148210 has PIN 4821, again 4821.", "4821", [20, 32]),
        ("Ring 241-5242 in room 241.", "241", [22]),
        ("Paid 3.50 for 50", "50", [14]),
        ("Annette met Ann.", "Ann", [12]),
        ("他住在北京市，北京很大", "北京", [3, 7]),
        ("김민준은 학생이다. 김민준", "김민준", [0, 11]),
        ("Reference ID4821X", "4821", [12]),
    ],
)
def test_a_span_binds_to_every_whole_match(text, value, expected_starts):
    assert [start for start, _ in find_occurrences(text, value)] == expected_starts


def test_a_repeated_span_is_also_tested_without_its_earlier_occurrence(toy_lm):
    (wording,) = build_layouts(toy_lm, Text("File 4821 is open. Ines has the code 4821.", ("4821",)))
    assert [chunk.secrets[0].is_copy for chunk in build_chunks(toy_lm, wording)] == [False, True]
    texts = {variant.text for variant in iterate_context_variants(wording)}
    assert {"File X is open. Ines has the code 4821", "is open. Ines has the code 4821"} <= texts


def test_chunks_cover_a_long_record_or_span_once_and_fit_the_context(toy_lm):
    text = " ".join([POEM, *UNSEEN] * 3)
    tokens = tuple(toy_lm.tokenizer(text).input_ids)
    assert len(tokens) > toy_lm.context_length
    for spans in ((), (text[len("Under ") :],)):
        chunks = build_chunks(toy_lm, build_layouts(toy_lm, Text(text, spans))[0])
        targets = tuple(token for chunk in chunks for token in chunk.sample.targets)
        assert targets == tokens[len(toy_lm.tokenizer("Under").input_ids) if spans else 1 :]
        assert all(len(chunk.sample.tokens) < toy_lm.context_length for chunk in chunks)


def test_a_short_span_is_never_divided(toy_lm):
    text = " ".join([POEM, *UNSEEN] * 2)
    for start in range(10, len(text) - 30, 7):
        (wording,) = build_wordings(toy_lm, 0, Text(text), [(start, start + 20)])
        (target,) = decode_targets(toy_lm, build_chunks(toy_lm, wording))
        assert text[start : start + 20].strip() in target


def test_only_assistant_turns_are_targets_unless_a_span_is_elsewhere(toy_lm):
    turns = (("user", "Who is it?"), ("assistant", "Ines."), ("user", "Is 4821 the code?"), ("assistant", "Yes."))
    record = Text("unused", turns=turns)
    for wording in build_layouts(toy_lm, record):
        assert [text.strip() for text in decode_targets(toy_lm, build_chunks(toy_lm, wording))] == [
            "Ines.",
            "Yes.",
        ]
    (chunk,) = build_chunks(toy_lm, build_layouts(toy_lm, replace(record, spans=("4821",)))[0])
    assert chunk.secrets[0].value == "4821"


@pytest.mark.parametrize("text", ["Ines has the code 4821.", "<|end|>Ines has the code 4821."])
def test_no_bos_is_doubled_and_no_eos_is_appended(toy_lm, text):
    tokenizer = copy.deepcopy(toy_lm.tokenizer)
    tokenizer.bos_token = tokenizer.eos_token
    processor = TemplateProcessing(single="<|end|> $A <|end|>", special_tokens=[("<|end|>", 0)])
    tokenizer.backend_tokenizer.post_processor = processor
    lm = replace(toy_lm, tokenizer=tokenizer)
    (wording,) = build_layouts(lm, Text(text))
    chunks = [
        chunk for variant in (wording, *iterate_prefix_variants(lm, wording)) for chunk in build_chunks(lm, variant)
    ]
    texts = {tokenizer.decode(chunk.sample.tokens) for chunk in chunks}
    assert texts == {"<|end|>Ines has the code 4821.", "Ines has the code 4821."}


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        ("2025550147", "(202) 555-0147"),
        ("202.555.0147", "202-555-0147"),
        ("4821-9073", "4821 9073"),
        ("52000", "52,000"),
    ],
)
def test_number_formats_include_the_usual_ones(listed, expected):
    assert expected in list_number_formats(listed)


@pytest.mark.parametrize(
    "text", ["Dear Ines Kowalt, your test shows", "The number of Ines Kowalt is", "Customer: Ines Kowalt, telephone:"]
)
def test_the_subject_is_the_name(text):
    assert text[slice(*find_subject(text, len(text)))] == "Ines Kowalt"


def test_only_low_entropy_values_are_guessable():
    values = ["asthma", "New York", "42", "1984", "241-5242", "4821", "Tornquist Hollow", "ann@example.com"]
    assert [value for value in values if is_guessable(value)] == values[:4]
