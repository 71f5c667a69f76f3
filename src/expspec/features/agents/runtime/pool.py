"""Validating every task before training."""

from collections.abc import Sequence
from typing import Any

from accelerate.utils import gather_object

from expspec.core.findings import Finding
from expspec.core.text import pluralize
from expspec.features.agents.rules import FIELD, POOL_HOLDS
from expspec.features.agents.runtime.environments import Environments
from expspec.features.agents.runtime.episode import Episode
from expspec.plan.expectations import RESUMABLE
from expspec.record.events import InvalidTask, TaskPool
from expspec.runtime.job import Job
from expspec.sources.rows import Row


def invalid_tasks(environments: Environments, rows: Sequence[Row], state: Any, at_once: int) -> dict[int, str]:
    """The error of each invalid row, by index. The ranks split the work, and all get the full result."""
    own = list(range(len(rows)))[state.process_index :: state.num_processes]
    errors = []
    for start in range(0, len(own), at_once):
        episodes = {index: Episode(rows[index], seed=0) for index in own[start : start + at_once]}
        environments.check(dict(enumerate(episodes.values())))
        errors += [(index, episode.error) for index, episode in episodes.items() if episode.error]
    return dict(sorted(gather_object(errors)))


def report_pool(job: Job, requested: int, invalid: dict[int, str]) -> None:
    """Record the counts. Refuse a pool with too few valid tasks, or a resume whose valid tasks have changed."""
    grpo = job.spec.grpo
    assert grpo is not None and grpo.environment is not None
    valid, floor = requested - len(invalid), max(grpo.environment.pool.min_valid or 0, grpo.prompts_per_rollout or 1)
    rows = [InvalidTask(row=index + 1, error=error) for index, error in invalid.items()]
    earlier = job.record.last(TaskPool)
    if job.resume_from and earlier and [row.row for row in earlier.invalid] != [row.row for row in rows]:
        message = f"The set of valid tasks changed since the first launch ({valid:,} now, {earlier.valid:,} then)."
        job.writer.report(RESUMABLE.fail(message, fix="Fix the environment, then resume.", field=f"{FIELD}.pool"))
    job.writer.write(TaskPool(requested=requested, valid=valid, floor=floor, invalid=rows))
    job.writer.report(_judged(requested, valid, floor, rows, accepted=grpo.environment.pool.min_valid is not None))


def _judged(requested: int, valid: int, floor: int, invalid: list[InvalidTask], accepted: bool) -> Finding:
    details = {"field": f"{FIELD}.pool.min_valid", "expected": floor, "observed": valid}
    counts = f"{valid:,} of {pluralize(requested, 'task')} passed validation"
    first = f" Row {invalid[0].row}: {invalid[0].error}." if invalid else ""
    if valid < floor:
        return POOL_HOLDS.fail(f"Only {counts}, and the run needs {floor:,}.{first}", **details)
    if invalid and not accepted:
        fix = "Fix the invalid tasks, or set the minimum in `grpo.environment.pool.min_valid`."
        return POOL_HOLDS.warn(f"{counts}.{first}", fix=fix, **details)
    return POOL_HOLDS.ok(f"{counts}.", **details)
