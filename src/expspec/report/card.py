"""A model card for the Hugging Face Hub, from a run's verified results."""

import re
from collections.abc import Sequence
from typing import Any

from huggingface_hub import EvalResult, ModelCard, ModelCardData

from expspec.bundle.templating import render
from expspec.core.errors import ExpspecError
from expspec.core.findings import Table
from expspec.features.evaluation.summaries import Summary, tables_of
from expspec.features.lineage.policy import lineage_table
from expspec.record.names import MODEL
from expspec.report.health import health_warnings, label_of
from expspec.report.page import inputs_table
from expspec.report.publishing import require_no_secret
from expspec.report.run_summary import RunSummary
from expspec.report.text import cell, safe
from expspec.spec.data import DataSource
from expspec.verify.steps.trends import TRENDS_TITLE

_REPO = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_MARKUP = re.compile(r"[\\`*\[\]|#~$]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|(?<=^\d)[.)](?= )", re.MULTILINE)
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def model_card(
    run: RunSummary,
    *,
    license: str | None = None,
    language: Sequence[str] = (),
    tags: Sequence[str] = (),
    base_model: str | None = None,
) -> str:
    """Render the card. `base_model` is the base model's Hub name, if the spec uses a local copy."""
    if base_model is not None and not _REPO.fullmatch(base_model):
        raise ExpspecError("`--base-model` is not a repository's name.", fix="Write it as owner/name.")
    license, language = _licence_id(license), [_language_code(code) for code in language]
    spec, report = run.launched.spec, run.report
    base_model = base_model or spec.model.repo
    task = "image-text-to-text" if _takes_images(run) else "text-generation"
    sources = run.launched.pinned.items()
    datasets = [s.repo for field, s in sources if isinstance(s, DataSource) and s.repo and "eval" not in field]
    own_tags = ["expspec", "trl", spec.method, *(["lora"] if spec.lora else []), *filter(None, [spec.role])]
    front: dict[str, Any] = {
        "license": license,
        "language": list(language) or None,
        "base_model": base_model,
        "base_model_relation": base_model and ("adapter" if spec.lora else "finetune"),
        "datasets": list(dict.fromkeys(datasets)) or None,
        "tags": [*own_tags, *tags],
        "library_name": "peft" if spec.lora else "transformers",
        "pipeline_tag": task,
        "model_name": run.contract.spec.name,
        "eval_results": _results(run, task) or None,
    }
    checks = [table for table in report.tables if table.columns[0] in ("component", "gate")]
    sections = {
        "Held-out results": [table for series in run.series for table in tables_of(series)],
        "Training": [
            *(table for table in report.tables if table.title == TRENDS_TITLE),
            _settings(run),
            inputs_table(run),
            *([run.masked(lineage_table(run.lineage))] if run.lineage else []),
        ],
        "Verification": checks,
    }
    texts = {
        "name": run.contract.spec.name,
        "headline": run.claim.headline,
        "grounds": run.claim.grounds,
        "summary": report.summary,
        "software": ", ".join(f"{name} {version}" for name, version in run.software.items()),
    }
    health = health_warnings(report.findings)
    problems = [f for f in report.findings if f.status in ("fail", "unverified", "warn") and f not in health]
    description = run.masked(run.contract.spec.description)
    require_no_secret([front, sections, texts, description, [f.message for f in (*health, *problems)]], "card")
    body = render(
        "card.md",
        **{key: _line(text) for key, text in texts.items()},
        description=_escape(description.strip()),
        verdict=report.verdict,
        digest=report.digest,
        sections={title: [_table(table) for table in tables] for title, tables in sections.items()},
        health=[(label_of(finding), finding.rule, _line(finding.message)) for finding in health],
        problems=[(finding.status, finding.rule, _line(finding.message)) for finding in problems],
    )
    card = ModelCard("---\n{}\n---\n\n" + body.decode())
    card.data = ModelCardData(**front)
    return str(card)


def _licence_id(licence: str | None) -> str | None:
    """Validate a licence id and lower-case it, as the Hub requires."""
    if licence is not None and not re.fullmatch(r"[a-z0-9][a-z0-9.+-]*", licence.lower()):
        raise ExpspecError(f"`{licence}` is not the id of a licence.", fix="Write it like apache-2.0, mit or other.")
    return licence and licence.lower()


def _language_code(language: str) -> str:
    if not re.fullmatch(r"[a-z]{2,3}|multilingual|code", language.lower()):
        raise ExpspecError(f"`{language}` is not an ISO 639 language code.", fix="Write it like en, or multilingual.")
    return language.lower()


def _results(run: RunSummary, task: str) -> list[EvalResult]:
    """The scores for the card's model index. A run that failed verification or was not updated has none."""
    if not run.claim.updated or run.report.verdict == "fail":
        return []
    return [_result(run, final, task, mean) for final in run.finals if (mean := final.pooled.mean) is not None]


def _result(run: RunSummary, final: Summary, task: str, mean: float) -> EvalResult:
    data = next((item for item in run.inputs if item["field"] == final.field), {"name": "held-out"})
    source = run.launched.pinned.get(final.field)
    source = source if isinstance(source, DataSource) else None
    # The Hub requires a dataset's type to look like a repository name.
    kind = (source and source.repo) or re.sub(r"[^\w.-]+", "-", data["name"].rpartition("/")[2], flags=re.A).strip("-")
    about: dict[str, Any] = {"dataset_config": source and source.subset, "dataset_split": source and source.split}
    about["dataset_revision"] = data.get("revision")
    about["metric_name"] = "training reward" if final.training_reward else None
    return EvalResult(task, kind or "held-out", data["name"], final.scorer, round(mean, 6), **about)


def _settings(run: RunSummary) -> Table:
    """A table of the experiment's non-default fields, without the pinned sources."""
    contract = run.launched
    rows = [
        (path, entry.value)
        for path, entry in contract.entries.items()
        if entry.kind == "experiment" and not entry.is_default and path not in contract.pinned
    ]
    target = contract.spec.target
    devices = ("devices", f"{target.nodes * target.devices_per_node} × {target.device}")
    return run.portable(Table("Settings, other than defaults", ("field", "value"), [*rows, devices]))


def _takes_images(run: RunSummary) -> bool:
    files = (run.run_dir / MODEL / name for name in ("processor_config.json", "preprocessor_config.json"))
    return run.launched.spec.vision is not None or any(file.is_file() for file in files)


def _table(table: Table) -> dict[str, Any]:
    """Escape a table for Markdown. Text is not shortened, so that hashes stay usable."""
    rows = [[_line(value if isinstance(value, str) else cell(value)) for value in row] for row in table.rows]
    return {"title": _line(table.title), "columns": [_line(column) for column in table.columns], "rows": rows}


def _line(text: str) -> str:
    return _escape(" ".join(text.split()))


def _escape(text: str) -> str:
    """Escape text so that Markdown shows it literally."""
    return _MARKUP.sub(r"\\\g<0>", safe(text)).translate(_ENTITIES)
