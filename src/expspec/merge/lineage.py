"""Building the lineage of a merged model from the lineages of its inputs."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from expspec.core.findings import Finding
from expspec.core.hashing import sha256_path
from expspec.plan.plan import contract_at
from expspec.record.lineage import ANCESTORS_VERIFIED, Model, Parent, read_lineage, write_lineage
from expspec.record.names import MODEL
from expspec.sources.lineage import on_record, weight_hashes

_SNAPSHOT = re.compile(r".*/models--([^/]+)/snapshots/([0-9a-f]{40})")


def merge_lineage(name: str, method: str, base: Path, parts: Sequence[Path], settings: Mapping[str, Any]) -> Model:
    """The lineage of a merge. Raises `RuleViolation` if an input's weights do not match its lineage."""
    merged = [_model_in(folder, base) for folder in parts]
    start = _model_in(base, None)
    # Prefer a run's own entry for the base, which includes what its spec declared.
    bases = (parent.model for model in merged for parent in model.parents if parent.relation == "base")
    start = next((model for model in bases if _same(model, start)), start)
    parents = (*(Parent("merged", model) for model in merged), Parent("base", start))
    return Model(name, "merge", method=method, settings=settings, parents=parents)


def store_lineage(folder: Path, merge: Model) -> None:
    write_lineage(folder, merge, weight_hashes(folder))


def unverified_parts(merge: Model) -> Iterator[Finding]:
    for model in merge.ancestors:
        if model.kind == "run" and model.verdict != "pass":
            message = f"The run {model.name} has not passed `verify`, so no spec can use this merge."
            yield ANCESTORS_VERIFIED.warn(message, fix="Run `expspec verify` on it, and merge again once it passes.")


def _model_in(folder: Path, base: Path | None) -> Model:
    """The lineage of the model in a folder. A run without a stored verdict is verified first."""
    folder = folder.resolve()
    model = on_record(folder)
    if model and model.verdict is None and folder.name == MODEL and read_lineage(folder.parent):
        from expspec.verify.run import verify

        run = folder.parent
        contract = contract_at(run)
        verdict = verify(contract, run).verdict
        if verdict == "unverified" and base is not None:
            verdict = verify(contract, run, base=base).verdict
        model = replace(model, verdict=verdict)
    if snapshot := _SNAPSHOT.fullmatch(folder.as_posix()):
        repo = snapshot[1].replace("--", "/")
        return replace(model or Model(repo, "outside"), repo=repo, revision=snapshot[2])
    return replace(model or Model(folder.name, "outside"), sha256=sha256_path(folder))


def _same(a: Model, b: Model) -> bool:
    return (a.repo, a.revision) == (b.repo, b.revision) if b.repo else a.sha256 == b.sha256
