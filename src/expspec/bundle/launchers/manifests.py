"""Helpers for the Kubernetes and SkyPilot YAML files."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from expspec.bundle.launchers.scripts import render_script
from expspec.bundle.templating import render
from expspec.bundle.wheel import WHEEL
from expspec.plan.plan import Plan
from expspec.plan.retries import PAUSES, PAUSES_VARIABLE


def job_name(plan: Plan) -> str:
    """A DNS label for the job, short enough for a pod's suffix. The digest gives each experiment its own run folder."""
    words = re.sub(r"[^a-z0-9]+", "-", plan.spec.name.lower()).lstrip("-0123456789")[:36].strip("-")
    return f"{words or 'experiment'}-{plan.contract.digest[:8]}"


def launch_script(plan: Plan, how_to_start: str, **values: Any) -> bytes:
    """launch.sh for a fresh machine. It installs the packages itself, once `target.env` and `target.setup` apply."""
    return render_script("launch.sh", plan, how_to_start=how_to_start, installs=True, **values)


def job_variables(plan: Plan, files: Mapping[str, bytes]) -> dict[str, str]:
    """The variables that make launch.sh install, and retry after network errors.

    A user's image needs no install, unless the target or bundle supplies expspec.
    """
    target = plan.spec.target
    installs = target.image is None or target.install is not None or WHEEL in files
    return {PAUSES_VARIABLE: PAUSES, **({"EXPSPEC_INSTALL": "1"} if installs else {})}


def without_empty(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value not in (None, {}, [])}


def manifest(template: str, plan: Plan, documents: Sequence[Mapping[str, Any]], **values: Any) -> bytes:
    text = yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=120).removesuffix("\n")
    header = {"version": plan.version, "digest": plan.contract.digest, "name": job_name(plan)}
    return render(template, documents=text, **header, **values)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_text(dumper: yaml.SafeDumper, text: str) -> yaml.ScalarNode:
    """Write scripts as blocks, and quote what other YAML parsers read as a number or a boolean (`1e3`, `y`)."""
    ambiguous = re.match(r"[-+.]?\d|[yYnN]$", text)
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else '"' if ambiguous else None)


_Dumper.add_representer(str, _represent_text)
