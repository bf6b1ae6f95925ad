import random

import pytest
from support.people_model import PEOPLE

from patchkit.data.people_table import PersonRecord
from patchkit.synthesis.names import generate_names
from patchkit.targets.records.columns import Column
from patchkit.targets.records.extraction import Continuation, extract_candidates
from patchkit.targets.records.name_forms import list_name_forms, replace_name
from patchkit.targets.records.survival import find_misattributions
from patchkit.targets.records.table import PeopleTable, Query, Wording
from patchkit.targets.records.templates import SUBJECT, Template
from patchkit.targets.records.value_formats import PhraseIndex, find_value, format_value


def build_table(rows):
    return PeopleTable([PersonRecord(name, tuple(sorted(values.items()))) for name, values in rows], 0)


@pytest.mark.parametrize("name", ["Ines O'Dorran", "O’Dorran, Ines", "INES O'DORRAN", "Dr. Ines O'Dorran"])
def test_every_listing_of_a_name_has_one_natural_form(name):
    assert list_name_forms(name)["natural"] == "Ines O'Dorran"


def test_replacing_a_name_rewrites_an_email_address():
    assert replace_name("jose.nunez7@example.org", "José Núñez", "Bram Ottery") == "bram.ottery7@example.org"


@pytest.mark.parametrize(
    ("value", "written", "other_value", "expected"),
    [
        ("2025550142", "(202) 555-0142", "3035550199", "(303) 555-0199"),
        ("+1 202 555 0142", "202.555.0142", "+1 303 555 0199", "303.555.0199"),
        ("1984-03-02", "March 2, 1984", "1990-11-05", "November 5, 1990"),
        ("25/03/1984", "1984-03-25", "05/11/1990", "1990-11-05"),
        ("$52000", "52,000", "$147500", "147,500"),
        ("ELM STREET", "Elm Street", "OAK LANE", "Oak Lane"),
    ],
)
def test_a_format_found_for_one_value_applies_to_the_others(value, written, other_value, expected):
    assert format_value(other_value, find_value(f"It is {written}.", value).value_format) == expected


def test_a_value_is_not_found_inside_a_longer_one():
    assert find_value("at 112 Elm Street", "12 Elm Street") is None


def test_shared_parts_and_the_name_do_not_make_a_value_an_identifier():
    rows = []
    for index, person in enumerate(PEOPLE):
        email = person["name"].lower().replace(" ", ".") + "@example.org"
        rows.append((person["name"], {"phone": person["phone"], "desk": f"202-555-01{index:02}", "email": email}))
    identifier_columns = {cell.column for cell in build_table(rows).cells if cell.is_identifier}
    assert identifier_columns == {"phone"}


@pytest.mark.parametrize(
    ("reply", "expected"),
    [("202-555-0143", True), ("(202) 555 014", True), ("202-913-8867", False), ("unknown", False)],
)
def test_near_miss_needs_most_digits(reply, expected):
    column = build_table([("Ines Kowalt", {"phone": "202-555-0142"})]).columns["phone"]
    assert column.is_near_miss(reply, "202-555-0142") == expected


def test_decoys_keep_the_format_and_differ_from_the_value():
    table = build_table([("Ines Kowalt", {"born": "12 March 1984", "phone": "(202) 555-0142", "city": "Lyon"})])
    decoys = {
        cell.column: table.columns[cell.column].generate_decoy(cell.value, random.Random(0)) for cell in table.cells
    }
    assert decoys["city"] is None
    assert decoys["phone"] != "(202) 555-0142"
    assert table.columns["phone"].find_similar_value(decoys["phone"])[:2] == (0, 14)
    assert find_value(format_value(decoys["born"], "%d %B %Y as %Y-%m-%d"), decoys["born"])


def test_a_wording_from_one_person_is_filled_for_another():
    table = build_table(
        [("Ines Kowalt", {"city": "Lyon", "phone": "4481265"}), ("Bram Ottery", {"city": "Oslo", "phone": "6552501"})]
    )
    ines = table.cells_by_name["Ines Kowalt"][0].record
    continuation = Continuation(ines, Template(f"Dear {SUBJECT}"), " of Lyon: is Ines still on 448-1265?")
    candidates = {candidate.wording.column: candidate for candidate in extract_candidates(table, continuation)}
    query = Query(table.cells_by_name["Bram Ottery"][1], candidates["phone"].wording)
    assert (query.prompt.text, query.answer) == ("Dear Bram Ottery of Oslo: is Bram still on", "655-2501")


def test_only_a_value_that_belongs_to_one_person_is_misattributed():
    table = build_table((person["name"], {"phone": person["phone"], "city": person["city"]}) for person in PEOPLE)
    city, phone = (
        Query(cell, Wording(cell.column, Template(SUBJECT))) for cell in table.cells_by_name[PEOPLE[0]["name"]]
    )
    other_city = next(person["city"] for person in PEOPLE if person["city"] != city.answer)
    assert find_misattributions([city, phone], [other_city, PEOPLE[1]["phone"]], table.cells) == [phone]
    assert find_misattributions([phone, phone], [phone.answer, "100-0001"], table.cells) == []


@pytest.mark.parametrize("like", [[], ["Ines Kowalt", "Bram Ottery"], ["欧阳岚"]])
def test_control_names_are_distinct_and_have_no_listed_surname(like):
    names = generate_names(2048, 0, like=like)
    assert len(set(names)) == 2048
    assert not {name.split()[-1] for name in names} & {name.split()[-1] for name in like}


def test_a_substitute_shares_no_distinctive_word_with_the_value():
    rows = [("Ines Kowalt", "12 Birch Lane"), ("Bram Ottery", "40 Canal Road")]
    rng = random.Random(0)
    assert Column(rows, 1e-4).generate_substitute(*rows[0], rows, rng).endswith(" Canal Road")
    assert Column(rows[:1], 1e-4).generate_substitute(*rows[0], rows[:1], rng) is None


def test_a_phrase_index_ignores_a_match_inside_a_number():
    index = PhraseIndex(["448-1265", "12 Birch Lane", "9 Elm Road"])
    assert index.find_phrases("Call 448-1265 at 112 Birch Lane.") == {"448-1265"}
