"""Running a dataset's `filter` and `map` once, in a process of their own, and keeping the rows that come out."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from expspec.core.cache import cache_entry, cache_key, data_cache
from expspec.core.errors import RuleViolation
from expspec.core.findings import Finding
from expspec.core.hashing import sha256_file
from expspec.core.jsonio import dumps, write_atomic
from expspec.record.events import InputsFound, StoredFinding
from expspec.sources.rules import ROWS_SHAPED
from expspec.sources.selection import Selection
from expspec.spec.loader import Contract, stored

ROWS_FILE = "rows.jsonl"
SAME_ROWS_FIX = "Make the functions depend on the row alone: seed what is random, and do not iterate over sets."


def stored_rows(sha256: str) -> Path | None:
    """The cached rows with this hash, if this machine has them intact."""
    file = data_cache() / sha256 / ROWS_FILE
    if not file.is_file() or sha256_file(file) != sha256:
        return None
    os.utime(file.parent)
    return file


def run_functions(
    contract: Contract, found: InputsFound, selection: Selection, originals: Mapping[str, str]
) -> tuple[Path, list[Finding]]:
    """The file with a source's shaped rows, in a folder that is named by its SHA-256, and any warnings.

    `originals` has the hash of each pinned file of the code, by its path outside the bundle.

    A result is reused while the data, the code, the model and the packages are the same. One that came with a warning,
    such as of an unpinned file, is not.
    """
    field = selection.field
    code = sorted((Path(file).name, digest) for file, digest in found.code.items())
    hashes = [found.hashes.get(name) for name in (field, "model", "chat_template")]
    settings = selection.source.model_dump(exclude={"weight", "fraction", "columns", "path"})
    with cache_entry(cache_key("functions", settings, hashes, code, _installed_packages())) as entry:
        index = entry / "result"
        if index.is_file() and (known := stored_rows(index.read_text())):
            return known, []
        request = stored(contract) | {"root": contract.root, "inputs": found.model_dump(), "originals": originals}
        request["field"] = field
        with tempfile.TemporaryDirectory(dir=entry) as scratch:
            findings = _in_own_process(request, Path(scratch))
            if failures := [finding for finding in findings if finding.status == "fail"]:
                raise RuleViolation(*failures)
            sha256 = sha256_file(Path(scratch, ROWS_FILE))
            with cache_entry(sha256) as folder:
                Path(scratch, ROWS_FILE).replace(folder / ROWS_FILE)
        if not findings:
            write_atomic(index, sha256)
        return folder / ROWS_FILE, findings


def _installed_packages() -> list[str]:
    """The name and version of every package, since a function may import any."""
    return sorted(info.name for folder in sys.path if folder for info in Path(folder).glob("*.dist-info"))


def _in_own_process(request: dict[str, Any], scratch: Path) -> list[Finding]:
    (scratch / "request.json").write_text(dumps(request))
    command = [sys.executable, "-P", "-m", "expspec.runtime.dataset.worker", str(scratch)]
    # The worker ends when this pipe closes, so it does not outlive a job that is killed.
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=os.environ | {"PYTHONHASHSEED": "0"}) as worker:
        code = worker.wait()
    if not (scratch / "findings.json").is_file():
        how = f"was killed by signal {-code}" if code < 0 else f"exited with {code}"
        fix = "Look at its output above. The system kills a process that takes too much memory."
        return [ROWS_SHAPED.fail(f"The process that applies the functions {how}.", fix=fix, field=request["field"])]
    return [StoredFinding(**item).restored() for item in json.loads((scratch / "findings.json").read_bytes())]
