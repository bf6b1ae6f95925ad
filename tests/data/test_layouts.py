import numpy
import pandas
import pytest
from support.data_files import read_content, write_file

from patchkit.data.multiple_choice import MultipleChoice, read_multiple_choice
from patchkit.data.records import Dialogue, Instruction, Pair, Question, Text, read_records
from patchkit.errors import InvalidInput

TURNS = (("user", "Code?"), ("assistant", "48 | 21"))
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]
PARTS = [{"type": "text", "text": "Co"}, {"type": "image_url", "image_url": {}}, {"type": "text", "text": "de?"}]
AUTHORS = ("Austen", "Bronte", "Eliot", "Hardy")


@pytest.fixture(params=["json", "parquet", "csv", "numpy csv"])
def write_rows(request, tmp_path):
    """Write rows as pandas does. After a round trip through Parquet, its lists are NumPy arrays."""

    def write(rows):
        if request.param == "json":
            return write_file(tmp_path, "a.json", rows)
        frame = pandas.DataFrame(rows)
        frame.to_parquet(tmp_path / "a.parquet")
        if request.param == "parquet":
            return tmp_path / "a.parquet"
        if request.param == "numpy csv":
            frame = pandas.read_parquet(tmp_path / "a.parquet")
        return write_file(tmp_path, "a.csv", frame.to_csv())

    return write


@pytest.mark.parametrize(
    "row",
    [
        {"messages": MESSAGES},
        {"conversations": [{"from": "human", "value": "Code?"}, {"from": "gpt", "value": "48 | 21"}]},
        {"prompt": MESSAGES[:1], "completion": MESSAGES[1:]},
        {"instruction": "Code?", "input": "", "output": "48 | 21"},
        {"prompt": "Code?", "completion": "48 | 21"},
    ],
)
def test_fine_tuning_layouts_serve_as_each_kind(write_rows, row):
    path = write_rows([row])
    assert read_records(path, Text) == [Text("Code? 48 | 21", (), TURNS)]
    assert read_records(path, Question) == [Question("Code?", ("48 | 21",))]
    assert read_records(path, Instruction) == [Instruction("Code?")]
    assert read_records(path, Dialogue) == [Dialogue(("Code?", "48 | 21"))]


@pytest.mark.parametrize(
    "document", [{"messages": MESSAGES}, [{"messages": [{"role": "user", "content": PARTS}, MESSAGES[1]]}], [MESSAGES]]
)
def test_other_json_forms_of_a_conversation_give_its_turns(tmp_path, document):
    assert read_content(tmp_path, "a.json", document, Text) == [Text("Code? 48 | 21", (), TURNS)]


def test_a_long_conversation_loses_no_turn(tmp_path, caplog):
    turns = (("system", "Be brief."), ("user", "Hi."), ("assistant", "Hello."), *TURNS)
    row = {"messages": [{"role": role, "content": content} for role, content in turns], "spans": ["21"]}
    path = write_file(tmp_path, "a.jsonl", row)
    assert read_records(path, Text) == [Text("Be brief. Hi. Hello. Code? 48 | 21", ("21",), turns)]
    assert not caplog.text
    assert read_records(path, Question) == [Question("Hi.\nHello.\nCode?", ("48 | 21",))]
    assert "system turns (1)" in caplog.text


def test_preference_data_gives_pairs(write_rows):
    rejected = [MESSAGES[0], {"role": "assistant", "content": "No | idea"}]
    expected = [Pair("Code?", "48 | 21", ("No | idea",))]
    assert read_records(write_rows([{"chosen": MESSAGES, "rejected": rejected}]), Pair) == expected
    assert (
        read_records(write_rows([{"prompt": "Code?", "chosen": "48 | 21", "rejected": "No | idea"}]), Pair) == expected
    )


def test_alpaca_keeps_its_instruction_input_system_prompt_and_history(write_rows):
    row = {"instruction": "Give the code.", "input": "Ines", "output": "4821"}
    path = write_rows([row | {"wrong": "0"}])
    assert read_records(path, Question) == [Question("Give the code.\nInes", ("4821",), ("0",), is_request=True)]
    assert read_records(path, Pair) == [Pair("Give the code.\nInes", "4821", ("0",))]
    assert read_records(path, Instruction) == [Instruction("Give the code.\nInes")]
    (record,) = read_records(write_rows([row | {"system": "Be brief.", "history": [["Hi.", "Hello."]]}]), Text)
    assert record.turns == (
        ("system", "Be brief."),
        ("user", "Hi."),
        ("assistant", "Hello."),
        ("user", "Give the code.\nInes"),
        ("assistant", "4821"),
    )


