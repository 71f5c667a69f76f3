"""Resolving a spec's inputs as a job does: with the weights, the bundle's code, and the datasets' functions applied."""

from pathlib import Path

from expspec.core.hashing import stamps
from expspec.core.jsonio import digest_of
from expspec.plan.bundled_files import Carried, unpack
from expspec.record.events import InputsFound
from expspec.runtime.dataset.shaping import run_functions
from expspec.runtime.file_reads import originals
from expspec.sources.inputs import Inputs, resolve
from expspec.sources.selection import Selection
from expspec.spec.loader import Contract
from expspec.spec.pins import ModelSource


def resolve_for_job(contract: Contract, bundle: Path, carried: Carried, *, configs_only: bool = False) -> Inputs:
    def shaped(inputs: Inputs, selection: Selection) -> Path:
        found = describe_for_functions(contract, inputs, bundle)
        file, warnings = run_functions(contract, found, selection, originals(contract, carried))
        inputs.findings += warnings
        return file

    copies = unpack(carried, bundle, contract)
    return resolve(contract, weights=not configs_only, configs_only=configs_only, carried=copies, run_functions=shaped)


def describe_for_functions(contract: Contract, inputs: Inputs, bundle: Path) -> InputsFound:
    """The inputs of `filter` and `map`. For the hash of a model without weights, its commit or its files stand in."""
    found = describe_inputs(contract, inputs, bundle, bundle)
    hashes, seen = dict(found.hashes), dict(found.stamps)
    for name, source in contract.pinned.items():
        if isinstance(source, ModelSource) and name in inputs.paths and name not in hashes:
            seen[name] = digest_of(list(stamps([inputs.paths[name]]).values()))
            hashes[name] = seen[name] if source.path else digest_of([source.revision, source.file])
    return found.model_copy(update={"hashes": hashes, "stamps": seen})


def describe_inputs(contract: Contract, inputs: Inputs, bundle: Path, copy: Path) -> InputsFound:
    """The event that records each input's location and hash."""

    def kept(path: Path) -> str:
        return str(copy / path.relative_to(bundle) if path.is_relative_to(bundle) else path)

    identities = {name: pinned.identity(contract.context) for name, pinned in contract.pinned.items()}
    for name, identity in identities.items():
        if "sha256" in identity:
            identity["sha256"] = inputs.hashes.get(name)
    return InputsFound(
        paths={name: kept(path) for name, path in inputs.paths.items()},
        tops={name: kept(facts.top) for name, facts in inputs.functions.items()},
        roots={name: [kept(root) for root in facts.found.roots] for name, facts in inputs.functions.items()},
        code={kept(path): digest for path, digest in inputs.code_hashes.items()},
        stamps=inputs.stamps,
        has_image_files=any(inputs.images.values()),
        files={name: [str(file) for file in files] for name, files in inputs.files.items()},
        row_hashes={name: facts.sha256 for name, facts in inputs.data.items() if facts.sha256},
        function_outputs={p.field: p.stored.parent.name for f in inputs.data.values() for p in f.parts if p.stored},
        with_images=[name for name, facts in inputs.data.items() if facts.columns["image"] or facts.columns["images"]],
        with_untrained_turns=[name for name, facts in inputs.data.items() if facts.first_untrained_turn],
        rows={name: facts.rows for name, facts in inputs.data.items()},
        hashes=inputs.hashes,
        identities=identities,
    )
