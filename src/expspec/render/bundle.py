"""Compiling a contract: the files of its bundle, and writing or checking them."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

from expspec.core.errors import ExpspecError
from expspec.core.findings import Finding, Report
from expspec.core.hashing import files_below
from expspec.core.jsonio import dumps
from expspec.core.rules import Rule
from expspec.core.text import listed, shown
from expspec.plan.carried import gather
from expspec.plan.draft import Draft
from expspec.plan.plan import PLAN, make_plan
from expspec.plan.validation import describe, validate
from expspec.render.launcher import launcher_files
from expspec.render.templating import render, slug
from expspec.spec.loader import Contract

BUNDLE_CURRENT = Rule(
    "bundle-current",
    reason="A committed bundle that no longer follows from its spec would launch another experiment than it seems to.",
    fix="Run `expspec compile` on the spec, without `--check`.",
)


def compile_bundle(
    contract: Contract, out: Path | None = None, *, offline: bool = False, check: bool = False
) -> Report:
    """Validate, then write the bundle or, with `check`, compare it with what is there."""
    draft, report = validate(contract, offline=offline)
    if report.verdict == "fail":
        return report
    folder = out or Path("generated", slug(contract.spec.name))
    files = bundle_files(draft, folder)
    findings = _differences(folder, files) if check else []
    if check:
        summary = f"{shown(folder)} is {'out of date' if findings else 'up to date'}."
    else:
        write_bundle(folder, files)
        summary = f"Wrote {shown(folder)}: {describe(draft)}."
    details = {**report.details, "bundle": str(folder), "files": sorted(files)}
    return replace(report, findings=[*report.findings, *findings], summary=summary, details=details)


def bundle_files(draft: Draft, folder: Path) -> dict[str, bytes]:
    """The bundle of a valid draft, for the place `folder`. One spec and one place always give the same bytes."""
    carried, originals = gather(draft.inputs)
    plan = make_plan(draft, carried)
    files = {
        "train.py": render("train.py"),
        "requirements.txt": render("requirements.txt", version=plan.version, requirements=plan.requirements),
        **launcher_files(plan),
        **{name: original.read_bytes() for name, original in originals.items()},
    }
    content = plan.to_json(folder) | {"files": sorted([PLAN, *files])}
    return {PLAN: (dumps(content, indent=2) + "\n").encode(), **files}


def write_bundle(folder: Path, files: dict[str, bytes]) -> None:
    """Write a new folder and move it into place, so that a failure leaves the old bundle whole."""
    _require_ours(folder)
    folder = folder.resolve()
    fresh, old = (folder.with_name(f".{folder.name}.{os.getpid()}.{part}") for part in ("new", "old"))
    try:
        for name, content in files.items():
            (fresh / name).parent.mkdir(parents=True, exist_ok=True)
            (fresh / name).write_bytes(content)
            if name.endswith((".sh", ".sbatch")):
                (fresh / name).chmod(0o755)
        if folder == Path.cwd():  # moving it would leave the user's shell in a deleted folder
            for name in files_below(folder):
                (folder / name).unlink()
            shutil.copytree(fresh, folder, dirs_exist_ok=True)
            return
        if folder.exists():
            folder.rename(old)
        fresh.rename(folder)
    finally:
        for leftover in (fresh, old):
            shutil.rmtree(leftover, ignore_errors=True)


def _require_ours(folder: Path) -> None:
    """A folder may be replaced only if each file in it is one that its `plan.json` lists."""
    fix = "Choose another `--out`, or move what is there."
    if not folder.exists():
        return
    if not folder.is_dir():
        raise ExpspecError(f"{shown(folder)} is a file.", fix=fix)
    try:
        plan = json.loads((folder / PLAN).read_bytes())
        ours = set(plan["files"]) if "expspec" in plan else set()
    except (OSError, ValueError, KeyError, TypeError):
        ours = set()
    present = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_symlink() or not path.is_dir())
    foreign = [str(name) for name in present if name.as_posix() not in ours and "__pycache__" not in name.parts]
    if foreign:
        message = f"{shown(folder)} holds files that compile did not write: {listed(foreign, 'and', most=3)}."
        raise ExpspecError(message, fix=fix)


def _differences(folder: Path, files: dict[str, bytes]) -> list[Finding]:
    if not folder.is_dir():
        return [BUNDLE_CURRENT.fail(f"{shown(folder)} does not exist.")]
    present = set(files_below(folder))
    states = dict.fromkeys(files.keys() - present, "is missing")
    states |= dict.fromkeys(present - files.keys(), "is no part of the bundle")
    states |= {n: "differs" for n in present & files.keys() if (folder / n).read_bytes() != files[n]}
    return [BUNDLE_CURRENT.fail(f"{name} {states[name]}.", file=shown(folder / name)) for name in sorted(states)]
