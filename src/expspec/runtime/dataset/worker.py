"""The process that applies one dataset's `filter` and `map`. `shaping.run_functions` starts it."""

import functools
import inspect
import json
import os
import random
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numpy as np

from expspec.core.errors import ExpspecError, RuleViolation
from expspec.core.findings import Finding
from expspec.core.jsonio import dumps, write_atomic
from expspec.core.secrets import redact, redact_error
from expspec.core.text import display_path
from expspec.record.events import InputsFound
from expspec.runtime.dataset.progress import with_progress
from expspec.runtime.dataset.row_functions import AppliedFunction
from expspec.runtime.dataset.shaping import ROWS_FILE
from expspec.runtime.file_reads import FileReads
from expspec.runtime.pinned import PinnedInputs
from expspec.runtime.usercode import PinnedCode, model_tokenizer, pinned_function
from expspec.sources.datasets import Datasets
from expspec.sources.row_store import stored_lines
from expspec.sources.rules import ROWS_SHAPED
from expspec.spec.data import RowFunction
from expspec.spec.loader import restored


def main(scratch: Path) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    request = json.loads((scratch / "request.json").read_bytes())
    contract = restored(request["spec"], request["folder_in_code"], Path(request["root"]), scratch / "request.json")
    pinned = PinnedInputs(contract, InputsFound(**request["inputs"]))
    reads = FileReads(pinned, request["originals"] | pinned.inputs.code, contract.root, scratch)
    reads.start()
    failures: list[Finding] = []
    try:
        _shape(pinned, request["field"], scratch / ROWS_FILE)
    except ExpspecError as error:
        failures += error.findings
    except OSError as error:
        message = f"Cannot write the rows to {scratch.parent}: {error.strerror}."
        failures.append(ROWS_SHAPED.fail(message, fix="Free some space, or set EXPSPEC_CACHE to another folder."))
    findings = {finding.message: finding.to_json() for finding in (*failures, *reads.take())}
    write_atomic(scratch / "findings.json", dumps(redact(list(findings.values()))))


def _shape(pinned: PinnedInputs, field: str, out: Path) -> None:
    found = pinned.inputs
    selection = Datasets(pinned.contract, {field: pinned.path(field)}).whole(field)
    code = PinnedCode.of(pinned.contract, found, for_rows=True)
    stages = [
        AppliedFunction(name, section, _loaded(name, section, code, pinned), found.code)
        for name, section in pinned.contract.pinned.items()
        if isinstance(section, RowFunction) and name.startswith((f"{field}.filter", f"{field}.map"))
    ]
    total = sum(len(numbers) for _, numbers in selection.slices)
    progress = functools.partial(_counted, field, total)
    with pinned.reading(field), out.open("wb") as file:
        file.writelines(stored_lines(selection.shaped([progress, *stages]), selection.files))


def _counted(field: str, total: int, rows: Any) -> Any:
    return iter(with_progress(rows, f"Shaping {field}", total))


def _loaded(field: str, section: RowFunction, code: PinnedCode, pinned: PinnedInputs) -> Callable[..., Any]:
    """The function with its arguments. A class is instantiated with them."""
    random.seed(0)
    np.random.seed(0)
    try:
        function = pinned_function(code, pinned.inputs, field, section)
        arguments = dict(section.args)
        if "tokenizer" in inspect.signature(function).parameters and "tokenizer" not in arguments:
            arguments["tokenizer"] = model_tokenizer(pinned)
        if isinstance(function, type):
            return cast(Callable[..., Any], function(**arguments))
        return functools.partial(function, **arguments)
    except ExpspecError:
        raise
    except (Exception, SystemExit) as error:
        own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in pinned.inputs.code]
        place: dict[str, Any] = {"file": display_path(own[-1].filename), "line": own[-1].lineno} if own else {}
        message = f"Loading `{section.symbol}` raised {redact_error(error)}"
        raise RuleViolation(ROWS_SHAPED.fail(message, fix="Correct the file.", field=field, **place)) from None


def _exit_with_parent() -> None:
    while os.read(0, 1):
        pass
    os._exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
