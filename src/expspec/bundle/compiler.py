"""Compiling a spec: building the files of its bundle, and writing or checking them."""

import contextlib
from dataclasses import replace
from pathlib import Path

from expspec.bundle.engine import engine_files
from expspec.bundle.launchers import LAUNCHERS
from expspec.bundle.launchers.scripts import common_scripts
from expspec.bundle.storage import with_plan, write_bundle
from expspec.bundle.templating import render, slug
from expspec.bundle.wheel import WHEEL, own_wheel
from expspec.core.errors import ExpspecError
from expspec.core.findings import Finding, Report
from expspec.core.hashing import files_below
from expspec.core.rules import Rule
from expspec.core.text import display_path
from expspec.features import import_used, used_features
from expspec.plan.bundled_files import gather
from expspec.plan.context import ValidationContext
from expspec.plan.plan import make_plan, read_plan
from expspec.plan.stack import ATTENTION_BUILDS
from expspec.plan.validation import describe, validate
from expspec.spec.loader import Contract

BUNDLE_CURRENT = Rule(
    "bundle-current",
    reason="A committed bundle that is out of date would launch a different experiment from the one in its spec.",
    fix="Run `expspec compile` on the spec, without `--check`.",
)
INSTALLABLE = Rule(
    "job-can-install-expspec",
    reason="A pod or a cloud machine starts without expspec, which is not on PyPI.",
    fix="Compile with `--wheel`, or set `target.install`, or a `target.image` that has expspec.",
)

# Modules with a function `bundle_files(plan)`, through which a feature adds files to a bundle.
_FEATURE_FILES = ("features.serving.script",)


def compile_bundle(
    contract: Contract, out: Path | None = None, *, offline: bool = False, check: bool = False, wheel: bool = False
) -> Report:
    """Validate, then write the bundle or, with `check`, compare it with what is there."""
    context, report = validate(contract, offline=offline)
    if report.verdict == "fail":
        return report
    folder, target = out or Path("generated", slug(contract.spec.name)), contract.spec.target
    launcher = LAUNCHERS[target.launcher]
    files = bundle_files(context, folder, wheel=wheel, check=check)
    findings = differences(folder, files) if check else []
    if check:
        summary = f"{display_path(folder)} is {'out of date' if findings else 'up to date'}."
    else:
        write_bundle(folder, files)
        summary = f"Wrote {display_path(folder)}: {describe(context)}."
        if instructions := launcher.how_to_start(contract.spec):
            summary += f" {instructions}"
    if launcher.starts_without_expspec and not (wheel or target.install or target.image):
        findings += contract.located(
            [INSTALLABLE.warn("The job has no way to install expspec.", field="target.launcher")]
        )
    details = {**report.details, "bundle": str(folder), "files": sorted(files)}
    return replace(report, findings=[*report.findings, *findings], summary=summary, details=details)


def bundle_files(
    context: ValidationContext, folder: Path, *, wheel: bool = False, check: bool = False
) -> dict[str, bytes]:
    """Build a valid spec's bundle for `folder`. The same spec, folder and environment give the same bytes.

    With `check`, package versions are those of the bundle in `folder`, so that any machine can compare it.
    """
    carried, originals = gather(context.inputs)
    earlier = None
    with contextlib.suppress(ExpspecError):
        earlier = read_plan(folder).requirements if check else None
    plan = make_plan(context, carried, earlier)
    build = ATTENTION_BUILDS.get(plan.spec.target.attention)
    files = {
        "train.py": render("train.py"),
        "requirements.txt": render(
            "requirements.txt", version=plan.version, requirements=plan.requirements, build=build
        ),
        **common_scripts(plan),
        **engine_files(plan),
        **{name: original.read_bytes() for name, original in originals.items()},
        **({WHEEL: own_wheel()} if wheel else {}),
    }
    for feature in import_used(_FEATURE_FILES, used_features(plan.spec)):
        files |= feature.bundle_files(plan)
    launcher = LAUNCHERS[plan.spec.target.launcher]
    files |= launcher.files(plan, files, context.inputs, folder)
    return with_plan(plan, folder, files, launcher.editable_files)


def differences(folder: Path, files: dict[str, bytes]) -> list[Finding]:
    if not folder.is_dir():
        return [BUNDLE_CURRENT.fail(f"{display_path(folder)} does not exist.")]
    present = {*files_below(folder), *(name for name in files if (folder / name).is_file())}  # also hidden ones
    states = dict.fromkeys(files.keys() - present, "is missing")
    states |= dict.fromkeys(present - files.keys(), "is not part of the bundle")
    states |= {n: "differs" for n in present & files.keys() if (folder / n).read_bytes() != files[n]}
    return [BUNDLE_CURRENT.fail(f"{name} {states[name]}.", file=display_path(folder / name)) for name in sorted(states)]
