"""Fetching and verifying every pinned input of a spec, for both `validate` and the job."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from expspec.core.errors import RuleViolation
from expspec.core.findings import Finding
from expspec.core.hashing import sha256_file, sha256_path, stamps
from expspec.core.jsonio import digest_of
from expspec.core.secrets import holds_secret
from expspec.core.text import decode, display_path, join_words, pluralize
from expspec.sources import code, hub
from expspec.sources.content import broken_data_pin, content_hash
from expspec.sources.data import DataFacts, survey
from expspec.sources.datasets import HOLDOUT_FIELD, Datasets, is_held_out
from expspec.sources.fetch import altered_in_cache, fetch, hub_is_off, missing_pins
from expspec.sources.headers import Checkpoint
from expspec.sources.model import ModelFacts, model_facts, read_config
from expspec.sources.rules import AVAILABLE, PIN_HOLDS, ROWS_SHAPED, SourceUnavailable
from expspec.sources.selection import Selection
from expspec.sources.side_files import download_side_files
from expspec.sources.tally import Tally
from expspec.spec.credentials import NO_SECRET
from expspec.spec.data import DataSource
from expspec.spec.loader import Contract
from expspec.spec.pins import AdapterSource, Function, ModelSource, Source, TextSource


@dataclass
class Inputs:
    """The resolved sources and functions, by spec field. Unavailable ones are absent.

    `hashes` has the SHA-256 of each; a Hub model has one only once its weights are downloaded. `code_files` are the
    files of `code.paths`, under the repository root `code_top`; `code_hashes` has the SHA-256 of all code. `stamps` has
    a fingerprint of each model's file sizes and times, taken before hashing. `files` and `images` are those that each
    dataset's pin covers. `data` lacks the datasets whose `filter` or `map` has not run.
    """

    paths: dict[str, Path] = field(default_factory=dict)
    hashes: dict[str, str] = field(default_factory=dict)
    models: dict[str, ModelFacts] = field(default_factory=dict)
    data: dict[str, DataFacts] = field(default_factory=dict)
    files: dict[str, list[Path]] = field(default_factory=dict)
    images: dict[str, set[Path]] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    functions: dict[str, code.FunctionFacts] = field(default_factory=dict)
    code_top: Path | None = None
    code_files: list[Path] = field(default_factory=list)
    code_hashes: dict[Path, str] = field(default_factory=dict)
    stamps: dict[str, str] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)


def resolve(
    contract: Contract,
    *,
    offline: bool = False,
    weights: bool = False,
    configs_only: bool = False,
    carried: Inputs | None = None,
    run_functions: Callable[[Inputs, Selection], Path] | None = None,
) -> Inputs:
    """Fetch and check every pin. `carried` has a bundle's copies, which are used instead of the originals.

    The job passes `run_functions`, which applies a dataset's `filter` and `map` once every pin holds. With
    `configs_only`, no model's weights are read or needed, even a local one's.
    """
    resolver = _Resolver(contract, offline, weights, carried or Inputs(), configs_only=configs_only)
    for name, pinned in contract.pinned.items():
        if isinstance(pinned, Source):
            with resolver.checking(name):
                resolver.source(name, pinned)
    resolver.functions({n: p for n, p in contract.pinned.items() if isinstance(p, Function) and p.function})
    inputs = resolver.inputs
    inputs.findings += code.unpinned_files(contract, inputs.functions, inputs.code_files)
    for file in (*inputs.code_files, *(f for facts in inputs.functions.values() for f in (*facts.files, *facts.data))):
        inputs.code_hashes[file] = resolver.carried.code_hashes.get(file) or sha256_file(file)
    if run_functions and not any(finding.status == "fail" for finding in inputs.findings):
        resolver.datasets.run_functions = lambda selection: run_functions(inputs, selection)
    resolver.shaped_data()
    return inputs


def read_text(path: Path) -> str:
    if path.is_dir():
        raise RuleViolation(
            AVAILABLE.fail(f"{display_path(path)} is a folder.", fix="Name one text file, with `path` or `file`.")
        )
    try:
        return decode(path.read_bytes())
    except UnicodeError:
        raise RuleViolation(
            AVAILABLE.fail(f"{display_path(path)} is not UTF-8 text.", fix="Save it as UTF-8.")
        ) from None


def _texts(files: Collection[Path]) -> dict[Path, str]:
    """Read the files that are small enough to be source code or configuration."""
    return {file: file.read_text(errors="replace") for file in files if file.stat().st_size <= 1 << 20}


def _left_to_the_job(name: str, source: DataSource) -> Finding:
    """Defer a source's rows. Raises RuleViolation if its template does not parse."""
    if source.template:
        from expspec.sources.row_template import RowTemplate

        RowTemplate(source.template, f"{name}.template")
    functions = join_words((f"`{function.symbol}`" for function in (*source.filter, *source.map)), "and")
    return ROWS_SHAPED.deferred(f"The job applies {functions} when it starts, and then checks the rows.", field=name)


