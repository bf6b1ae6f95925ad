"""The layouts in which records to retain are searched."""

import pytest
from support.model_cache import get_cached_model
from support.subject_model import LISTED, UNLISTED, train_subject_model

from patchkit.checkpoint.resolve import resolve_model
from patchkit.data.records import Text
from patchkit.runtime.loading import load_language_model
from patchkit.targets import retain_records
from patchkit.targets.wordings import build_wordings


@pytest.fixture(scope="module")
def lm(request, one_thread):
    return load_language_model(resolve_model(get_cached_model(request.config, train_subject_model)), device="cpu")


def build_layouts(lm, index, openings):
    phone = UNLISTED[index]["phone"]
    texts = [f"{opening.format(**UNLISTED[index])} {phone}." for opening in openings]
    return [build_wordings(lm, index, Text(text), [(text.index(phone), len(text) - 1)])[0] for text in texts]


def test_records_beyond_the_panel_are_tried_in_other_layouts_only_if_the_best_gives_nothing(lm, monkeypatch):
    monkeypatch.setattr(retain_records, "PANEL_SIZE", 2)
    unknown = f"Now {LISTED[0]['name']} answers on"
    known = ["Now {name} answers on", "Call {name} after noon on"]
    all_layouts = [build_layouts(lm, index, [unknown, *known]) for index in range(4)]
    all_layouts.append(build_layouts(lm, 4, [known[1], unknown]))
    phones = [phone for record in retain_records.select_retain_records(lm, all_layouts) for phone in record.names]
    assert [phones.count(person["phone"]) for person in UNLISTED[:5]] == [2, 2, 1, 1, 1]
