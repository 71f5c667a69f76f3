"""Working out the pins that a spec lacks, and writing them into it."""

from dataclasses import dataclass, field, replace
from typing import Any

from expspec.core.errors import Refusal
from expspec.core.findings import Finding, Report, Table
from expspec.core.hashing import sha256_file
from expspec.core.text import count, listed, shown
from expspec.sources import code, data, git, hub
from expspec.sources.fetch import broken_pin, fetch
from expspec.sources.inputs import content_hash, is_held_out
from expspec.sources.problems import AVAILABLE, PINNED, NotHere
from expspec.spec.data import DataSource
from expspec.spec.editing import set_pins
from expspec.spec.loader import Contract
from expspec.spec.pins import REVISION, SHA256, Code, Function, Source, TextSource, clone_top, is_url


def pin(contract: Contract, *, update: bool = False) -> Report:
    """Fill each missing pin; with `update`, also move the existing ones. One that fails does not hold up the rest."""
    pinner = _Pinner(contract, update)
    for name, pinned in contract.pinned.items():
        try:
            if isinstance(pinned, Source):
                values = pinner.source(name, pinned)
            elif isinstance(pinned, Code):
                values = pinner.code(pinned)
            else:
                values = pinner.function(name, pinned) if isinstance(pinned, Function) and pinned.function else {}
        except Refusal as refusal:
            pinner.findings += [replace(finding, field=finding.field or name) for finding in refusal.findings]
        except OSError as error:
            pinner.findings.append(AVAILABLE.fail(f"Cannot read {error.filename}: {error.strerror}.", field=name))
        else:
            if changed := {key: value for key, value in values.items() if value != getattr(pinned, key)}:
                pinner.pins[name] = changed
    findings = contract.located(pinner.findings)
    files = set_pins(contract.tree, pinner.pins) if contract.tree else []
    rows = [(f"{name}.{key}", value) for name, values in pinner.pins.items() for key, value in values.items()]
    wrote = f"Wrote {count(len(rows), 'value')} to {listed(map(shown, files), 'and')}." if rows else ""
    failed = f"{count(len(findings), 'pin')} could not be set." if findings else ""
    return Report(
        [*findings, *(PINNED.ok(f"Pinned `{name}`.", field=name, observed=value) for name, value in rows)],
        " ".join(filter(None, [wrote, failed])) or "Every pin is already set.",
        tables=[Table("Pinned", ("", ""), rows)] if rows else [],
    )


@dataclass
class _Pinner:
    contract: Contract
    update: bool
    pins: dict[str, dict[str, Any]] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)

    def keeps(self, value: str | None) -> bool:
        return not self.update and bool(REVISION.fullmatch(value or "") or SHA256.fullmatch(value or ""))

    def source(self, name: str, source: Source) -> dict[str, Any]:
        values: dict[str, Any] = {}
        remote = source.path is None
        if remote and not self.keeps(source.revision):
            values["revision"] = self.revision(source)
            source = source.model_copy(update=values)
        if remote and not isinstance(source, DataSource | TextSource) and source.sha256 is None:
            return values
        if remote and isinstance(source, DataSource) and source.file is None and not (source.sha256 or source.rows):
            return values
        try:
            path = fetch(source, self.contract.root, offline=remote and not values, held_out=is_held_out(name))
        except NotHere:
            if self.keeps(source.revision if remote else source.sha256):
                return values
            raise
        if remote and not values:
            return values
        values["sha256"] = content_hash(source, path, is_held_out(name))
        if self.keeps(source.sha256) and values["sha256"] != source.sha256:
            raise Refusal(broken_pin(f"{name}.sha256", path, source.sha256 or "", values["sha256"]))
        if isinstance(source, TextSource) and (self.update or source.bytes is None):
            values["bytes"] = path.stat().st_size
        if isinstance(source, DataSource) and (self.update or source.rows is None):
            values["rows"] = sum(1 for _ in data.rows_of(data.data_files(path, source, is_held_out(name)), {}))
        return values

    def revision(self, source: Source | Code) -> str:
        """The commit of a branch, tag or short hash; for no revision, or a full one, the newest."""
        wanted = None if REVISION.fullmatch(source.revision or "") else source.revision or None
        if isinstance(source, Source) and source.repo is not None:
            return hub.resolve_revision(source.repo, wanted, source.repo_type)
        with git.repository(source.git or "", self.contract.root, wanted=None) as repo:
            return str(git.commit_of(repo, wanted).hexsha)

    def code(self, pinned: Code) -> dict[str, Any]:
        if not self.keeps(pinned.revision):
            pinned = pinned.model_copy(update={"revision": self.revision(pinned)})
        if not is_url(pinned.git) and self.contract.local(pinned.git).exists():
            top = clone_top(self.contract.local(pinned.git))
            functions = [f for f in self.contract.pinned.values() if isinstance(f, Function) and self.by_commit(f)]
            files = [file for f in functions for file in code.function_facts(f, self.contract, top).files]
            if stale := list(code.commit_findings(pinned, self.contract, [*files, *code.listed_files(pinned, top)])):
                raise Refusal(*stale)
        return {"revision": pinned.revision}

    def by_commit(self, function: Function) -> bool:
        pinned = self.contract.spec.code
        if pinned is None or function.function is None or function.sha256 is not None:
            return False
        top = clone_top(self.contract.local(pinned.git))
        return is_url(pinned.git) or self.contract.local(function.source_file).is_relative_to(top)

    def function(self, name: str, function: Function) -> dict[str, Any]:
        absent = not self.contract.local(function.source_file).exists()
        if self.by_commit(function) or (absent and self.keeps(function.sha256)):
            return {}
        facts = code.function_facts(function, self.contract, None)
        if not self.keeps(function.sha256):
            return {"sha256": sha256_file(facts.file), "imports": facts.imports}
        filled = function.model_copy(update={"imports": facts.imports | function.imports})
        if stale := list(code.hash_findings(name, filled, facts)):
            raise Refusal(*stale)
        return {"imports": filled.imports}
