import pytest

from expspec.features.evaluation import command as evaluating
from support.runs import in_ranks


@pytest.fixture
def warm(monkeypatch, tmp_path):
    """`expspec eval` scores in a fork of the process that has already imported the stack."""

    def start(arguments):
        return in_ranks(
            f"from expspec.features.evaluation.runtime.standalone import main; main({arguments!r})", tmp_path / "log"
        )[0]

    monkeypatch.setattr(evaluating, "start", start)
