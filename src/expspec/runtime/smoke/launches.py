"""One node's part in a smoke test. It takes the place of `expspec.runtime.node`, with the same arguments.

The job is launched twice inside one allocation. The first launch saves and stops after a step, and the second resumes.
Before each, node 0 points the record at the random copies of the models.
"""

import contextlib
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

from expspec.bundle.resume import LIFELINE
from expspec.core.errors import ExpspecError
from expspec.core.findings import Finding, first_problem
from expspec.core.hashing import stamps
from expspec.core.jsonio import digest_of
from expspec.core.shared_folders import refresh
from expspec.core.staging import scratch_beside
from expspec.merge.adapter import merge
from expspec.plan.expectations import JOB_RUNS
from expspec.plan.plan import Plan, read_plan
from expspec.plan.smoke import COPIES, EXPORT_MERGES
from expspec.record.events import Event, Lineage, Noted, Stop, StoredFinding
from expspec.record.handover import collect, has_failed
from expspec.record.lineage import read_lineage
from expspec.record.names import BUNDLE, MODEL, STOP_REQUEST
from expspec.record.reader import Record, read_record
from expspec.record.writer import RecordWriter
from expspec.runtime.node import Node
from expspec.runtime.processes import Child
from expspec.runtime.smoke.forking import ForkedChild, can_fork, import_stack
from expspec.sources.content import content_hash
from expspec.spec.pins import ModelSource


def main(arguments: list[str]) -> int:
    rank = int(os.environ.get("EXPSPEC_NODE_RANK") or os.environ.get("SLURM_PROCID") or 0)
    run_dir, command = Path(arguments[0]).resolve(), arguments[1:]
    if rank:
        code = _launch(run_dir, rank, command, Child)
        return _launch(run_dir, rank, command, Child) if code == 0 and _awaits_resume(run_dir) else code
    plan = read_plan(run_dir / BUNDLE)
    child = ForkedChild if can_fork(plan.spec) else Child
    if child is ForkedChild:
        import_stack(plan.spec, Path(_record(run_dir).inputs.paths["model"]))
    if _make_copies(run_dir, child):
        return 1
    _use_copies(run_dir, plan)
    code = _launch(run_dir, rank, command, child)
    if code == 0 and _awaits_resume(run_dir):
        print("Resuming from the checkpoint, in a new process.", file=sys.stderr)
        if code := _run(child, "expspec.runtime.prepare", str(run_dir / BUNDLE), str(run_dir), "--resume"):
            return code
        _use_copies(run_dir, plan)
        code = _launch(run_dir, rank, command, child)
    if code == 0 and plan.spec.lora and (record := _record(run_dir)).finished and record.updates.effective:
        _write(run_dir, Noted(finding=StoredFinding.of(_merged(run_dir))))
    return code


def _launch(run_dir: Path, rank: int, command: list[str], child: type[Child]) -> int:
    lifeline = {name: value for name, value in os.environ.items() if name == LIFELINE}
    node = Node(run_dir, rank)
    node.ranks_class = child
    try:
        return node.run(command)
    finally:
        os.environ.update(lifeline)
        for link in node.links.values():  # the other nodes wait for this, as they would for the process to end
            link.connection.close()


def _awaits_resume(run_dir: Path) -> bool:
    """Whether the first launch stopped by itself. A request from the user or the scheduler leaves its file."""
    refresh(run_dir)
    record = _record(run_dir)
    return not (record.finished or record.segments[-1].last(Stop) or (run_dir / STOP_REQUEST).exists())


def _make_copies(run_dir: Path, child: type[Child]) -> int:
    """Returns an exit code. A job that was requeued has them already."""
    if (run_dir / COPIES).is_dir():
        return 0
    if code := _run(child, "expspec.runtime.smoke.copies", str(run_dir)):
        message = f"The process that makes the random copy of the model ended with code {code}."
        unexplained = [] if has_failed(run_dir) else [Stop.of(JOB_RUNS.fail(message, fix="Look at its output above."))]
        with contextlib.closing(RecordWriter(run_dir)) as writer:
            collect(writer, unexplained)
    return code


def _use_copies(run_dir: Path, plan: Plan) -> None:
    """Record the copies as the job's models, and its export as that of a smoke test."""
    inputs = _record(run_dir).inputs.model_copy(deep=True)
    for field, source in plan.contract.pinned.items():
        if isinstance(source, ModelSource):
            copy = run_dir / COPIES / field
            inputs.paths[field], inputs.hashes[field] = str(copy), content_hash(source, copy, held_out=False)
            inputs.stamps[field] = digest_of(list(stamps([copy]).values()))
            inputs.identities[field] = source.identity(plan.contract.context)
    lineage = read_lineage(run_dir)
    assert lineage is not None, "`prepare` has recorded it"
    _write(run_dir, inputs, Lineage(**replace(lineage, purpose="smoke").to_json()))


def _merged(run_dir: Path) -> Finding:
    """Merge the adapter away from its record, which `merge` would take for a run's."""
    with scratch_beside(run_dir / "merged") as scratch:
        shutil.copytree(run_dir / MODEL, scratch / "adapter")
        try:
            findings = merge(scratch / "adapter", scratch / "merged", run_dir / COPIES / "model", dtype="fp32").findings
        except ExpspecError as error:
            findings = error.findings
    if problem := first_problem(findings):
        return EXPORT_MERGES.warn(f"The adapter trains, but cannot be merged. {problem.message}", field="lora")
    return EXPORT_MERGES.ok("The adapter was merged into the copy of its base.", field="lora")


def _run(child: type[Child], module: str, *arguments: str) -> int:
    process = child([sys.executable, "-P", "-m", module, *arguments], {})
    try:
        while process.code is None:
            process.wait(1)
        return process.code
    finally:
        process.end()


def _record(run_dir: Path) -> Record:
    record = read_record(run_dir)
    assert record is not None, "the job is prepared"
    return record


def _write(run_dir: Path, *events: Event) -> None:
    with contextlib.closing(RecordWriter(run_dir)) as writer:
        for event in events:
            writer.write(event)
