"""The checks that need the user's code and no GPU: imports, signatures, `filter` and `map`, and the environment.

    python -m expspec.runtime.code_check REQUEST FINDINGS

`bundle.code_check` starts it on a login node, which may lack the job's packages, secrets, disks and network. So a
finding fails only if no such difference can explain it, and is `deferred` otherwise. No reward is called.
"""

import inspect
import json
import re
import sys
import traceback
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from expspec.bundle.code_check import CODE_RUNS
from expspec.core.findings import Finding
from expspec.core.jsonio import dumps
from expspec.core.secrets import redact, redact_error
from expspec.core.text import display_path
from expspec.features import import_used, used_features
from expspec.plan.context import ValidationContext, apply_rules
from expspec.plan.rules.rewards import REWARD_CALLABLE
from expspec.record.events import InputsFound
from expspec.runtime.dataset.for_preview import resolve_with_functions
from expspec.runtime.job_inputs import describe_for_functions
from expspec.runtime.pinned import PinnedInputs
from expspec.runtime.portability import is_portable
from expspec.runtime.usercode import PinnedCode, pinned_function
from expspec.sources.inputs import Inputs
from expspec.sources.python import Signature
from expspec.sources.rules import ROWS_SHAPED
from expspec.spec.data import RowFunction
from expspec.spec.loader import Contract, restored
from expspec.spec.pins import Function

_ABOUT_THIS_MACHINE = ("The process that applies", "Cannot write the rows")


def check_code(contract: Contract) -> Iterator[Finding]:
    inputs = resolve_with_functions(contract, offline=True, configs_only=True)
    failures = [finding for finding in inputs.findings if finding.status == "fail"]
    yield from (_of_rows(finding, contract, inputs) for finding in failures if finding.rule == ROWS_SHAPED.id)
    if any(finding.rule != ROWS_SHAPED.id for finding in failures):  # a pin broke since validation: run nothing
        return
    found = describe_for_functions(contract, inputs, contract.root)
    code, loaded, broken = PinnedCode.of(contract, found), dict[str, Any](), set[str]()
    for field, section in contract.pinned.items():
        if not isinstance(section, Function) or isinstance(section, RowFunction) or field not in inputs.functions:
            continue
        if found.paths[field] in broken:
            continue
        try:
            loaded[field] = pinned_function(code, found, field, section)
        except (Exception, SystemExit) as error:
            broken.add(found.paths[field])
            yield _of_import(error, field, contract, inputs, found)
        else:
            yield from _signature(field, section, loaded[field], inputs)
    inputs.findings.clear()
    findings, _ = apply_rules(ValidationContext(contract, inputs))
    yield from (finding for finding in findings if finding.status == "fail")
    for feature in import_used(["features.agents.runtime.trial"], used_features(contract.spec)):
        yield from feature.try_environment(PinnedInputs(contract, found), inputs, loaded)


def _of_rows(finding: Finding, contract: Contract, inputs: Inputs) -> Finding:
    raised = re.search(r" raised (.*)", finding.message, re.S)
    if raised:
        is_sure = is_portable(
            raised[1], contract, inputs, finding.field or "", on_a_row=finding.message.startswith("For ")
        )
    else:
        is_sure = not finding.message.startswith(_ABOUT_THIS_MACHINE)
    return finding if is_sure else replace(finding, status="deferred")


def _of_import(error: BaseException, field: str, contract: Contract, inputs: Inputs, found: InputsFound) -> Finding:
    cause = redact_error(error)
    message = f"Importing {Path(found.paths[field]).name} raised {cause}"
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if frame.filename in found.code]
    if not (own and own[-1] is frames[-1] and is_portable(cause, contract, inputs, field)):
        return CODE_RUNS.deferred(message, field=field)
    return CODE_RUNS.fail(message, field=field, file=display_path(own[-1].filename), line=own[-1].lineno)


def _signature(field: str, section: Function, target: Any, inputs: Inputs) -> Iterator[Finding]:
    """Check a class against its `args`. A function's live signature goes to the rules, if its source showed none."""
    is_callback = field.startswith("callbacks.")  # it may be an instance, and its class may also ask for the trainer
    if not (field.startswith(("grpo.rewards.", "eval.scorer")) or (is_callback and inspect.isclass(target))):
        return
    if not callable(target):
        yield CODE_RUNS.fail(f"`{section.symbol}` is a {type(target).__name__}, which cannot be called.", field=field)
        return
    try:
        signature = inspect.signature(target, follow_wrapped=False)
    except ValueError:  # it is written in C
        return
    if inspect.isclass(target):
        try:
            (signature.bind_partial if is_callback else signature.bind)(**section.args)
        except TypeError as error:
            rule = CODE_RUNS if is_callback else REWARD_CALLABLE
            yield rule.fail(f"`{section.symbol}` cannot be created: {error}.", fix="Correct `args`.", field=field)
    elif inputs.functions[field].signature is None:
        inputs.functions[field] = replace(inputs.functions[field], signature=_as_facts(signature))


def _as_facts(signature: inspect.Signature) -> Signature:
    parameters = signature.parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    required = tuple(each.name for each in named if each.default is each.empty)
    return Signature(tuple(each.name for each in named), required, any(p.kind is p.VAR_KEYWORD for p in parameters))


def main(request_file: Path, findings_file: Path) -> None:
    request = json.loads(request_file.read_bytes())
    contract = restored(request["spec"], request["folder_in_code"], Path(request["root"]), request_file)
    sys.argv = sys.argv[:2]  # as in the job, for a script that parses its arguments when it is imported
    with findings_file.open("a", encoding="utf-8") as out:
        for finding in check_code(contract):
            print(dumps(redact(finding.to_json())), file=out, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
