"""The scalars in TensorBoard's event files."""

import json
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from expspec.core.text import display_path, pluralize
from expspec.verify.logs.entries import LOG_READABLE, LogFile
from expspec.verify.logs.tfrecord import HEADER_BYTES, DamagedRecord, checksum, fields, record_length, records
from expspec.verify.steps.metrics import MAX_STEP, Row, field_of, parse_row

_NAME = "events.out.tfevents.*"
_PLACES = ("", "*/", "runs/*/", "logs/*/", "tensorboard*/*/")
_CREATED = re.compile(r"tfevents\.(\d+)")
# The Trainer stores its arguments under this tag, as JSON.
_ARGUMENTS = "args/text_summary"
_KEPT_ARGUMENTS = ("logging_steps", "max_steps", "save_steps", "max_grad_norm")

# Field numbers in TensorFlow's event.proto, summary.proto and tensor.proto.
_EVENT_STEP, _EVENT_SUMMARY = 2, 5
_VALUE_TAG, _VALUE_FLOAT, _VALUE_TENSOR = 1, 2, 8
_TENSOR_TYPE, _TENSOR_CONTENT, _TENSOR_FLOAT, _TENSOR_DOUBLE, _TENSOR_STRING = 1, 4, 5, 6, 8
_FLOAT, _DOUBLE = 1, 2


def event_files(folder: Path) -> list[Path]:
    """The event files of an output folder, oldest first."""

    def created(path: Path) -> tuple[int, str]:
        time = _CREATED.search(path.name)
        return int(time[1]) if time else 0, path.name

    return sorted({path for place in _PLACES for path in folder.glob(place + _NAME) if path.is_file()}, key=created)


def is_event_file(path: Path) -> bool:
    with path.open("rb") as file:
        return record_length(file.read(HEADER_BYTES)) is not None


def read_events(files: Sequence[Path], log: LogFile) -> Iterator[Row]:
    """One row for each step. A writer stores each metric as an event of its own, and not always in step order."""
    for path in files:
        rows: dict[int, Row] = {}
        latest: dict[str, int] = {}
        summary = Row()
        for step, tag, value in _scalars(path, log):
            name = field_of(tag)
            if step < latest.get(tag, 0):  # training started over
                yield from _in_order(rows, summary)
                rows, latest, summary = {}, {}, Row()
            latest[tag] = step
            # The Trainer's closing summary has the number of the last step, and starts with the runtime.
            if name == "runtime" or (step == summary.get("step") and name != "held_out_loss"):
                row = summary
            else:
                row = rows.setdefault(step, Row())
            row.update(parse_row({tag: value, "step": step}))
        yield from _in_order(rows, summary)


def _in_order(rows: dict[int, Row], summary: Row) -> list[Row]:
    return sorted([*rows.values(), *filter(None, [summary])], key=lambda row: row["step"])


def _scalars(path: Path, log: LogFile) -> Iterator[tuple[int, str, float]]:
    """The step, tag and value of each known metric. Damage is added to the log's warnings."""
    damaged, problem = 0, None
    with path.open("rb") as file:
        try:
            for record, stored in records(file):
                try:
                    values = list(_known_values(record))
                except (ValueError, struct.error):
                    damaged += 1
                    continue
                if values and checksum(record) != stored:
                    damaged += 1
                    continue
                for step, tag, value in values:
                    if isinstance(value, bytes):
                        _keep_arguments(value, log)
                    else:
                        yield step, tag, value
        except DamagedRecord as error:
            problem = f"{path.name} is damaged, and cannot be read past byte {error.args[0]:,}."
    if damaged and not problem:
        problem = f"{pluralize(damaged, 'event')} of {path.name} cannot be read."
    if problem:
        log.warnings.append(LOG_READABLE.warn(problem, file=display_path(path), fix="The other events were checked."))


def _known_values(record: bytes) -> Iterator[tuple[int, str, float | bytes]]:
    event = dict(fields(record))
    step = event.get(_EVENT_STEP, 0)
    if not isinstance(step, int) or step >= MAX_STEP:
        return
    for _, message in fields(_message(event.get(_EVENT_SUMMARY))):
        value = dict(fields(_message(message)))
        tag = _message(value.get(_VALUE_TAG)).decode(errors="replace")
        if tag == _ARGUMENTS:
            yield step, tag, _message(dict(fields(_message(value.get(_VALUE_TENSOR)))).get(_TENSOR_STRING))
        elif field_of(tag) not in (None, "step") and (scalar := _scalar(value)) is not None:
            yield step, tag, scalar


def _scalar(value: dict[int, int | bytes]) -> float | None:
    """A scalar as PyTorch writes it, or as the one-element tensor of TensorFlow 2 and of PyTorch's `new_style`."""
    if _VALUE_FLOAT in value:
        return _float32(_message(value[_VALUE_FLOAT]))
    tensor = dict(fields(_message(value.get(_VALUE_TENSOR))))
    content = _message(tensor.get(_TENSOR_CONTENT) or tensor.get(_TENSOR_FLOAT) or tensor.get(_TENSOR_DOUBLE))
    if (tensor.get(_TENSOR_TYPE), len(content)) == (_FLOAT, 4):
        return _float32(content)
    if (tensor.get(_TENSOR_TYPE), len(content)) == (_DOUBLE, 8):
        return float(struct.unpack("<d", content)[0])
    return None


def _float32(content: bytes) -> float:
    """The number that was logged, to the 7 digits that were stored: 1e-4, and not 9.99999974e-5."""
    return float(f"{struct.unpack('<f', content)[0]:.7g}")


def _message(value: int | bytes | None) -> bytes:
    return value if isinstance(value, bytes) else b""


def _keep_arguments(text: bytes, log: LogFile) -> None:
    with suppress(ValueError, RecursionError):
        if isinstance(arguments := json.loads(text), dict):
            log.state = {key: arguments.get(key) for key in _KEPT_ARGUMENTS}