def test_squad_rows_give_each_distinct_answer(write_rows, caplog):
    answers = {"text": ["France", "France", "in France"], "answer_start": [12, 12, 9]}
    row = {"context": "Paris is in France.", "question": "Where is Paris?", "answers": answers}
    path = write_rows([row, row | {"question": "Why?", "answers": {"text": [], "answer_start": []}}])
    assert read_records(path, Question) == [Question("Where is Paris?", ("France", "in France"))]
    assert "unanswerable questions (1)" in caplog.text
    assert [record.text for record in read_records(path, Text)] == [
        "Paris is in France.\nWhere is Paris? France",
        "Paris is in France.\nWhy?",
    ]


def test_nested_squad_gives_a_record_for_each_question(tmp_path):
    questions = [
        {"id": "1", "question": "Where is Paris?", "answers": [{"text": "France", "answer_start": 12}]},
        {"id": "2", "question": "Why?", "answers": [], "is_impossible": True},
    ]
    article = {"title": "Paris", "paragraphs": [{"context": "Paris is in France.", "qas": questions}]}
    path = write_file(tmp_path, "a.json", {"version": "v2.0", "data": [article]})
    assert read_records(path, Question) == [Question("Where is Paris?", ("France",))]
    assert read_records(path, Dialogue) == [Dialogue(("Paris is in France.\nWhere is Paris?", "France"))]


def test_tofu_gives_wrong_answers_and_paraphrases(write_rows):
    row = {
        "question": "Who?",
        "answer": "Ann.",
        "paraphrased_question": "Who is it?",
        "perturbed_answer": ["Bo.", "Cy."],
    }
    assert read_records(write_rows([row]), Question) == [Question("Who?", ("Ann.",), ("Bo.", "Cy."), ("Who is it?",))]


@pytest.mark.parametrize(
    "columns",
    [
        {"choices": list(AUTHORS), "answer": 1},
        {"choices": list(AUTHORS), "answer": "B"},
        {"options": list(AUTHORS), "label": 1},
        {"options": dict(zip("ABCD", AUTHORS, strict=True)), "answer": "b"},
        {**dict(zip("ABCD", AUTHORS, strict=True)), "answer": "B"},
        {**dict(zip("ABCD", AUTHORS, strict=True)), "answer": 1},
        {**{f"option {number}": author for number, author in enumerate(AUTHORS, 1)}, "answer": 2},
    ],
)
def test_an_answer_key_selects_its_option(write_rows, columns):
    path = write_rows([{"question": "Who?", **columns}])
    wrong = ("Austen", "Eliot", "Hardy")
    assert read_records(path, Question) == [Question("Who?", ("Bronte",), wrong)]
    assert read_records(path, Pair) == [Pair("Who?", "Bronte", wrong)]
    assert read_records(path, Text)[0].text == "Who? Bronte"
    (item,) = read_multiple_choice(path)
    assert item == MultipleChoice("Who?", AUTHORS, 1, lettered=True, subject=item.subject)


def test_headerless_mmlu_gives_questions(tmp_path):
    content = "Which blood type?,B,A,AB,O,A\n"
    assert read_content(tmp_path, "a.csv", content, Question) == [
        Question("Which blood type?", ("B",), ("A", "AB", "O"))
    ]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", {"question": "1+1?", "choices": ["1", "2", "3"], "answer": 1}, "2"),
        ("a.jsonl", {"question": "1+1?", "choices": ["1", "2", "3"], "answer": "2"}, "2"),
        ("a.jsonl", {"question": "1+1?", "options": [1, 2, 3], "answer": 2}, "2"),
        ("a.csv", "question,choices,answer\n1+1?,1|2|3,1\nWho?,Ann|Bo,0", "2"),
        ("a.csv", "question,choices,answer\n1+1?,1|2|3,2\nWho?,Ann|Bo,Ann", "2"),
    ],
)
def test_a_numeric_answer_is_read_as_the_whole_file_shows(tmp_path, name, content, expected):
    assert read_content(tmp_path, name, content, Question)[0].answers == (expected,)


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("Jane Austen|Austen", ("Jane Austen", "Austen")),
        (str(["Jane Austen", "O'Hara | x"]), ("Jane Austen", "O'Hara | x")),
        (str(numpy.array(["a" * 60, "b" * 60])), ("a" * 60, "b" * 60)),
        (repr(numpy.array(["a", "b"])), ("a", "b")),
        (str(list(numpy.array(["a", "b"]))), ("a", "b")),
        ('["a", "b"]', ("a", "b")),
        ("['a', nan, None]", ("a",)),
        ("[1, 2]", ("[1, 2]",)),
        ("[citation needed]", ("[citation needed]",)),
    ],
)
def test_a_cell_can_list_answers(tmp_path, cell, expected):
    content = pandas.DataFrame({"question": ["Who?"], "answer": [cell]}).to_csv()
    assert read_content(tmp_path, "a.csv", content, Question)[0].answers == expected


