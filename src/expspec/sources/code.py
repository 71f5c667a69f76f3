"""Locating the files of the experiment's functions, and checking them against their pins."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from expspec.core.errors import RuleViolation
from expspec.core.findings import Finding
from expspec.core.hashing import files_below, sha256_file
from expspec.core.text import display_path, join_words
from expspec.sources import checkout, git, python, scripts, working_tree
from expspec.sources.fetch import broken_pin
from expspec.sources.imports import STACK_MODULES, Imports, follow, is_installed, neighbours, package_root, restricted
from expspec.sources.rules import AVAILABLE, CODE_PINNED, PIN_HOLDS, PINNED, SourceUnavailable
from expspec.spec.loader import Contract
from expspec.spec.pins import Code, Function, Source, clone_top, is_url, locate


@dataclass(frozen=True)
class FunctionFacts:
    """A function's file and its dependencies, all under the folder `top`.

    `data` are its other files: those in its `files`, and those that it opens relative to `__file__`. `left_out` are
    imported modules that the spec does not pin, which the job must find on its own Python path.
    """

    top: Path
    file: Path
    found: Imports
    signature: python.Signature | None
    data: tuple[Path, ...] = ()
    left_out: tuple[Path, ...] = ()

    @property
    def files(self) -> list[Path]:
        return self.found.files

    @property
    def imports(self) -> dict[str, str]:
        return {self.name_of(path): sha256_file(path) for path in self.files if path != self.file}

    def name_of(self, path: Path) -> str:
        """A path relative to the function's folder, as in `imports` and `files`."""
        return Path(os.path.relpath(path, self.file.parent)).as_posix()


def code_top(code: Code, contract: Contract, offline: bool) -> Path:
    """The code's root folder: a local clone's working tree, or for a URL, a checkout of the files that are used."""
    with git.repository(code.git, contract.root, wanted=code.revision, offline=offline) as repo:
        if not is_url(code.git):
            return clone_top(contract.local(code.git))
        commit = git.commit_of(repo, code.revision)
        top, fetched = checkout.folder_of(commit), set[str]()
        functions = [f for f in contract.pinned.values() if isinstance(f, Function) and f.function and not f.sha256]
        modules = [name for name in git.files_at(commit, None) if name.endswith(".py")]
        wanted = {*modules, *code.paths, *(function.source_file for function in functions)}
        while wanted - fetched:  # a submodule's files may import from another
            for name in sorted(wanted - fetched):
                checkout.write_files(commit, name, top, offline)
            fetched |= wanted
            for function in (function for function in functions if (top / function.source_file).is_file()):
                found = _in_repository(top / function.source_file, top)
                sought = found.looked_up.union(*(neighbours(file, present=False) for file in found.files))
                wanted |= {path.relative_to(top).as_posix() for path in sought if top in path.parents}
        return top


def function_facts(function: Function, contract: Contract, top: Path | None, *, whole: bool = False) -> FunctionFacts:
    """Find a function's files. `top` is the repository root if `code` pins it, and None if it has a `sha256`.

    `whole` follows every import, even those that the function's current pins leave out.
    """
    code = contract.spec.code
    remote = top is not None and code is not None and is_url(code.git)
    file = top / function.source_file if top and remote else contract.local(function.source_file)
    if not file.is_file():
        if remote:
            raise RuleViolation(AVAILABLE.fail(f"The pinned commit has no file {function.source_file}."))
        raise SourceUnavailable(AVAILABLE.fail(f"{display_path(file)} does not exist."))
    if top is not None and not file.is_relative_to(top):
        raise RuleViolation(
            PINNED.fail(f"{display_path(file)} has no `sha256`, and lies outside the repository that `code` pins.")
        )
    if top is not None:
        return facts_of(function, _in_repository(file, top), top)
    pinned = {locate(file.parent, name) for name in function.imports}
    projects = [contract.root, *([clone_top(file.parent)] if file.is_relative_to(clone_top(contract.root)) else [])]
    found = follow(file, [file.parent], Path(file.anchor), *_further_roots(file, projects, pinned))
    nearby = follow(file, [file.parent], file.parent)
    beyond = [path for path in found.files if path not in nearby.files]
    if function.sha256 and not whole and beyond and pinned.isdisjoint(beyond):
        return replace(facts_of(function, nearby, None), left_out=tuple(beyond))
    return facts_of(function, found, None)


def facts_of(function: Function, found: Imports, top: Path | None) -> FunctionFacts:
    """Build the facts from the resolved imports. `top` defaults to the common parent folder of all files."""
    file = found.files[0]
    data = {locate(file.parent, name) for name in function.files}.union(*map(neighbours, found.files))
    data = {path for path in data if path.is_file() and (top is None or path.is_relative_to(top))}
    top = top or Path(os.path.commonpath([*found.roots, *(path.parent for path in (*found.files, *data))]))
    signature = python.find(file, function.symbol, in_script=function.definitions_only)
    if function.definitions_only:
        found = restricted(found, scripts.definitions_for(python.parse(file), {function.symbol}, file))
    else:
        scripts.require_importable(python.parse(file), function.symbol, file)
    return FunctionFacts(top, file, found, signature, tuple(sorted(data)))


def _in_repository(file: Path, top: Path) -> Imports:
    return follow(file, [file.parent, top], top, *_further_roots(file, [top], set()))


