"""Calling the command line inside the test's process."""

import contextlib
import io
import json
from dataclasses import dataclass
from pathlib import Path

import pytest

from expspec.cli import main

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"


def needs_shared(part):
    """A mark that skips when the optional material beside the checkout is absent."""
    return pytest.mark.skipif(not (SHARED / part).exists(), reason=f"../shared/{part} is absent")


def _refuse(constant):
    raise AssertionError(f"{constant} is not strict JSON")


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def text(self):
        return self.out + self.err

    @property
    def json(self):
        return json.loads(self.out, parse_constant=_refuse)

    def findings(self, status=None, rule=None):
        return [f for f in self.json["findings"] if status in (None, f["status"]) and rule in (None, f["rule"])]

    def rules(self, status):
        return {finding["rule"] for finding in self.findings(status)}


def expspec(*arguments):
    out, err = io.StringIO(), io.StringIO()
    code = 0
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code or 0
    return Result(code, out.getvalue(), err.getvalue())
