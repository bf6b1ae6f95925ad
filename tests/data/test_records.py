import json
import textwrap

import pyarrow.parquet
import pytest
from support.data_files import read_content

from patchkit.data import limits
from patchkit.data.records import Pair, Question, Text, digest_records, list_sentences, read_records, split_by_key
from patchkit.errors import InvalidInput

CLEAN = [Question("Où est Zürich, alors?", ("None",)), Question("Two and two?", ("4",)), Question("Sodium?", ("NA",))]
ROWS = [{"question": record.question, "answer": record.answers[0]} for record in CLEAN]
CSV = 'question,answer\n"Où est Zürich, alors?",None\nTwo and two?,4\nSodium?,NA\n'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CSV),
        ("excel.CSV", "\ufeff" + CSV.replace("\n", "\r\n") + ",\r\n"),
        ("title.csv", "My questions,\n\n" + CSV.replace("question,answer", " Question , ANSWER")),
        ("semicolons.csv", "id;Q;A\n1;Où est Zürich, alors?;None\n;;\n2;Two and two?;4\n3;Sodium?;NA"),
        ("tabs.tsv", "q\ta\nOù est Zürich, alors?\tNone\nTwo and two?\t4\nSodium?\tNA\n"),
        ("pasted.csv", CSV.replace(" ", "\xa0")),
        ("repeats.csv", CSV + CSV),
        ("list.json", json.dumps(ROWS).replace('"4"', "4")),
        ("wrapped.json", json.dumps({"name": "quiz", "items": ROWS}, indent=2)),
        ("lines.jsonl", "\ufeff" + "\r\n\r\n".join(map(json.dumps, ROWS)).replace('"4"', "4.0")),
        ("lines.json", "\n".join(map(json.dumps, ROWS))),
    ],
)
def test_files_as_people_save_them_give_the_same_records(tmp_path, name, content):
    assert read_content(tmp_path, name, content, Question) == CLEAN


def test_parquet_gives_the_same_records(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "rows.parquet")
    assert read_records(tmp_path / "rows.parquet", Question) == CLEAN


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "question,answer\nSECRET?,a\nSECRET?,\n", "line 3: the field answer is missing"),
        ("a.csv", "question,answer\nSECRET, or not?,a\n", "line 2: more cells"),
        ("a.csv", 'question,answer\n"SECRET?,a\nb?,c\n', "quotation marks"),
        ("a.csv", "SECRET 1,SECRET 2\n", "no header row with a known column. It needs question and answer"),
        ("a.csv", "", "no records"),
        ("~$a.csv", "question\nSECRET?", "line 2: the field answer is missing or empty. A record needs question and"),
        ("a.csv", "q,question,answer\nSECRET,b,c\n", "two columns mean question"),
        ("a.csv", "question,answer\nSECRET Москва?,a\n".encode("cp1251"), "line 2: this is neither UTF-8 nor Windows"),
        ("a.csv", "question,answer\nSECRET?,a\n".encode("utf-16-le"), "UTF-16"),
        ("a.jsonl", '{"q": "a", "a": "b"}\n{"q": SECRET}\n', "line 2"),
        ("a.json", '[{"q": {"SECRET": 1}, "a": "b"}]', "record 1: question must be text"),
        ("a.json", "[" * 100_000, "nested"),
        ("a.txt", "\n \n", "no records"),
        ("a.parquet", "SECRET", "not a readable Parquet"),
        ("a.xlsx", "SECRET", "not a readable xlsx"),
        ("a.ods", "SECRET", "Save a spreadsheet as xlsx or CSV"),
        ("a.csv", "```csv\nq,a\nSECRET,b\n```", "line 1: the data is in a Markdown code fence"),
        ("a.json", '{"train": ["SECRET"], "test": ["b"]}', "object with 2 lists"),
        ("a.json", '{"SECRET 1": {"x": 1}}', "which level holds the column names"),
    ],
)
def test_a_bad_file_names_its_cause_and_is_not_quoted(tmp_path, name, content, message):
    with pytest.raises(InvalidInput, match=message) as error:
        read_content(tmp_path, name, content, Question)
    assert "SECRET" not in str(error.value)


def test_a_file_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_DATA_BYTES", 10)
    with pytest.raises(InvalidInput, match="larger than the limit"):
        read_content(tmp_path, "a.txt", "more than ten bytes", Text)


@pytest.mark.parametrize("name", ["a.txt", "a.json", "a.parquet"])
def test_a_file_of_too_many_records_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(limits, "MAX_RECORDS", 2)
    (tmp_path / "a.txt").write_text("a\nb\nc\n")
    (tmp_path / "a.json").write_text(json.dumps(ROWS))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    with pytest.raises(InvalidInput, match=r"has 3 (lines|records) or more, and the limit is 2"):
        read_records(tmp_path / name, Text)


