"""The first step of a launch: check every pin, claim the run folder, and open the record. No torch.

    python -m expspec.runtime.prepare BUNDLE RUN_DIR [--resume]

A launch that is refused here leaves the folder unchanged.
"""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from expspec.bundle.claim import claimed
from expspec.bundle.environment import require_secrets
from expspec.bundle.extension import set_results_aside
from expspec.bundle.resume import REFUSAL_VARIABLE, ResumePoint, check_resume, earlier_launches
from expspec.bundle.run_spec import write_run_spec
from expspec.bundle.storage import keep_bundle, require_intact, sources_root
from expspec.core.errors import ExpspecError, RuleViolation, as_own_error
from expspec.core.findings import Finding
from expspec.core.jsonio import dumps, write_atomic
from expspec.core.secrets import redact
from expspec.core.text import display_path
from expspec.plan.allocation import PREFETCH
from expspec.plan.context import ValidationContext, apply_rules
from expspec.plan.expectations import RESUMABLE
from expspec.plan.plan import Plan, read_plan
from expspec.plan.retries import NETWORK_ERROR
from expspec.plan.rules.memory import MEMORY_FITS
from expspec.plan.rules.settings import STACK_SUPPORTED
from expspec.plan.smoke import real_job
from expspec.record.events import Lineage, MemoryEstimate, Noted, StoredFinding
from expspec.record.names import ALREADY_FINISHED, BUNDLE, RECORD, STACKS, STOP_REQUEST, checkpoint_name
from expspec.record.purpose import require_same_purpose
from expspec.record.reader import Record, read_record
from expspec.record.writer import RecordWriter
from expspec.runtime.dataset.shaping import SAME_ROWS_FIX
from expspec.runtime.job_inputs import describe_inputs, resolve_for_job
from expspec.runtime.packages import check_packages
from expspec.runtime.provenance import start_event
from expspec.runtime.retries import is_temporary, with_retries
from expspec.sources.fetch import is_network_error
from expspec.sources.inputs import Inputs
from expspec.sources.lineage import trace
from expspec.sources.rules import AVAILABLE, ROWS_SHAPED
from expspec.spec.pins import Source


def prepare(bundle: Path, run_dir: Path, resume: bool = False) -> int:
    plan = read_plan(bundle)
    require_intact(bundle)
    require_same_purpose(read_record(run_dir), plan.purpose)
    point = check_resume(run_dir, resume, plan.contract, plan.batch)
    if point.finished:
        print(f"The run in {display_path(run_dir)} is finished; there is nothing to resume.", file=sys.stderr)
        return ALREADY_FINISHED
    record, findings = point.record, point.warnings
    require_secrets(plan.spec)
    plan = replace(plan, contract=replace(plan.contract, root=sources_root(plan.contract)))
    real, is_smoke = real_job(plan), plan.purpose == "smoke"
    inputs = with_retries(lambda: resolve_for_job(real.contract, bundle, plan.carried, configs_only=is_smoke))
    findings += _other_rows(record, inputs) if record and point.step else []
    context = ValidationContext(real.contract, inputs, real.batch, is_under_way=point.step > 0 or not plan.renders_rows)
    findings += [*apply_rules(context)[0], *check_packages(plan, inputs)]
    if failures := [finding for finding in findings if finding.status == "fail"]:
        raise RuleViolation(*(_with_advice(plan, failure) for failure in failures))
    warnings = [finding for finding in findings if finding.status == "warn"]
    say(*(warning for warning in warnings if warning.rule in (RESUMABLE.id, STACK_SUPPORTED.id, MEMORY_FITS.id)))
    with claimed(run_dir):
        if _launches(earlier_launches(run_dir, resume)) != _launches(record):
            raise ExpspecError(f"Another launch has just taken {display_path(run_dir)}.", fix="Choose another folder.")
        if record is None:
            (run_dir / RECORD).unlink(missing_ok=True)  # a kill left only a partial first line
        (run_dir / STOP_REQUEST).unlink(missing_ok=True)
        shutil.rmtree(run_dir / STACKS, ignore_errors=True)
        keep_bundle(bundle, run_dir / BUNDLE, plan.contract.root)
        if record and point.extends:
            aside = set_results_aside(record)
            moved = f" Its model so far is now in {display_path(aside)}." if aside else ""
            print(f"Extending the run from {checkpoint_name(point.step)}.{moved}", file=sys.stderr)
        _open_segment(plan, inputs, findings, bundle, run_dir, point)
        write_run_spec(plan, run_dir)
    return 0


