"""Opening a run that expspec launched."""

from pathlib import Path

from expspec.core.errors import ExpspecError
from expspec.core.text import display_path
from expspec.plan.plan import Plan, plan_from_json
from expspec.record.reader import Record, read_record


def launched_run(run_dir: Path) -> tuple[Record, Plan]:
    """The run's record, and the plan of its last launch."""
    record = read_record(run_dir)
    if record is None or not record.has_plan:
        fix = "Give the folder that `expspec run` wrote. `expspec audit` judges any other."
        raise ExpspecError(f"{display_path(run_dir)} is not a run that expspec launched.", fix=fix)
    return record, plan_from_json(record.segments[-1].start.plan, record.path)
