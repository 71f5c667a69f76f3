"""Resolving a spec's inputs for `expspec preview`: with `filter` and `map` applied, and without weights or torch."""

from pathlib import Path

from expspec.core.hashing import stamps
from expspec.core.jsonio import digest_of
from expspec.runtime.dataset.shaping import run_functions
from expspec.runtime.job_inputs import describe_inputs
from expspec.sources.inputs import Inputs, resolve
from expspec.sources.selection import Selection
from expspec.spec.loader import Contract
from expspec.spec.pins import ModelSource


def resolve_with_functions(contract: Contract, *, offline: bool) -> Inputs:
    def shaped(inputs: Inputs, selection: Selection) -> Path:
        found = describe_inputs(contract, inputs, contract.root, contract.root)
        hashes, seen = dict(found.hashes), dict(found.stamps)
        for name, source in contract.pinned.items():
            if isinstance(source, ModelSource) and name in inputs.paths and name not in hashes:
                # A Hub model has no hash without its weights. Its commit stands in, for a function's `tokenizer`.
                hashes[name] = digest_of([source.revision, source.file])
                seen[name] = digest_of(list(stamps([inputs.paths[name]]).values()))
        found = found.model_copy(update={"hashes": hashes, "stamps": seen})
        file, warnings = run_functions(contract, found, selection, {})
        inputs.findings += warnings
        return file

    return resolve(contract, offline=offline, run_functions=shaped)
