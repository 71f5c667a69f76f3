"""Files of scores, as spreadsheets save them."""

import pytest

from expspec.core.errors import ExpspecError
from expspec.features.evaluation.outside_scores import read_judgements


def score_of(cell, folder):
    (folder / "scores.csv").write_text(f"id;score\na;{cell}\n")
    return read_judgements(folder / "scores.csv")[0].items[0].score


@pytest.mark.parametrize(
    ("cell", "score"),
    [
        ("0,407", 0.407),
        ("7,5", 7.5),
        ("−1,25", -1.25),
        ("０．４０７", 0.407),
        ("TRUE", 1),
        ("n/a", None),
        ("NaN", None),
    ],
)
def test_a_cell_is_read(cell, score, tmp_path):
    assert score_of(cell, tmp_path) == score


@pytest.mark.parametrize(("cell", "cause"), [("4,041", "ambiguous"), ("inf", "not a usable"), ("1,2,3", "'1,2,3'")])
def test_a_cell_is_refused_at_its_line(cell, cause, tmp_path):
    with pytest.raises(ExpspecError, match=cause) as refused:
        score_of(cell, tmp_path)
    assert refused.value.findings[0].line == 2
