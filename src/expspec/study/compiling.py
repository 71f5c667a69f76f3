"""A study before launch: pinning it, validating its arms against each other, and writing its bundles."""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from expspec.bundle.compiler import bundle_files, differences
from expspec.bundle.launchers.slurm import SCRIPT_VALUES, sbatch_lines
from expspec.bundle.launchers.slurm_queue import STUDY_MANIFEST
from expspec.bundle.storage import require_replaceable, write_bundle
from expspec.bundle.templating import render, slug
from expspec.core.errors import ExpspecError
from expspec.core.findings import Finding, Report, Table
from expspec.core.jsonio import canonical, dumps, write_atomic
from expspec.core.rules import Rule
from expspec.core.text import display_path, join_words, pluralize
from expspec.core.version import __version__
from expspec.plan.context import ValidationContext
from expspec.plan.validation import validate
from expspec.sources import pinning
from expspec.sources.pin_report import pin_report
from expspec.spec.loader import Contract
from expspec.spec.study import Cell, Study, load_study, place
from expspec.study.confounds import LABELLER, UNCONFOUNDED, Side, confounds, covers, varied_values

MANIFEST = STUDY_MANIFEST
ARMS_DIFFER = Rule(
    "arms-differ",
    reason="Two arms that agree in every varied field and in the seed would train the same model twice.",
    fix="Change one of them. For replicates, use `seeds`.",
)


def pin_study(path: Path, *, update: bool = False, only: Sequence[str] = (), flags: Sequence[str] = ()) -> Report:
    pinning.require_known(only, [cell.contract for cell in load_study(path, flags=flags).arms.values()])
    return pin_arms(path, lambda contract: pinning.selected(contract, only), update or bool(only), flags)


def pin_arms(path: Path, fields: Callable[[Contract], Sequence[str]], update: bool, flags: Sequence[str]) -> Report:
    """Pin some fields of each arm. The study is reloaded for each, since pinning the previous arm moves lines."""
    findings: list[Finding] = []
    for arm in load_study(path, flags=flags).arms:
        contract = load_study(path, flags=flags).arms[arm].contract
        findings += pinning.pin_fields(contract, fields(contract), update=update).findings
    written = [finding for finding in findings if finding.status == "pass"]
    return pin_report([*_unique(f for f in findings if f.status != "pass"), *written], forced=update)


def validate_study(
    study: Study, *, offline: bool = False, resume: bool = False
) -> tuple[list[ValidationContext], Report]:
    """Validate a study, and return a context for each run. Inputs are checked once per arm, not per seed."""
    results = {name: validate(cell.contract, offline=offline, resume=resume) for name, cell in study.arms.items()}
    contexts = [ValidationContext(cell.contract, results[cell.arm][0].inputs) for cell in study.cells]
    findings = _unique(
        [*_check_arms(study), *(finding for _, report in results.values() for finding in report.findings)]
    )
    errors, name = sum(finding.status == "fail" for finding in findings), study.file.study
    summary = f"{name} has {pluralize(errors, 'error')}." if errors else f"{name}: {_size(study)}."
    runs = [
        {
            "name": cell.name,
            "arm": cell.arm,
            "seed": context.spec.seed,
            "steps": context.steps,
            "digest": cell.contract.digest,
        }
        for cell, context in zip(study.cells, contexts, strict=True)
    ]
    table = Table("Runs", ("name", "arm", "seed", "steps", "digest"), [tuple(run.values()) for run in runs])
    return contexts, Report(findings, summary, tables=[table], details={"runs": runs})


def compile_study(
    study: Study, out: Path | None = None, *, offline: bool = False, check: bool = False, wheel: bool = False
) -> Report:
    """Validate, then write a bundle for each run and the scripts that launch them all; with `check`, only compare."""
    contexts, report = validate_study(study, offline=offline)
    if report.verdict == "fail":
        return report
    folder = out or Path("generated", slug(study.file.study))
    bundles = {
        c.name: bundle_files(context, folder / c.name, wheel=wheel, check=check)
        for c, context in zip(study.cells, contexts, strict=True)
    }
    arrays = _arrays(study)
    files = _scripts(study, arrays)
    manifest = {"expspec": __version__, "study": study.file.study, "vary": study.file.vary, **report.details}
    manifest["arrays"] = {script: [cell.name for cell in cells] for script, cells in arrays.items()}
    files[MANIFEST] = (dumps(manifest | {"files": sorted([MANIFEST, *files])}, indent=2) + "\n").encode()
    findings: list[Finding] = []
    if check:
        nested = {f"{name}/{file}": content for name, own in bundles.items() for file, content in own.items()}
        findings = differences(folder, files | nested)
        summary = f"{display_path(folder)} is {'out of date' if findings else 'up to date'}."
    else:
        _write(folder, files, bundles)
        summary = f"Wrote {display_path(folder)}: {_size(study)}."
    details = {**report.details, "bundle": str(folder), "files": sorted([*files, *bundles])}
    return replace(report, findings=[*report.findings, *findings], summary=summary, details=details)