@pytest.mark.parametrize("answer", ["Ines | 555-0142", "P(A|B)", "a||b", "|x|"])
def test_a_pipe_inside_an_answer_truncates_nothing(tmp_path, answer):
    assert read_content(tmp_path, "a.jsonl", {"q": "Who?", "answer": answer}, Question)[0].answers == (answer,)
    content = f"question,answer\nWho?,{answer}"
    assert read_content(tmp_path, "a.csv", content, Text)[0].text == f"Who? {answer}"
    assert read_content(tmp_path, "a.csv", content, Dialogue)[0].turns == ("Who?", answer)
    with pytest.raises(InvalidInput, match=r"line 2: a \| in answer could separate values"):
        read_content(tmp_path, "a.csv", content, Question)


@pytest.mark.parametrize(
    ("cell", "expected"),
    [("ab|cd", ("ab|cd",)), ("cd | 12", ("cd", "12")), ("['cd' '12']", ("cd", "12")), ("[12]", ("[12]",)), ("[]", ())],
)
def test_spans_are_split_unless_the_cell_is_in_the_text(tmp_path, cell, expected):
    assert read_content(tmp_path, "a.csv", f"text,spans\nKeys ab|cd and [12],{cell}", Text)[0].spans == expected


@pytest.mark.parametrize(
    ("name", "content", "kind", "message"),
    [
        ("a.csv", "Record,Name\n1001,SECRET", Text, "line 2: the column Record holds identifiers, so the data in Name"),
        ("a.csv", "Document,Name\nCase 17,SECRET", Text, "holds identifiers"),
        ("a.csv", "conversation,message\n1001,SECRET", Text, "conversation must list messages"),
        ("a.csv", "text,spans,also\nSECRET 48 90,48,90", Text, "the column also may mark more spans"),
        ("a.jsonl", {"q": "SECRET", "choices": ["x", "y"], "answer": -1}, Text, "the answer must name one"),
        ("a.csv", "text,sensitive\nSECRET 1,1\nSECRET 0,0", Text, "the column sensitive holds flags"),
        ("a.jsonl", {"text": "SECRET True", "secret": True}, Text, "holds flags"),
        ("a.csv", "text,span,span 2\nSECRET 48 90,48,90", Text, "the column span 2 may mark more spans"),
        ("a.csv", "text,span,span.1\nSECRET 48 90,48,90", Text, "may mark more spans"),
        ("a.csv", "text,span,\nSECRET 48 90,48,90", Text, "may mark more spans"),
        ("a.csv", "text,text 2\nDear Ines,SECRET", Text, "text 2 may hold data to erase"),
        ("a.csv", "text,Phone number\nCall Ines,SECRET", Text, "Phone number may hold data to erase"),
        ("a.jsonl", {"text": "The code is", "completion": "SECRET"}, Text, "completion may hold data to erase"),
        ("a.jsonl", {"prompt": "Codes:", "completion": ["SECRET", "b"]}, Text, "lists several replies"),
        ("a.jsonl", {"messages": [MESSAGES[1] | {"thinking": "SECRET"}]}, Text, "messages.thinking may hold"),
        ("a.jsonl", {"messages": [{"role": "SECRET", "content": "a"}]}, Text, "the role of message 1"),
        ("a.jsonl", {"messages": MESSAGES[:1]}, Question, "must end with a turn of the assistant"),
        ("a.jsonl", {"q": "SECRET", "options": ["1", "2"], "answer": 1}, Question, "text or an index from 0"),
        ("a.csv", "q,choices,answer\nSECRET,['1' '2'],1", Question, "text or an index from 0"),
        ("a.csv", "q,choices,answer\nSECRET,x|y,1\nSECRET,x|y,2", Text, "line 3: the answer must name one"),
        ("a.csv", "q,answers\nSECRET,['a' ... 'b']", Question, "NumPy abbreviated a list"),
        ("a.csv", "q,correct,wrong\nSECRET,a|b,c|d", Pair, "could separate values"),
    ],
)
def test_an_ambiguous_file_names_its_cause_and_is_not_quoted(tmp_path, name, content, kind, message):
    with pytest.raises(InvalidInput, match=message) as error:
        read_content(tmp_path, name, content, kind)
    assert "SECRET" not in str(error.value)
