"""Every rule that expspec has."""

from expspec.core.discovery import modules_of
from expspec.core.rules import RULES, Rule


def all_rules() -> dict[str, Rule]:
    """Every rule, by id. Packages that need optional dependencies declare no rules, and are not imported."""
    modules_of("expspec", skip=("runtime", "gates", "server", "cli"))
    return dict(sorted(RULES.items()))
