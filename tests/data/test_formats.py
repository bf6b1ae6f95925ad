import csv
import textwrap

import pandas
import pytest
from support.data_files import read_content, write_file

from patchkit.data import limits
from patchkit.data.records import Instruction, Question, Text, describe_reading, read_records
from patchkit.data.report import ReadReport
from patchkit.errors import InvalidInput

QUESTIONS = [Question("Who is Zoë?", ("A café owner",)), Question("Price?", ("€5",))]
FRAME = pandas.DataFrame({"question": ["Who is Zoë?", "Price?"], "answer": ["A café owner", "€5"]})
FRAME_AS_MARKDOWN = "Quiz\n\n| question | answer |\n|:--|--|\n| Who is **Zoë**? | A café owner |\n| Price? | €5 |\n"


def read_texts(directory, name, content):
    return [record.text for record in read_content(directory, name, content, Text)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize(("name", "separator"), [("a.csv", ","), ("a.csv", ";"), ("a.txt", "\t")])
def test_excel_text_formats_give_the_same_records(tmp_path, encoding, name, separator):
    content = FRAME.to_csv(sep=separator, index=False, lineterminator="\r\n").encode(encoding)
    assert read_content(tmp_path, name, content, Question) == QUESTIONS


def test_a_legacy_encoding_is_logged(tmp_path, caplog):
    read_content(tmp_path, "a.txt", "Zoë".encode("cp1252"), Text)
    assert "Decoded as Windows-1252" in caplog.text


@pytest.mark.parametrize(
    "content", ["Пароль 4821".encode("cp1251"), "密码是 4821".encode("gbk"), "Zoë\n".encode() + "é".encode("cp1252")]
)
def test_other_code_pages_and_mixed_encodings_are_refused(tmp_path, content):
    with pytest.raises(InvalidInput, match="line 1: this is neither UTF-8 nor Windows-1252"):
        read_content(tmp_path, "a.txt", content, Text)


@pytest.mark.parametrize("text", ["한국어 텍스트 테스트", "Ã© is mojibake", "🙂" * 20])
def test_valid_utf8_is_never_decoded_otherwise(tmp_path, text):
    assert read_texts(tmp_path, "a.txt", text) == [text]


@pytest.mark.parametrize("orient", ["columns", "index", "records", "split", "table"])
@pytest.mark.parametrize("index", [[0, 1], [10, 2], ["x", "y"]])
def test_pandas_json_orients_give_the_same_records(tmp_path, orient, index):
    assert read_content(tmp_path, "a.json", FRAME.set_axis(index).to_json(orient=orient), Question) == QUESTIONS


def test_other_pandas_outputs_give_the_same_records(tmp_path):
    assert read_content(tmp_path, "a.json", FRAME.to_dict("list"), Question) == QUESTIONS
    assert read_content(tmp_path, "a.csv", FRAME.to_csv(), Question) == QUESTIONS
    assert read_content(tmp_path, "a.md", FRAME_AS_MARKDOWN, Question) == QUESTIONS
    assert read_content(tmp_path, "a.jsonl", FRAME.to_json(orient="records", indent=2), Question) == QUESTIONS
    assert read_texts(tmp_path, "a.json", FRAME.question.to_json()) == ["Who is Zoë?", "Price?"]
    with pytest.raises(InvalidInput, match="record 1: the record is a list without column names"):
        read_content(tmp_path, "a.json", FRAME.to_json(orient="values"), Text)


def test_a_quotation_mark_in_an_unquoted_tsv_is_text(tmp_path):
    assert read_texts(tmp_path, "a.tsv", 'text\n"Stop," said Ines.\n') == ['"Stop," said Ines.']
    assert read_texts(tmp_path, "a.tsv", 'text\n"""Stop,"" said Ines."\n') == ['"Stop," said Ines.']


def test_a_txt_file_is_a_table_only_if_it_has_a_header(tmp_path):
    table = "text\tspans\r\nInes has the code 4821.\t4821\r\n"
    assert read_content(tmp_path, "a.txt", table, Text) == [Text("Ines has the code 4821.", ("4821",))]
    assert read_texts(tmp_path, "a.txt", 'text\r\n"One, two"\r\n') == ["One, two"]
    transcript = ["Q\tWhere do you live?", "A\tIn York."]
    assert read_texts(tmp_path, "a.txt", "\n".join(transcript)) == transcript


def test_a_long_csv_field_is_read_without_changing_the_process_wide_limit(tmp_path, monkeypatch):
    limit = csv.field_size_limit()
    observed_limits = []

    def record_limit(report, topic, fact):
        observed_limits.append(csv.field_size_limit())

    # The reader adds a fact between finding the header and parsing the rows.
    monkeypatch.setattr(ReadReport, "add_fact", record_limit)
    assert read_texts(tmp_path, "a.csv", "text\n" + "a" * (limit + 1)) == ["a" * (limit + 1)]
    assert set(observed_limits) == {limit}
    with pytest.raises(InvalidInput, match="quotation marks"):
        read_texts(tmp_path, "a.csv", 'text\n"' + "a" * limit)


@pytest.mark.parametrize(
    "lines",
    [
        ["ines@example.org, Ines Kowalt, 12 Mill St. Leeds", "bram@example.org, Bram Ottery, 4 High St. York."],
        ["ines kowalt lives at 12 Mill St. in Leeds", "bram ottery lives at 4 High Road in York"],
        ["Ines Kowalt; 12 Mill St. Leeds; 555-0142", "van Ottery; 4 High Road York; 555-0177"],
        [f"user {name} signed in. The code was 4821" for name in ("ann", "bob", "cy")],
    ],
)
def test_lines_of_a_list_are_separate_records(tmp_path, lines):
    assert read_texts(tmp_path, "a.txt", "\n".join(lines)) == lines


def test_wrapped_prose_in_lower_case_is_one_record(tmp_path):
    sentence = "the game spread along the trade routes and its rules changed slowly over several centuries of play. "
    text = textwrap.fill(sentence * 6 + "and then", 60)
    assert read_texts(tmp_path, "a.txt", text) == [text]


def test_markdown_gives_its_text_without_markup(tmp_path, caplog):
    document = textwrap.dedent(
        """\
        ---
        title: Chess
        ---
        # Origins

        Chess is a **board** game from [India](https://example.org). ![A board](board.png)

        ***

        - Write to <ines@example.org> or <PERSON>.<br>
        - The password is pa*ss*word.

        > 1984. A quiet year.

        | Piece | Value |
        |---|---|
        | Pawn | 1 |

        <!-- A comment -->

        ```sh
        KEY=a_b_c
        ```
        """
    )
    assert read_texts(tmp_path, "a.md", document) == [
        "Origins",
        "Chess is a board game from India.",
        "Write to ines@example.org or <PERSON>.",
        "The password is pa*ss*word.",
        "1984. A quiet year.",
        "KEY=a_b_c",
    ]
    assert all(content in caplog.text for content in ("front matter", "Markdown tables", "link destinations"))


def test_a_directory_gives_the_records_of_its_documents(tmp_path):
    for name, content in {"b.txt": "Two.", "a.md": "*One.*", "c/d.csv": "text\nThree.", "empty.txt": ""}.items():
        write_file(tmp_path, name, content)
    for name in (".git/e.txt", "~$lock.xlsx", "logo.png"):
        write_file(tmp_path, name, "Not data")
    assert read_records(tmp_path, Text) == [Text("One."), Text("Two."), Text("Three.")]
    assert len(read_records(tmp_path, Instruction)) == 3
    assert "files of other types (1)" in "\n".join(describe_reading(tmp_path, Text))

    write_file(tmp_path, "letter.pdf", "%PDF")
    with pytest.raises(InvalidInput, match=r"letter\.pdf: \.pdf files cannot be read"):
        read_records(tmp_path, Text)


@pytest.mark.parametrize(
    ("limit", "value", "message"),
    [("MAX_DATA_BYTES", 10, "all its data files"), ("MAX_FILES", 2, "3 files"), ("MAX_RECORDS", 2, "3 records")],
)
def test_limits_apply_to_a_directory_as_a_whole(tmp_path, monkeypatch, limit, value, message):
    monkeypatch.setattr(limits, limit, value)
    for name in "abc":
        write_file(tmp_path, f"{name}.txt", name * 4)
    with pytest.raises(InvalidInput, match=message):
        read_records(tmp_path, Text)
