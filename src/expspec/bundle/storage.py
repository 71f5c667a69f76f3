"""Storing a bundle as a folder: hashing its files, replacing an old one safely, and copying it into a run."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from expspec.core.errors import ExpspecError, RuleViolation
from expspec.core.hashing import files_below, sha256_file
from expspec.core.jsonio import digest_of, dumps
from expspec.core.rules import Rule
from expspec.core.staging import scratch_beside
from expspec.core.text import display_path, join_words
from expspec.plan.plan import PLAN, Plan
from expspec.spec.loader import Contract
from expspec.spec.pins import Source, locate

BUNDLE_INTACT = Rule(
    "bundle-intact",
    reason="Validation covers only the files that the compiler wrote. An edited plan, engine config or script would "
    "run a different experiment under the same digest.",
    fix="Make the change in the spec or the target file, and compile again.",
)

# A site may have to edit these. They only install packages, which the job checks at its start.
_EDITABLE = ("install.sh", "requirements.txt")


def with_plan(plan: Plan, folder: Path, files: Mapping[str, bytes], editable: Iterable[str] = ()) -> dict[str, bytes]:
    """Add `plan.json`, which lists the files and has a hash of itself and of each one that is not `editable`."""
    unchecked = {*_EDITABLE, *editable, *plan.carried.sha256}
    hashes = {name: hashlib.sha256(files[name]).hexdigest() for name in sorted(files.keys() - unchecked)}
    content = plan.to_json(folder) | {"files": sorted([PLAN, *files]), "sha256": hashes}
    return {PLAN: _encoded(content | {"seal": _seal(content)}), **files}


def require_intact(bundle: Path) -> None:
    """Raise RuleViolation if a file changed after compiling. Bundled inputs and code are checked separately."""
    content = json.loads((bundle / PLAN).read_bytes())
    changed = [PLAN]
    if content.get("seal") == _seal(content):
        found = {name: sha256_file(bundle / name) for name in content["sha256"] if (bundle / name).is_file()}
        changed = [name for name, expected in content["sha256"].items() if found.get(name) != expected]
    if changed:
        message = "{} was changed or removed after the bundle was compiled."
        raise RuleViolation(
            *(BUNDLE_INTACT.fail(message.format(name), file=display_path(bundle / name)) for name in changed)
        )


def sources_root(contract: Contract) -> Path:
    """The folder that local sources are relative to: EXPSPEC_ROOT, the spec's folder, or the working directory."""
    if chosen := os.environ.get("EXPSPEC_ROOT"):
        return Path(chosen).resolve()
    local = [p.path for p in contract.pinned.values() if isinstance(p, Source) and p.path and not p.carried]
    found = (root for root in (contract.root, Path.cwd()) if all(locate(root, path).exists() for path in local))
    return next(found, contract.root)


def keep_bundle(bundle: Path, copy: Path, root: Path) -> None:
    """Copy a bundle into a run, so that a later compile cannot change the run's code."""
    if copy.resolve() == bundle.resolve():
        return
    content = json.loads((bundle / PLAN).read_bytes())
    files = {name: (bundle / name).read_bytes() for name in content["files"] if (bundle / name).is_file()}
    write_bundle(copy, files | {PLAN: _encoded(content | {"root": os.path.relpath(root, copy.resolve())})})


def write_bundle(folder: Path, files: dict[str, bytes]) -> None:
    """Write the bundle beside `folder` and move it into place, so that a failure leaves the old one intact."""
    require_replaceable(folder)
    folder = folder.resolve()
    with scratch_beside(folder) as scratch:
        fresh = scratch / "new"
        for name, content in files.items():
            (fresh / name).parent.mkdir(parents=True, exist_ok=True)
            (fresh / name).write_bytes(content)
            if name.endswith((".sh", ".sbatch")):
                (fresh / name).chmod(0o755)
        if folder == Path.cwd():  # moving it would leave the user's shell in a deleted folder
            for name in set(files_below(folder)) - {PLAN}:
                (folder / name).unlink()
            (fresh / PLAN).replace(folder / PLAN)  # first, so that it lists any file left by a kill
            shutil.copytree(fresh, folder, dirs_exist_ok=True)
            return
        if folder.exists():
            folder.rename(scratch / "old")
        fresh.rename(folder)


def require_replaceable(folder: Path) -> None:
    """Raise ExpspecError unless the folder is safe to replace: its `plan.json` must list every file in it."""
    fix = "Choose another folder, or move what is there."
    if not folder.exists():
        return
    if not folder.is_dir():
        raise ExpspecError(f"{display_path(folder)} is a file.", fix=fix)
    try:
        plan = json.loads((folder / PLAN).read_bytes())
        listed = set(plan["files"]) if "expspec" in plan else set()
    except (OSError, ValueError, KeyError, TypeError):
        listed = set()
    present = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_symlink() or not path.is_dir())
    foreign = [str(name) for name in present if name.as_posix() not in listed and "__pycache__" not in name.parts]
    if foreign:
        message = (
            f"{display_path(folder)} contains files that compile did not write: {join_words(foreign, 'and', most=3)}."
        )
        raise ExpspecError(message, fix=fix)


def _seal(content: Mapping[str, Any]) -> str:
    """The hash of plan.json's content. `root` is left out, since it changes when the bundle is copied."""
    return digest_of({key: value for key, value in content.items() if key not in ("root", "seal")})


def _encoded(content: Mapping[str, Any]) -> bytes:
    return (dumps(content, indent=2) + "\n").encode()
