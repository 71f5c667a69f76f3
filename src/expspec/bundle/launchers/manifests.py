"""Helpers for the Kubernetes and SkyPilot YAML files."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from expspec.bundle.templating import render
from expspec.bundle.wheel import WHEEL
from expspec.plan.plan import Plan

STORAGE = "/expspec"


def job_name(plan: Plan) -> str:
    """A DNS label for the job, short enough for a pod's suffix. The digest gives each experiment its own run folder."""
    words = re.sub(r"[^a-z0-9]+", "-", plan.spec.name.lower()).lstrip("-0123456789")[:36].strip("-")
    return f"{words or 'experiment'}-{plan.contract.digest[:8]}"


def runs_install(plan: Plan, files: Mapping[str, bytes]) -> bool:
    """Whether the job runs install.sh.

    A user's image needs no install, unless the target or bundle supplies expspec.
    """
    target = plan.spec.target
    return target.image is None or target.install is not None or WHEEL in files


def without_empty(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value not in (None, {}, [])}


def manifest(template: str, plan: Plan, documents: Sequence[Mapping[str, Any]]) -> bytes:
    text = yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=120).removesuffix("\n")
    names = {"name": job_name(plan), "secrets": plan.spec.target.secrets}
    return render(template, version=plan.version, digest=plan.contract.digest, documents=text, **names)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_text(dumper: yaml.SafeDumper, text: str) -> yaml.ScalarNode:
    """Write scripts as blocks, and quote what other YAML parsers read as a number or a boolean (`1e3`, `y`)."""
    ambiguous = re.match(r"[-+.]?\d|[yYnN]$", text)
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else '"' if ambiguous else None)


_Dumper.add_representer(str, _represent_text)
