"""Resolving a spec's inputs for `expspec preview`: with `filter` and `map` applied, and without weights or torch."""

from pathlib import Path

from expspec.runtime.dataset.shaping import run_functions
from expspec.runtime.job_inputs import describe_for_functions
from expspec.sources.inputs import Inputs, resolve
from expspec.sources.selection import Selection
from expspec.spec.loader import Contract


def resolve_with_functions(contract: Contract, *, offline: bool, configs_only: bool = False) -> Inputs:
    def shaped(inputs: Inputs, selection: Selection) -> Path:
        found = describe_for_functions(contract, inputs, contract.root)
        file, warnings = run_functions(contract, found, selection, {})
        inputs.findings += warnings
        return file

    return resolve(contract, offline=offline, configs_only=configs_only, run_functions=shaped)
