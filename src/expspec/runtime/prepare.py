"""The job's first act, once per launch and without torch: check every pin, claim the run folder, open the record.

    python -m expspec.runtime.prepare BUNDLE RUN_DIR [--resume]

A launch that is refused here leaves the folder as it was.
"""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from expspec.core.errors import ExpspecError, Refusal, as_own_error
from expspec.core.extras import how_to_install
from expspec.core.findings import Finding
from expspec.core.jsonio import dumps, write_atomic
from expspec.core.record import ALREADY_FINISHED, BUNDLE, RECORD, STOP_REQUEST, RecordWriter
from expspec.core.secrets import redact
from expspec.core.text import listed, shown
from expspec.core.version import __version__
from expspec.plan import resume as resuming
from expspec.plan.allocation import PREFETCH, require_secrets
from expspec.plan.carried import unpack
from expspec.plan.draft import Draft, apply_rules
from expspec.plan.folder import keep_bundle, require_intact, sources_root
from expspec.plan.plan import Plan, read_plan
from expspec.plan.rules.memory import MEMORY_FITS
from expspec.plan.rules.settings import STACK_SUPPORTED
from expspec.plan.stack import ATTENTION_BUILDS, EXTRAS
from expspec.runtime.provenance import installed, opening
from expspec.sources.inputs import Inputs, resolve
from expspec.sources.lineage import trace
from expspec.sources.problems import AVAILABLE
from expspec.spec.loader import Contract
from expspec.spec.pins import Source


def prepare(bundle: Path, run_dir: Path, resume: bool = False) -> int:
    plan = read_plan(bundle)
    require_intact(bundle)
    record = resuming.earlier_launches(run_dir, resume)
    step, findings = 0, list[Finding]()
    if record is not None:
        resuming.require_same(record, plan.contract, plan.batch)
        if record.finished:
            print(f"The run in {shown(run_dir)} is finished; there is nothing to resume.", file=sys.stderr)
            return ALREADY_FINISHED
        step, findings = resuming.last_whole_checkpoint(record)
    require_secrets(plan.spec)
    plan = replace(plan, contract=replace(plan.contract, root=sources_root(plan.contract)))
    inputs = resolve(plan.contract, weights=True, carried=unpack(plan.carried, bundle, plan.contract))
    findings += [*apply_rules(Draft(plan.contract, inputs, plan.batch))[0], *_stack_findings(plan)]
    if failures := [finding for finding in findings if finding.status == "fail"]:
        raise Refusal(*(_with_advice(plan, failure) for failure in failures))
    warnings = [finding for finding in findings if finding.status == "warn"]
    say(
        *(
            warning
            for warning in warnings
            if warning.rule in (resuming.RESUMABLE.id, STACK_SUPPORTED.id, MEMORY_FITS.id)
        )
    )

    _claim(run_dir, fresh=record is None)
    keep_bundle(bundle, run_dir / BUNDLE, plan.contract.root)
    writer = RecordWriter(run_dir)
    writer.write("start", **opening(plan.requirements), plan=plan.to_json(run_dir), resume_from=step)
    writer.write("inputs", **describe_inputs(plan.contract, inputs, bundle, run_dir / BUNDLE))
    writer.write("lineage", **trace(plan.contract, inputs).run.to_json())
    for finding in findings:
        if finding.rule == MEMORY_FITS.id and isinstance(finding.observed, dict):
            writer.write("estimate", **finding.observed)
    for warning in warnings:
        writer.write("finding", finding=replace(warning, snippet=None).to_json())
    writer.close()
    return 0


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
    """Say why, and give the exit code. `expspec run` asks for the findings in a file, to report them itself."""
    code = 1 if isinstance(error, Refusal) else 2
    if wanted := os.environ.get(resuming.REFUSAL_VARIABLE):
        with contextlib.suppress(OSError):
            write_atomic(Path(wanted), dumps({"code": code, "findings": redact([f.to_json() for f in error.findings])}))
            if os.environ.get("EXPSPEC_VERIFY") == "0":
                return code
    say(*error.findings)
    return code


