"""Rows come back from Arrow as they went in, whatever the later rows need."""

import datetime

import pytest
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st

from expspec.runtime.dataset import columns

scalars = st.one_of(st.none(), st.booleans(), st.integers(-9, 9), st.sampled_from([0.5, "42", "w", ""]))
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("xy"), inner, min_size=1)
)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    def store(rows):
        path = tmp_path_factory.mktemp("rows") / "rows.arrow"
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(columns, "_ROWS_AT_ONCE", 2)
            patch.setattr(columns, "_IMAGE_ROWS_AT_ONCE", 2)
            columns.write_arrow(lambda: rows, path)
        return Dataset.from_file(str(path))

    return store


@settings(max_examples=60)
@given(st.lists(st.fixed_dictionaries({"a": values}, optional={"b": scalars}), min_size=1, max_size=7))
def test_streaming_keeps_every_value(stored, rows):
    names = {name for row in rows for name in row}
    assert list(stored(rows)) == list(columns.as_dataset(rows)) == [dict.fromkeys(names) | row for row in rows]


def test_values_that_json_lacks(stored):
    rows = [{"raw": b"\xff", "day": datetime.date(2026, 1, 2), "x": x} for x in (1.0, 2.0, float("inf"), float("nan"))]
    assert str(list(stored(rows))) == str(rows)