@dataclass
class _Resolver:
    contract: Contract
    offline: bool
    weights: bool
    carried: Inputs
    inputs: Inputs = field(default_factory=Inputs)
    configs_only: bool = False

    def __post_init__(self) -> None:
        self.datasets = Datasets(self.contract, self.inputs.paths)

    @contextlib.contextmanager
    def checking(self, name: str) -> Iterator[None]:
        """Report errors in one source as findings on its field, so that the other sources are still checked."""
        findings = self.inputs.findings
        before = len(findings)
        try:
            yield
        except RuleViolation as violation:
            if isinstance(violation, SourceUnavailable) and self.offline and not self.weights:
                findings.append(AVAILABLE.deferred(f"{violation} The job checks it at its start.", field=name))
            else:
                findings.extend(replace(finding, field=finding.field or name) for finding in violation.findings)
        except OSError as error:
            findings.append(
                AVAILABLE.fail(f"Cannot read {display_path(error.filename or name)}: {error.strerror}.", field=name)
            )
        if len(findings) == before:
            findings.append(PIN_HOLDS.ok(f"`{name}` matches its pin.", field=name))

    def source(self, name: str, source: Source) -> None:
        inputs, local = self.inputs, source.path is not None
        if isinstance(source, ModelSource) and source.config and self.contract.local(source.config).is_file():
            inputs.models[name] = ModelFacts(read_config(self.contract.local(source.config)))
        unpinned = list(missing_pins(name, source.revision, source.sha256, needs="sha256" if local else "revision"))
        inputs.findings += unpinned
        if unpinned and not (local and self.contract.local(source.location).exists()):
            return
        path = self.carried.paths.get(name) or fetch(
            source, self.contract.root, offline=self.offline, weights=self.weights, held_out=is_held_out(name)
        )
        inputs.paths[name] = path
        images: Collection[Path] = ()
        if isinstance(source, DataSource):
            rows, images = self.data(name, source)
        complete = self.weights or source.repo is None or not isinstance(source, ModelSource)
        if self.configs_only and isinstance(source, ModelSource):
            complete = False
            if not self.offline:
                download_side_files(source)
        if complete and isinstance(source, ModelSource):
            inputs.stamps[name] = digest_of(list(stamps([path]).values()))
        if complete and not unpinned:
            inputs.hashes[name] = content_hash(source, path, is_held_out(name), images)
        broken = source.sha256 is not None and inputs.hashes.get(name, source.sha256) != source.sha256
        if broken:
            inputs.findings.append(broken_data_pin(name, path, source.sha256 or "", inputs.hashes[name], images))
        if isinstance(source, ModelSource):
            self.model(name, source, path, complete)
        elif isinstance(source, DataSource):
            self.size(f"{name}.rows", path, None if broken else source.rows, rows, "row")
        elif isinstance(source, TextSource):
            inputs.texts[name] = read_text(path)
            self.size(f"{name}.bytes", path, None if broken else source.bytes, path.stat().st_size, "byte")
            self.no_secret(name, {path: inputs.texts[name]})

    def data(self, name: str, source: DataSource) -> tuple[int, set[Path]]:
        """The number of rows in a source's files, and the images that they name."""
        inputs, datasets = self.inputs, self.datasets
        found: DataFacts | Tally
        if source.is_shaped or datasets.is_split(name):
            found = datasets.tally(name)
        else:  # one pass gives both the pin and the statistics
            found = inputs.data[name] = survey(datasets.selections(name))
        inputs.files[name], inputs.images[name] = datasets.files(name), found.images
        return found.rows, found.images

    def shaped_data(self) -> None:
        """Survey the rows that slices, functions, templates and `data.holdout` give."""
        inputs, datasets = self.inputs, self.datasets
        for name in [*inputs.files, *([HOLDOUT_FIELD] if datasets.is_split(HOLDOUT_FIELD) else [])]:
            sources = datasets.sources_of(name)
            if name in inputs.data or not all(source in inputs.files for source in sources):
                continue
            try:
                if datasets.can_read(name):
                    facts = survey(datasets.selections(name))
                    self.require_pinned_images(sources, facts.images)
                    inputs.data[name] = facts
                elif name in inputs.files and datasets.source(name).runs_functions:
                    inputs.findings.append(_left_to_the_job(name, datasets.source(name)))
            except RuleViolation as violation:
                inputs.findings += [replace(finding, field=finding.field or name) for finding in violation.findings]
                if datasets.is_split(name):  # the other side would report the same
                    return

    def require_pinned_images(self, sources: list[str], images: set[Path]) -> None:
        unlisted = images.difference(*(self.inputs.images[name] for name in sources))
        folders = [self.inputs.paths[name] for name in sources if self.datasets.source(name).path]
        if loose := [image for image in unlisted if not any(map(image.is_relative_to, folders))]:
            message = f"The shaped rows name the image {display_path(min(loose))}, which the pin does not cover."
            fix = "Pin the folder that holds both the data file and the images."
            raise RuleViolation(ROWS_SHAPED.fail(message, fix=fix))

    def model(self, name: str, source: ModelSource, path: Path, complete: bool) -> None:
        if source.repo and complete and (altered := altered_in_cache(path)):
            message = f"{join_words(altered, 'and')} of {source.repo} changed in the Hub's cache after the download."
            blobs = join_words(((path / name).resolve() for name in altered), "and")
            raise RuleViolation(PIN_HOLDS.fail(message, fix=f"Delete {blobs}, and launch again."))
        if isinstance(source, AdapterSource):  # `starting-adapter-matches` reads it
            return
        names = hub.known_files(source.repo, source.revision or "") if source.repo else None
        files = os.listdir(path) if names is None and path.is_dir() else hub.below(names or [], source.file)
        checkpoint = Checkpoint(path, source.repo, source.revision or "", source.file, self.offline or hub_is_off())
        self.inputs.models[name] = replace(model_facts(path, weights=complete), files=files, checkpoint=checkpoint)

    def size(self, name: str, path: Path, expected: int | None, observed: int, unit: str) -> None:
        if expected is not None and expected != observed:
            message = f"{display_path(path)} has {pluralize(observed, unit)}, and the pin says {expected:,}."
            self.inputs.findings.append(PIN_HOLDS.fail(message, field=name, expected=expected, observed=observed))

    def no_secret(self, name: str, texts: Mapping[Path, str]) -> None:
        for path, text in texts.items():
            if holds_secret(text, prose=True):
                lines = enumerate(text.splitlines(), 1)
                line = next((number for number, line in lines if holds_secret(line, prose=True)), None)
                message = "This looks like a credential, and the file would be copied into the bundle and the run."
                is_stored = name in self.carried.paths or path in self.carried.code_hashes
                report = NO_SECRET.warn if is_stored else NO_SECRET.fail
                self.inputs.findings.append(report(message, field=name, file=display_path(path), line=line))

    def functions(self, functions: dict[str, Function]) -> None:
        pin, inputs = self.contract.spec.code, self.inputs
        by_commit = {name: f for name, f in functions.items() if pin is not None and f.sha256 is None}
        for name in (name for name in functions if name not in by_commit):
            with self.checking(name):
                inputs.findings += missing_pins(name, sha256=functions[name].sha256, needs="sha256")
                if functions[name].sha256 or self.contract.local(functions[name].source_file).is_file():
                    facts = self.function(name, functions[name], None)
                    inputs.findings += code.hash_findings(name, functions[name], facts)
        if pin is None:
            return
        with self.checking("code"):
            if unpinned := list(missing_pins("code", pin.revision, needs="revision")):
                raise RuleViolation(*unpinned)
            top = self.carried.code_top or code.code_top(pin, self.contract, self.offline)
            inputs.code_files = code.listed_files(pin, top)
            self.no_secret("code", _texts(inputs.code_files))
            for name, function in by_commit.items():
                with self.checking(name):
                    self.function(name, function, top)
            if self.carried.code_top is None:
                used = [facts for name, facts in inputs.functions.items() if name in by_commit]
                inputs.findings += code.commit_findings(pin, self.contract, used, inputs.code_files)
            inputs.code_top = top

    def function(self, name: str, function: Function, top: Path | None) -> code.FunctionFacts:
        facts = self.carried.functions.get(name) or code.function_facts(function, self.contract, top)
        self.inputs.functions[name], self.inputs.paths[name] = facts, facts.file
        self.inputs.hashes[name] = sha256_path(facts.file)
        self.inputs.findings += code.file_findings(name, function, facts)
        self.no_secret(name, _texts([*facts.files, *facts.data]))
        return facts
