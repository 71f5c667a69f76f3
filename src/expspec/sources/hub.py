"""Resolving revisions and downloading snapshots from the Hugging Face Hub, with a clear message for each error."""

import contextlib
import glob
import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar

from expspec.core.errors import RuleViolation
from expspec.core.hashing import cache_dir
from expspec.core.jsonio import write_atomic
from expspec.core.secrets import redact_text
from expspec.sources.rules import AVAILABLE, SourceUnavailable

MODEL_FILES = ("*.json", "*.safetensors", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py")
_OTHER_FORMATS = ("onnx/*", "original/*", "runs/*", "checkpoint-*", "consolidated*")
_ALWAYS_LOADED = (
    *("config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json", "chat_template.jinja"),
    *("preprocessor_config.json", "processor_config.json", "model.safetensors", "model.safetensors.index.json"),
)
_MOST_PATTERNS = 256
"""`snapshot_download` tries every pattern on every file, which takes hours for a repository of images."""
_TIMEOUT_SECONDS = 30
_PAUSES_SECONDS = (1, 2, 4, 8, 16)
_LONGEST_PAUSE_SECONDS = 300
_GIVE_UP_AFTER_SECONDS = 20
"""A request that took longer is not retried: the Hub's client has already retried it."""

T = TypeVar("T")


def resolve_revision(repo: str, revision: str | None, repo_type: str = "model") -> str:
    """The commit that a branch, tag or short hash names now."""
    from huggingface_hub import HfApi

    options: dict[str, Any] = {"revision": revision, "repo_type": repo_type, "timeout": _TIMEOUT_SECONDS}
    return str(request(lambda: HfApi().repo_info(repo, **options), repo, revision or "main").sha)


def list_files(repo: str, revision: str, repo_type: str = "model") -> list[str]:
    """List all files of a commit. The list is cached, since it never changes."""
    if (names := known_files(repo, revision, repo_type, paged=True)) is not None:
        return names
    from huggingface_hub import HfApi

    commit = resolve_revision(repo, revision, repo_type)  # without a network this fails at once, and a listing does not
    names = sorted(request(lambda: HfApi().list_repo_files(repo, revision=commit, repo_type=repo_type), repo, revision))
    listing = _own_listing(repo, commit, repo_type)
    with contextlib.suppress(OSError):
        listing.parent.mkdir(parents=True, exist_ok=True)
        write_atomic(listing, json.dumps({"files": names, "paged": True}))
    return names


def known_files(repo: str, revision: str, repo_type: str = "model", *, paged: bool = False) -> list[str] | None:
    """The cached file list of a commit, from expspec or huggingface_hub. None if there is none.

    `paged` ignores a list that came from the repository's summary, which is truncated for large repositories.
    """
    theirs = _snapshot_folder(repo, revision, repo_type).parents[1] / "trees" / f"{revision}.json"
    for listing in (theirs, _own_listing(repo, revision, repo_type)):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            content = json.loads(listing.read_bytes())
            if listing == theirs or not paged or content["paged"]:
                return sorted(map(str, content["files"]))
    return None


def request(call: Callable[[], T], repo: str, revision: str) -> T:
    """Call the Hub, with backoff on HTTP 429 and 5xx. Raises RuleViolation if the request still fails."""
    pauses = iter(_PAUSES_SECONDS)
    with _translated_errors(repo, revision):
        while True:
            started = time.monotonic()
            try:
                return call()
            except Exception as error:
                response: Any = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
                status, pause = getattr(response, "status_code", 0), next(pauses, None)
                is_temporary = status == 429 or status >= 500
                if not is_temporary or pause is None or time.monotonic() - started > _GIVE_UP_AFTER_SECONDS:
                    raise
                if (asked := response.headers.get("Retry-After", "")).isdecimal():
                    pause = min(max(pause, int(asked)), _LONGEST_PAUSE_SECONDS)
            print(f"The Hub answered HTTP {status} for {repo}. Retrying in {pause} s.", file=sys.stderr)
            time.sleep(pause)


def snapshot(repo: str, revision: str, offline: bool = False) -> Path:
    """A model's folder in the Hub's cache, with its weights, tokenizer and chat template."""
    if not offline:
        return download(repo, revision, "model", model_files(list_files(repo, revision)))
    folder = cached(repo, revision)
    if not holds_weights(folder):
        raise not_cached(repo, revision)
    return folder


def holds_model(folder: Path, names: Sequence[str] | None) -> bool:
    """Whether a snapshot has all files needed to load the model. `names` is the repository's file list, if known."""
    needed = {"config.json", "tokenizer_config.json"} if names is None else set(names) & set(_ALWAYS_LOADED)
    return all((folder / name).is_file() for name in needed) and holds_weights(folder)


def holds_weights(folder: Path) -> bool:
    """Whether a snapshot has its weights, including every shard."""
    try:
        shards = set(json.loads((folder / "model.safetensors.index.json").read_bytes())["weight_map"].values())
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return any(path.is_file() and "-of-" not in path.name for path in folder.glob("*.safetensors"))
    return all((folder / shard).is_file() for shard in shards)


def below(names: Sequence[str], folder: str | None) -> list[str]:
    """The names inside a folder of the repository, relative to that folder."""
    prefix = f"{folder}/" if folder else ""
    return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]


def model_files(names: Sequence[str], folder: str | None = None) -> list[str]:
    """The files of a repository that transformers loads a model from."""
    return [
        f"{folder}/{name}" if folder else name
        for name in below(names, folder)
        if any(fnmatchcase(name, wanted) for wanted in MODEL_FILES)
        and not any(fnmatchcase(name, other) for other in _OTHER_FORMATS)
    ]


