"""Writing a merged model, shard by shard and block by block."""

import json
import math
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from expspec.core.text import LFS_POINTER
from expspec.models.names import token_embeddings_of
from expspec.weights.dtypes import encode, is_plain_float
from expspec.weights.folder import CONFIG, INDEX, SINGLE, read_json
from expspec.weights.header import BITS, TensorInfo, refuse_lfs_pointer
from expspec.weights.merge_plan import TensorPlan, rows_of
from expspec.weights.pairing import Tensors
from expspec.weights.stream import Progress, blocks, in_threads

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "merges.txt",
    "vocab.txt",
)
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")

_FROM_TRAINING = (
    *TOKENIZER_FILES,
    *TEMPLATE_FILES,
    "additional_chat_templates",
    "added_tokens.json",
    "special_tokens_map.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx", ".index.json")
# These files describe the base or its training run, so they are not copied to the merge.
_NOT_COPIED = (
    "README.md",
    "SHA256SUMS",
    "trainer_state.json",
    "trainer_log.jsonl",
    "logging.jsonl",
    "adapter_config.json",
)
_TORCH_NAMES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def write_weights(
    out: Path, plans: Mapping[str, TensorPlan], base: Tensors, dtype: str | None, progress: Progress | None
) -> None:
    """Write the planned tensors, sharded like the base. `dtype` overrides the base's dtype."""
    files = sorted({tensor.file.name for tensor in base.values()})
    shards: dict[str, list[TensorPlan]] = defaultdict(list)
    for name, plan in plans.items():
        shards[SINGLE if len(files) == 1 else base[name].file.name if name in base else files[-1]].append(plan)
    tasks = [task for name, shard in shards.items() for task in _write_header(out / name, shard, dtype)]
    in_threads(lambda task: _write_tensor(*task), tasks, [target.elements for _, target in tasks], progress)
    if len(shards) > 1:
        size, places = sum(target.nbytes for _, target in tasks), {target.name: target.file.name for _, target in tasks}
        _write_json(out / INDEX, {"metadata": {"total_size": size}, "weight_map": dict(sorted(places.items()))})


def copy_side_files(out: Path, base: Path, adapter: Path) -> None:
    """Copy the base's config, tokenizer, templates, code and licence, then those saved with the adapter."""
    kept = [
        path
        for path in sorted(base.iterdir())
        if path.is_file()
        and not (path.name.startswith(".") or path.name.endswith(_WEIGHTS) or path.name in _NOT_COPIED)
    ]
    for path in (*kept, base / "additional_chat_templates", *(adapter / name for name in _FROM_TRAINING)):
        if path.is_dir():
            (out / path.name).mkdir(exist_ok=True)
            for file in filter(Path.is_file, path.iterdir()):
                shutil.copyfile(file, out / path.name / file.name)
        elif path.is_file():
            with path.open("rb") as stream:
                if path.name in (*_FROM_TRAINING, CONFIG):
                    refuse_lfs_pointer(path, stream.read(len(LFS_POINTER)))
            shutil.copyfile(path, out / path.name)
    # A template file wins over one inside tokenizer_config.json, so each must end up where it will be read.
    if (template := chat_template(adapter) or chat_template(base)) != chat_template(out):
        for name in TEMPLATE_FILES:
            (out / name).unlink(missing_ok=True)
        if isinstance(template, str):
            (out / TEMPLATE_FILES[0]).write_text(template, encoding="utf-8")


def chat_template(folder: Path) -> Any:
    """The template that a tokenizer or processor loaded from the folder would use, or None."""
    if (file := folder / TEMPLATE_FILES[0]).is_file():
        return file.read_text(encoding="utf-8", errors="replace")
    files = (folder / name for name in (TEMPLATE_FILES[1], "tokenizer_config.json"))
    return next(filter(None, (read_json(file).get("chat_template") for file in files if file.is_file())), None)


def update_config(
    out: Path, plans: Mapping[str, TensorPlan], base: Tensors, *, untied: bool, dtype: str | None
) -> None:
    """Update the config for the merge's weight tying, vocabulary size and dtype."""
    tokens = token_embeddings_of(base)
    resized = tokens is not None and plans[tokens].source.shape != base[tokens].shape
    if not (out / CONFIG).is_file() or not (untied or resized or dtype):
        return
    config = read_json(out / CONFIG)
    sections = {"": config, **{key: value for key, value in config.items() if isinstance(value, dict)}}
    for name, section in sections.items():
        if untied and name in ("", "text_config"):
            section["tie_word_embeddings"] = False
        if tokens and resized and name in ("", "text_config") and "vocab_size" in section:
            section["vocab_size"] = plans[tokens].source.shape[0]
        if dtype and (not name or name.endswith("_config")):
            section.update({key: _TORCH_NAMES[dtype] for key in ("dtype", "torch_dtype") if key in section})
    _write_json(out / CONFIG, config)


def _write_header(
    path: Path, plans: Sequence[TensorPlan], dtype: str | None
) -> Iterator[tuple[TensorPlan, TensorInfo]]:
    """Write a shard's header and yield each tensor's location. Wider dtypes come first, for alignment."""
    typed = [(plan, dtype if dtype and is_plain_float(plan.dtype) else plan.dtype) for plan in plans]
    typed.sort(key=lambda item: -BITS[item[1]])
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for plan, stored in typed:
        start, end = end, end + math.prod(plan.source.shape) * BITS[stored] // 8
        header[plan.name] = {"dtype": stored, "shape": plan.source.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    for plan, stored in typed:
        offset = 8 + len(text) + header[plan.name]["data_offsets"][0]
        yield plan, TensorInfo(plan.name, plan.source.shape, stored, path, offset)


def _write_tensor(plan: TensorPlan, target: TensorInfo) -> None:
    source = plan.source
    parts: Iterator[np.ndarray]
    if plan.module is None and source.dtype == target.dtype:
        raw = TensorInfo(source.name, (source.nbytes,), "U8", source.file, source.offset)
        parts = blocks(raw, 0, raw.elements, "old")
    else:
        parts = (encode(rows.merged() if plan.module else rows.base, target.dtype) for rows in rows_of(plan))
    with target.file.open("r+b") as file:
        file.seek(target.offset)
        for part in parts:
            file.write(part.data)


def _write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
