"""The shipped specs: validating the published ones, and running their twins."""

import json

from support.cli import ROOT, expspec
from support.runs import train

SPECS = ROOT / "specs"


def validated(name):
    result = expspec("validate", SPECS / name, "--offline", "--json")
    return result, {(finding["rule"], finding["field"]) for finding in result.findings("fail")}


def child_of(twin, folder, changes):
    spec = folder / "spec.yaml"
    spec.write_text(json.dumps({"extends": str(SPECS / "mini" / f"{twin}.yaml"), **changes}))
    return spec


def twin_run(twin, folder, changes=None, **target):
    run = train(child_of(twin, folder, {"target": target, **(changes or {})}))
    result = run.verified()
    assert result.findings("warn") == []
    assert run.record.last("begin")["ranks"] == target["devices_per_node"]
    return run, result.json
