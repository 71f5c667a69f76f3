"""Fetching a job's inputs again, with back-off, while only the network is at fault."""

import os
import re
import sys
from collections.abc import Callable, Iterable
from time import sleep

from expspec.core.findings import Finding
from expspec.plan.retries import PAUSES_VARIABLE
from expspec.sources.fetch import is_network_error
from expspec.sources.inputs import Inputs


def with_retries(resolve: Callable[[], Inputs]) -> Inputs:
    inputs = resolve()
    for pause in re.findall(r"[0-9]+", os.environ.get(PAUSES_VARIABLE, "")):
        if not is_temporary(inputs.findings):
            break
        cause = next(filter(is_network_error, inputs.findings)).message.removesuffix(".")
        print(f"{cause}. Retrying in {pause} s.", file=sys.stderr)
        sleep(int(pause))
        inputs = resolve()
    return inputs


def is_temporary(findings: Iterable[Finding]) -> bool:
    """Whether the job retries network errors, and there are no other failures."""
    failures = [finding for finding in findings if finding.status == "fail"]
    return bool(os.environ.get(PAUSES_VARIABLE) and failures) and all(map(is_network_error, failures))
