"""Event files, written by TensorBoard's own writers."""

import json
import math
import random
import struct

import pytest

from expspec.core.errors import RuleViolation
from expspec.verify.audit import audit
from expspec.verify.steps.from_log import read_log
from support.tensors import language_model, messages, sft_entries, statuses, write_adapter, write_log, write_model

event_file_writer = pytest.importorskip("tensorboard.summary.writer.event_file_writer")
from tensorboard.compat.proto.event_pb2 import Event  # noqa: E402
from tensorboard.compat.proto.summary_pb2 import Summary  # noqa: E402
from tensorboard.compat.proto.tensor_pb2 import TensorProto  # noqa: E402

STYLES = {
    "simple": lambda value: {"simple_value": value},
    "float": lambda value: {"tensor": TensorProto(dtype="DT_FLOAT", float_val=[value])},
    "double": lambda value: {"tensor": TensorProto(dtype="DT_DOUBLE", double_val=[value])},
    "content": lambda value: {"tensor": TensorProto(dtype="DT_FLOAT", tensor_content=struct.pack("<f", value))},
}


def write_events(folder, entries, created=1, style="simple", arguments=None):
    writer = event_file_writer.EventFileWriter(str(folder / "new"))

    def add(step, tag, **value):
        writer.add_event(Event(wall_time=1.0, step=step, summary=Summary(value=[Summary.Value(tag=tag, **value)])))

    if arguments:
        add(0, "args/text_summary", tensor=TensorProto(dtype="DT_STRING", string_val=[json.dumps(arguments).encode()]))
        add(0, "samples", image=Summary.Image(encoded_image_string=bytes(2**21)))
    for entry in entries:
        for key, value in entry.items():
            if key != "step":
                add(entry["step"], key if "/" in key else f"train/{key}", **STYLES[style](value))
    writer.close()
    (file,) = (folder / "new").iterdir()
    return file.rename(folder / f"events.out.tfevents.{created}.host.1.0")


@pytest.mark.parametrize("style", STYLES)
def test_scalars_arguments_evaluations_and_the_summary(tmp_path, style):
    entries = sft_entries(300, 100, loss=lambda step: step / 400, grad_norm=lambda s: math.inf if s == 200 else 0.0)
    entries += [{"step": 300, "train_runtime": 9.0, "train_loss": 5.0, "reward": 7.0}, {"step": 300, "eval/loss": 0.5}]
    arguments = {"max_steps": 400, "logging_steps": 100, "max_grad_norm": 0.1}
    log = read_log(write_events(tmp_path, entries, style=style, arguments=arguments).rename(tmp_path / "renamed"))
    assert [(s.step, s.loss, s.grad_norm, s.learning_rate, s.reward) for s in log.steps] == [
        (100, 0.25, 0.0, 1e-4, None),
        (200, 0.5, math.inf, 1e-4, None),
        (300, 0.75, 0.0, 1e-4, None),
    ]
    assert (log.planned_steps, log.max_grad_norm, log.held_out, log.summary.reward) == (400, 0.1, ((300, 0.5),), 7.0)
    assert log.warnings == ()


def test_metrics_that_were_written_one_after_the_other(tmp_path):
    entries = [{"step": step, key: 0.5} for key in ("loss", "grad_norm") for step in (1, 2)]
    log = read_log(write_events(tmp_path, entries))
    assert [(s.step, s.loss, s.grad_norm) for s in log.steps] == [(1, 0.5, 0.5), (2, 0.5, 0.5)]


def test_a_file_cut_at_any_byte_gives_the_steps_before_the_cut(tmp_path):
    path = write_events(tmp_path, [{"step": step, "loss": step / 4} for step in (1, 2, 3)])
    content, counts = path.read_bytes(), []
    for size in range(len(content) + 1):
        path.write_bytes(content[:size])
        try:
            log = read_log(path)
        except RuleViolation:
            counts.append(0)
            continue
        assert ([step.loss for step in log.steps], log.warnings) == ([0.25, 0.5, 0.75][: len(log.steps)], ())
        counts.append(len(log.steps))
    assert (counts == sorted(counts), set(counts), counts.count(3)) == (True, {0, 1, 2, 3}, 1)


def test_a_damaged_byte_never_gives_a_wrong_value(tmp_path):
    path = write_events(tmp_path, [{"step": step, "loss": step / 4} for step in range(1, 11)])
    content, pick, warnings = path.read_bytes(), random.Random(0), set()
    for position in range(len(content) // 2, len(content)):
        path.write_bytes(
            content[:position] + bytes([content[position] ^ pick.randrange(1, 256)]) + content[position + 1 :]
        )
        log = read_log(path)
        assert all(step.loss == step.step / 4 for step in log.steps)
        warnings |= {finding.message.split()[1] for finding in log.warnings}
    assert warnings == {"event", "is"}  # "1 event of …" and "… is damaged"


def test_audit_finds_the_events_of_a_run_and_joins_a_resume(tmp_path):
    run = write_adapter(tmp_path / "run", base_model_name_or_path=str(write_model(tmp_path / "base", language_model())))
    write_events(run / "runs/Oct31_host", sft_entries(10) + sft_entries(12, grad_norm=0.0)[10:], created=999)
    write_events(run / "runs/Nov01_host", sft_entries(20)[10:], created=1000)
    write_events(run / "runs/Nov01_host", [{"step": 20, "eval/loss": 1.5}], created=1001)
    report = audit(run)
    assert (report.verdict, statuses(report), report.updates.effective) == ("pass", {}, 20)
    assert read_log(report.details["evidence"]["log"]).held_out == ((20, 1.5),)
    state = write_log(run, sft_entries(5))
    assert audit(run).details["evidence"]["log"] == state


def test_a_run_that_started_over_is_judged_by_its_last_launch(tmp_path):
    write_events(tmp_path / "runs/a", sft_entries(20), created=1)
    write_events(tmp_path / "runs/b", sft_entries(10, loss=2.0, grad_norm=0.0), created=2)
    report = audit(tmp_path, log_only=True)
    assert report.verdict == "fail"
    assert "2 launches. Only the last one was checked (10 logged steps)" in messages(report)
