"""What the node gives a job: its RAM, its cores, and the tools that Triton builds with. No torch."""

import os
import shutil
import sysconfig
from collections.abc import Iterator
from pathlib import Path


def usable_ram(root: Path = Path("/")) -> tuple[int, str] | None:
    """The most RAM and swap that the job can have, and a clause for what sets that. None except on Linux."""
    sizes = dict(line.split()[:2] for line in _read(root / "proc/meminfo").splitlines() if len(line.split()) > 1)
    if "MemTotal:" not in sizes:
        return None
    total, swap = (int(sizes.get(name, 0)) * 1024 for name in ("MemTotal:", "SwapTotal:"))
    limit = min(_limits(root, "memory.max", "memory.limit_in_bytes"), default=total)
    swap = min([swap, *_limits(root, "memory.swap.max")])
    whose = "this node has" if total <= limit else "its container or scheduler allows"
    return min(total, limit) + swap, f"{whose}, with swap," if swap else whose


def _limits(root: Path, *names: str) -> Iterator[int]:
    """The values of these files in this process's control group and its parents, in version 1 or 2."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, below = root / "sys/fs/cgroup" / controllers, Path(group.lstrip("/"))
        for folder in (below, *below.parents):
            values = (_read(mount / folder / name).strip() for name in names)
            yield from (int(value) for value in values if value.isdecimal())


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def missing_build_tools() -> list[str]:
    """What Triton would not find here, looking where it looks."""
    named = os.environ.get("CC")
    has_compiler = shutil.which(named) if named else shutil.which("gcc") or shutil.which("clang")
    missing = [] if has_compiler else [f"`{named}`, which CC names" if named else "C compiler"]
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    headers = Path(sysconfig.get_paths(scheme=scheme)["include"])
    return missing if (headers / "Python.h").is_file() else [*missing, f"Python.h in {headers}"]
