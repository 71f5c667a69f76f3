"""Finding successive checkpoints whose weights are the same, byte for byte."""

import filecmp
import itertools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import display_path, join_words, pluralize
from expspec.weights.folder import ADAPTER

CHECKPOINTS_DIFFER = Rule(
    "checkpoints-differ",
    reason="If a later checkpoint has the same weights as an earlier one, the steps between them changed nothing, or "
    "the trainer saves a stale copy of the model.",
    fix="Check that the model that is saved is the one that the optimizer updates, and that those steps had a signal "
    "and a learning rate above 0.",
)

# A few steps in a row can be without an update in a healthy run: the start of warm-up, or overflows in fp16.
MIN_STEPS = 5
_SPOTS, _SPOT_BYTES = 256, 1024


def checkpoints_in(run: Path) -> dict[int, Path]:
    numbered = ((folder.name.removeprefix("checkpoint-"), folder) for folder in run.glob("checkpoint-*"))
    return {int(step): folder for step, folder in numbered if step.isdecimal()}


def check_checkpoints(folders: Mapping[int, Path], effective: set[int] | None = None) -> Iterator[Finding]:
    """Compare each checkpoint with the one before it. `effective` are the steps known to have moved weights."""
    files = {step: found for step, folder in sorted(folders.items()) if (found := _weight_files(folder))}
    stretches = [[step] for step in list(files)[:1]]
    for earlier, later in itertools.pairwise(files):
        if _same(files[earlier], files[later]):
            stretches[-1].append(later)
        else:
            stretches.append([later])
    for steps in stretches:
        between = range(steps[0] + 1, steps[-1] + 1)
        if len(between) >= MIN_STEPS or any(step in (effective or ()) for step in between):
            names = join_words((folders[step].name for step in steps), "and", 4)
            yield CHECKPOINTS_DIFFER.warn(
                f"{names} hold the same weights, byte for byte, although {pluralize(len(between), 'step')} passed.",
                file=display_path(folders[steps[-1]]),
            )
            return
    if len(files) > 1 and len(stretches) == len(files):
        yield CHECKPOINTS_DIFFER.ok(f"Each of the {len(files):,} checkpoints differs from the one before it.")


def _weight_files(folder: Path) -> list[Path]:
    files = [folder / ADAPTER] if (folder / ADAPTER).is_file() else sorted(folder.glob("model*.safetensors"))
    return files if all(file.is_file() and os.access(file, os.R_OK) for file in files) else []


def _same(first: list[Path], second: list[Path]) -> bool:
    """Look at a few spots of every file first, since frozen tensors can fill gigabytes at the start of one."""
    if [file.name for file in first] != [file.name for file in second]:
        return False
    pairs = list(zip(first, second, strict=True))
    if any(_spots(a) != _spots(b) for a, b in pairs):
        return False
    return all(filecmp.cmp(a, b, shallow=False) for a, b in pairs)


def _spots(path: Path) -> list[bytes]:
    with path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        starts = range(0, size, max(_SPOT_BYTES, size // _SPOTS))
        return [os.pread(file.fileno(), _SPOT_BYTES, start) for start in starts]
