"""The safetensors headers of a model: from its files, or else from the Hub, which serves them without the weights."""

import contextlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from expspec.core.errors import RuleViolation
from expspec.core.hashing import cache_dir
from expspec.core.jsonio import digest_of, write_atomic
from expspec.models.layout import UnknownArchitecture
from expspec.models.quantized import Saved
from expspec.sources import hub
from expspec.weights import read_headers
from expspec.weights.folder import INDEX, SINGLE, read_json
from expspec.weights.header import BITS, is_shape

_REQUESTS_AT_ONCE = 8


@dataclass(frozen=True)
class Checkpoint:
    """Where a model's weights are. For one on the Hub, `folder` is its place in the cache, and `prefix` in the repo."""

    folder: Path
    repo: str | None = None
    revision: str = ""
    prefix: str | None = None
    offline: bool = True

    def tensors(self) -> dict[str, Saved]:
        """Raises UnknownArchitecture if the headers cannot be had."""
        try:
            if self.repo is None or hub.holds_weights(self.folder):
                found = read_headers(self.folder, adapter=False).values()
                single = [tensor for tensor in found if tensor.file.name == SINGLE]  # transformers reads no other
                return {tensor.name: Saved(tensor.dtype, tensor.shape, tensor.nbytes) for tensor in single or found}
            return self._from_hub(self.repo)
        except (RuleViolation, OSError) as error:
            raise UnknownArchitecture(f"its safetensors headers cannot be read ({str(error).rstrip('.')})") from None

    def _from_hub(self, repo: str) -> dict[str, Saved]:
        """The headers are cached, since a commit never changes."""
        entry = cache_dir() / "headers" / f"{digest_of([repo, self.revision, self.prefix])}.json"
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
            return {name: _saved(*tensor) for name, tensor in json.loads(entry.read_bytes()).items()}
        if self.offline:
            raise UnknownArchitecture("its safetensors headers are not cached")
        tensors = _request(repo, self.revision, self._files(repo))
        with contextlib.suppress(OSError):
            entry.parent.mkdir(parents=True, exist_ok=True)
            write_atomic(entry, json.dumps({name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}))
        return tensors

    def _files(self, repo: str) -> list[str]:
        """The weight files that transformers would load, by their names in the repository."""
        names, prefix = (
            hub.below(hub.list_files(repo, self.revision), self.prefix),
            f"{self.prefix}/" * bool(self.prefix),
        )
        chosen = [name for name in hub.model_files(names) if name.endswith(".safetensors") and "/" not in name]
        if SINGLE in names:
            chosen = [SINGLE]
        elif INDEX in names:
            index = read_json(hub.download(repo, self.revision, "model", [prefix + INDEX]) / prefix / INDEX)
            shards = set(map(str, files.values())) if isinstance(files := index.get("weight_map"), dict) else set()
            if not shards or not shards <= set(names):
                raise UnknownArchitecture(f"its {INDEX} does not list the repository's shards")
            chosen = sorted(shards)
        return [prefix + name for name in chosen]


def _request(repo: str, revision: str, files: Sequence[str]) -> dict[str, Saved]:
    """Read each file's header with a range request."""
    from concurrent.futures import ThreadPoolExecutor

    from huggingface_hub import HfApi, errors

    def header(file: str) -> dict[str, Saved]:
        try:
            found = hub.request(
                lambda: HfApi().parse_safetensors_file_metadata(repo, file, revision=revision), repo, revision
            )
            return {name: _saved(tensor.dtype, tensor.shape) for name, tensor in found.tensors.items()}
        except (errors.SafetensorsParsingError, ValueError, TypeError, AttributeError):
            raise UnknownArchitecture(f"the Hub's {file} has no valid safetensors header") from None

    with ThreadPoolExecutor(max_workers=_REQUESTS_AT_ONCE) as pool:
        return {name: tensor for found in pool.map(header, files) for name, tensor in found.items()}


def _saved(dtype: str, shape: list[int]) -> Saved:
    if dtype not in BITS or not is_shape(shape):
        raise ValueError("not a tensor")
    return Saved(dtype, tuple(shape), math.prod(shape) * BITS[dtype] // 8)
