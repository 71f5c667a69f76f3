"""Finding the weight files of a model or adapter folder, and checking that none is missing."""

import json
import re
from pathlib import Path
from typing import Any

from expspec.core.errors import RuleViolation
from expspec.core.text import decode, display_path, join_words, pluralize
from expspec.weights.header import TensorInfo, damage, read_header, refuse_lfs_pointer

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
CONFIG = "config.json"
ADAPTER = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
MAX_JSON_BYTES = 64 * 2**20

_SHARD = re.compile(r"(.+)-(\d{1,6})-of-(\d{1,6})\.safetensors")
_PICKLE = re.compile(r"(pytorch_model|adapter_model|model|consolidated).*\.(bin|pt|pth|ckpt)|.*\.distcp|.*_states\.pt")
_NOT_THE_MODEL = ("adapter_model", "optimizer", "scheduler", "value_head", ".")


def is_adapter(folder: Path) -> bool:
    """Whether the folder's weights are a PEFT adapter. A full model beside a leftover adapter config is not."""
    if (folder / ADAPTER).exists() or (folder / ADAPTER).is_symlink():
        return True
    return (folder / ADAPTER_CONFIG).exists() and not _model_files(folder)


def is_only_adapter(folder: Path) -> bool:
    """Whether the folder holds an adapter and no full model beside it."""
    return is_adapter(folder) and not _model_files(folder)


def holds_weights(folder: Path) -> bool:
    """Whether the folder has model or adapter files, readable or not."""
    return is_adapter(folder) or (folder / INDEX).exists() or bool(_model_files(folder) or _pickles(folder))


def read_headers(folder: Path, *, adapter: bool | None = None) -> dict[str, TensorInfo]:
    """Read the headers of the model or adapter in `folder`, by tensor name. Raises `RuleViolation` if damaged."""
    if folder.is_file():
        return {tensor.name: tensor for tensor in read_header(folder)}
    if not folder.is_dir():
        raise damage(folder, f"There is no folder {display_path(folder)}.", fix="Check the path.")
    index: dict[str, str] = {}
    if is_adapter(folder) if adapter is None else adapter:
        files = list(folder.glob(ADAPTER))
    else:
        index = _read_index(folder)
        files = _indexed_files(folder, index) if index else _complete_shards(folder, _model_files(folder))
    tensors: dict[str, TensorInfo] = {}
    for file in files:
        for tensor in read_header(file):
            if (other := tensors.setdefault(tensor.name, tensor)) is not tensor:
                message = f"Duplicate tensor name: {tensor.name} is in both {other.file.name} and {file.name}."
                raise damage(file, message, fix="Remove the files that an earlier save left, or save the model again.")
    if absent := [name for name in index if name not in tensors]:
        message = (
            f"The index lists {pluralize(len(absent), 'tensor')} that no shard holds: {join_words(absent, 'and', 3)}."
        )
        raise damage(folder / INDEX, message)
    if not tensors:
        raise _no_weights(folder)
    return tensors


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON file beside the weights, such as a config or an index. Raises `RuleViolation` if damaged."""
    if not path.is_file():
        raise damage(path, f"{path.name} is missing.")
    if path.stat().st_size > MAX_JSON_BYTES:
        raise damage(path, f"{path.name} is larger than the limit of {MAX_JSON_BYTES:,} bytes.")
    content = path.read_bytes()
    refuse_lfs_pointer(path, content)
    try:
        value = json.loads(decode(content))
    except (ValueError, RecursionError) as error:
        raise damage(path, f"{path.name} is not valid JSON.", line=getattr(error, "lineno", None)) from None
    if not isinstance(value, dict):
        raise damage(path, f"{path.name} does not hold a JSON object.")
    return value


def config_of(folder: Path, name: str = CONFIG, *, strict: bool = False) -> dict[str, Any]:
    """A JSON file of the folder. It is empty if the file is absent or, unless `strict`, damaged."""
    try:
        return read_json(folder / name) if (folder / name).exists() else {}
    except RuleViolation:
        if strict:
            raise
        return {}


def ties_head(folder: Path) -> bool | None:
    """Whether the model's config ties the output head to the embeddings; None where it does not say."""
    config = read_json(folder / CONFIG) if (folder / CONFIG).is_file() else {}
    for section in (config, config.get("text_config")):
        if isinstance(section, dict) and "tie_word_embeddings" in section:
            return bool(section["tie_word_embeddings"])
    return None


def _model_files(folder: Path) -> list[Path]:
    files = sorted(file for file in folder.glob("*.safetensors") if not file.name.startswith(_NOT_THE_MODEL))
    # Mistral's repositories hold the same weights a second time, under other names.
    return [file for file in files if not file.name.startswith("consolidated")] or files


def _pickles(folder: Path) -> list[str]:
    files = (*folder.glob("*"), *folder.glob("pytorch_model_fsdp*/*"), *folder.glob("global_step*/*"))
    return sorted(str(file.relative_to(folder)) for file in files if _PICKLE.fullmatch(file.name))


def _read_index(folder: Path) -> dict[str, str]:
    path = folder / INDEX
    if not path.exists():
        return {}
    index = read_json(path).get("weight_map")
    if not isinstance(index, dict) or not all(isinstance(name, str) for name in index.values()):
        raise damage(path, f"{INDEX} has no weight_map from tensor names to files.")
    names = set(index.values())
    for name in names:
        if Path(name).name != name or "\0" in name or len(name) > 255:
            raise damage(path, f"{INDEX} names {name[:255]!r}, which is not a file of its folder.")
    # Loaders prefer a single file to an index, so a leftover index without any of its shards is harmless.
    leftover = (folder / SINGLE).exists() and not any((folder / name).exists() for name in names)
    return {} if leftover else index


def _indexed_files(folder: Path, index: dict[str, str]) -> list[Path]:
    names = set(index.values())
    _require_shards(folder, sorted(names))
    return sorted({*(folder / name for name in names), *folder.glob(SINGLE)})


def _complete_shards(folder: Path, files: list[Path]) -> list[Path]:
    """Check that no shard is missing, using the count in the shards' file names."""
    shards = [shard for file in files if (shard := _SHARD.fullmatch(file.name))]
    for stem, total in sorted({(shard[1], shard[3]) for shard in shards}):
        numbers = [shard[2] for shard in shards if (shard[1], shard[3]) == (stem, total)]
        first = min(1, int(numbers[0]))
        expected = range(first, first + int(total))
        _require_shards(folder, [f"{stem}-{n:0{len(numbers[0])}}-of-{total}.safetensors" for n in expected])
    return files


def _require_shards(folder: Path, names: list[str]) -> None:
    present = {file.name for file in folder.iterdir()}
    if missing := [name for name in names if name not in present]:
        verb = "is" if len(missing) == 1 else "are"
        raise damage(
            folder, f"{len(missing):,} of {len(names):,} shards {verb} missing: {join_words(missing, 'and', 3)}."
        )


def _no_weights(folder: Path) -> Exception:
    if pickles := _pickles(folder):
        return damage(
            folder,
            f"The weights exist only as a pickle ({join_words(pickles, 'and', 2)}), which is unsafe to open.",
            fix="If you trust the files, load them and write safetensors with save_pretrained().",
        )
    return damage(
        folder, f"{display_path(folder)} holds no weights.", fix="Name the folder that save_pretrained() wrote."
    )
