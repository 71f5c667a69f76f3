"""Reading the pinned inputs inside the job, and checking each against its pin as it is read.

`prepare` checked them before the ranks started, but a file can change in between, or while the job runs.
"""

import contextlib
import hashlib
from collections.abc import Iterator
from pathlib import Path

from expspec.core.errors import RuleViolation
from expspec.core.hashing import stamps
from expspec.core.jsonio import digest_of
from expspec.core.text import decode, display_path
from expspec.record.events import InputsFound
from expspec.runtime.dataset.shaping import SAME_ROWS_FIX, run_functions, stored_rows
from expspec.sources.content import content_hash
from expspec.sources.datasets import Datasets, is_held_out
from expspec.sources.row_store import Located
from expspec.sources.rows import Row
from expspec.sources.rules import PIN_HOLDS, ROWS_SHAPED
from expspec.sources.selection import Selection
from expspec.spec.loader import Contract
from expspec.spec.pins import ModelSource, Source

Stamps = dict[Path, tuple[int, int, int]]


def changed_since_check(path: Path | str, field: str | None = None) -> RuleViolation:
    message = f"{display_path(path)} changed after the job checked its pin, so what was read is not the pinned content."
    fix = "Restore it, and launch again with `--resume`. Edit a copy while a job runs."
    return RuleViolation(PIN_HOLDS.fail(message, fix=fix, field=field))


class PinnedInputs:
    """The job's view of its inputs. `inputs` says where `prepare` found each source, and what its hash was."""

    def __init__(self, contract: Contract, inputs: InputsFound) -> None:
        self.contract, self.inputs = contract, inputs
        self.datasets = Datasets(contract, {field: self.path(field) for field in inputs.files}, self._shaped)
        self.owners: dict[str, str] = {}
        """The field of each data file and image that has been checked, by its path."""
        self._stamps: Stamps = {}
        self._images: dict[str, set[Path]] = {}
        self._first_rows: dict[str, Row] = {}
        self._texts: dict[str, str] = {}

    def path(self, field: str) -> Path:
        return Path(self.inputs.paths[field])

    def text(self, field: str) -> str:
        """A prompt or template. It is read once, and the bytes that were read are hashed."""
        if field not in self._texts:
            content = self.path(field).read_bytes()
            if hashlib.sha256(content).hexdigest() != self.inputs.hashes[field]:
                raise changed_since_check(self.path(field), field)
            self._texts[field] = decode(content)
        return self._texts[field]

    @contextlib.contextmanager
    def reading(self, field: str) -> Iterator[None]:
        """Check that the data behind a field is the pinned content while the block reads it."""
        sources = self.datasets.sources_of(field)
        before = {name: stamps(map(Path, self.inputs.files[name])) for name in sources}
        try:
            for name in sources:
                names_images = self.inputs.has_image_files
                self._images[name] = self.datasets.tally(name).images if names_images else set()
                before[name] |= stamps(self._images[name])
            yield
        except (RuleViolation, FileNotFoundError):  # a change is the likely cause, since `prepare` read every row
            for name in sources:
                self._require_hash(name)
            raise
        for name in sources:
            self._require_hash(name)
            self._require_unwritten(name, before[name])
            self._stamps |= before[name]
            self.owners |= dict.fromkeys(map(str, before[name]), name)

    def stream(self, field: str) -> Iterator[Located]:
        """Every row of a dataset, with its file and line. The pin is checked after the last one."""
        with self.reading(field):
            for selection in self.datasets.selections(field):
                yield from selection

    def rows(self, field: str) -> list[Located]:
        rows = list(self.stream(field))
        self._first_rows[field] = rows[0][2] if rows else {}
        return rows

    def _shaped(self, selection: Selection) -> Path:
        """The rows that `prepare` got from the functions. A node with a cache of its own applies them again."""
        expected = self.inputs.function_outputs[selection.field]
        file = stored_rows(expected) or run_functions(self.contract, self.inputs, selection, {})[0]
        if file.parent.name != expected:
            message = "The functions gave other rows on this node than when the job started."
            raise RuleViolation(ROWS_SHAPED.fail(message, fix=SAME_ROWS_FIX, field=selection.field))
        return file

    def first_row(self, field: str) -> Row:
        if field not in self._first_rows:
            self.rows(field)
        return self._first_rows[field]

    def require_unchanged(self, file: str) -> None:
        """Check a file in `owners` when it is opened again. An image is opened only when its batch is loaded."""
        now = stamps([Path(file)])
        if now.get(Path(file)) != self._stamps[Path(file)]:
            self._stamps |= now  # first, since hashing opens the file too
            try:
                self._require_hash(self.owners[file], Path(file))
            except RuleViolation:
                self._stamps[Path(file)] = (-1, 0, 0)
                raise

    @contextlib.contextmanager
    def loading_models(self) -> Iterator[None]:
        """Check the models that are loaded inside the block.

        Hashing takes minutes, so only touched files are hashed again.
        """
        fields = [field for field, source in self.contract.pinned.items() if isinstance(source, ModelSource)]
        before = {field: stamps([self.path(field)]) for field in fields}
        for field, files in before.items():
            if digest_of(list(files.values())) != self.inputs.stamps.get(field):
                self._require_hash(field)
        yield
        for field, files in before.items():
            self._require_unwritten(field, files)

    def _require_hash(self, field: str, culprit: Path | None = None) -> None:
        source, path = self.contract.pinned[field], self.path(field)
        assert isinstance(source, Source)
        with contextlib.suppress(RuleViolation, FileNotFoundError):
            if content_hash(source, path, is_held_out(field), self._images.get(field)) == self.inputs.hashes[field]:
                return
        raise changed_since_check(culprit or path, field)

    def _require_unwritten(self, field: str, before: Stamps) -> None:
        """A new link or new permissions change only the change time, and then the hash decides."""
        after = stamps(before)
        for file, stamp in before.items():
            if after.get(file, ())[:2] != stamp[:2]:
                raise changed_since_check(file, field)
        if after != before:
            self._require_hash(field)
