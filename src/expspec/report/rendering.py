"""Rendering and writing a self-contained HTML page. It has no script, and every value in it is escaped."""

import re
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape

from expspec.bundle.templating import template_folder
from expspec.core.findings import Report
from expspec.core.jsonio import write_atomic
from expspec.core.text import pluralize
from expspec.core.version import __version__
from expspec.report.health import health_warnings, label_of
from expspec.report.publishing import require_no_secret, require_overwritable
from expspec.report.text import cell, safe

GENERATOR_TAG = b'<meta name="generator" content="expspec'
_ORDER = ("fail", "unverified", "warn", "deferred")


def require_writable(out: Path) -> None:
    require_overwritable(out, lambda content: GENERATOR_TAG in content[:1000])


def write_page(out: Path, page: str) -> None:
    require_writable(out)
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomic(out, page)


def render_page(template: str, report: Report, **values: Any) -> str:
    health = health_warnings(report.findings)
    others = [finding for finding in report.findings if finding not in health]
    values |= {
        "verdict": report.verdict,
        "summary": report.summary,
        "warnings": sum(finding.status == "warn" for finding in report.findings),
        "health": health,
        "problems": [finding for status in _ORDER for finding in others if finding.status == status],
        "passed": [finding for finding in others if finding.status == "pass"],
    }
    require_no_secret(values, "report")
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(template_folder()),
        undefined=jinja2.StrictUndefined,
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"cell": cell, "prose": _prose, "label": label_of, "count_of": pluralize, "score": _score}
    return safe(environment.get_template(f"{template}.j2").render(version=__version__, **values)) + "\n"


def _prose(text: str) -> Markup:
    """Escape a message, and set text in backticks as code."""
    return Markup(re.sub(r"`([^`\n]+)`", r"<code>\1</code>", str(escape(text))))


def _score(value: float | None) -> str:
    return "no score" if value is None else f"{value:.4g}"
