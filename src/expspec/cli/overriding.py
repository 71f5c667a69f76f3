"""`--set` for a command that hands its spec to another process, which needs a file."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from expspec import api
from expspec.bundle.run_spec import RUN_SPEC
from expspec.core.errors import ExpspecError
from expspec.core.text import display_path
from expspec.spec.writing import as_yaml, fields_from


@contextlib.contextmanager
def overridden(spec: Path | None, run_dir: Path, flags: Sequence[str]) -> Iterator[Path | None]:
    """Yield `spec` itself or, with flags, a temporary file in which they are applied to it or to the run's own."""
    if not flags:
        yield spec
        return
    if spec is None and not (run_dir / RUN_SPEC).is_file():
        raise ExpspecError(f"{display_path(run_dir)} has no {RUN_SPEC} for `--set` to change.", fix="Add `--spec`.")
    source = spec or run_dir
    contract = api.load(source / RUN_SPEC if source.is_dir() else source, overrides=flags)
    with tempfile.TemporaryDirectory(prefix="expspec-set-") as folder:
        path = Path(folder).resolve() / RUN_SPEC
        path.write_text(as_yaml(fields_from(contract, path.parent, {})), encoding="utf-8")
        yield path
