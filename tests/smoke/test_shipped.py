"""`smoke` on the specs that ship with expspec, and through the real launchers."""

import pytest

from expspec import api
from expspec.plan.validation import validate
from expspec.spec.study import is_study
from support import slurm
from support.cli import ROOT
from support.launching import EXPSPEC, finished
from support.record import read_record
from support.smoking import passed

pytestmark = pytest.mark.slow
SPECS = [
    path for path in sorted((ROOT / "specs").rglob("*.yaml")) if path.parent.name != "sites" and not is_study(path)
]


@pytest.mark.parametrize("spec", SPECS, ids=lambda path: str(path.relative_to(ROOT / "specs")))
def test_a_shipped_spec_runs(spec, tmp_path):
    if "mini" not in spec.parts:
        context, report = validate(api.load(spec), offline=True, configs_only=True)
        if report.verdict == "fail" or not context.contract.pinned.keys() <= context.inputs.paths.keys():
            pytest.skip("its tokenizer, data or code is not on this machine")
    result = passed(spec, "--offline", cwd=tmp_path)
    assert result.json["smoke"]["tried"]["checkpoint"].endswith("resumed in a new process")
    assert result.json["updates"]["effective"] == (0 if "score-only" in spec.name else 2)


def test_on_two_slurm_nodes_one_job_saves_resumes_and_exports(project):
    target = {"launcher": "slurm", "nodes": 2, "strategy": "fsdp2", "slurm": {"time": "2-00:00:00"}, "secrets": ["KEY"]}
    spec = project.spec("sft", {"lora.rank": 2, **{f"target.{name}": value for name, value in target.items()}})
    with slurm.cluster() as cluster:
        command = [*cluster.inside, *EXPSPEC, "smoke", spec, "--on-target", "--json"]
        refused = finished(*command, cwd=project.folder)
        assert refused.code and "KEY" in refused.json["summary"], refused.text
        result = finished(*command, cwd=project.folder, env={"KEY": "a-long-secret-value"})
        assert result.code == 0, result.text
        folder = project / result.json["run_dir"]
        job = cluster.job((folder / "slurm.job").read_text().split()[0])
    assert (job["JobState"], job["Restarts"], job["NodeList"], job["TimeLimit"]) == (
        "COMPLETED",
        "0",
        "n[1-2]",
        "01:00:00",
    )
    assert result.json["smoke"]["tried"]["site"] == "slurm, fsdp2 on 2 CPU ranks"
    assert result.json["smoke"]["tried"]["export"] == "saved, and merged into the base"
    assert [(begin["ranks"], begin["resumed_from"]) for begin in read_record(folder).events("begin")] == [
        (2, 0),
        (2, 1),
    ]
    assert "PASS  Smoke test" in (folder / "slurm.log").read_text()
