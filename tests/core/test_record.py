import math

import pytest

from expspec.core.errors import ExpspecError
from expspec.core.record import FORMAT, RecordWriter, Step, is_running, read_record


def launch(folder, after, last, **step):
    writer = RecordWriter(folder)
    writer.write("start", format=FORMAT)
    writer.write("begin", resumed_from=after)
    for number in range(after + 1, last + 1):
        writer.write_step(Step(number, True, True, True, 1, 1, **step))
        writer.write("note", step=number, launch=after)
    writer.close()


def test_replayed_steps_and_their_events_count_once(tmp_path):
    launch(tmp_path, 0, 5)
    launch(tmp_path, 4, 7)
    launch(tmp_path, 2, 3)
    record = read_record(tmp_path)
    assert [step.step for step in record.steps] == [1, 2, 3]
    assert [event["launch"] for event in record.events("note")] == [0, 0, 2]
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
    (step,) = read_record(tmp_path).steps
    assert math.isnan(step.grad_norm) and step.loss == -math.inf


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


def test_an_event_whose_mapping_is_something_else_counts_as_damage(tmp_path):
    launch(tmp_path, 0, 1, metrics="reward")
    record = read_record(tmp_path)
    assert (record.steps, record.damaged) == ([], [3])
