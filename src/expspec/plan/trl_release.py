"""Which TRL release a job will run on, and refusing what needs a later one."""

from collections.abc import Iterator

from expspec.core.findings import Finding
from expspec.plan.requirements import installed
from expspec.plan.rules.settings import STACK_SUPPORTED
from expspec.plan.stack import NEWEST
from expspec.spec.model import Spec
from expspec.spec.trl_keys import minor_release

GENERATION_HOOKS = (1, 20)
"""The oldest release on which features that change how TRL generates and scores completions have been tested."""


def trl_in_use(spec: Spec) -> str:
    """The version under `stack`, else the installed one, else the newest tested. A bundle asks for the same."""
    version = spec.stack.get("trl") or installed(["trl"])["trl"]
    return version if version and minor_release(version) >= (1, 0) else NEWEST["trl"]


def require_trl(spec: Spec, first: tuple[int, int], field: str, what: str | None = None) -> Iterator[Finding]:
    """An error at `field` if the TRL in use is older than the `first` release that supports it."""
    if minor_release(version := trl_in_use(spec)) < first:
        is_pinned = "trl" in spec.stack
        found = f"`stack.trl` is {version}" if is_pinned else f"{version} is installed"
        message = f"{what or f'`{field}`'} needs TRL {first[0]}.{first[1]} or later, and {found}."
        fix = "Raise `stack.trl`." if is_pinned else f"Run `pip install trl=={NEWEST['trl']}`."
        yield STACK_SUPPORTED.fail(message, fix=fix, field=field, observed=version)
