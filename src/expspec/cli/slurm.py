"""The entry point that a Slurm bundle's launch.sh calls: submit the bundle, follow its log, exit with its verdict.

python -m expspec.cli.slurm BUNDLE RUN_DIR [--resume]
"""

import subprocess
import sys
from pathlib import Path

from expspec.bundle.claim import CLAIM_VARIABLE, claimed
from expspec.bundle.environment import job_caches, require_prefetched
from expspec.bundle.launchers.slurm_client import SlurmJob
from expspec.bundle.resume import check_resume
from expspec.bundle.run import active_job, require_still_free
from expspec.bundle.storage import keep_bundle, require_intact, sources_root
from expspec.cli.output import print_error
from expspec.core.errors import ExpspecError, RuleViolation, as_own_error
from expspec.plan.plan import read_plan
from expspec.record.names import BUNDLE


def _launch(bundle: Path, run_dir: Path, resume: bool) -> int:
    plan = read_plan(bundle)
    if isinstance(job := active_job(run_dir, resume, plan.spec), SlurmJob):
        job.skip_earlier_output()
    else:
        require_intact(bundle)
        with job_caches(plan.spec):
            require_prefetched(plan.contract)
            if check_resume(run_dir, resume, plan.contract, plan.batch).finished:
                return subprocess.call([sys.executable, "-P", "-m", "expspec", "verify", bundle, run_dir])
            with claimed(run_dir) as token:
                require_still_free(run_dir, resume)
                keep_bundle(bundle, run_dir / BUNDLE, sources_root(plan.contract))
                job = SlurmJob.submit(plan.spec, run_dir, resume, {CLAIM_VARIABLE: token})
    state = job.wait(show_verdict=True)
    if state is None or state.exit_code is None:
        outcome = f"ended as {state.name}" if state else "is still queued or running"
        print(f"Job {job.id} {outcome}, without a verdict.", file=sys.stderr)
        return 3
    return state.exit_code


def main(arguments: list[str]) -> int:
    try:
        return _launch(Path(arguments[0]).resolve(), Path(arguments[1]).resolve(), "--resume" in arguments[2:])
    except (ExpspecError, OSError) as error:
        print_error(as_own_error(error), as_json=False)
        return 1 if isinstance(error, RuleViolation) else 2


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
