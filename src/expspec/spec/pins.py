"""The inputs that a spec pins by hash or commit: files, folders, repositories and functions.

Any field of one of these classes, anywhere in a spec, is pinned by `expspec pin`, checked by `validate` and by the
job, covered by the digest, and compared by `verify`.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from expspec.spec.base import FreeMapping, LocalPath, Many, Natural, Section, rebase, setting
from expspec.spec.lineage import Declared

REVISION = re.compile(r"[0-9a-f]{40}")
SHA256 = re.compile(r"[0-9a-f]{64}")


def is_url(location: str) -> bool:
    return bool(re.match(r"[a-z][a-z0-9+.-]*://|[\w.-]+@[\w.-]+:", location))


def _hex(value: str) -> str:
    text = value.strip().removeprefix("sha256:")
    return text.lower() if re.fullmatch(r"[0-9A-Fa-f]{40}|[0-9A-Fa-f]{64}", text) else text


def _git_location(value: Any) -> Any:
    if isinstance(value, str) and value.startswith("-"):
        raise ValueError("must be a URL or a path")
    return value if isinstance(value, str) and is_url(value) else rebase(value)


def _inside(value: str) -> str:
    path = os.path.normpath(value)
    if os.path.isabs(path) or path.split("/")[0] == ".." or "\0" in path:
        raise ValueError("must be a path inside the repository")
    return path


def _function(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    file, _, name = value.strip().rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise ValueError("must have the form file.py:name")
    return f"{rebase(value, file)}:{name}"


def _names_to_pin(value: Any) -> Any:
    """Accept a list of names as a mapping whose hashes `expspec pin` will fill in."""
    names = [value] if isinstance(value, str) else value
    if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names):
        names = dict.fromkeys(map(str, names))
    if isinstance(names, dict) and any(os.path.isabs(name) or name.startswith("~") or "\0" in name for name in names):
        raise ValueError("must list paths relative to the function's folder")
    return names


Hex = Annotated[str, AfterValidator(_hex)]
GitLocation = Annotated[str, BeforeValidator(_git_location)]
InnerPath = Annotated[str, AfterValidator(_inside)]


class Pinned(Section):
    """An input that is pinned by a hash or commit. `carried` is true if it is copied into the bundle."""

    carried: ClassVar[bool] = False

    def identity(self, context: "Context") -> dict[str, Any]:
        """The values that identify the content, independent of its location."""
        raise NotImplementedError


class Source(Pinned):
    """A Hub repository, a git repository, or a local file or folder."""

    repo_type: ClassVar[str] = "model"

    repo: str | None = setting(None, doc="A Hugging Face Hub repository, as `owner/name`.", pin=True)
    git: GitLocation | None = setting(None, doc="A git repository: a URL, or a path inside a clone.", pin=True)
    path: LocalPath | None = setting(None, doc="A local file or folder, relative to the file that names it.", pin=True)
    revision: Hex | None = setting(None, doc="The commit of `repo` or `git`: 40 hex digits.", pin=True)
    file: InnerPath | None = setting(None, doc="One file or folder, relative to the repository root.", pin=True)
    sha256: Hex | None = setting(None, doc="SHA-256 of the file or folder. It is the pin of a `path`.", pin=True)

    @model_validator(mode="after")
    def _one_location(self) -> Self:
        if sum(location is not None for location in (self.repo, self.git, self.path)) != 1:
            raise ValueError("needs exactly one of `repo`, `git` and `path`")
        if self.path is not None and (self.revision or self.file):
            raise ValueError("has a `path`, which is pinned by `sha256` and takes no `revision` or `file`")
        return self

    @property
    def location(self) -> str:
        return self.repo or self.git or self.path or ""

    def identity(self, context: "Context") -> dict[str, Any]:
        if self.path is not None:
            return {"sha256": self.sha256}
        parts = {"repo": self.repo, "revision": self.revision, "file": self.file}
        return {name: value for name, value in parts.items() if value is not None}


class ModelSource(Source):
    """A model folder. Its pin covers the weights, the tokenizer and the chat template."""

    config: LocalPath | None = setting(None, doc="A local copy of `config.json`, for planning offline.", pin=True)
    lineage: Declared | None = setting(
        None,
        doc="The model's ancestors and training data, if it was not made by an expspec run or merge.",
        kind="label",
    )


class AdapterSource(ModelSource):
    """A folder with a LoRA adapter, as PEFT saves it."""


class TextSource(Source):
    """A small text file, which is copied into the bundle."""

    carried: ClassVar[bool] = True

    bytes: Natural | None = setting(None, doc="The file's size in bytes.", pin=True)


class Code(Pinned):
    """The git commit of the experiment's code.

    The pin is valid while the code's files match that commit, whatever HEAD is. These files are the spec's function
    files, the local modules that they import, and `paths`.
    """

    git: GitLocation = setting(doc="The repository: a path inside a clone, such as `.`, or a URL.", pin=True)
    revision: Hex | None = setting(None, doc="The commit: 40 hex digits.", pin=True)
    paths: Many[InnerPath] = setting(
        (), doc="Other files or folders of the code, relative to the repository root.", pin=True
    )
    digest_prefix: str = setting(
        ".",
        doc="With a URL, what the digest puts before each function's path. expspec writes it into a run's `spec.yaml`, "
        "to keep the digest of a spec that lay outside its clone.",
        pin=True,
    )

    def identity(self, context: "Context") -> dict[str, Any]:
        return {"revision": self.revision}


class Function(Pinned):
    """A Python function or class, pinned by its file's `sha256` or by `code`, and copied into the bundle."""

    carried: ClassVar[bool] = True

    function: Annotated[str, BeforeValidator(_function)] | None = setting(
        None, doc="`file.py:name`. With a `code` URL, the path is relative to the repository root.", pin=True
    )
    sha256: Hex | None = setting(None, doc="SHA-256 of the file.", pin=True)
    imports: dict[str, Hex] = setting(
        {}, doc="SHA-256 of each local module that the file imports, by path relative to the file's folder.", pin=True
    )
    files: Annotated[dict[str, Hex | None], BeforeValidator(_names_to_pin)] = setting(
        {},
        doc="Other files that the function reads, relative to its folder. Write a list, and `expspec pin` adds the "
        "SHA-256 of each.",
        pin=True,
    )
    definitions_only: bool = setting(
        False,
        doc="The file is a training script: run only the imports, definitions and assignments that the function "
        'needs, including those under `if __name__ == "__main__"`.',
        pin=True,
    )
    args: FreeMapping = setting({}, doc="Keyword arguments for the function or class.")

    @model_validator(mode="after")
    def _named(self) -> Self:
        if self.function is None:
            raise ValueError("needs `function: file.py:name`")
        return self

    @property
    def source_file(self) -> str:
        return (self.function or "").rpartition(":")[0]

    @property
    def symbol(self) -> str:
        return (self.function or "").rpartition(":")[2]

    def identity(self, context: "Context") -> dict[str, Any]:
        files: dict[str, Any] = {"files": dict(sorted(self.files.items()))} if self.files else {}
        files |= {"definitions_only": True} if self.definitions_only else {}
        if self.sha256 is None and context.has_code:
            return {"name": self.symbol, "file": context.in_repository(self.source_file), **files}
        imports = {"imports": dict(sorted(self.imports.items()))} if self.imports else {}
        return {"name": self.symbol, "sha256": self.sha256, **imports, **files}


