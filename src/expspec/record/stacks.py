"""Reading the stack traces that a job's ranks dump when it hangs."""

import re
from collections.abc import Collection
from pathlib import Path

from expspec.record.names import RECORD, STACKS

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.+)$', re.MULTILINE)


def whereabouts(run_dir: Path, code: Collection[str]) -> tuple[str, bool]:
    """A sentence that says where a rank is stuck, and whether that is in the user's `code`.

    Stack traces older than the record's last write are ignored.
    """
    since = (run_dir / RECORD).stat().st_mtime
    files = [file for file in sorted((run_dir / STACKS).glob("rank-*.txt")) if file.stat().st_mtime >= since]
    stacks = {file.stem.removeprefix("rank-"): file.read_text(errors="replace") for file in files}
    escaped = {path.encode("ascii", "backslashreplace").decode() for path in code}  # as faulthandler writes them
    for rank, stack in stacks.items():
        for thread in stack.split("\n\n"):
            if own := [frame for frame in _FRAME.findall(thread) if frame[0] in escaped]:
                return f"Rank {rank} is in `{own[-1][2]}`, at {Path(own[0][0]).name}:{own[0][1]}.", True
    for rank, stack in stacks.items():
        if frame := _FRAME.search(stack.rstrip().rpartition("\n\n")[2]):  # the main thread comes last
            return f"Rank {rank} is in `{frame[3]}`, at {Path(frame[1]).name}:{frame[2]}.", False
    return "", False
