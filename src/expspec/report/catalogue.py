"""Every rule that expspec has."""

from expspec.core.discovery import modules_of
from expspec.core.rules import RULES, Rule


def all_rules() -> dict[str, Rule]:
    """By id. Packages that need optional dependencies are not imported, and declare no rules."""
    modules_of("expspec", skip=("runtime", "gates", "cli"))
    return dict(sorted(RULES.items()))
