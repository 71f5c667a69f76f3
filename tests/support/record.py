"""A record with its events as the JSON that is stored, since those keys are a promise."""

import json

from expspec.record import reader
from expspec.record.events import KINDS, Step


class _AsStored:
    def __init__(self, inner):
        self._inner = inner

    def __getattr__(self, name):
        return getattr(self._inner, name)

    def events(self, kind):
        return [event.model_dump(exclude_unset=True) for event in self._inner.events(KINDS[kind])]

    def last(self, kind):
        return next(reversed(self.events(kind)), None)

    @property
    def start(self):
        return self._inner.start.model_dump(exclude_unset=True)

    @property
    def segments(self):
        return [_AsStored(segment) for segment in self._inner.segments]


def read_record(folder):
    record = reader.read_record(folder)
    return record and _AsStored(record)


def step(number, effective=True, **values):
    counts = {"applied": True, "effective": effective, "moved": True, "signal": 1, "tokens": 1}
    return Step(step=number, **counts | values)


def rewrite(folder, change):
    """Put each event of a record through `change`, which returns it, another, or None to drop it."""
    path = folder / "record.jsonl"
    events = [change(json.loads(line)) for line in path.read_text().splitlines()]
    path.write_text("".join(json.dumps(event) + "\n" for event in events if event is not None))