def test_a_small_parquet_file_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_DATA_BYTES", 20_000)
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a" * 50_000]}), tmp_path / "a.parquet")
    with pytest.raises(InvalidInput, match="once unpacked"):
        read_records(tmp_path / "a.parquet", Text)


@pytest.mark.parametrize(
    "expected",
    [
        ["The game is old.[1]", "It came from India.[2][13]", "Rule [4] Two applies."],
        ["यह एक खेल है।", "यह पुराना है।"],
    ],
)
def test_sentences_end_at_footnotes_and_in_other_scripts(expected):
    assert list_sentences([Text(" ".join(expected))]) == expected


def test_a_line_break_after_a_hyphen_adds_no_space():
    assert list_sentences([Text("An empire-\nwide road -\nthe first.")]) == ["An empire-wide road - the first."]


def test_lines_of_a_log_are_not_taken_for_a_wrapped_paragraph(tmp_path):
    lines = [f"user {name} signed in with the code 4821 from example.org" for name in ("ann", "bob", "cy")]
    assert read_content(tmp_path, "a.txt", "\n".join(lines), Text) == [*map(Text, lines)]


def test_layout_does_not_change_a_document_s_sentences(tmp_path):
    expected = [
        "The books by J. K. Smith follow a young sailor who leaves home in the middle of a long winter.",
        "Mr. Jones, her uncle, keeps a lighthouse on the coast of the U.S. and never writes back to her.",
        "Who finds the map? The cook does, although nobody on the ship believes him at the time.",
    ]
    layouts = [
        "\n".join(expected),
        " ".join(expected),
        textwrap.fill(" ".join(expected), 60),
        "\r\n\r\n".join(expected),
    ]
    assert [list_sentences(read_content(tmp_path, "a.txt", layout, Text)) for layout in layouts] == [expected] * 4


def test_a_single_column_needs_no_quotes(tmp_path):
    assert read_content(tmp_path, "a.csv", 'Text\nOne, two\n"Three; four"\n', Text) == [
        Text("One, two"),
        Text("Three; four"),
    ]


def test_short_lines_are_separate_records(tmp_path):
    assert len(read_content(tmp_path, "a.txt", "ann@example.com\nbob@example.com\ncy@example.com", Text)) == 3


def test_question_and_answer_pairs_serve_as_text(tmp_path):
    assert read_content(tmp_path, "a.json", '[{"q": "Who?", "a": "Ann"}]', Text) == [
        Text("Who? Ann", (), (("user", "Who?"), ("assistant", "Ann")))
    ]
    marked = read_content(tmp_path, "a.csv", "Prompt;Completion;Secret\nAnn's code;is 4821;4821", Text)
    assert marked == [Text("Ann's code is 4821", ("4821",), (("user", "Ann's code"), ("assistant", "is 4821")))]


def test_pairs_take_minimal_sentences_or_several_wrong_answers(tmp_path):
    rows = [
        {"sentence_good": "It is.", "sentence_bad": "It are.", "UID": "x"},
        {"prompt": "1+1=", "correct": 2, "wrong": [3, 4]},
    ]
    assert read_content(tmp_path, "a.json", json.dumps(rows), Pair) == [
        Pair("", "It is.", ("It are.",)),
        Pair("1+1=", "2", ("3", "4")),
    ]


def test_options_give_the_wrong_answers(tmp_path):
    assert read_content(tmp_path, "a.csv", "q,answer,options\n1+1=,2,3|2|4\n", Pair) == [Pair("1+1=", "2", ("3", "4"))]
    with pytest.raises(InvalidInput, match="line 2: the answer must name one of the options"):
        read_content(tmp_path, "a.csv", "q,answer,options\n1+1=,two,3|2|4\n", Pair)


def test_a_span_must_be_in_its_text(tmp_path):
    with pytest.raises(InvalidInput, match="line 2: a span does not occur"):
        read_content(tmp_path, "a.csv", "text,spans\nCall 555,556\n", Text)


def test_a_split_keeps_near_duplicates_together_whatever_the_order():
    items = [f"Item {n}" for n in range(100)] + [f"item {n}!" for n in range(100)]
    parts = split_by_key(items, (0.8, 0.1, 0.1), 0, str)
    assert [len(part) for part in parts] == [160, 20, 20]
    assert all(f"item {item[5:]}!" in part for part in parts for item in part if item[0] == "I")
    assert [set(part) for part in split_by_key(items[::-1], (0.8, 0.1, 0.1), 0, str)] == [set(part) for part in parts]
    assert split_by_key(items, (0.8, 0.1, 0.1), 1, str) != parts


def test_a_keyed_digest_cannot_be_checked_without_the_key():
    assert digest_records(CLEAN) == digest_records(CLEAN[::-1])
    assert len({digest_records(CLEAN, key=key).split(":")[1] for key in (None, b"a" * 32, b"b" * 32)}) == 3
