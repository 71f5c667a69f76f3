"""Uploading a run's model and model card to the Hub."""

import contextlib
import json
import os
from dataclasses import replace
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi

from expspec.core.errors import ExpspecError, RuleViolation, as_own_error
from expspec.core.findings import Report, first_problem
from expspec.core.jsonio import dumps, write_atomic
from expspec.core.secrets import redact_text
from expspec.core.text import pluralize
from expspec.record.events import Export
from expspec.record.lineage import VERDICT
from expspec.record.names import MODEL, UPLOAD
from expspec.report.card import model_card
from expspec.report.publishing import require_no_secret
from expspec.report.run_summary import RunSummary
from expspec.sources import hub
from expspec.verify.checks.export import UPLOADED
from expspec.weights.folder import ADAPTER_CONFIG

CARD = "README.md"


def push(run: RunSummary, repo: str | None = None, *, public: bool = False) -> Report:
    """Upload a run that passed. The spec's `trl.hub_*` keys are the defaults, and `upload.json` stores the outcome."""
    options, verdict = run.launched.spec.trl, run.report.verdict
    run = replace(run, report=replace(run.report, findings=[f for f in run.report.findings if f.rule != UPLOADED.id]))
    if problem := first_problem(run.report.findings):
        _store_outcome(run, error=f"Its verdict was {verdict}.")
        return Report([problem], f"Nothing was uploaded, since the run's verdict is {verdict}.")
    name = repo or options.get("hub_model_id") or run.run_dir.resolve().name
    private = not public and options.get("hub_private_repo") is not False
    try:
        files = _files(run)
        url = _upload(name, options.get("hub_revision"), private, files, f"Upload {run.launched.spec.name}")
    except (ExpspecError, OSError) as error:
        _store_outcome(run, error=str(as_own_error(error)))
        raise
    _store_outcome(run, url=url, private=private)
    summary = f"Uploaded {pluralize(len(files), 'file')} to {url}" + (", which is private." if private else ".")
    return Report([], summary, digest=run.contract.digest, details={"url": url, "files": sorted(files)})


def _files(run: RunSummary) -> dict[str, Path | bytes]:
    """The files to upload: the model, its verdict, and the user's README.md or else a generated card."""
    folder, export = run.run_dir / MODEL, run.record.last(Export)
    assert export is not None, "a run that passed has a model"
    files: dict[str, Path | bytes] = {n: folder / n for n in (*export.files, VERDICT) if (folder / n).is_file()}
    card = (folder / CARD).read_text(errors="replace") if (folder / CARD).is_file() else model_card(run)
    require_no_secret(card, "card")
    if ADAPTER_CONFIG in files:
        config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        if os.path.isabs(base := config.get("base_model_name_or_path") or ""):  # a path on this machine
            source = run.launched.spec.model
            config |= {"base_model_name_or_path": source.repo or os.path.basename(base)}
            config |= {"revision": source.revision} if source.repo else {}
            files[ADAPTER_CONFIG] = json.dumps(config, indent=2).encode()
    return files | {CARD: card.encode()}


def _upload(name: str, branch: str | None, private: bool, files: dict[str, Path | bytes], title: str) -> str:
    api = HfApi()
    try:
        url = hub.request(lambda: api.create_repo(name, private=private, exist_ok=True), name, "main")
        if private and not hub.request(lambda: api.repo_info(url.repo_id), name, "main").private:
            fix = (
                "Name another repository, or ask for a public upload with `--public` or `trl.hub_private_repo: false`."
            )
            raise ExpspecError(f"{url.repo_id} exists and is public, but the upload is meant to be private.", fix=fix)
        if branch and branch != "main":
            hub.request(lambda: api.create_branch(url.repo_id, branch=branch, exist_ok=True), name, branch)

        def commit() -> None:
            additions = [CommitOperationAdd(path, content) for path, content in files.items()]
            api.create_commit(url.repo_id, additions, commit_message=title, revision=branch)

        hub.request(commit, name, branch or "main")
    except (RuleViolation, ValueError) as error:
        fix = "Log in with `hf auth login` or set HF_TOKEN, with a token that has write access, and try again."
        cause = redact_text(str(error).strip().partition("\n")[0])
        raise ExpspecError(f"The upload to {name} failed: {cause}", fix=fix) from None
    return str(url)


def _store_outcome(run: RunSummary, **outcome: object) -> None:
    """Store the outcome in its own file, since an attestation may already cover the record."""
    with contextlib.suppress(OSError):
        write_atomic(run.run_dir / UPLOAD, dumps(outcome) + "\n")
