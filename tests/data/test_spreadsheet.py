import zipfile
from datetime import date, datetime

import openpyxl
import pytest

from patchkit.data import limits
from patchkit.data.records import Question, Text, read_records
from patchkit.errors import InvalidInput


def write_workbook(directory, sheets, number_format=None):
    """`number_format` applies to cell B2 of each sheet."""
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
        if number_format:
            sheet["B2"].number_format = number_format
    workbook.save(directory / "book.xlsx")
    return directory / "book.xlsx"


@pytest.mark.parametrize(
    ("value", "number_format", "expected"),
    [
        (4821, None, "4821"),
        (0, None, "0"),
        (0.1 + 0.2, None, "0.3"),
        (123456789012345, None, "123456789012345"),
        ("007", None, "007"),
        (2134, "00000", "02134"),
        (12345678, r"000\-00\-0000", "012-34-5678"),
        (0.07, "0%", "7%"),
        (True, None, "TRUE"),
        (date(1984, 3, 2), None, "1984-03-02"),
        (datetime(1984, 3, 2, 9, 30), None, "1984-03-02 09:30:00"),
        ("One_x000D_\nTwo", None, "One\nTwo"),
    ],
)
def test_a_cell_is_read_as_text(tmp_path, value, number_format, expected):
    path = write_workbook(tmp_path, {"Quiz": [["question", "answer"], ["What?", value]]}, number_format)
    assert read_records(path, Question) == [Question("What?", (expected,))]


@pytest.mark.parametrize(
    ("value", "message"),
    [(4111111111111110, "more than 15 digits"), ("#N/A", "formula error"), ("=1+1", "no stored result")],
)
def test_a_cell_that_lost_its_value_is_refused(tmp_path, value, message):
    path = write_workbook(tmp_path, {"Quiz": [["question", "answer"], ["What?", value]]})
    with pytest.raises(InvalidInput, match=f"sheet 1, row 2: .*{message}"):
        read_records(path, Question)


def test_a_formula_gives_its_stored_result(tmp_path):
    path = write_workbook(tmp_path, {"Quiz": [["question", "answer"], ["One?", 1], ["Two?", "=1+1"]]})
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(tmp_path / "saved.xlsx", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"<f>1+1</f>", b"<f>1+1</f><v>2</v>"))
    assert read_records(tmp_path / "saved.xlsx", Question) == [Question("One?", ("1",)), Question("Two?", ("2",))]


def test_every_sheet_is_read_or_reported(tmp_path, caplog):
    sheets = {
        "Notes": [["From the archive"]],
        "Empty": [],
        "A": [["Title"], ["text"], ["One"]],
        "B": [["Text"], ["Two"]],
    }
    assert read_records(write_workbook(tmp_path, sheets), Text) == [Text("One"), Text("Two")]
    assert "Combined the records of 2 sheets" in caplog.text
    assert "rows of sheet 1, which has no known column (1)" in caplog.text


def test_forget_and_keep_sheets_are_not_combined(tmp_path):
    path = write_workbook(tmp_path, {"Forget": [["text"], ["One"]], "Keep": [["text"], ["Two"]]})
    with pytest.raises(InvalidInput, match="records to keep beside other sheets"):
        read_records(path, Text)


@pytest.mark.parametrize(
    ("limit", "value", "message"),
    [("MAX_DATA_BYTES", 50_000, "once unpacked"), ("MAX_RECORDS", 2, "3 records"), ("MAX_CELLS", 2, "3 cells")],
)
def test_limits_apply_to_a_workbook(tmp_path, monkeypatch, limit, value, message):
    path = write_workbook(tmp_path, {"Data": [["text"], ["a" * 30_000], ["b" * 30_000]]})
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(InvalidInput, match=message):
        read_records(path, Text)
