"""`expspec smoke` with its supervisor forked from the warm server, in place of launch.sh."""

import contextlib
import sys

import pytest

from expspec.bundle.launchers.base import JobExit
from expspec.bundle.launchers.local import LocalLauncher
from expspec.core.errors import ExpspecError
from expspec.record.names import BUNDLE
from expspec.runtime import prepare
from support.cli import expspec
from support.runs import in_ranks


class _Job:
    name, is_detached = "a forked job", False

    def __init__(self, spec, run_dir, resume, variables):
        self.run_dir, self.variables = run_dir, {**spec.target.env, **variables, "EXPSPEC_VERIFY": "0"}

    def follow(self):
        run_dir, log = str(self.run_dir), self.run_dir.with_name(f"{self.run_dir.name}.log")
        with pytest.MonkeyPatch.context() as patch:
            for name, value in self.variables.items():
                patch.setenv(name, value)
            if prepare.main([f"{run_dir}/{BUNDLE}", run_dir]):
                return JobExit(ExpspecError("The job did not start."))
            words = [run_dir, sys.executable, f"{run_dir}/{BUNDLE}/train.py", run_dir]
            in_ranks(f"from expspec.runtime.smoke.launches import main\nraise SystemExit(main({words!r}))", log)
        print(log.read_text(), file=sys.stderr)
        log.unlink()
        return JobExit(None)


def smoke(spec, *flags, cwd=None):
    """The JSON result, with the job's output in `err`."""
    with pytest.MonkeyPatch.context() as patch, contextlib.chdir(cwd or spec.parent):
        patch.setattr(LocalLauncher, "submit", lambda _, *arguments: _Job(*arguments))
        return expspec("smoke", spec, "--json", *flags)


def passed(spec, *flags, cwd=None):
    result = smoke(spec, *flags, cwd=cwd)
    assert result.code == 0, (result.findings("fail") + result.findings("unverified"), result.err)
    return result
