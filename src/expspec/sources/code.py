"""The experiment's code: where each function's files are, and whether they are the pinned ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from expspec.core.errors import Refusal
from expspec.core.findings import Finding
from expspec.core.hashing import files_below, sha256_file
from expspec.core.text import listed, shown
from expspec.sources import git, python
from expspec.sources.fetch import broken_pin
from expspec.sources.problems import AVAILABLE, PIN_HOLDS, PINNED, NotHere
from expspec.spec.loader import Contract
from expspec.spec.pins import Code, Function, clone_top, is_url


@dataclass(frozen=True)
class FunctionFacts:
    """A function's file and all that it needs, each below `top`, from which its imports resolve."""

    top: Path
    file: Path
    files: tuple[Path, ...]
    signature: python.Signature | None

    @property
    def imports(self) -> dict[str, str]:
        return {path.relative_to(self.top).as_posix(): sha256_file(path) for path in self.files if path != self.file}


def code_top(code: Code, contract: Contract, offline: bool) -> Path:
    """The top of the code's files: the working tree of a local clone, or a checkout of a URL's commit."""
    with git.repository(code.git, contract.root, wanted=code.revision, offline=offline) as repo:
        if is_url(code.git):
            return git.checkout(git.commit_of(repo, code.revision))
        return clone_top(contract.local(code.git))


def function_facts(function: Function, contract: Contract, top: Path | None) -> FunctionFacts:
    """`top` is the code's, for a function that `code` pins, and None for one with a hash of its own."""
    code = contract.spec.code
    remote = top is not None and code is not None and is_url(code.git)
    file = top / function.source_file if top and remote else contract.local(function.source_file)
    if not file.is_file():
        if remote:
            raise Refusal(AVAILABLE.fail(f"The pinned commit has no file {function.source_file}."))
        raise NotHere(AVAILABLE.fail(f"{shown(file)} does not exist."))
    if top is not None and not file.is_relative_to(top):
        raise Refusal(PINNED.fail(f"{shown(file)} has no `sha256`, and lies outside the repository that `code` pins."))
    top = top or file.parent
    return FunctionFacts(top, file, tuple(python.closure(file, top)), python.find(file, function.symbol))


def hash_findings(field: str, function: Function, facts: FunctionFacts) -> Iterator[Finding]:
    """What differs from the function's `sha256` and `imports`."""
    if function.sha256 and (observed := sha256_file(facts.file)) != function.sha256:
        yield broken_pin(f"{field}.sha256", facts.file, function.sha256, observed)
    imports = facts.imports
    if unpinned := sorted(imports.keys() - function.imports.keys()):
        yield PINNED.fail(f"{shown(facts.file)} imports {listed(unpinned, 'and')}, which no pin covers.", field=field)
    for name, expected in function.imports.items():
        if name not in imports:
            message = f"`imports` pins {name}, which is missing or no longer imported."
            yield PIN_HOLDS.fail(message, field=f"{field}.imports")
        elif imports[name] != expected:
            yield broken_pin(f"{field}.imports", facts.top / name, expected, imports[name])


def listed_files(code: Code, top: Path) -> list[Path]:
    """The files that `code.paths` names."""
    files: list[Path] = []
    for name in code.paths:
        path = top / name
        if not path.exists():
            raise Refusal(AVAILABLE.fail(f"`code.paths` names {name}, which the repository does not have."))
        files += [path / inner for inner in files_below(path)] if path.is_dir() else [path]
    return files


def commit_findings(
    code: Code, contract: Contract, functions: Sequence[FunctionFacts], others: Sequence[Path]
) -> Iterator[Finding]:
    """Which of the code's files differ from the pinned commit. A URL's checkout has been compared already."""
    if is_url(code.git):
        return
    top = clone_top(contract.local(code.git))
    present = {*others, *(file for facts in functions for file in facts.files)}
    names = {path.relative_to(top).as_posix() for path in present}
    # A module that was deleted since the commit is found only there.
    wanted = {path for facts in functions for path in python.candidates(facts.file, facts.files, top)}
    looked_up = {*names, *code.paths, *(path.relative_to(top).as_posix() for path in wanted)}
    with git.repository(code.git, contract.root, wanted=code.revision) as repo:
        commit = git.commit_of(repo, code.revision)
        blobs = {name: blob for inner in looked_up for name, blob in git.files_at(commit, inner).items()}
        changed = sorted(name for name, blob in blobs.items() if not git.holds(top / name, blob))
        only_line_ends = all(_same_lines(top / name, blobs[name].data_stream.read()) for name in changed)
    fix = "Commit the change and run `expspec pin --update`, or restore the files of that commit."
    details = {"fix": fix, "field": "code.revision", "expected": code.revision}
    if changed:
        verb = "differs" if len(changed) == 1 else "differ"
        how = " only in line ends" if only_line_ends else ""
        message = f"{listed(changed, 'and')} {verb} from commit {commit.hexsha[:12]}{how}."
        yield PIN_HOLDS.fail(message, observed=changed, **details)
    if new := sorted(names - blobs.keys()):
        message = f"Commit {commit.hexsha[:12]} does not have {listed(new)}."
        yield PIN_HOLDS.fail(message, observed=new, **details)


def _same_lines(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes().splitlines() == content.splitlines()