class FunctionOrBuiltin(Function):
    """A function, or the name of a built-in one. Each subclass defines the allowed names."""

    builtin: str | None = None

    @model_validator(mode="after")
    def _named(self) -> Self:
        if (self.function is None) == (self.builtin is None):
            raise ValueError("needs either `function: file.py:name` or `builtin: NAME`")
        return self

    def identity(self, context: "Context") -> dict[str, Any]:
        return {"builtin": self.builtin} if self.builtin else super().identity(context)


@dataclass(frozen=True)
class Context:
    """What `Pinned.identity` needs from the rest of the spec. `folder` is the spec's, relative to the code's root."""

    has_code: bool = False
    folder: str = "."

    @classmethod
    def of(cls, code: Code | None, root: Path) -> "Context":
        if code is None or is_url(code.git):
            return cls(True, code.digest_prefix) if code else cls()
        return cls(True, os.path.relpath(root, clone_top(locate(root, code.git))))

    def in_repository(self, file: str) -> str:
        return os.path.normpath(os.path.join(self.folder, file))


def clone_top(folder: Path) -> Path:
    """The root of the git clone that contains `folder`, or `folder` itself if there is none."""
    clones = (above for above in (folder, *folder.parents) if (above / ".git").exists())
    return next(clones, folder) if folder.exists() else folder


def locate(root: Path, path: str) -> Path:
    """Resolve a path from a spec against the spec's folder."""
    return Path(os.path.normpath(root / os.path.expanduser(path)))
