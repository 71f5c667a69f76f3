"""Computing the pins of sources and functions from their content."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from expspec.core.errors import RuleViolation
from expspec.core.findings import Finding
from expspec.core.hashing import sha256_file
from expspec.core.text import pluralize
from expspec.sources import code, git, hub
from expspec.sources.changed_files import limit_advice
from expspec.sources.content import broken_data_pin, content_hash
from expspec.sources.datasets import is_held_out
from expspec.sources.fetch import fetch
from expspec.sources.rules import AVAILABLE, PIN_HOLDS, PINNED
from expspec.sources.tally import data_files, tally
from expspec.spec.data import DataSource
from expspec.spec.editing import node_of
from expspec.spec.loader import Contract
from expspec.spec.pins import REVISION, SHA256, Code, Function, Source, TextSource, clone_top, is_url, locate


def compute_pins(contract: Contract, names: Sequence[str], update: bool) -> "Pinner":
    """The pins that these fields lack or, with `update`, that have changed, and the problems that were met."""
    pinner = Pinner(contract, update)
    for name in names:
        pinned = contract.pinned[name]
        try:
            if isinstance(pinned, Source):
                values = pinner.source(name, pinned)
            elif isinstance(pinned, Code):
                values = pinner.code(pinned)
            else:
                values = pinner.function(name, pinned) if isinstance(pinned, Function) and pinned.function else {}
            if isinstance(pinned, DataSource) and "rows" in values:
                pinner.check_rows(name, pinned, values)
        except RuleViolation as violation:
            pinner.findings += [replace(finding, field=finding.field or name) for finding in violation.findings]
        except OSError as error:
            pinner.findings.append(AVAILABLE.fail(f"Cannot read {error.filename}: {error.strerror}.", field=name))
        else:
            if changed := {key: value for key, value in values.items() if value != getattr(pinned, key)}:
                pinner.pins[name] = changed
    return pinner


def _needs_download(source: Source) -> bool:
    """Whether pinning a remote source downloads it. A model or a whole dataset is pinned by its revision alone."""
    if isinstance(source, DataSource):
        return source.file is not None or source.sha256 is not None or source.rows is not None
    return isinstance(source, TextSource) or source.sha256 is not None


@dataclass
class Pinner:
    contract: Contract
    update: bool
    pins: dict[str, dict[str, Any]] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)

    def keeps(self, value: str | None, form: re.Pattern[str]) -> bool:
        return not self.update and bool(form.fullmatch(value or ""))

    def source(self, name: str, source: Source) -> dict[str, Any]:
        if source.path is not None:
            if self.keeps(source.sha256, SHA256) and not self.contract.local(source.path).exists():
                return {}
            return self.contents(name, source)
        values: dict[str, Any] = {}
        if not self.keeps(source.revision, REVISION):
            values["revision"] = self.revision(source)
            source = source.model_copy(update=values)
        is_local_clone = source.git is not None and not is_url(source.git) and self.contract.local(source.git).exists()
        if (values or is_local_clone) and _needs_download(source):
            values |= self.contents(name, source)
        return values

    def contents(self, name: str, source: Source) -> dict[str, Any]:
        """The pins that are computed from the content: its hash and size."""
        held_out = is_held_out(name)
        path = fetch(source, self.contract.root, offline=False, held_out=held_out)
        sizes, images = {}, set()
        if isinstance(source, DataSource):
            facts = tally(data_files(path, source, held_out), source)
            sizes["rows"], images = facts.rows, facts.images
        elif isinstance(source, TextSource):
            sizes["bytes"] = path.stat().st_size
        sha256 = content_hash(source, path, held_out, images)
        kept = self.keeps(source.sha256, SHA256)
        if kept and sha256 != source.sha256:
            raise RuleViolation(broken_data_pin(name, path, source.sha256 or "", sha256, images))
        return {"sha256": sha256} | {k: size for k, size in sizes.items() if not kept or getattr(source, k) is None}

    def check_rows(self, name: str, source: DataSource, values: dict[str, Any]) -> None:
        """Notice a `rows` that was meant as a limit: one below the count, which no change of the files explains."""
        old = node_of(self.contract.tree, name).child("rows") if self.contract.tree else None
        has_changed = SHA256.fullmatch(source.sha256 or "") and source.sha256 != values["sha256"]
        if source.rows is None or source.rows >= values["rows"] or has_changed or (old and old.shared):
            return
        message = f"`rows` says {source.rows:,}, and the data has {pluralize(values['rows'], 'row')}."
        details = {"field": f"{name}.rows", "expected": source.rows, "observed": values["rows"]}
        if not self.update:
            raise RuleViolation(PIN_HOLDS.fail(message, **details))
        self.findings.append(PINNED.warn(f"{message} It is overwritten.", fix=limit_advice(source.rows), **details))

    def revision(self, source: Source | Code) -> str:
        """Resolve a branch, tag or short hash to a commit. For no revision or a full hash, take the newest commit."""
        wanted = None if REVISION.fullmatch(source.revision or "") else source.revision or None
        if isinstance(source, Source) and source.repo is not None:
            return hub.resolve_revision(source.repo, wanted, source.repo_type)
        with git.repository(source.git or "", self.contract.root, wanted=None) as repo:
            return str(git.commit_of(repo, wanted).hexsha)

    def code(self, pinned: Code) -> dict[str, Any]:
        if not self.keeps(pinned.revision, REVISION):
            pinned = pinned.model_copy(update={"revision": self.revision(pinned)})
        if not is_url(pinned.git) and self.contract.local(pinned.git).exists():
            top = clone_top(self.contract.local(pinned.git))
            functions = [f for f in self.contract.pinned.values() if isinstance(f, Function) and self.by_commit(f)]
            used = [code.function_facts(function, self.contract, top) for function in functions]
            if stale := list(code.commit_findings(pinned, self.contract, used, code.listed_files(pinned, top))):
                raise RuleViolation(*stale)
        return {"revision": pinned.revision}

    def by_commit(self, function: Function) -> bool:
        pinned = self.contract.spec.code
        if pinned is None or function.function is None or function.sha256 is not None:
            return False
        top = clone_top(self.contract.local(pinned.git))
        return is_url(pinned.git) or self.contract.local(function.source_file).is_relative_to(top)

    def function(self, name: str, function: Function) -> dict[str, Any]:
        absent = not self.contract.local(function.source_file).exists()
        if absent and (self.by_commit(function) or self.keeps(function.sha256, SHA256)):
            return {}
        files = {"files": self.files(function)}
        if self.by_commit(function):
            return files
        facts = code.function_facts(function, self.contract, None, whole=True)
        if not self.keeps(function.sha256, SHA256):
            return {"sha256": sha256_file(facts.file), "imports": facts.imports, **files}
        filled = function.model_copy(update={"imports": facts.imports | function.imports, **files})
        if stale := [*code.hash_findings(name, filled, facts), *code.file_findings(name, filled, facts)]:
            raise RuleViolation(*stale)
        return {"imports": filled.imports, **files}

    def files(self, function: Function) -> dict[str, str | None]:
        folder = self.contract.local(function.source_file).parent
        return {
            name: known if self.keeps(known, SHA256) else sha256_file(locate(folder, name))
            for name, known in function.files.items()
        }
