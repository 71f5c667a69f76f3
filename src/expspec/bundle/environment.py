"""Checks of the launching machine's environment: the job's secrets, and the caches that an offline job reads."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace

from expspec.core.errors import ExpspecError, RuleViolation
from expspec.core.text import join_words
from expspec.plan.allocation import PREFETCH, has_own_python
from expspec.sources.datasets import is_held_out
from expspec.sources.fetch import fetch
from expspec.spec.loader import Contract
from expspec.spec.model import Spec
from expspec.spec.pins import Source

_HUB_CACHE = ("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME")


def require_secrets(spec: Spec) -> None:
    if missing := [name for name in spec.target.secrets if not os.environ.get(name)]:
        message = f"The environment lacks {join_words(missing, 'and')}, listed in `target.secrets`."
        raise ExpspecError(message, fix="Export each before you launch. Values are never stored in a bundle or record.")


@contextlib.contextmanager
def job_caches(spec: Spec) -> Iterator[None]:
    """Use the caches that `target.env` gives the job. Enter before any fetch: huggingface_hub reads them only once."""
    names = spec.target.env.keys() & {*_HUB_CACHE, "HF_ENDPOINT", "EXPSPEC_CACHE"}
    previous = {name: os.environ[name] for name in names if name in os.environ}
    os.environ.update({name: spec.target.env[name] for name in names})
    try:
        yield
    finally:
        for name in names - previous.keys():
            os.environ.pop(name, None)
        os.environ.update(previous)


def require_prefetched(contract: Contract) -> None:
    """Raise RuleViolation if an offline job would miss a Hub source. Skipped if `target.setup` may choose the cache."""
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
