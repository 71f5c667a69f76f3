"""Writing and checking an in-toto attestation of a run's spec, inputs and weights, with SHA256SUMS.

Both files go beside `model/`, not in it, since a later spec may have pinned that folder by its hash.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from expspec.core.errors import ExpspecError, RuleViolation
from expspec.core.findings import Finding, Report, first_problem
from expspec.core.hashing import hash_files
from expspec.core.jsonio import canonical, dumps, write_atomic
from expspec.core.rules import Rule
from expspec.core.text import display_path, pluralize
from expspec.core.version import __version__
from expspec.record.events import Export
from expspec.record.names import MODEL, RECORD
from expspec.report.publishing import require_no_secret, require_overwritable
from expspec.report.run_summary import RunSummary
from expspec.sources.content import content_hash
from expspec.sources.datasets import is_held_out
from expspec.spec.pins import Source
from expspec.verify.weights.checksums import SUMS, UNCHANGED, check_export, check_sums

STATEMENT = "attestation.intoto.json"
STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
PREDICATE_TYPE = "urn:expspec:run:v1"

ATTESTED = Rule(
    "attestation-holds",
    reason="An attestation ties a verdict to one spec, one set of inputs and one set of weights.",
    fix="Restore the run from a copy. If the change is intended, run `expspec attest` again.",
)


def attest(run: RunSummary) -> Report:
    """Write both files, whatever the verdict. Nothing is written if the weights changed after the run."""
    folder, export = run.run_dir, run.record.last(Export)
    if export is None:
        raise ExpspecError(
            f"The run in {display_path(folder)} has no final model to attest.", fix="Let it finish first."
        )
    if altered := [f for f in run.report.findings if (f.rule, f.status) == (UNCHANGED.id, "fail")]:
        return Report(altered, f"Nothing was written. {altered[0].message}")
    require_overwritable(folder / STATEMENT, lambda content: _parsed(content) is not None)
    require_overwritable(folder / SUMS, lambda content: content.endswith(f"  {STATEMENT}\n".encode()))
    subjects = {f"{MODEL}/{name}": digest for name, digest in sorted(export.files.items())}
    subjects |= hash_files(folder, [RECORD])
    statement = {
        "_type": STATEMENT_TYPE,
        "subject": [{"name": name, "digest": {"sha256": digest}} for name, digest in subjects.items()],
        "predicateType": PREDICATE_TYPE,
        "predicate": _predicate(run),
    }
    require_no_secret(statement, "attestation")
    content = (dumps(statement, indent=2) + "\n").encode()
    sums = subjects | {STATEMENT: hashlib.sha256(content).hexdigest()}
    write_atomic(folder / STATEMENT, content)
    write_atomic(folder / SUMS, "".join(f"{digest}  {name}\n" for name, digest in sums.items()))
    summary = f"Wrote {STATEMENT} and {SUMS} in {display_path(folder)}, over {pluralize(len(subjects), 'file')}."
    details = {"files": [str(folder / STATEMENT), str(folder / SUMS)], "attested": run.report.verdict}
    return Report(list(_caveat(run.report.verdict)), summary, digest=run.contract.digest, details=details)


def check_attestation(
    run_dir: Path, spec: Path | None = None, *, base: Path | None = None, progress: bool = False
) -> Report:
    """Check the files against both lists of hashes, and then the statement against the run."""
    path = run_dir / STATEMENT
    if not path.is_file():
        raise ExpspecError(f"{display_path(run_dir)} has no {STATEMENT}.", fix="Write it with `expspec attest`.")
    if (parsed := _parsed(path.read_bytes())) is None:
        return Report([ATTESTED.fail("This is not a statement that expspec wrote.", file=display_path(path))])
    subjects, stated = parsed
    weights = {name.removeprefix(f"{MODEL}/"): sha for name, sha in subjects.items() if name.startswith(f"{MODEL}/")}
    findings = check_export(run_dir / MODEL, weights, "the attestation")
    findings += check_export(run_dir, {RECORD: subjects.get(RECORD, "")}, "the attestation")
    findings += check_sums(run_dir) or [ATTESTED.fail(f"{SUMS} is missing.", file=display_path(run_dir))]
    if first_problem(findings) is None:
        findings += _statement_findings(stated, RunSummary.of(run_dir, spec, base=base, progress=progress))
    problem = first_problem(findings)
    summary = problem.message if problem else f"The attestation is valid for {pluralize(len(subjects), 'file')}."
    return Report(findings, summary, details={"attested": stated["verdict"]})


def _predicate(run: RunSummary) -> dict[str, Any]:
    report, scores = run.report, ("step", "scorer", "dataset", "training_reward", "pooled", "gain")
    gates = report.details.get("gates")
    return {
        "name": run.contract.spec.name,
        "spec": {"digest": {"sha256": run.contract.digest}},
        "inputs": [_resource(item) for item in run.inputs],
        "verdict": report.verdict,
        "claim": asdict(run.claim),
        "updates": asdict(run.record.updates),
        "weights": report.weights and asdict(report.weights),
        "evaluations": [{key: final.to_json()[key] for key in scores} for final in run.finals],
        "gates": gates and {key: gates[key] for key in ("status", "hardware", "digests") if key in gates},
        "findings": [
            {"rule": f.rule, "status": f.status, "message": f.message}
            for f in report.findings
            if f.status != "pass" or f.accepted
        ],
        "lineage": run.lineage and run.masked(replace(run.lineage, verdict=None).to_json()),
        "software": run.software,
        "verifier": {"expspec": __version__},
    }


def _resource(item: Mapping[str, Any]) -> dict[str, Any]:
    """An input as one of in-toto's resource descriptors."""
    digest = {kind: item[key] for kind, key in (("sha256", "sha256"), ("gitCommit", "revision")) if key in item}
    notes = {key: value for key, value in item.items() if key not in ("field", "name", "sha256", "revision")}
    return {"name": item["field"], "digest": digest, "annotations": {"source": item["name"], **notes}}


