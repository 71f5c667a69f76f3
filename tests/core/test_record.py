import math

import pytest

from expspec.core.errors import ExpspecError
from expspec.record.events import FORMAT, Begin, MixtureCounts, Start
from expspec.record.writer import RecordWriter, is_running
from support.record import read_record, rewrite, step


def launch(folder, after, last, **values):
    writer = RecordWriter(folder)
    writer.write(Start(format=FORMAT))
    writer.write(Begin(resumed_from=after, steps=7))
    for number in range(after + 1, last + 1):
        writer.write(step(number, **values))
        writer.write(MixtureCounts(step=number, sequences=[after]))
    writer.close()


def test_replayed_steps_and_their_events_count_once(tmp_path):
    launch(tmp_path, 0, 5)
    launch(tmp_path, 4, 7)
    launch(tmp_path, 2, 3)
    record = read_record(tmp_path)
    assert [step.step for step in record.steps] == [1, 2, 3]
    assert [event["sequences"][0] for event in record.events("parts")] == [0, 0, 2]
    assert len(record.segments) == 3


def test_a_record_cut_at_any_byte_keeps_its_whole_lines_and_can_go_on(tmp_path):
    launch(tmp_path, 0, 2)
    path = tmp_path / "record.jsonl"
    content = path.read_bytes()
    for end in range(0, len(content), 7):
        path.write_bytes(content[:end])
        whole = content[: end + 1].rpartition(b"\n")[0].count(b'"event":"step"')
        assert len(read_record(tmp_path).steps) == whole
        launch(tmp_path, whole, 3)
        record = read_record(tmp_path)
        assert (len(record.steps), record.damaged) == (3, [])


def test_values_that_are_not_finite_are_strict_json_and_come_back(tmp_path):
    launch(tmp_path, 0, 1, grad_norm=math.nan, loss=-math.inf)
    assert '"grad_norm":"nan"' in (tmp_path / "record.jsonl").read_text()
    (only,) = read_record(tmp_path).steps
    assert math.isnan(only.grad_norm) and only.loss == -math.inf


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "record.jsonl").write_text('{"event":"start","format":2}\n')
    with pytest.raises(ExpspecError, match="format 2"):
        read_record(tmp_path)


def test_one_job_at_a_time_holds_a_record(tmp_path):
    first, second = RecordWriter(tmp_path), RecordWriter(tmp_path)
    assert not is_running(tmp_path)
    assert (first.claim(), second.claim(), is_running(tmp_path)) == (True, False, True)
    first.close()
    assert not is_running(tmp_path)
    second.close()


@pytest.mark.parametrize("damage", [{"metrics": "reward"}, {"step": "one"}, {"applied": None}, {"signal": -1}])
def test_a_malformed_event_is_a_damaged_line(tmp_path, damage):
    launch(tmp_path, 0, 1)
    rewrite(tmp_path, lambda event: event | damage if event["event"] == "step" else event)
    record = read_record(tmp_path)
    assert (record.steps, record.damaged) == ([], [3])


def test_kinds_and_keys_of_a_later_release_are_ignored(tmp_path):
    launch(tmp_path, 0, 2)
    rewrite(
        tmp_path, lambda event: {"event": "newer", "step": "?"} if event["event"] == "parts" else event | {"new": 1}
    )
    record = read_record(tmp_path)
    assert (len(record.steps), record.damaged) == (2, [])
