"""`expspec eval`: scoring saved weights in a subprocess, or importing scores from a file."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from expspec.core.errors import ExpspecError, RuleViolation
from expspec.core.extras import require_extra
from expspec.core.findings import Finding, Report
from expspec.core.jsonio import canonical
from expspec.core.text import display_path, join_words, pluralize
from expspec.features.evaluation.checks import JUDGED, check_thresholds, series_findings
from expspec.features.evaluation.coverage import require_coverage
from expspec.features.evaluation.outside_scores import read_judgements
from expspec.features.evaluation.scores import (
    SCORES_BOUND,
    Evaluation,
    folder_at,
    read_evaluations,
    weights_at,
    weights_digest,
    write_evaluation,
)
from expspec.features.evaluation.settings import EVALUATED, OUTSIDE, Scoring, outside_setup
from expspec.features.evaluation.summaries import summarise, tables_of
from expspec.plan.plan import contract_at
from expspec.record.events import Checkpoint, Export, StoredFinding
from expspec.record.names import MODEL
from expspec.record.purpose import require_real_run
from expspec.record.reader import Record, read_record
from expspec.spec.loader import Contract
from expspec.verify.weights import check_export


def evaluate(
    folder: Path,
    *,
    spec: Path | None = None,
    step: int | None = None,
    scores: Path | None = None,
    judge: str | None = None,
    hardware: str | None = None,
) -> Report:
    """Score a run and store the result in it. Any other model folder is scored with `spec`, and not changed."""
    if not folder.is_dir():
        raise ExpspecError(f"{display_path(folder)} is not a folder.", fix="Give a run, or a model with `--spec`.")
    require_real_run(folder, "evaluated")
    declared = {path: text for path, text in (("eval.judge", judge), ("eval.hardware", hardware)) if text}
    record = read_record(folder)
    if record is None or not record.has_plan:
        return _evaluate_model_folder(folder, spec, step, scores, declared)
    contract = contract_at(spec or folder)
    step = _step(record, step)
    digest = weights_at(record, step)
    if scores:
        added = _import_scores(scores, contract, record, step, declared)
    else:
        _require_same_start(contract, contract_at(folder))
        added = _score_in_subprocess(
            contract, spec or folder, step, folder_at(record, step) if step else None, declared
        )
        if digest != weights_at(record, step):
            raise RuleViolation(
                SCORES_BOUND.fail("The weights changed while they were being scored.", fix="Try again.")
            )
    files = [write_evaluation(folder, replace(evaluation, weights=digest)) for evaluation in added]
    evaluations, stale = read_evaluations(record)
    report = _report(contract, added, evaluations, is_final=folder_at(record, step).name == MODEL)
    return replace(
        report,
        findings=[*report.findings, *stale],
        summary=f"{report.summary} Wrote {join_words(map(display_path, dict.fromkeys(files)), 'and', most=2)}.",
        details={**report.details, "weights_digest": digest, "files": [str(file) for file in files]},
    )


def start(arguments: Sequence[str]) -> int:
    """Run the scoring process. Whatever it prints goes to standard error."""
    require_extra("train", "Scoring a model", "torch", "trl")
    environment = {
        name: value for name, value in os.environ.items() if name not in ("RANK", "LOCAL_RANK", "WORLD_SIZE")
    }
    environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, "-P", "-m", "expspec.features.evaluation.runtime.standalone", *arguments]
    return subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, stdout=2, check=False).returncode


def _evaluate_model_folder(
    folder: Path, spec: Path | None, step: int | None, scores: Path | None, declared: Mapping[str, str]
) -> Report:
    if spec is None or step is not None or scores is not None:
        fix = (
            "Give the run folder itself. Any other model is scored with `--spec SPEC`, without `--step` or `--scores`."
        )
        raise ExpspecError(f"{display_path(folder)} is not a run that expspec launched.", fix=fix)
    if not any(folder.glob("*.safetensors")):
        raise ExpspecError(
            f"{display_path(folder)} has no safetensors weights.", fix="Give a model or an adapter folder."
        )
    contract = contract_at(spec)
    added = _score_in_subprocess(contract, spec, 0, folder, declared)
    report = _report(contract, added, added, is_final=False)
    return replace(report, details={**report.details, "weights_digest": weights_digest(folder), "files": []})


def _step(record: Record, step: int | None) -> int:
    """Choose the step to score. It must have weights, and a final model must be unchanged since the job saved it."""
    run_dir, export = record.path.parent, record.last(Export)
    steps = [0, *(event.step for event in record.events(Checkpoint)), *([export.step] if export else [])]
    if step is None and export:
        step = export.step
    if step is None or step not in steps or weights_at(record, step) is None:
        saved = sorted({own for own in steps if own == 0 or any(folder_at(record, own).glob("*.safetensors"))})
        message = "has not finished" if step is None else f"has no safetensors weights for step {step}"
        raise ExpspecError(f"{display_path(run_dir)} {message}.", fix=f"`--step` can be {join_words(saved)}.")
    findings = check_export(run_dir / MODEL, export.files, is_whole_list=True) if export and step == export.step else ()
    if changed := [finding for finding in findings if finding.status == "fail"]:
        raise RuleViolation(*changed)
    return step


def _require_same_start(contract: Contract, launched: Contract) -> None:
    if contract.entries["model"].value != launched.entries["model"].value:
        fix = "Give a spec with the run's own `model`."
        raise ExpspecError(
            "The spec has a different starting model from the run.", fix=fix, file=display_path(contract.path)
        )


def _score_in_subprocess(
    contract: Contract, source: Path, step: int, weights: Path | None, declared: Mapping[str, str]
) -> list[Evaluation]:
    if Scoring.of(contract).kind == OUTSIDE:
        fix = "Import scores with `--scores FILE`, or give `--spec` a spec with `data.eval` and a scorer."
        raise ExpspecError("The spec has no held-out rows that expspec can score.", fix=fix)
    with tempfile.TemporaryDirectory(prefix="expspec-eval-") as scratch:
        result = Path(scratch, "result.json")
        status = start([str(result), str(source), str(step), *([str(weights)] if weights else [])])
        if not result.is_file():
            message = f"The scoring process ended with status {status}, and left no result."
            raise RuleViolation(
                EVALUATED.fail(message, fix="See what it printed. Status -9 often means too little memory.")
            )
        content = json.loads(result.read_bytes())
    if "findings" in content:
        raise RuleViolation(*(StoredFinding(**finding).restored() for finding in content["findings"]))
    evaluations = map(Evaluation.from_json, content["evaluations"])
    return [replace(evaluation, setup={**evaluation.setup, **declared}) for evaluation in evaluations]


def _import_scores(
    path: Path, contract: Contract, record: Record, step: int, declared: Mapping[str, str]
) -> list[Evaluation]:
    passes = read_judgements(path)
    if len({(judged.arm, judged.seed) for judged in passes}) > 1:
        fix = "Keep this run's rows only, or give the file to `expspec compare --scores`."
        raise ExpspecError("The file has the scores of several arms or seeds.", fix=fix, file=display_path(path))
    if all(item.score is None for judged in passes for item in judged.items):
        raise ExpspecError("Every score in the file is empty.", fix="Check the judge.", file=display_path(path))
    for judged in passes if Scoring.of(contract).kind == OUTSIDE else ():
        require_coverage([item.id for item in judged.items], contract, record, path)
    setups = [outside_setup(contract, {**judged.declared, **declared}) for judged in passes]
    return [
        Evaluation(step, OUTSIDE, judged.items, setup, setup["eval.lower_is_better"], source="outside")
        for judged, setup in zip(passes, setups, strict=True)
    ]


def _report(
    contract: Contract, added: Sequence[Evaluation], all_evaluations: Sequence[Evaluation], is_final: bool
) -> Report:
    """Report the new scores, with the run's earlier ones from the same setup."""
    scoring, setups = Scoring.of(contract), {canonical(evaluation.setup) for evaluation in added}
    related = [series for series in summarise(all_evaluations) if canonical(series[0].setup) in setups]
    new = [summary for series in related for summary in series if summary.step == added[0].step]
    findings: list[Finding] = [finding for series in related for finding in series_findings(series)]
    for summary in new:
        if summary.pooled.mean is None:
            findings.append(JUDGED.unverified(f"No item{summary.on_dataset} got a score."))
        if not is_final or summary.dataset:
            continue
        if scoring.accepts(summary.setup):
            findings += check_thresholds(contract.spec.expect, summary)
        elif any(check_thresholds(contract.spec.expect, None)):
            message = "These scores have a different scorer, judge or hardware from the spec, so `expect` ignores them."
            findings.append(EVALUATED.warn(message, fix="Score the run as its `eval` section says."))
    first = new[0]
    summary_text = f"{first.title} is {first.pooled.text()} over {pluralize(first.pooled.items, 'item')}."
    return Report(
        contract.located(findings),
        summary_text,
        tables=[table for series in related for table in tables_of(series)],
        details={"evaluations": [summary.to_json(items=True) for summary in new]},
    )
