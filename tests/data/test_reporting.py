import pytest
from support.data_files import read_content, write_file

from patchkit.data.records import Question, Text, describe_reading, digest_records, read_records
from patchkit.data.sources import read_source

TABLE = "Export\nid;Sentence;Secret;source;notes\n1;Ines has 4821.;4821;mail;\n2;Ines has 4821.;4821;web;\n"


def test_the_description_says_how_a_file_was_read(tmp_path, caplog):
    assert describe_reading(write_file(tmp_path, "a.csv", TABLE.encode("utf-16")), Text) == [
        "Format: semicolon-separated text",
        "Encoding: UTF-16",
        "Columns: Sentence -> text, Secret -> spans",
        "Ignored columns: id, source",
        "Ignored content: rows above the header (1)",
        "Records: 1",
        "Duplicates dropped: 1",
    ]
    assert not caplog.text


def test_a_known_column_that_the_kind_does_not_use_is_logged(tmp_path, caplog):
    read_content(tmp_path, "a.csv", "context,question,answer\nSECRET,Who?,Ann", Question)
    assert caplog.messages == [f"{tmp_path / 'a.csv'}: Ignored columns: context."]


@pytest.mark.parametrize(
    "content",
    [
        "id,text\n7,sk-4821",
        "text,label\nword,noun",
        "content,source\nHello world,web",
        "text,pin\nPIN 48,48",
        "name,text,spans\nInes,Ines has 48,48",
    ],
)
def test_metadata_beside_a_text_is_not_refused(tmp_path, caplog, content):
    assert len(read_content(tmp_path, "a.csv", content, Text)) == 1
    assert "Ignored columns" in caplog.text


@pytest.mark.parametrize(
    ("pinned", "searched"), [("data/a.csv", "data"), ("data/letters", "data"), ("data/letters", "data/letters")]
)
def test_a_search_finds_a_file_or_directory_by_digest_and_logs_nothing(tmp_path, caplog, pinned, searched):
    for name, content in {"a.csv": TABLE, "letters/b.txt": "One.", "letters/c.txt": "Two."}.items():
        write_file(tmp_path / "data", name, content)
    records = read_records(tmp_path / pinned, Text)
    caplog.clear()
    source = {"digest": digest_records(records), "items": len(records)}
    assert read_source(source, Text, tmp_path, [tmp_path / searched], None) == (tmp_path / pinned, records)
    assert not caplog.text
