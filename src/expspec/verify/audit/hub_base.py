"""Finding a base model by its name on the Hub: in the local cache first, and then on the Hub itself."""

import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from expspec.core.errors import RuleViolation
from expspec.sources import hub

MAX_UNASKED_DOWNLOAD_BYTES = 4 * 10**9
"""A larger base is downloaded only if the user names it: a check should not fill a disk unasked."""

_WORD = r"\w(?:[\w-]|\.(?!\.))*"
_NAME = re.compile(rf"((?:{_WORD}/)?{_WORD})(?:@({_WORD}(?:/{_WORD})*))?", re.ASCII)
# A trainer that was given a snapshot's folder writes that path into the adapter's config.
_CACHE_PATH = re.compile(r"models--([\w.-]+)[/\\]snapshots[/\\]([0-9a-f]{40})[/\\]?$")
_SHORT_COMMIT = re.compile(r"[0-9a-f]{7,40}")


@dataclass(frozen=True)
class HubModel:
    repo: str
    revision: str | None = None

    def __str__(self) -> str:
        return f"{self.repo}@{self.revision}" if self.revision else self.repo

    @property
    def looks_like_a_path(self) -> bool:
        """Whether the name more likely is that of a missing folder, such as `base` or `models/base`."""
        owner, slash, _ = self.repo.partition("/")
        return self.revision is None and (not slash or os.path.isdir(owner))

    def in_cache(self) -> Path | None:
        """The cached snapshot with all its weights. Without a revision: that of `main`, or else the only one."""
        try:
            snapshots = hub.cached(self.repo, "")
        except RuleViolation:
            return None
        complete = {folder.name: folder for folder in snapshots.iterdir() if hub.holds_weights(folder)}
        with suppress(OSError, ValueError):
            return complete.get((snapshots.parent / "refs" / (self.revision or "main")).read_text().strip())
        if self.revision and not _SHORT_COMMIT.fullmatch(self.revision):
            return None
        matches = [folder for commit, folder in complete.items() if commit.startswith(self.revision or "")]
        return matches[0] if len(matches) == 1 else None

    def download(self) -> Path:
        return hub.snapshot(self.repo, hub.resolve_revision(self.repo, self.revision))

    def download_bytes(self) -> int:
        """The size of the files that `download` needs, or 0 if the repository has no safetensors."""
        from huggingface_hub import HfApi

        commit = hub.resolve_revision(self.repo, self.revision)
        tree = hub.request(
            lambda: list(HfApi().list_repo_tree(self.repo, revision=commit, recursive=True)), self.repo, commit
        )
        sizes = {entry.path: getattr(entry, "size", 0) for entry in tree}
        names = hub.model_files(list(sizes))
        return sum(sizes[name] for name in names) if any(name.endswith(".safetensors") for name in names) else 0


def parse_hub_name(text: str) -> HubModel | None:
    match = _NAME.fullmatch(text)
    return HubModel(match[1], match[2]) if match else None


def adapter_base(name: str, revision: str | None) -> Path | None:
    """The base that an adapter's config names. If it cannot be had, a line on stderr says why."""
    if path := _CACHE_PATH.search(name):
        name, revision = path[1].replace("--", "/"), path[2]
    model = parse_hub_name(f"{name}@{revision}" if revision else name)
    if model is None:
        return None
    if (cached := model.in_cache()) or model.looks_like_a_path:
        return cached
    try:
        if not (size := model.download_bytes()):
            problem = "It has no safetensors."
        elif size > MAX_UNASKED_DOWNLOAD_BYTES:
            problem = f"Pass `--base {model}` to download its {size / 1e9:,.1f} GB."
        else:
            print(f"Downloading the adapter's base, {model} ({size / 1e6:,.0f} MB).", file=sys.stderr)
            return model.download()
    except RuleViolation as violation:
        problem = violation.findings[0].message
    print(f"The adapter's base, {model}, is not in the Hub cache. {problem}", file=sys.stderr)
    return None
