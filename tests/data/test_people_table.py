import csv
import json
from datetime import date, datetime

import pytest
from openpyxl import Workbook

from patchkit.data.people_table import PersonRecord
from patchkit.data.records import describe_reading, digest_records, read_records
from patchkit.errors import InvalidInput

INES = PersonRecord("Ines Kowalt", (("city", "Lyon"), ("phone", "448-1265")))
BRAM = PersonRecord("Bram Ottery", (("phone", "655-2501"),))


def read_table(directory, file_name, content, subject=None):
    path = directory / file_name
    path.write_text(content, "utf-8")
    return read_records(path, PersonRecord, subject=subject)


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("plain.csv", "name,phone,city\nInes Kowalt,448-1265,Lyon\nBram Ottery,655-2501,\n"),
        (
            "excel.csv",
            "\ufeffRequests;;\r\n;;\r\nName;city;phone\r\n Ines\xa0 Kowalt ;Lyon;448-1265\r\n"
            "Bram Ottery;N/A;'655-2501\r\n",
        ),
        ("pandas.csv", ",full_name,phone,city\n0,Ines Kowalt,448-1265,Lyon\n1,Bram Ottery,655-2501,NaN\n"),
        ("parts.tsv", "Last Name\tFirst name\tphone\tcity\nKowalt\tInes\t448-1265\tLyon\nOttery\tBram\t655-2501\n"),
        ("surname.csv", "name,surname,phone,city\nInes,Kowalt,448-1265,Lyon\nBram,Ottery,655-2501,-\nTotal,,2,\n"),
        (
            "tabs.txt",
            "name\tphone\tcity\nInes Kowalt\t448-1265\tLyon\nBram Ottery\t655-2501\t\nBram Ottery\t655-2501\t\n",
        ),
        (
            "rows.jsonl",
            '{"name": "Ines Kowalt", "phone": "448-1265", "city": "Lyon"}\n'
            '{"phone": "655-2501", "name": "Bram Ottery", "city": null}\n',
        ),
    ],
)
def test_every_layout_gives_the_same_records(tmp_path, file_name, content):
    assert read_table(tmp_path, file_name, content) == [INES, BRAM]


def test_subject_names_the_column_of_names(tmp_path):
    records = read_table(tmp_path, "people.csv", "name,Patient\nClinic A,Ines Kowalt\n", subject="patient")
    assert records == [PersonRecord("Ines Kowalt", (("name", "Clinic A"),))]


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("names.csv", "name\nInes Kowalt\nBram Ottery\n"),
        ("names.txt", "Ines Kowalt\n\nBram Ottery\n"),
        ("names.json", '["Ines Kowalt", "Bram Ottery"]'),
    ],
)
@pytest.mark.parametrize("subject", [None, "patient"])
def test_a_keep_list_needs_only_names(tmp_path, file_name, content, subject):
    assert read_table(tmp_path, file_name, content, subject) == [PersonRecord(INES.name), PersonRecord(BRAM.name)]


def test_lists_and_nested_objects_lose_no_value(tmp_path):
    row = {"name": "Ines Kowalt", "phone": ["448-1265", "655-2501"], "home": {"city": "Lyon"}}
    assert [record.values for record in read_table(tmp_path, "people.json", json.dumps([row]))] == [
        (("home.city", "Lyon"), ("phone", "448-1265")),
        (("phone", "655-2501"),),
    ]


def test_typed_cells_are_read_as_displayed(tmp_path):
    pyarrow = pytest.importorskip("pyarrow")
    parquet = pytest.importorskip("pyarrow.parquet")
    workbook = Workbook()
    workbook.active.append(["Name", "born", "code"])
    workbook.active.append(["Ines Kowalt", datetime(1984, 3, 12), 4821])
    workbook.active["C2"].number_format = "00000"
    workbook.save(tmp_path / "people.xlsx")
    columns = {"name": [INES.name, BRAM.name], "born": [date(1984, 3, 12), None], "code": [4821.0, float("nan")]}
    parquet.write_table(pyarrow.table(columns), tmp_path / "people.parquet")

    assert read_records(tmp_path / "people.xlsx", PersonRecord)[0].values == (("born", "1984-03-12"), ("code", "04821"))
    assert read_records(tmp_path / "people.parquet", PersonRecord) == [
        PersonRecord(INES.name, (("born", "1984-03-12"), ("code", "4821"))),
        PersonRecord(BRAM.name),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Ines Kowalt,448-1265\n", "--subject"),
        ("name,phone\n,448-1265\n", "line 2: the row has values, but name is blank"),
        ("name,card\nInes Kowalt,4.48127E+15\n", "scientific notation"),
        ("name,date of birth\nInes Kowalt,30753\n", "serial number"),
        ("name,phone\nInes Kowalt,#REF!\n", "formula error"),
        ("name,phone\n", "holds no people"),
    ],
)
def test_errors_name_the_cause_and_quote_no_data(tmp_path, content, message):
    with pytest.raises(InvalidInput, match=message) as error:
        read_table(tmp_path, "people.csv", content)
    assert "Kowalt" not in str(error.value)
    assert "448-1265" not in str(error.value)


def test_digest_and_description_depend_on_content_only(tmp_path):
    path = tmp_path / "people.csv"
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(
            [["phone", "name", "city"], ["655-2501", BRAM.name, ""], ["448-1265", INES.name, "Lyon"]]
        )
    assert digest_records(read_records(path, PersonRecord)) == digest_records([INES, BRAM]) != digest_records([INES])
    description = "\n".join(describe_reading(path, PersonRecord))
    assert "phone -> value" in description
    assert "Kowalt" not in description
