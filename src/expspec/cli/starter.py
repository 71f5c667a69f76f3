"""The files that `expspec init` writes: the quick start, pinned and ready to run."""

import json
import re
from pathlib import Path

from expspec.core.errors import ExpspecError
from expspec.core.jsonio import dumps
from expspec.core.text import display_path, join_words
from expspec.spec.schema import json_schema

SPEC = "spec.yaml"
SCHEMA = "expspec.schema.json"
_EXAMPLES = {"grpo": "quickstart.yaml", "sft": "quickstart-sft.yaml"}


def write_starter(folder: Path, method: str) -> list[str]:
    """Write the files and return their names. Nothing is written if one of them already exists."""
    package = Path(__file__).resolve().parents[1]
    specs = package / "starter" if (package / "starter").is_dir() else package.parents[1] / "specs"
    text = (specs / _EXAMPLES[method]).read_text()
    inputs = {name: (specs / "quickstart" / name).read_bytes() for name in re.findall(r"quickstart/([\w.]+)", text)}
    name = json.dumps(folder.resolve().name or "experiment", ensure_ascii=False)
    text = re.sub(r"(?m)^name: .*$", lambda _: f"name: {name}", text.replace("quickstart/", ""))
    files = {
        SPEC: f"# yaml-language-server: $schema={SCHEMA}\n{text}".encode(errors="replace"),
        **inputs,
        SCHEMA: (dumps(json_schema(), indent=2) + "\n").encode(),
    }
    if taken := [name for name in files if (folder / name).exists() or (folder / name).is_symlink()]:
        raise ExpspecError(f"{display_path(folder)} already has {join_words(taken, 'and')}.", fix="Name a new folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return list(files)
