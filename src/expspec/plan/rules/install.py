"""The rule for a job that installs its own packages on a node without internet."""

import re
from collections.abc import Iterator

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.plan.context import ValidationContext, check

PACKAGES_REACHABLE = Rule(
    "job-can-install-packages",
    reason="Without `target.image`, a Kubernetes or SkyPilot job starts by downloading the training stack from PyPI.",
    fix="Set a `target.image` that has the packages, or point `PIP_INDEX_URL` or `PIP_FIND_LINKS` in `target.env` at a "
    "mirror that the nodes can reach.",
)
_PACKAGE_SOURCE = re.compile(
    r"PIP_(INDEX_URL|FIND_LINKS|CONFIG_FILE|PROXY)|UV_\w*INDEX|(https|all)_proxy", re.IGNORECASE
)


@check
def offline_job_can_install(context: ValidationContext) -> Iterator[Finding]:
    target = context.spec.target
    installs = target.launcher in ("kubernetes", "skypilot") and target.image is None
    if not (target.offline and installs) or target.setup or context.compiled_batch:
        return
    overlay = str(target.kubernetes.pod) if target.kubernetes else ""
    if not _PACKAGE_SOURCE.search(" ".join([*target.env, *target.secrets, overlay])):
        message = "The target is `offline`, and the job's first step is `pip install`."
        yield PACKAGES_REACHABLE.warn(message, field="target.offline")