def _other_rows(record: Record, inputs: Inputs) -> Iterator[Finding]:
    """A resumed run must get the rows that it started with."""
    for field, before in record.inputs.row_hashes.items():
        if field in inputs.data and (now := inputs.data[field].sha256) != before:
            message = f"`{field}` gives other rows than when the run started, though its pins are the same."
            yield ROWS_SHAPED.fail(message, fix=SAME_ROWS_FIX, field=field, expected=before, observed=now)


def _launches(record: Record | None) -> int:
    return len(record.segments) if record else 0


def _open_segment(
    plan: Plan, inputs: Inputs, findings: list[Finding], bundle: Path, run_dir: Path, point: ResumePoint
) -> None:
    writer = RecordWriter(run_dir)
    extension = {"extends": point.extends} if point.extends else {}
    writer.write(
        start_event(plan.requirements.versions, plan=plan.to_json(run_dir), resume_from=point.step, **extension)
    )
    writer.write(describe_inputs(plan.contract, inputs, bundle, run_dir / BUNDLE))
    writer.write(Lineage(**trace(plan.contract, inputs).run.to_json()))
    for finding in findings:
        if finding.rule == MEMORY_FITS.id and isinstance(finding.observed, dict):
            writer.write(MemoryEstimate(**finding.observed))
    for finding in findings:
        if finding.status == "warn":
            writer.write(Noted(finding=StoredFinding.of(finding)))
    writer.close()


def say(*findings: Finding) -> None:
    for finding in findings:
        place = ":".join(str(part) for part in (finding.file, finding.line) if part is not None)
        label = "error" if finding.status == "fail" else "warning"
        lines = ["  ".join(filter(None, [place, label, finding.rule])), finding.message, finding.fix]
        print("\n".join(filter(None, lines)), file=sys.stderr)


def main(arguments: list[str]) -> int:
    try:
        return prepare(Path(arguments[0]).resolve(), Path(arguments[1]).resolve(), "--resume" in arguments[2:])
    except (ExpspecError, OSError) as error:
        return refused(as_own_error(error))


def refused(error: ExpspecError) -> int:
    """Report the error and return the exit code.

    `expspec run` asks for the findings in a file, to report them itself.
    """
    code = NETWORK_ERROR if is_temporary(error.findings) else 1 if isinstance(error, RuleViolation) else 2
    if wanted := os.environ.get(REFUSAL_VARIABLE):
        with contextlib.suppress(OSError):
            write_atomic(Path(wanted), dumps({"code": code, "findings": redact([f.to_json() for f in error.findings])}))
            if os.environ.get("EXPSPEC_VERIFY") == "0":
                return code
    say(*error.findings)
    return code


def _with_advice(plan: Plan, finding: Finding) -> Finding:
    """Give a missing source a fix that applies inside a job."""
    source = plan.contract.pinned.get(finding.field or "")
    if finding.rule != AVAILABLE.id or not isinstance(source, Source):
        return finding
    if is_network_error(finding):
        fix = (
            "This is no verdict on the experiment. Launch it again later, or check that the job's nodes have internet."
        )
        return replace(finding, fix=fix)
    if source.path is not None:
        return replace(
            finding, fix="Copy it there, or set EXPSPEC_ROOT to the folder that the spec's paths start from."
        )
    return replace(finding, fix=PREFETCH) if plan.spec.target.offline else finding


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
