"""The fingerprint of the weights, code, hardware and settings under test. `verify` uses it to detect stale results."""

import contextlib
import csv
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from expspec.core.errors import RuleViolation
from expspec.core.hashing import files_below, hash_files, sha256_file, sha256_listing
from expspec.features.serving.commands import device_of, is_separate, server_environment, server_words, serving_gpu
from expspec.features.serving.results import Binding
from expspec.record.names import MODEL
from expspec.sources.imports import follow
from expspec.spec.model import Spec
from expspec.spec.pins import locate
from expspec.spec.serve import Serve

MERGED = "gates/merged"
# Only these count as serving code, since a command may also name a file that it writes, such as a log.
_CODE = re.compile(r".+\.(py|sh|js|mjs|cjs|ts|lua|jinja|json|ya?ml|toml|conf|cfg|ini)")
_NOT_LOADED = ("README.md", "SHA256SUMS")


@dataclass(frozen=True)
class Serving:
    """A run and its `serve` section, whose paths are relative to `root`."""

    spec: Spec
    serve: Serve
    root: Path
    run_dir: Path

    @property
    def device(self) -> str:
        return device_of(self.spec, self.serve)

    @property
    def folder(self) -> Path:
        """What `{model}` stands for."""
        merged = self.spec.lora is not None and not is_separate(self.spec, self.serve)
        return self.run_dir / (MERGED if merged else MODEL)

    def environment(self) -> dict[str, str]:
        """The server's environment. PATH includes this Python's folder, so that its venv need not be activated."""
        path = os.pathsep.join([os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)])
        return {**os.environ, "PATH": path, **server_environment(self.spec, self.serve)}

    def program(self, word: str) -> str | None:
        return shutil.which(str(locate(self.root, word)) if "/" in word else word, path=self.environment()["PATH"])

    def binding(self) -> Binding:
        """The current fingerprint. A missing file's hash is None, and `hardware` is empty without the device."""
        folders = dict.fromkeys([self.run_dir / MODEL, self.folder])
        weights = {folder.relative_to(self.run_dir).as_posix(): _folder_digest(folder) for folder in folders}
        code = {os.path.relpath(path, self.root): _file_digest(path) for path in sorted(set(self._code()))}
        settings = self.serve.model_dump(mode="json", exclude_defaults=True, exclude={"port", "code", "gates"})
        gates = self.serve.gates.model_dump(mode="json", exclude_defaults=True)
        if self.serve.gates.images:
            gates["images"] = [_file_digest(locate(self.root, name)) for name in self.serve.gates.images]
        settings |= {"device": self.device, **{f"gates.{name}": value for name, value in gates.items()}}
        return Binding(weights, code, self._hardware(), settings)

    def gpus(self) -> list[list[str]]:
        """The index, UUID, name, memory and driver of each local GPU of the requested type."""
        known = serving_gpu(self.spec, self.serve)
        return [gpu for gpu in _gpus() if (known.matches(gpu[2]) if known else self.device in gpu[2].upper())]

    def _hardware(self) -> dict[str, Any]:
        if self.device == "cpu":
            facts: dict[str, Any] = {"device": _processor(), "cores": os.cpu_count()}
        elif gpus := self.gpus():
            facts = dict(zip(("device", "memory", "driver"), gpus[0][2:], strict=True))
        else:
            return {}
        return facts | self._server_version()

    def _server_version(self) -> dict[str, str]:
        """The version of the package with the same name as the server's program, in that program's environment."""
        program = self.program(server_words(self.spec, self.serve)[0])
        if program is None:
            return {}
        name, sites = Path(program).name, Path(program).resolve().parent.parent.glob("lib/python*/site-packages")
        found = metadata.distributions(name=name, path=[str(site) for site in sites])
        return next(({"server": f"{name} {package.version}"} for package in found), {})

    def _code(self) -> Iterator[Path]:
        for path in self._named():
            files = [path / name for name in files_below(path)] if path.is_dir() else [path]
            yield from files
            for file in (file for file in files if file.suffix == ".py" and file.is_file()):
                with contextlib.suppress(RuleViolation, OSError):  # a file that does not parse still has its own hash
                    top = self.root if file.is_relative_to(self.root) else file.parent
                    yield from follow(file, [file.parent, top], top).files

    def _named(self) -> Iterator[Path]:
        yield from (locate(self.root, name) for name in self.serve.code)
        for words in (self.serve.command, self.serve.proxy, ("vllm", *self.serve.args)):
            for index, word in enumerate(words):
                text = word.rpartition("=")[2]
                module = text.partition(":")[0].replace(".", "/")  # `-m proxy`, or `proxy:app`
                names = [f"{module}.py", f"{module}/__main__.py"]
                if _CODE.fullmatch(text) or (index == 0 and "/" in text and not os.path.isabs(text)):
                    names.append(text)
                yield from filter(os.path.isfile, (locate(self.root, name) for name in names))


def _file_digest(path: Path) -> str | None:
    return sha256_file(path) if path.is_file() else None


def _folder_digest(folder: Path) -> str | None:
    """Hash the weights, and the config, tokenizer and chat template that a server loads with them."""
    if not folder.is_dir():
        return None
    names = [name for name in files_below(folder) if name not in _NOT_LOADED and (folder / name).is_file()]
    return sha256_listing(hash_files(folder, names))


def _processor() -> str:
    with contextlib.suppress(OSError):
        if name := re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return name[1].strip()
    return platform.processor() or platform.machine()


def _gpus() -> list[list[str]]:
    query = ["nvidia-smi", "--query-gpu=index,uuid,name,memory.total,driver_version", "--format=csv,noheader"]
    try:
        lines = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []
    return [row for row in csv.reader(lines, skipinitialspace=True) if len(row) == 5]
