"""The caches that a job without internet reads its pinned sources from."""

import os
from dataclasses import replace

from expspec.core.errors import RuleViolation
from expspec.plan.allocation import PREFETCH, has_own_python
from expspec.sources.fetch import fetch
from expspec.sources.inputs import is_held_out
from expspec.spec.loader import Contract
from expspec.spec.model import Spec
from expspec.spec.pins import Source

_HUB_CACHE = ("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME")


def use_caches_of(spec: Spec) -> None:
    """Look where the job will. The Hub's client reads these variables once, so this comes before any fetch."""
    names = (*_HUB_CACHE, "HF_ENDPOINT", "EXPSPEC_CACHE")
    os.environ.update({name: value for name, value in spec.target.env.items() if name in names})


def require_prefetched(contract: Contract) -> None:
    """Raises Refusal before the queue, unless the job's own setup may point it at a cache that is not known here."""
    target = contract.spec.target
    if not target.offline or (has_own_python(contract.spec) and target.env.keys().isdisjoint(_HUB_CACHE)):
        return
    for name, source in contract.pinned.items():
        if isinstance(source, Source) and source.repo and not source.carried:
            try:
                fetch(source, contract.root, offline=True, held_out=is_held_out(name))
            except RuleViolation as violation:
                findings = (replace(finding, field=name, fix=PREFETCH) for finding in violation.findings)
                raise RuleViolation(*contract.located(findings)) from None
