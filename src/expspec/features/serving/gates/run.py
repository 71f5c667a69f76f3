"""`expspec serve`: verifying a run's weights, running the gates on its server, and storing the result."""

import asyncio
import contextlib
import os
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from expspec.core.errors import ExpspecError, RuleViolation
from expspec.core.extras import require_extra
from expspec.core.findings import Finding, Report, first_problem
from expspec.core.secrets import environment_secrets, redact_text
from expspec.core.text import display_path, join_words, pluralize
from expspec.features.serving import commands
from expspec.features.serving.checks import changes_since, result_json
from expspec.features.serving.fingerprint import Serving
from expspec.features.serving.gates.replies import chat_request
from expspec.features.serving.gates.weights import verify_weights
from expspec.features.serving.results import GATES_CURRENT, GateResult, claim_log, write_result
from expspec.features.serving.rules import missing_files, serve_findings
from expspec.record.names import BUNDLE, MODEL
from expspec.sources.inputs import read_text
from expspec.sources.model import read_config
from expspec.spec.loader import Contract
from expspec.verify.context import RunContext
from expspec.verify.launched import launched_run

if TYPE_CHECKING:
    from expspec.features.serving.gates.requests import Trial


def check_gates(
    contract: Contract, run_dir: Path, *, base: Path | None = None, port: int | None = None, progress: bool = False
) -> Report:
    """Start the server, apply the gates, stop it, and store the result in the run. Raises ExpspecError."""

    def log_progress(text: str) -> None:
        if progress:
            print(text, file=sys.stderr, flush=True)

    context, serving = _open_run(contract, run_dir, base, progress)
    try:
        findings = _check_settings(contract, serving)
        found_base, weight_findings = verify_weights(context, serving, log_progress)
    except RuleViolation as violation:
        return Report(contract.located(violation.findings), f"Nothing was started. {violation}")
    binding, started = serving.binding(), datetime.now(UTC).isoformat(timespec="seconds")
    values = {"model": serving.folder.resolve(), "name": commands.served_name(contract.spec), "host": commands.HOST}
    trial, log = _run_trial(
        context, serving, values | {"base": found_base and found_base.resolve()}, port, log_progress
    )

    section = serving.serve.model_dump(mode="json", exclude_defaults=True)
    root = os.path.relpath(contract.root, run_dir.resolve())
    result = GateResult(started, section, root, binding, trial.outcomes, trial.figures)
    write_result(log, result)
    findings += [*weight_findings, *(outcome.finding() for outcome in result.outcomes)]
    findings = [
        replace(f, fix=f"{f.fix}\nThe log is {display_path(log)}.") if f.status == "fail" else f for f in findings
    ]
    if changes := list(changes_since(binding, serving.binding())):
        message = f"The result is already stale: while the gates ran, {join_words(changes, 'and', 4)} changed."
        findings.append(GATES_CURRENT.unverified(message, field="serve"))
    problem, device = first_problem(findings), binding.hardware["device"]
    summary = problem.message if problem else f"{contract.spec.name} passed its serving gates on {device}."
    details = {"gates": result_json(result, changes), "log": str(log)}
    return Report(contract.located(findings), summary, tables=[result.table("Serving gates")], details=details)


def _open_run(contract: Contract, run_dir: Path, base: Path | None, progress: bool) -> tuple[RunContext, Serving]:
    if contract.spec.serve is None:
        fix = "Add one. That does not change the experiment's digest, so it is safe after the run too."
        raise ExpspecError("The spec has no `serve` section.", fix=fix, file=display_path(contract.path))
    record, launched = launched_run(run_dir)
    if launched.contract.digest != contract.digest:
        fix = f"`expspec diff {display_path(contract.path)} {display_path(run_dir)}` shows how they differ."
        raise ExpspecError(f"{display_path(run_dir)} is a run of another experiment.", fix=fix)
    require_extra("serve", "Running the gates", "httpx", "psutil")
    serving = Serving(contract.spec, contract.spec.serve, contract.root, run_dir)
    return RunContext(contract, launched, record, base, progress), serving


