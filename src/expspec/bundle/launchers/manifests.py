"""What the Kubernetes and SkyPilot files share."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from expspec.bundle.templating import render
from expspec.bundle.wheel import WHEEL
from expspec.plan.plan import Plan

STORAGE = "/expspec"


def job_name(plan: Plan) -> str:
    """A DNS label with room for a pod's suffix. Another experiment gets another name, and so another run folder."""
    words = re.sub(r"[^a-z0-9]+", "-", plan.spec.name.lower()).lstrip("-0123456789")[:36].strip("-")
    return f"{words or 'experiment'}-{plan.contract.digest[:8]}"


def installs(plan: Plan, files: Mapping[str, bytes]) -> bool:
    """Whether the job runs install.sh. An image of the user's is taken as complete, unless expspec is supplied."""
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


def _text(dumper: yaml.SafeDumper, text: str) -> yaml.ScalarNode:
    """Scripts become blocks. Other readers take more words for numbers and booleans than PyYAML does (`1e3`, `y`)."""
    doubtful = re.match(r"[-+.]?\d|[yYnN]$", text)
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else '"' if doubtful else None)


_Dumper.add_representer(str, _text)
