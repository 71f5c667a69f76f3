"""The Hugging Face Hub: revisions and snapshots, with a message of its own for each way in which it says no."""

import contextlib
import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from expspec.core.errors import Refusal
from expspec.core.secrets import redact_text
from expspec.sources.problems import AVAILABLE, NotHere

MODEL_FILES = ("*.json", "*.safetensors", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py")
_OTHER_FORMATS = ("onnx/*", "original/*", "runs/*", "checkpoint-*", "consolidated*")


def resolve_revision(repo: str, revision: str | None, repo_type: str = "model") -> str:
    """The commit that a branch, tag or short hash names now."""
    from huggingface_hub import HfApi

    with _explained(repo, revision or "main"):
        return str(HfApi().repo_info(repo, revision=revision, repo_type=repo_type).sha)


def list_files(repo: str, revision: str, repo_type: str = "model") -> list[str]:
    from huggingface_hub import HfApi

    with _explained(repo, revision):
        info = HfApi().repo_info(repo, revision=revision, repo_type=repo_type)
    return sorted(sibling.rfilename for sibling in info.siblings or ())


def snapshot(repo: str, revision: str, offline: bool = False) -> Path:
    """A model's folder in the Hub's cache, with its weights, tokenizer and chat template."""
    if offline:
        folder = cached(repo, revision)
        if not any(folder.glob("*.safetensors")):
            raise not_cached(repo, revision)
        return folder
    return download(repo, revision, "model", model_files(list_files(repo, revision)))


def model_files(names: Sequence[str], folder: str | None = None) -> list[str]:
    """The files of a repository that transformers loads a model from."""
    from fnmatch import fnmatchcase

    prefix = f"{folder}/" if folder else ""
    inner = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
    return [
        prefix + name
        for name in inner
        if any(fnmatchcase(name, wanted) for wanted in MODEL_FILES)
        and not any(fnmatchcase(name, other) for other in _OTHER_FORMATS)
    ]


def download(repo: str, revision: str, repo_type: str, names: Sequence[str]) -> Path:
    """The snapshot's folder, once it holds these files."""
    from huggingface_hub import snapshot_download

    folder = _snapshot_folder(repo, revision, repo_type)
    missing = [name for name in names if not (folder / name).is_file()]
    if not missing:
        return folder
    with _explained(repo, revision):
        patterns = [glob.escape(name) for name in missing]
        return Path(str(snapshot_download(repo, revision=revision, repo_type=repo_type, allow_patterns=patterns)))


def cached(repo: str, revision: str, repo_type: str = "model") -> Path:
    """The snapshot's folder, without any use of the network. It may hold only some of the files."""
    folder = _snapshot_folder(repo, revision, repo_type)
    if not folder.is_dir():
        raise not_cached(repo, revision)
    return folder


def not_cached(repo: str, revision: str) -> NotHere:
    message = f"{repo} at {revision[:12]} is not in this machine's Hub cache."
    return NotHere(AVAILABLE.fail(message, fix="Fetch it on a machine with a network, or allow the network here."))


def _snapshot_folder(repo: str, revision: str, repo_type: str) -> Path:
    """Follows the Hub cache's documented layout, since importing its library costs more than a whole validation."""
    cache = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE")
    home = os.environ.get("HF_HOME") or os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    hub = Path(os.path.expandvars(cache or os.path.join(home, "hub"))).expanduser()
    return hub / f"{repo_type}s--{repo.replace('/', '--')}" / "snapshots" / revision


@contextlib.contextmanager
def _explained(repo: str, revision: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except Exception as raised:
        error = raised.__cause__ if isinstance(raised.__cause__, errors.HfHubHTTPError) else raised
        status = getattr(getattr(error, "response", None), "status_code", None)
        login = "then log in with `hf auth login` or set HF_TOKEN."
        if isinstance(error, errors.GatedRepoError):
            message, fix = f"{repo} is gated.", f"Accept its terms on the Hub, {login}"
        elif isinstance(error, errors.RevisionNotFoundError):
            message, fix = f"{repo} has no revision {revision}.", "Correct it, or run `expspec pin --update`."
        elif isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403, 404):
            message = f"The Hub has no repository {repo} that this account may read."
            fix = f"Check the name. If it is private, ask for access, {login}"
        elif isinstance(error, errors.HFValidationError):
            message, fix = f"`{repo}` is not the name of a Hub repository.", "Write `owner/name`, or use `path`."
        elif status == 429:
            message, fix = "The Hub is rate-limiting this address.", "Wait some minutes; HF_TOKEN raises the limit."
        elif status is not None or _is_network_error(error):
            cause = (
                f"HTTP {status}" if status else redact_text(str(error).splitlines()[0] if str(error) else "no answer")
            )
            message = f"The Hub is down or out of reach, so {repo} could not be read ({cause})."
            raise NotHere(AVAILABLE.fail(message, fix="Try again later, or pass `--offline`.")) from None
        else:
            raise
        raise Refusal(AVAILABLE.fail(message, fix=fix)) from None


def _is_network_error(error: BaseException) -> bool:
    from huggingface_hub import errors

    transport = any(base.__name__ == "TransportError" for base in type(error).__mro__)
    return transport or isinstance(error, ConnectionError | TimeoutError | errors.LocalEntryNotFoundError)
