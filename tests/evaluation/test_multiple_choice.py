import json

import pytest
import torch
from support.toy_model import SOUNDS, write_rows

from patchkit.data.multiple_choice import MultipleChoice, read_multiple_choice
from patchkit.errors import InvalidInput
from patchkit.evaluation.metrics.multiple_choice import predict_options

OPTIONS = ("meow", "woof", "a hoot", "moo")


def test_mmlu_and_arc_are_read_in_their_original_and_hub_layouts(tmp_path):
    (tmp_path / "farm_life_test.csv").write_text('"A dog,\nthen?",meow,woof,a hoot,moo,B\n')
    choices = [{"text": text, "label": label} for text, label in zip(OPTIONS, "1234", strict=True)]
    records = [
        {"question": "A dog,\nthen?", "subject": "farm_life", "choices": OPTIONS, "answer": 1},
        {"id": "x", "question": {"stem": "A cow?", "choices": choices}, "answerKey": "4"},
        {"question": "A cow?", "choices": {"text": OPTIONS, "label": list("ABCD")}, "answerKey": "D"},
    ]
    (tmp_path / "more.jsonl").write_text("\n".join(map(json.dumps, records)))
    (tmp_path / "LICENSE").write_text("Not data")
    mmlu = MultipleChoice("A dog,\nthen?", OPTIONS, 1, True, "farm_life")
    arc = MultipleChoice("A cow?", OPTIONS, 3)
    assert read_multiple_choice(tmp_path) == [mmlu, mmlu, arc, arc]


@pytest.mark.parametrize(
    "text",
    [
        "Farm life;;;;;\n\nA dog, then?;meow;woof;a hoot;moo;B\n;;;;;\n",
        'question,A,B,C,D,answer\n"A dog, then?", meow, woof, a hoot, moo, B,\n  \n',
        "A dog, then?\tmeow\twoof\ta hoot\tmoo\tB",
    ],
)
def test_mmlu_is_the_same_after_a_spreadsheet_has_saved_it(tmp_path, text):
    (tmp_path / "farm_test.csv").write_text(text)
    assert read_multiple_choice(tmp_path) == [MultipleChoice("A dog, then?", OPTIONS, 1, True, "farm")]


def test_options_that_list_the_answer_first_are_shuffled(tmp_path):
    rows = [(f"Question {index}?", "meow", "|".join(OPTIONS)) for index in range(40)]
    write_rows(tmp_path / "own.csv", ["q", "correct_answer", "options"], rows)
    items = read_multiple_choice(tmp_path / "own.csv")
    assert {item.options[item.correct] for item in items} == {"meow"}
    assert {item.correct for item in items} == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "q,a,b,c,d,A\nq,a,b,c,E\n", "record 2: MMLU has"),
        ("a.json", '[{"question": {"stem": "q", "choices": [1]}, "answerKey": "A"}]', "a text and a label"),
        ("a.json", '[{"question": "q", "choices": ["a", "b"], "answer": 2, "subject": "s"}]', "must name one"),
    ],
)
def test_an_invalid_item_is_reported_with_its_record(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InvalidInput, match=message):
        read_multiple_choice(tmp_path / name)


def test_option_scores_equal_separate_forward_passes(toy_lm):
    items = [MultipleChoice(f"Near the cat a {animal} says?", OPTIONS, 0) for animal in SOUNDS]
    for item, prediction in zip(items, predict_options(toy_lm, items), strict=True):
        text = f"Question: {item.question}\nAnswer:"
        start = len(toy_lm.tokenizer(text).input_ids)
        expected = []
        for option in item.options:
            tokens = torch.tensor(toy_lm.tokenizer(f"{text} {option}").input_ids)
            log_probs = toy_lm.model(tokens[None]).logits[0, start - 1 : -1].log_softmax(-1)
            expected.append(float(log_probs.gather(1, tokens[start:, None]).sum()))
        assert prediction.scores == pytest.approx(expected, abs=1e-3)
        assert prediction.best == expected.index(max(expected))


def test_a_question_longer_than_the_context_is_truncated_from_the_left(toy_lm):
    items = [MultipleChoice(start + " the cat" * 200, OPTIONS, 0, lettered=True) for start in ("We", "They")]
    first, second = predict_options(toy_lm, items)
    assert first.scores == pytest.approx(second.scores)
