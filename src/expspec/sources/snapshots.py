"""Which files of a Hub repository a source needs, and whether the Hub's cache holds every one of them."""

import contextlib
from pathlib import Path

from expspec.core.errors import RuleViolation
from expspec.core.hashing import files_below, hash_files, sha256_listing
from expspec.record.lineage import VERDICT
from expspec.record.names import LINEAGE
from expspec.sources import hub, splits
from expspec.sources.rules import AVAILABLE, SourceUnavailable
from expspec.spec.data import DataSource
from expspec.spec.pins import AdapterSource, ModelSource, Source

_PLANNING_FILES = ("config.json", "generation_config.json", "tokenizer_config.json", "chat_template", LINEAGE, VERDICT)
_TOKENIZER_FILES = ("tokenizer.json", "special_tokens_map.json", "added_tokens.json", "additional_chat_templates/")
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")


def downloaded(source: Source, weights: bool, held_out: bool) -> Path:
    """The source in the Hub's cache, fetching what is not there yet."""
    repo, revision = source.repo or "", source.revision or ""
    if not (isinstance(source, ModelSource) and weights):
        with contextlib.suppress(SourceUnavailable):
            path = cached(source, weights, held_out)
            if not isinstance(source, ModelSource) or _has_tokenizer(source, path):
                return path
    names = hub.list_files(repo, revision, source.repo_type)
    inner = hub.below(names, source.file)
    if isinstance(source, ModelSource):
        wanted = hub.model_files(names, source.file)
        if not any(name.endswith(".safetensors") for name in wanted):
            message = f"{repo} has no safetensors weights at {revision[:12]}."
            raise RuleViolation(AVAILABLE.fail(message, fix="Pin a revision that has them; pickles are never loaded."))
        prefix = f"{source.file}/" if source.file else ""
        wanted = [name for name in wanted if weights or name.removeprefix(prefix).startswith(_planning_files(source))]
    elif source.file in names:
        wanted = [source.file or ""]
    elif isinstance(source, DataSource) and inner:
        prefix = f"{source.file}/" if source.file else ""
        cards = [f"{prefix}README.md"] if "README.md" in inner else []
        card = hub.download(repo, revision, source.repo_type, cards) / f"{prefix}README.md"
        wanted = [prefix + name for name in splits.choose(inner, source, held_out, card)]
    else:
        message = (
            f"{repo} has no file {source.file} at {revision[:12]}." if source.file else f"{repo} has several files."
        )
        raise RuleViolation(AVAILABLE.fail(message, fix="Set `file` to one of the repository's files."))
    return hub.download(repo, revision, source.repo_type, wanted) / (source.file or "")


def cached(source: Source, weights: bool, held_out: bool) -> Path:
    """The source in the Hub's cache, without the network.

    Raises SourceUnavailable unless it is known to be complete.
    """
    repo, revision = source.repo or "", source.revision or ""
    path = hub.cached(repo, revision, source.repo_type) / (source.file or "")
    names = hub.known_files(repo, revision, source.repo_type)
    inner = None if names is None else hub.below(names, source.file)
    if isinstance(source, AdapterSource):
        complete = all((path / name).is_file() for name in _ADAPTER_FILES[: 2 if weights else 1])
    elif isinstance(source, ModelSource):
        complete = hub.holds_model(path, inner) if weights else _can_be_planned(path, inner)
    elif isinstance(source, DataSource) and path.is_dir():
        complete = _has_split(path, inner, source, held_out)
    else:
        complete = path.is_file()
    if not complete:
        raise hub.not_cached(repo, revision)
    return path


def _planning_files(source: ModelSource) -> tuple[str, ...]:
    return (
        (*_PLANNING_FILES, _ADAPTER_FILES[0])
        if isinstance(source, AdapterSource)
        else _PLANNING_FILES + _TOKENIZER_FILES
    )


def _has_tokenizer(source: ModelSource, folder: Path) -> bool:
    """Whether the files for rendering rows are cached. Offline, planning does without them."""
    names = hub.below(hub.known_files(source.repo or "", source.revision or "") or [], source.file)
    return all((folder / name).is_file() for name in names if name.startswith(_planning_files(source)))


def _can_be_planned(folder: Path, names: list[str] | None) -> bool:
    """Whether the files that planning reads are cached. Without a file list, the whole model must be."""
    if names is None:
        return hub.holds_model(folder, None)
    needed = [name for name in names if name.startswith(_PLANNING_FILES)]
    has_weights = any(name.endswith(".safetensors") for name in names)
    return has_weights and bool(needed) and all((folder / name).is_file() for name in needed)


def _has_split(folder: Path, names: list[str] | None, source: DataSource, held_out: bool) -> bool:
    """Whether a whole split is cached: by the repository's file list, or else by the pin's hash or shard numbers."""
    card = folder / "README.md"
    if names is not None:
        if "README.md" in names and not card.is_file():
            return False
        return all((folder / name).is_file() for name in splits.choose(names, source, held_out, card))
    try:
        chosen = splits.choose(files_below(folder), source, held_out, card)
    except RuleViolation:
        return False
    if not all((folder / name).is_file() for name in chosen):
        return False
    if source.sha256 is not None:
        return sha256_listing(hash_files(folder, chosen)) == source.sha256
    return card.is_file() and splits.is_whole_series(chosen) and (source.split is not None or not held_out)