def _statement_findings(stated: Mapping[str, Any], run: RunSummary) -> Iterator[Finding]:
    present = _predicate(run)
    stated = run.masked(stated)
    differing = [key for key in ("spec", "inputs", "updates") if canonical(stated.get(key)) != canonical(present[key])]
    for key in differing:
        message = f"The attestation does not match the run's {key}."
        yield ATTESTED.fail(message, expected=stated.get(key), observed=present[key])
    if not differing:
        yield ATTESTED.ok("The spec, the inputs and the updates match the attestation.")
    if stated["verdict"] != run.report.verdict:
        message = f"The attested verdict is {stated['verdict']}, and it is now {run.report.verdict}. "
        report = ATTESTED.fail if run.report.verdict == "fail" else ATTESTED.warn
        yield report(message + run.report.summary, expected=stated["verdict"], observed=run.report.verdict)
    else:
        yield from _caveat(stated["verdict"])
    yield from _local_inputs(run)


def _local_inputs(run: RunSummary) -> Iterator[Finding]:
    """Compare local inputs with the attestation. It describes what the job read, so a later edit only warns."""
    hashes = {item["field"]: item.get("sha256") for item in run.inputs}
    for field, source in run.contract.pinned.items():
        if not (isinstance(source, Source) and source.path and (path := run.contract.local(source.path)).exists()):
            continue
        try:
            same = content_hash(source, path, is_held_out(field)) == hashes.get(field)
        except (RuleViolation, OSError):
            same = False
        if same:
            yield ATTESTED.ok(f"{display_path(path)} is the attested `{field}`.")
        else:
            yield ATTESTED.warn(
                f"{display_path(path)} is no longer the attested `{field}`.", fix="Restore it, to run it again."
            )


def _caveat(verdict: str) -> Iterator[Finding]:
    if verdict != "pass":
        yield ATTESTED.warn(f"The attested verdict is {verdict}.", fix="`expspec verify` says why.")


def _parsed(content: bytes) -> tuple[dict[str, str], dict[str, Any]] | None:
    """Parse the subjects' hashes and the predicate. Returns None unless expspec wrote the statement."""
    try:
        statement = json.loads(content)
        subjects = {str(subject["name"]): str(subject["digest"]["sha256"]) for subject in statement["subject"]}
        is_expspec = (statement["_type"], statement["predicateType"]) == (STATEMENT_TYPE, PREDICATE_TYPE)
        return (subjects, statement["predicate"]) if is_expspec and statement["predicate"]["verdict"] else None
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