def _with_advice(plan: Plan, finding: Finding) -> Finding:
    """A source that is not here has other causes inside a job than where the spec was written."""
    source = plan.contract.pinned.get(finding.field or "")
    if finding.rule != AVAILABLE.id or not isinstance(source, Source):
        return finding
    if source.path is not None:
        return replace(
            finding, fix="Copy it there, or set EXPSPEC_ROOT to the folder that the spec's paths start from."
        )
    return replace(finding, fix=PREFETCH) if plan.spec.target.offline else finding


def _stack_findings(plan: Plan) -> Iterator[Finding]:
    versions = installed(plan.requirements)
    if lacking := [package for package, version in versions.items() if version is None]:
        extras = ["train", *(EXTRAS[package] for package in plan.requirements if package in EXTRAS)]
        fix = f"{how_to_install(extras)} The bundle's install.sh brings every package that the job needs."
        raise ExpspecError(f"Training needs {listed(lacking, 'and')}, which {sys.executable} lacks.", fix=fix)
    module, how = ATTENTION_BUILDS.get(plan.spec.target.attention, ("", ""))
    if module and importlib.util.find_spec(module) is None:
        raise ExpspecError(f"`target.attention` needs the module {module}, which {sys.executable} lacks.", fix=how)
    for package, wanted in plan.spec.stack.items():
        if not same_version(wanted, found := versions[package] or ""):
            message = f"The spec asks for {package} {wanted}, and {found} is installed."
            yield STACK_SUPPORTED.fail(message, fix="Install the bundle's requirements.txt.", field=f"stack.{package}")
    if plan.version != __version__:
        message = f"The bundle was compiled by expspec {plan.version}, and {__version__} is installed."
        yield STACK_SUPPORTED.warn(message, fix="Run the bundle's install.sh, or compile the spec again.")
    if "trl" not in plan.spec.stack and not same_version(
        wanted := plan.requirements["trl"] or "", versions["trl"] or ""
    ):
        message = f"The bundle was compiled for TRL {wanted}, and {versions['trl']} is installed."
        yield STACK_SUPPORTED.warn(message, fix="Install the bundle's requirements.txt.")


def same_version(wanted: str, found: str) -> bool:
    """`2.13.0` is met by `2.13.0+cpu`."""
    from packaging.specifiers import Specifier

    return Specifier(f"=={wanted}").contains(found, prereleases=True)


def _claim(run_dir: Path, fresh: bool) -> None:
    run_dir.mkdir(parents=True, exist_ok=True)
    if fresh:
        try:
            (run_dir / RECORD).touch(exist_ok=False)
        except FileExistsError:
            raise ExpspecError(
                f"Another launch has just taken {shown(run_dir)}.", fix="Choose another folder."
            ) from None
    (run_dir / STOP_REQUEST).unlink(missing_ok=True)


def describe_inputs(contract: Contract, inputs: Inputs, bundle: Path, copy: Path) -> dict[str, Any]:
    """Where each input is, and what it was found to be."""

    def kept(path: Path) -> str:
        return str(copy / path.relative_to(bundle) if path.is_relative_to(bundle) else path)

    identities = {name: pinned.identity(contract.context) for name, pinned in contract.pinned.items()}
    for name, identity in identities.items():
        if "sha256" in identity:
            identity["sha256"] = inputs.hashes.get(name)
    return {
        "paths": {name: kept(path) for name, path in inputs.paths.items()},
        "tops": {name: kept(facts.top) for name, facts in inputs.functions.items()},
        "files": {name: [str(file) for file in facts.files] for name, facts in inputs.data.items()},
        "rows": {name: facts.rows for name, facts in inputs.data.items()},
        "hashes": inputs.hashes,
        "identities": identities,
    }


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
