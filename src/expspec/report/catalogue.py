"""Every rule that expspec has."""

import pkgutil

import expspec
from expspec.core.discovery import modules_of
from expspec.core.rules import RULES, Rule


def all_rules() -> dict[str, Rule]:
    """By id. `runtime` and `serving` need extras to be imported, so their rules live in `plan` and `core`."""
    for package in pkgutil.iter_modules(expspec.__path__):
        if package.ispkg and package.name not in ("runtime", "serving", "cli"):
            modules_of(f"expspec.{package.name}")
    return dict(sorted(RULES.items()))
