"""Trying the user's code on the login node, before its job waits in a queue. It runs in a process of its own."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from expspec.bundle.launchers.slurm_commands import SUBMIT_VARIABLE
from expspec.core.errors import RuleViolation
from expspec.core.findings import Finding
from expspec.core.jsonio import canonical, dumps
from expspec.core.rules import Rule
from expspec.spec.loader import Contract, stored
from expspec.spec.pins import Function

CODE_RUNS = Rule(
    "code-runs",
    reason="An error in a reward, a `map` or an environment would end the job as it starts, after its wait in the "
    "queue. So `run` first imports the code on the login node, and refuses an error that any machine would give.",
    fix="Correct the code, and move its pin with `--repin`.",
)
SECONDS = 180
_SKIP = "If it would work in the job, pass `--no-code-check`."


def check_before_queue(contracts: Iterable[Contract], *, detach: bool = False) -> None:
    """Raise RuleViolation if a spec that is about to be queued has code that cannot work. Print what stays untried."""
    if os.environ.get("SLURM_JOB_ID") and not (detach or os.environ.get(SUBMIT_VARIABLE) == "1"):
        return  # the job starts at once, in this allocation
    distinct = {_what_is_tried(contract): contract for contract in contracts if _has_queued_code(contract)}
    for contract in distinct.values():
        print("Trying the code here, before the queue.", file=sys.stderr)
        findings = contract.located(_in_own_process(contract))
        if failures := [finding for finding in findings if finding.status == "fail"]:
            raise RuleViolation(*(replace(f, fix=f"{f.fix} {_SKIP}" if f.fix else _SKIP) for f in failures))
        for message in dict.fromkeys(finding.message for finding in findings):
            print(f"Left to the job: {message}", file=sys.stderr)


def _has_queued_code(contract: Contract) -> bool:
    is_queued = contract.spec.target.launcher == "slurm"
    return is_queued and any(isinstance(pinned, Function) and pinned.function for pinned in contract.pinned.values())


def _what_is_tried(contract: Contract) -> str:
    """The arms of a study mostly share it."""
    sections = [section.model_dump(mode="json") for section in (*contract.pinned.values(), contract.spec.target)]
    return canonical([str(contract.root), sections])


def _in_own_process(contract: Contract) -> list[Finding]:
    """The process writes each finding as it has it, so that a hang or a crash loses only the checks after it."""
    environment = {"HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONDONTWRITEBYTECODE": "1"} | contract.spec.target.env
    environment |= {"CUDA_VISIBLE_DEVICES": "", "WANDB_MODE": "disabled"}
    with tempfile.TemporaryDirectory(prefix="expspec-code-") as scratch:
        request, results = Path(scratch, "request.json"), Path(scratch, "findings.jsonl")
        request.write_text(dumps(stored(contract) | {"root": contract.root}))
        results.touch()
        command = [sys.executable, "-P", "-m", "expspec.runtime.code_check", str(request), str(results)]
        process = subprocess.Popen(
            command, env=os.environ | environment, stdin=subprocess.DEVNULL, stdout=2, start_new_session=True
        )
        try:
            cut_short = f"ended with code {code}" if (code := process.wait(SECONDS)) else None
        except subprocess.TimeoutExpired:
            cut_short = f"took more than {SECONDS} seconds"
        finally:
            with contextlib.suppress(OSError):  # and whatever an environment has started
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        findings = [Finding(**json.loads(line)) for line in results.read_bytes().split(b"\n")[:-1]]
    return [*findings, CODE_RUNS.deferred(f"the rest of the check, which {cut_short} here.")] if cut_short else findings
