"""`expspec run` with each job's ranks forked from the warm server, in place of launch.sh."""

import os
import sys

from expspec.bundle.launchers.base import JobExit
from expspec.bundle.launchers.local import LocalLauncher
from expspec.core.errors import ExpspecError
from expspec.plan.batch import ranks
from expspec.record.names import BUNDLE
from expspec.runtime import prepare
from support.runs import in_ranks


def fork_jobs(monkeypatch, before=None, *, detached=False):
    """Returns a list that notes each ("submit" or "follow", run's name). `before` has source to run, by that name."""
    noted = []

    class ForkedJob:
        name, is_detached = "a forked job", detached

        def __init__(self, spec, run_dir, resume, variables):
            self.spec, self.run_dir, self.resume, self.variables = spec, run_dir, resume, variables
            noted.append(("submit", run_dir.name))

        def follow(self):
            run_dir = self.run_dir
            noted.append(("follow", run_dir.name))
            with monkeypatch.context() as patch:
                for name, value in {**self.variables, "EXPSPEC_VERIFY": "0"}.items():
                    patch.setenv(name, value)
                if prepare.main([str(run_dir / BUNDLE), str(run_dir), *(["--resume"] * self.resume)]):
                    return JobExit(ExpspecError("The job did not start."))
            start = f"from expspec.runtime.training import main\nraise SystemExit(main(Path({str(run_dir)!r})))"
            log = run_dir.with_name(f"{run_dir.name}.log")
            in_ranks(f"{(before or {}).get(run_dir.name, '')}\n{start}", log, ranks(self.spec))
            print(log.read_text(), file=sys.stderr)
            os.remove(log)
            return JobExit(None, was_interrupted=(run_dir / "stop-requested").exists())

    monkeypatch.setattr(LocalLauncher, "submit", lambda _, *arguments: ForkedJob(*arguments))
    return noted