def _check_arms(study: Study) -> Iterator[Finding]:
    file, arms = study.file, study.arms
    found = confounds([Side(name, cell.contract) for name, cell in arms.items()], file.vary)
    for confound in found:
        first = canonical(next(iter(confound.values.values())))
        cell = next(arms[name] for name, value in confound.values.items() if canonical(value) != first)
        where = {"field": confound.field, "observed": dict(confound.values), **place(cell.entry)}
        follows_from_data = confound.field == LABELLER and covers(file.vary, "data.train")
        if follows_from_data or covers(file.known_confounds, confound.field):
            yield UNCONFOUNDED.warn(confound.message, fix=confound.own_fix or UNCONFOUNDED.fix, **where)
        else:
            fix = f"Make the arms agree, or add `{confound.field}` to `vary` or to `known_confounds`."
            yield UNCONFOUNDED.fail(confound.message, fix=confound.own_fix or fix, **where)
    if not found:
        yield UNCONFOUNDED.ok(f"The {'arms' if file.vary else 'runs'} differ only in {_varied(study)}.")
    seen: dict[str, Cell] = {}
    for cell in study.cells:
        key = canonical([varied_values(Side(cell.arm, cell.contract), file.vary), cell.contract.spec.seed])
        if (duplicate := seen.setdefault(key, cell)) is not cell:
            message = f"{cell.arm} has the same {join_words(file.vary, 'and')} and seed as {duplicate.arm}."
            if duplicate.arm == cell.arm:
                message = f"{cell.name} has the same seed as {duplicate.name}."
            yield ARMS_DIFFER.fail(message, **place(cell.entry))


def _arrays(study: Study) -> dict[str, list[Cell]]:
    """The runs of each job array, by the name of its script. An array has one job size, so each size gets its own."""
    arrays: dict[tuple[object, ...], list[Cell]] = {}
    for cell in study.cells:
        target = cell.contract.spec.target
        if target.launcher == "slurm" or (target.launcher == "local" and target.nodes == 1):
            arrays.setdefault((target.launcher, *sbatch_lines(cell.contract.spec, {"job-name": ""})), []).append(cell)
    return {"array.sbatch" if n == 1 else f"array-{n}.sbatch": cells for n, cells in enumerate(arrays.values(), 1)}


def _scripts(study: Study, arrays: dict[str, list[Cell]]) -> dict[str, bytes]:
    """The scripts that launch all runs."""
    values = {"version": __version__, "study": slug(study.file.study)}
    files = {"launch.sh": render("study.sh", **values, names=[cell.name for cell in study.cells])}
    for name, cells in arrays.items():
        spec = cells[0].contract.spec
        lines = sbatch_lines(spec, {"job-name": values["study"], "array": f"0-{len(cells) - 1}"})
        own = {"lines": lines, "names": [cell.name for cell in cells], "on_slurm": spec.target.launcher == "slurm"}
        files[name] = render("array.sbatch", **values, **own, **SCRIPT_VALUES, script=name)
    return files


def _write(folder: Path, files: dict[str, bytes], bundles: dict[str, dict[str, bytes]]) -> None:
    """Write the study's folder, after checking that everything to be replaced came from an earlier compile."""
    fix = "Choose another `--out`, or move what is there."
    if folder.exists() and not folder.is_dir():
        raise ExpspecError(f"{display_path(folder)} is a file.", fix=fix)
    try:
        earlier = json.loads((folder / MANIFEST).read_bytes())
        listed = {*earlier["files"], *(run["name"] for run in earlier["runs"])}
    except (OSError, ValueError, KeyError, TypeError):
        listed = set()
    present = sorted(folder.iterdir()) if folder.exists() else []
    if foreign := [path.name for path in present if path.name not in listed and path.name in (*files, *bundles)]:
        raise ExpspecError(
            f"{display_path(folder)} contains {join_words(foreign, 'and', 3)}, which compile did not write.", fix=fix
        )
    old = [path for path in present if path.name in listed]
    for path in filter(Path.is_dir, old):
        require_replaceable(path)
    folder.mkdir(parents=True, exist_ok=True)
    for path in (path for path in old if path.name not in (*files, *bundles)):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    for name in sorted(files, key=lambda name: name != MANIFEST):
        write_atomic(folder / name, files[name])
        (folder / name).chmod(0o644 if name == MANIFEST else 0o755)
    for name, own in bundles.items():
        write_bundle(folder / name, own)


def _unique(findings: Iterable[Finding]) -> list[Finding]:
    """Drop repeated findings, such as an error in the base spec that every arm reports."""
    return list({(f.rule, f.status, f.message, f.file, f.line): f for f in findings}.values())


def _size(study: Study) -> str:
    return f"{pluralize(len(study.arms), 'arm')}, {pluralize(len(study.cells), 'run')}, varying {_varied(study)}"


def _varied(study: Study) -> str:
    return join_words(study.file.vary, "and") or "the seed"
