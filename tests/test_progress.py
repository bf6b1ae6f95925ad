"""Stage times."""

import logging
from itertools import count
from types import SimpleNamespace

from patchkit import progress
from patchkit.progress import record_stage_times, time_stage


def test_nested_stages_are_counted_once_and_logged_by_the_outermost_recorder(monkeypatch, caplog):
    monkeypatch.setattr(progress, "time", SimpleNamespace(perf_counter=count().__next__))
    caplog.set_level(logging.INFO, "patchkit")
    with record_stage_times(), record_stage_times(), time_stage("preparing data"), time_stage("scanning"):
        pass
    assert caplog.messages == ["Time: preparing data 2.0 s, scanning 1.0 s, other 2.0 s"]


def test_a_block_without_stages_logs_nothing(caplog):
    with caplog.at_level(logging.INFO, "patchkit"), record_stage_times():
        pass
    assert caplog.messages == []
