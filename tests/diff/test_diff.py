import shutil
from importlib import metadata

import pytest

from support.cli import expspec
from support.record import rewrite
from support.runs import killed_at, train


def changes(a, b):
    result = expspec("diff", a, b, "--json")
    assert result.code == bool(result.json["changes"])
    return {c["field"]: (c["kind"], c["before"], c["after"]) for c in result.json["changes"]}


def test_defaults_written_out_a_parent_and_a_moved_file_are_no_difference(project):
    a = project.spec("grpo", name="a.yaml")
    (project / "moved.jsonl").write_bytes((project / "prompts.jsonl").read_bytes())
    spelled = {"seed": 0, "train.batch_size": 16, "grpo.clip_high": 0.2, "data.train.path": "moved.jsonl"}
    assert changes(a, project.spec("grpo", spelled, name="b.yaml")) == {}
    child = project.write("sub/c.yaml", "extends: ../a.yaml  # nothing else\n")
    assert changes(a, child) == {}
    assert expspec("diff", a, child).out == "No difference.\n"


def test_each_change_has_its_kind(project):
    other = {"name": "b", "train.learning_rate": 1e-6, "target.nodes": 2, "trl.adam_beta1": 0.8, "lora.rank": 4}
    assert changes(project.spec("sft", name="a.yaml"), project.spec("sft", other)) == {
        "train.learning_rate": ("experiment", 3e-3, 1e-6),
        "trl.adam_beta1": ("experiment", None, 0.8),
        "lora": ("experiment", None, True),
        "lora.rank": ("experiment", None, 4),
        "target.nodes": ("execution", 1, 2),
        "name": ("label", "tiny-sft", "b"),
    }


def test_the_text_has_groups_consequences_and_the_prompts_lines(project):
    project.write("a.txt", "Be brief.\nUse [bold]digits[/bold].")
    project.write("b.txt", "Be brief.\nUse words.")
    by_epochs = {"train.steps": ..., "train.epochs": 25}
    a = project.spec("sft", by_epochs | {"prompt.path": "a.txt"}, name="a.yaml")
    b = project.spec("sft", by_epochs | {"prompt.path": "b.txt", "train.batch_size": 16, "name": "b"}, name="b.yaml")
    lines = [line.strip() for line in expspec("diff", a, b).out.splitlines()]
    assert lines.index("Experiment: can change the result") < lines.index("Labels") < lines.index("Consequences")
    assert {"steps 100 → 50", "-Use [bold]digits[/bold].", "+Use words."} <= set(lines)


def test_a_run_is_compared_by_what_it_was_launched_with(project):
    project.write("system.txt", "w1")
    spec = project.spec("sft", {"prompt.path": "system.txt"})
    run = train(spec)
    assert changes(run.folder, spec) == changes(run.folder / "bundle", run.folder) == {}
    project.write("system.txt", "w2")
    expspec("pin", spec, "--update")
    (change,) = expspec("diff", run.folder, spec, "--json").json["changes"]
    assert (change["field"], change["text"].splitlines()[1:]) == ("prompt", ["-w1", "+w2"])


def test_a_spec_need_only_be_well_formed(project):
    a = project.spec("grpo", name="a.yaml")
    doomed = project.spec("grpo", {"grpo.group_size": 1, "train.batch_size": 7, "model.path": "absent"}, pin=False)
    assert "grpo.group_size" in changes(a, doomed)
    assert expspec("diff", a, project.write("bad.yaml", "expspec: 1\n")).code == 2
    assert expspec("diff", a, project / "base").code == 2


def test_two_runs_show_the_package_versions_that_differ(project):
    run = train(project.spec("sft")).folder
    other = shutil.copytree(run, project / "other")
    assert expspec("diff", run, other).out == "No difference.\n"
    assert expspec("diff", run, other, "--json").json["packages"] == []

    rewrite(other, lambda e: e | {"packages": e["packages"] | {"trl": "0.1.0"}} if e["event"] == "start" else e)
    result, trl = expspec("diff", other, run), metadata.version("trl")
    assert result.code == 0 and "No difference" not in result.out and f"trl  0.1.0 → {trl}" in result.out
    assert expspec("diff", other, run, "--json").json["packages"] == [{"name": "trl", "before": "0.1.0", "after": trl}]
    assert expspec("diff", other, project / "spec.yaml", "--json").json["packages"] == []


@pytest.mark.parametrize("earlier", [{}, {"trl": "0.1.0"}])
def test_a_resume_warns_only_on_other_package_versions(project, capsys, earlier):
    spec = project.spec("sft", {"train.save_every": 1})
    run = train(spec, before=killed_at(3)).folder
    rewrite(run, lambda e: e | {"packages": e["packages"] | earlier} if e["event"] == "start" else e)
    paused = shutil.copytree(run, project / "paused")
    warnings = train(spec, run, resume=True).verified().findings("warn", "resume-is-faithful")
    trl = metadata.version("trl")
    assert [(w["expected"], w["observed"]) for w in warnings] == ([(earlier, {"trl": trl})] if earlier else [])
    assert (f"trl 0.1.0 → {trl}" in capsys.readouterr().err) == bool(earlier)
    packages = expspec("diff", paused, run, "--json").json["packages"]
    assert [change["after"] for change in packages] == ([f"0.1.0, {trl}"] if earlier else [])