def _check_settings(contract: Contract, serving: Serving) -> list[Finding]:
    """Apply the serving rules. Raises RuleViolation if one fails, and ExpspecError if this machine lacks something."""
    serve, config = serving.serve, serving.run_dir / MODEL / "config.json"
    findings = list(serve_findings(contract.spec, serve, read_config(config) if config.is_file() else None))
    if failures := [finding for finding in findings if finding.status == "fail"]:
        raise RuleViolation(*failures)
    for field, message in missing_files(contract, serve):
        raise ExpspecError(message, fix=f"Correct `{field.rpartition('.')[0]}`.")
    if serving.device != "cpu" and (found := _visible_gpus(serving)) < serve.tensor_parallel:
        message = f"The server needs {pluralize(serve.tensor_parallel, serving.device)}, and would find {found} here."
        fix = "Run the gates where the model is served, with CUDA_VISIBLE_DEVICES naming only such GPUs."
        raise ExpspecError(message, fix=fix)
    for words in filter(None, (commands.server_words(contract.spec, serve), serve.proxy)):
        if serving.program(words[0]) is None:
            fix = "Install it and put it on PATH, or name another server in `serve.command`."
            raise ExpspecError(f"There is no program `{words[0]}` here.", fix=fix)
    return findings


def _visible_gpus(serving: Serving) -> int:
    """How many of the GPUs that the server would use are of the requested type."""
    chosen, gpus = serving.environment().get("CUDA_VISIBLE_DEVICES"), serving.gpus()
    names = [str(index) for index in range(serving.serve.tensor_parallel)] if chosen is None else chosen.split(",")
    first = [name.strip() for name in names[: serving.serve.tensor_parallel] if name.strip()]
    return sum(any(name == index or uuid.startswith(name) for index, uuid, *_ in gpus) for name in first)


def _run_trial(
    context: RunContext,
    serving: Serving,
    values: dict[str, object],
    port: int | None,
    log_progress: Callable[[str], None],
) -> tuple["Trial", Path]:
    from expspec.features.serving.gates.processes import Program, free_ports
    from expspec.features.serving.gates.requests import Trial

    serve = serving.serve
    front, inner = free_ports([port or serve.port, None])
    server = Program("server", inner if serve.proxy else front, serve.health if serve.command else "/health")
    programs = {server: commands.server_words(serving.spec, serve)}
    if serve.proxy:
        programs[Program("proxy", front, serve.health)] = list(serve.proxy)
    prompt = context.launched.carried.paths.get("prompt")
    request = chat_request(
        serve.gates,
        commands.filled(commands.requested_model(serve), values | {"port": front}),
        read_text(context.run_dir / BUNDLE / prompt) if prompt else None,
        [context.contract.local(name) for name in serve.gates.images],
    )
    log = claim_log(context.run_dir)
    log_progress(f"Starting the server, for at most {serve.gates.startup_seconds:g} s. Its log is {display_path(log)}.")
    with contextlib.ExitStack() as running:
        running.callback(_mask_secrets, log)
        output = running.enter_context(log.open("ab"))
        trial = Trial(list(programs), serve.gates, request, time.monotonic(), log_progress)
        for program, words in programs.items():
            own = values | {"port": program.port, "upstream": server.url}
            arguments = [serving.program(words[0]) or words[0], *(commands.filled(word, own) for word in words[1:])]
            program.start(arguments, serving.root, serving.environment(), output)
            running.callback(program.stop)
        asyncio.run(trial.run())
    return trial, log


def _mask_secrets(log: Path) -> None:
    """Mask credentials in the log, since servers print their arguments and environment."""
    masked, hidden = log.with_name(f".{log.name}.partial"), environment_secrets()
    with log.open(errors="replace") as source, masked.open("w") as target:
        target.writelines(redact_text(line, hidden) for line in source)
    masked.replace(log)