def _further_roots(
    file: Path, projects: Sequence[Path], pinned: set[Path]
) -> tuple[list[Path], Callable[[Path, str], bool]]:
    """Other possible import roots: the parent of the file's package, each folder up to the project root, and `src`."""
    inside = [folder for folder in file.parents if any(map(folder.is_relative_to, projects))]
    in_project = [package_root(file), *(root for folder in (*inside, *projects) for root in (folder, folder / "src"))]

    def is_local(root: Path, name: str) -> bool:
        """Whether an import resolves here. A script such as `evaluate.py` does not shadow an installed package."""
        is_own = file.parent.is_relative_to(root / name)
        if name in STACK_MODULES or not (is_own or root in in_project):
            return False
        if root.name == "src" or (is_own and (root / name / "__init__.py").is_file()):
            return True
        is_pinned = any(path == root / f"{name}.py" or path.is_relative_to(root / name) for path in pinned)
        return is_pinned or not is_installed(name)

    return list(dict.fromkeys([*in_project, *file.parents])), is_local


def hash_findings(field: str, function: Function, facts: FunctionFacts) -> Iterator[Finding]:
    """Findings for files that do not match the function's `sha256` and `imports`."""
    if function.sha256 and (observed := sha256_file(facts.file)) != function.sha256:
        yield broken_pin(f"{field}.sha256", facts.file, function.sha256, observed)
    imports = facts.imports
    if unpinned := sorted(imports.keys() - function.imports.keys()):
        yield PINNED.fail(
            f"{display_path(facts.file)} imports {join_words(unpinned, 'and')}, which no pin covers.", field=field
        )
    for name, expected in function.imports.items():
        if name not in imports:
            message = f"`imports` pins {name}, which is missing or no longer imported."
            yield PIN_HOLDS.fail(message, field=f"{field}.imports")
        elif imports[name] != expected:
            yield broken_pin(f"{field}.imports", locate(facts.file.parent, name), expected, imports[name])
    if facts.left_out:
        names = join_words(map(facts.name_of, facts.left_out), "and")
        message = f"{display_path(facts.file)} imports {names}, which no pin covers and the bundle does not include."
        yield CODE_PINNED.warn(message, fix="Run `expspec pin` on the spec.", field=field)


def file_findings(field: str, function: Function, facts: FunctionFacts) -> Iterator[Finding]:
    """Findings for files that do not match the function's `files`."""
    for name, expected in function.files.items():
        path = locate(facts.file.parent, name)
        if path not in facts.data:
            yield AVAILABLE.fail(
                f"`files` names {name}, and {display_path(path)} is not a file.", field=f"{field}.files"
            )
        elif expected is None:
            yield PINNED.fail(f"{name} has no hash in `files`.", field=f"{field}.files")
        elif (observed := sha256_file(path)) != expected:
            yield broken_pin(f"{field}.files", path, expected, observed)


def unpinned_files(contract: Contract, functions: dict[str, FunctionFacts], covered: Iterable[Path]) -> list[Finding]:
    """A warning for each unpinned file that the code opens relative to `__file__`."""
    known, findings, code = set(covered), [], contract.spec.code
    sections = {field: section for field in functions if isinstance(section := contract.pinned[field], Function)}
    for field, function in sections.items():
        known.update(locate(functions[field].file.parent, name) for name in function.files)
        known.update(functions[field].data if code and is_url(code.git) and not function.sha256 else ())
    hashes = {section.sha256 for section in contract.pinned.values() if isinstance(section, Source)}
    for field, facts in functions.items():
        if names := [
            facts.name_of(path) for path in facts.data if path not in known and sha256_file(path) not in hashes
        ]:
            message = (
                f"{facts.file.name} names {join_words(names, 'and')}, which the bundle includes and no pin covers."
            )
            fix = f"Add `files: [{', '.join(names)}]` to the function, and run `expspec pin`."
            findings.append(CODE_PINNED.warn(message, fix=fix, field=field))
        known.update(facts.data)
    return findings


def listed_files(code: Code, top: Path) -> list[Path]:
    """The files that `code.paths` names."""
    files: list[Path] = []
    for name in code.paths:
        path = top / name
        if not path.exists():
            raise RuleViolation(AVAILABLE.fail(f"`code.paths` names {name}, which the repository does not have."))
        files += [path / inner for inner in files_below(path)] if path.is_dir() else [path]
    return files


def commit_findings(
    code: Code, contract: Contract, functions: Sequence[FunctionFacts], others: Sequence[Path]
) -> Iterator[Finding]:
    """Findings for code files that differ from the pinned commit. A URL's checkout was verified already."""
    if is_url(code.git):
        return
    top = clone_top(contract.local(code.git))

    def names(paths: Iterable[Path]) -> set[str]:
        return {path.relative_to(top).as_posix() for path in paths}

    used = names([*others, *(file for facts in functions for file in facts.files)])
    # A module that was deleted since the commit, or whose submodule is not checked out, is found only there.
    looked_up = names(path for facts in functions for path in facts.found.looked_up) | set(code.paths)
    with git.repository(code.git, contract.root, wanted=code.revision) as repo:
        yield from working_tree.differences(git.commit_of(repo, code.revision), top, used, looked_up)
