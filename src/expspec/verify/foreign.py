"""Verifying a run that expspec did not launch. Whatever its log and weights do not show is unverified."""

import contextlib
import math
from dataclasses import replace
from pathlib import Path

from expspec.core.errors import ExpspecError
from expspec.core.findings import Finding, Report, Table, first_problem
from expspec.core.hashing import sha256_path
from expspec.core.text import join_words, pluralize
from expspec.plan.expectations import AS_ASKED, EFFECTIVE, agrees, mismatch
from expspec.sources.fetch import fetch
from expspec.spec.loader import Contract
from expspec.verify.audit.run import audit_folder
from expspec.verify.audit.settings import logged_settings
from expspec.verify.health.policy import accepted_tables, judged


def verify_foreign(contract: Contract, run_dir: Path, base: Path | None) -> Report:
    report = audit_folder(run_dir, base or _pinned_base(contract))
    settings, entries = dict(logged_settings(run_dir)), contract.entries
    peak = settings.pop("peak_learning_rate", None)
    if contract.spec.train.save_every == "epoch":  # the log then has the default of `save_steps`
        settings.pop("train.save_every", None)
    # A log states both steps and epochs, while a spec sets only one of them.
    known = {path: value for path, value in settings.items() if path in entries and entries[path].value is not None}
    findings = [judged(finding, contract.spec.expect.health_policy) for finding in report.findings]
    accepted = accepted_tables(finding for finding in findings if finding not in report.findings)
    findings += _counts(contract, report)
    if "lora.rank" in settings and contract.spec.lora is None:
        findings.append(mismatch("lora", None, True))
    rows = []
    for path, value in known.items():
        same = agrees(entries[path], value)
        rows.append((path, entries[path].value, value, "ok" if same else "DIFFERS"))
        findings += [] if same else [mismatch(path, entries[path].value, value)]
    rate = contract.spec.train.learning_rate
    if peak is not None and peak > rate and not math.isclose(peak, rate, rel_tol=1e-3):
        findings.append(mismatch("train.learning_rate", rate, peak))
    unseen = [path for path, entry in entries.items() if entry.kind == "experiment" and path not in known]
    message = f"expspec did not launch this run, and its files do not show {join_words(unseen, 'and')}."
    fix = "`expspec audit` checks only whether it trained. To check every field, launch it with `expspec run`."
    findings = contract.located([*findings, AS_ASKED.unverified(message, fix=fix, observed=unseen)])
    problem = first_problem(findings)
    tables = [Table("Contract", ("field", "asked", "observed", ""), rows)] if rows else []
    tables += accepted
    summary = report.summary if report.verdict == "fail" or problem is None else problem.message
    if report.verdict == "fail" and report.weights and report.weights.tensors and not report.weights.changed_tensors:
        # Unchanged weights are certain evidence, so they come first in the summary.
        summary = f"No update happened. {summary}"
    return replace(report, findings=findings, summary=summary, digest=contract.digest, tables=[*tables, *report.tables])


def _counts(contract: Contract, report: Report) -> list[Finding]:
    least = contract.spec.expect.min_updates
    if report.updates is None or not 0 < report.updates.steps < least:
        return []
    message = f"The run took {pluralize(report.updates.steps, 'step')}, and the contract asks for {least:,} updates."
    return [EFFECTIVE.fail(message, field="expect.min_updates", expected=least, observed=report.updates.steps)]


def _pinned_base(contract: Contract) -> Path | None:
    """The folder of the spec's model, if it is available locally and matches its pin."""
    source = contract.spec.model
    with contextlib.suppress(ExpspecError):
        folder = fetch(source, contract.root, offline=True)
        if source.path is None or source.sha256 in (None, sha256_path(folder)):
            return folder
    return None