def download(repo: str, revision: str, repo_type: str, names: Sequence[str]) -> Path:
    """Download the files that are not yet cached, and return the snapshot's folder."""
    folder = _snapshot_folder(repo, revision, repo_type)
    missing = [name for name in names if not (folder / name).is_file()]
    if not missing:
        return folder
    from huggingface_hub import snapshot_download

    options: dict[str, Any] = {"revision": revision, "repo_type": repo_type}
    if len(missing) > _MOST_PATTERNS:
        _download_each(repo, missing, options)
    else:
        options["allow_patterns"] = [glob.escape(name) for name in missing]
        folder = Path(str(request(lambda: snapshot_download(repo, **options), repo, revision)))
    # If the Hub stops responding, huggingface_hub returns whatever is cached.
    if lacking := [name for name in missing if not (folder / name).is_file()]:
        message = f"The Hub did not deliver {lacking[0]} of {repo}."
        raise SourceUnavailable(AVAILABLE.fail(message, fix="Check your access to it, or try again later."))
    return folder


def _download_each(repo: str, names: Sequence[str], options: dict[str, Any]) -> None:
    from concurrent.futures import ThreadPoolExecutor

    from huggingface_hub import hf_hub_download

    def download_one(name: str) -> None:
        request(lambda: hf_hub_download(repo, name, **options), repo, options["revision"])

    print(f"Downloading {len(names):,} files of {repo}.", file=sys.stderr)
    with ThreadPoolExecutor(max_workers=8) as pool:
        list(pool.map(download_one, names))  # the first error cancels the rest


def cached(repo: str, revision: str, repo_type: str = "model") -> Path:
    """The snapshot's folder, without using the network. It may be incomplete."""
    folder = _snapshot_folder(repo, revision, repo_type)
    if not folder.is_dir():
        raise not_cached(repo, revision)
    return folder


def not_cached(repo: str, revision: str) -> SourceUnavailable:
    message = f"{repo} at {revision[:12]} is not, or only partly, in this machine's Hub cache."
    return SourceUnavailable(
        AVAILABLE.fail(message, fix="Download it on a machine with network access, or allow network access here.")
    )


def _snapshot_folder(repo: str, revision: str, repo_type: str) -> Path:
    """A snapshot's folder, by the Hub cache's documented layout. Importing huggingface_hub would be too slow."""
    cache = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE")
    home = os.environ.get("HF_HOME") or os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    hub = Path(os.path.expandvars(cache or os.path.join(home, "hub"))).expanduser()
    return hub / f"{repo_type}s--{repo.replace('/', '--')}" / "snapshots" / revision


def _own_listing(repo: str, revision: str, repo_type: str) -> Path:
    return cache_dir() / "listings" / f"{repo_type}s--{repo.replace('/', '--')}" / f"{revision}.json"


@contextlib.contextmanager
def _translated_errors(repo: str, revision: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except Exception as raised:
        cause = raised.__cause__
        violation = _translate_error(cause if isinstance(cause, errors.HfHubHTTPError) else raised, repo, revision)
        if violation is None:
            raise
        raise violation from None


def _translate_error(error: BaseException, repo: str, revision: str) -> RuleViolation | None:
    """Translate a Hub error: SourceUnavailable if a retry may succeed, and None if it is not a Hub error."""
    from huggingface_hub import errors

    status = getattr(getattr(error, "response", None), "status_code", None)
    login = "then log in with `hf auth login` or set HF_TOKEN."
    if isinstance(error, errors.GatedRepoError):
        return RuleViolation(AVAILABLE.fail(f"{repo} is gated.", fix=f"Accept its terms on the Hub, {login}"))
    if isinstance(error, errors.RevisionNotFoundError):
        fix = "Correct it, or remove it and run `expspec pin`."
        return RuleViolation(AVAILABLE.fail(f"{repo} has no revision {revision}.", fix=fix))
    if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403, 404):
        message = f"The Hub has no repository {repo} that this account may read."
        return RuleViolation(AVAILABLE.fail(message, fix=f"Check the name. If it is private, ask for access, {login}"))
    if isinstance(error, errors.HFValidationError):
        message = f"`{repo}` is not the name of a Hub repository."
        return RuleViolation(AVAILABLE.fail(message, fix="Write `owner/name`, or use `path`."))
    if isinstance(error, errors.OfflineModeIsEnabled):
        return SourceUnavailable(
            AVAILABLE.fail(f"HF_HUB_OFFLINE is set, so {repo} could not be read.", fix="Unset it.")
        )
    if status == 429:
        message = f"The Hub is rate-limiting this address, so {repo} could not be read."
        return SourceUnavailable(AVAILABLE.fail(message, fix="Wait some minutes; HF_TOKEN raises the limit."))
    if status is None and not _is_network_error(error):
        return None
    cause = f"HTTP {status}" if status else redact_text(str(error).partition("\n")[0]) or "no answer"
    if isinstance(error, json.JSONDecodeError):
        cause = "the response is not JSON; it may come from a proxy"
    message = f"The Hub is down or out of reach, so {repo} could not be read ({cause})."
    return SourceUnavailable(AVAILABLE.fail(message, fix="Try again later, or pass `--offline`."))


def _is_network_error(error: BaseException) -> bool:
    from huggingface_hub import errors

    transport = any(base.__name__ == "TransportError" for base in type(error).__mro__)
    others = ConnectionError | TimeoutError | json.JSONDecodeError | errors.LocalEntryNotFoundError
    return transport or isinstance(error, others)
