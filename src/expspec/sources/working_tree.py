"""Comparing the files of a local clone with a commit, through its submodules and Git LFS pointers."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from expspec.core.findings import Finding
from expspec.core.text import LFS_POINTER, join_words
from expspec.sources import git
from expspec.sources.checkout import overlapping
from expspec.sources.rules import PIN_HOLDS

_COMMIT_OR_RESTORE = "Commit the change and run `expspec pin --update`, or restore the files of that commit."
# For each way in which files can differ from the commit, the message and the fix.
_CAUSES = {
    "changed": ("{names} {differ} from commit {commit}.", _COMMIT_OR_RESTORE),
    "line ends": (
        "{names} {differ} from commit {commit} only in line ends.",
        "Run `git config core.autocrlf input`, delete the files, and restore them with `git checkout -- .`.",
    ),
    "pointer": ("The clone has only a Git LFS pointer for {names}.", "Run `git lfs pull`."),
    "submodule": ("The clone lacks the submodule {names}.", "Run `git submodule update --init --recursive`."),
    "in submodule": (
        "{names} {differ} from the submodule's commit that {commit} records.",
        "Run `git submodule update`, or commit in the submodule and then in the clone, and run `expspec pin --update`.",
    ),
    "new": ("Commit {commit} does not have {names}.", _COMMIT_OR_RESTORE),
}


def differences(commit: Any, top: Path, used: Collection[str], looked_up: Collection[str]) -> Iterator[Finding]:
    """Findings for the files in which the working tree differs from the commit.

    Files in `used` must be in the commit. Files in `looked_up` must match only if the commit has them.
    """
    comparison = _Comparison(top)
    comparison.add(commit, "", {*used, *looked_up})
    comparison.causes |= dict.fromkeys(sorted(set(used) - comparison.committed), "new")
    for cause, (message, fix) in _CAUSES.items():
        if names := sorted(name for name, own in comparison.causes.items() if own == cause):
            words = {"names": join_words(names, "and"), "differ": "differs" if len(names) == 1 else "differ"}
            text = message.format(commit=commit.hexsha[:12], **words)
            yield PIN_HOLDS.fail(text, fix=fix, field="code.revision", expected=commit.hexsha, observed=names)


@dataclass
class _Comparison:
    top: Path
    committed: set[str] = field(default_factory=set)
    causes: dict[str, str] = field(default_factory=dict)

    def add(self, commit: Any, prefix: str, wanted: Collection[str | None]) -> None:
        for name, blob in {n: b for inner in wanted for n, b in git.files_at(commit, inner).items()}.items():
            self.committed.add(prefix + name)
            if cause := _difference(self.top / prefix / name, blob):
                self.causes[prefix + name] = "in submodule" if prefix and cause == "changed" else cause
        submodules = git.submodules(commit)
        for path, revision in submodules.items():
            parts = {below for inner in wanted for _, _, below in overlapping({path: revision}, inner)}
            if parts and not (self.top / prefix / path / ".git").exists():
                self.causes[prefix + path] = "submodule"
            elif parts:
                with git.repository(prefix + path, self.top, wanted=revision) as repo:
                    self.add(git.commit_of(repo, revision), f"{prefix}{path}/", parts)


def _difference(path: Path, blob: Any) -> str | None:
    if git.holds(path, blob):
        return None
    if not path.is_file():
        return "changed"
    if git.lfs_hash(blob):
        with path.open("rb") as file:
            return "pointer" if file.read(len(LFS_POINTER)) == LFS_POINTER else "changed"
    if path.read_bytes().splitlines() != blob.data_stream.read().splitlines():
        return "changed"
    # Python reads LF and CRLF alike, so a source file that git itself converted still matches the commit.
    is_converted_source = path.suffix == ".py" and blob.repo.git.hash_object("--", str(path)) == blob.hexsha
    return None if is_converted_source else "line ends"
