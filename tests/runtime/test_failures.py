"""A job that fails names its cause, and names it once."""

import errno
import os
import signal
import stat
import subprocess

import psutil
import pytest

from expspec.runtime import stalls
from support.cli import expspec
from support.launching import EXPSPEC, Started, compiled, finished, isolated, until
from support.runs import train

REWARDS = {
    "raises": ("return [1 / 0 for c in completions]", "`second` raised ZeroDivisionError: division by zero"),
    "exits": ("raise SystemExit(0)", "`second` raised SystemExit: 0"),
    "nothing": ("pass", "`second` returned None for 16 completions."),
    "one number": ("return 0.5", "`second` returned the float 0.5 for 16 completions."),
    "too few": ("return [0.5]", "`second` returned 1 score for 16 completions."),
    "text": ("return ['1'] * 16", "`second` returned the str '1' as the score of completion 0."),
    "mappings": ("return [{'a': 1}] * 16", "`second` returned the dict {'a': 1} as the score of completion 0."),
    "nested": ("return [[1, 2]] * 16", "`second` returned the list [1, 2] as the score of completion 0."),
}


def with_second(project, body, prefix="", changes=None):
    project.write("own.py", f"{prefix}def second(completions, trainer_state, **kwargs):\n    {body}\n")
    rewards = [{"function": "rewards.py:odd"}, {"function": "own.py:second"}]
    return project.spec("grpo", {"grpo.rewards": rewards} | (changes or {}))


@pytest.mark.parametrize(
    ("case", "prefix"), [*((case, "") for case in REWARDS), ("raises", "async "), ("too few", "async ")]
)
def test_the_reward_at_fault_is_named(project, case, prefix):
    body, said = REWARDS[case]
    (failure,) = train(with_second(project, body, prefix)).verify().findings("fail")
    assert (failure["message"], failure["field"]) == (said, "grpo.rewards.1")


@pytest.mark.parametrize(
    "body", ["import numpy; return numpy.ones(16)", "return (None, True) * 8", "return map(len, completions)"]
)
def test_whatever_gives_a_number_for_each_completion_is_taken(project, body):
    assert train(with_second(project, body)).verified().findings("warn") == []


@pytest.mark.slow
def test_the_cause_is_printed_once_by_two_ranks_and_the_verdict(project):
    spec = with_second(project, "raise ValueError('the judge is away')", changes={"target.devices_per_node": 2})
    result = finished(*EXPSPEC, "run", spec, "--run-dir", project / "run")
    assert (result.code, result.text.count("the judge is away"), "Traceback" in result.text) == (1, 1, False), (
        result.text
    )
    assert "own.py:2" in result.out


def test_what_a_reward_logs_reaches_the_record(project):
    run = train(with_second(project, "kwargs['log_metric']('parsed', 0.25); return [0] * 16"))
    assert [step.metrics["parsed"] for step in run.record.steps] == [0.25] * 4


@pytest.mark.parametrize("error", ["RuntimeError('unexpected pos 64 vs 0')", f"OSError({errno.EDQUOT}, 'Quota')"])
def test_a_save_that_cannot_be_written_is_a_full_disk(project, error):
    before = f"import torch\ndef save(*a, **k): raise {error}\ntorch.save = save"
    run = train(project.spec("sft", {"train.save_every": 2}), before=before)
    assert run.verify().json["summary"].startswith("The disk is full")
    assert not (run.folder / "checkpoint-2").exists()


@pytest.mark.skipif(not isolated(), reason="this machine does not allow a namespace")
def test_a_disk_that_really_fills(project, tmp_path):
    (tmp_path / "small").mkdir()
    script = 'mount -t tmpfs -o size=260k none "$1" && shift && exec "$@"'
    run = [*EXPSPEC, "run", project.spec("sft", {"train.save_every": 2}), "--run-dir", tmp_path / "small/run", "--json"]
    result = finished("unshare", "--mount", "--map-root-user", "sh", "-c", script, "sh", tmp_path / "small", *run)
    assert (result.code, result.json["summary"].partition(",")[0]) == (1, "The disk is full"), result.text


HANGS = """import re, pathlib
    if trainer_state.global_step: pathlib.Path({!r}).touch(); re.match('(a+)+$', 'a' * 64 + 'b')
    return [0] * len(completions)"""


@pytest.mark.slow
def test_a_step_over_its_limit_is_stopped_with_each_ranks_stack(project):
    """The reward holds the GIL, so that no thread of its rank could report it."""
    changes = {"expect.max_step_seconds": 12, "target.devices_per_node": 2}
    spec, run = with_second(project, HANGS.format(str(project / "hung")), changes=changes), project / "run"
    result = finished(*EXPSPEC, "run", spec, "--run-dir", run, "--json")
    (failure,) = result.findings("fail")
    assert failure["rule"] == "steps-finish" and failure["message"].endswith("Rank 0 is in `second`, at own.py:3.")
    assert ["in second" in (run / f"stacks/rank-{rank}.txt").read_text() for rank in (0, 1)] == [True, True]
    until(
        lambda: not any(str(run) in (p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"])), "no ranks", 10
    )


def test_a_hung_job_answers_sigterm_and_verify_says_where_it_is(project):
    spec, run = with_second(project, HANGS.format(str(project / "hung"))), project / "run"
    with Started("bash", compiled(spec) / "launch.sh", run) as job:
        job.reaches(project / "hung")
        assert "its last progress was" in expspec("verify", spec, run, "--json").json["summary"]
        job.process.send_signal(signal.SIGTERM)
        until(lambda: "Rank 0 is in `second`, at own.py:3." in job.err, "the stacks", 60)
        assert "Asked to stop." in job.err
        assert expspec("verify", spec, run, "--json").json["summary"].endswith("Rank 0 is in `second`, at own.py:3.")
        job.signal_group(signal.SIGKILL)
    until(lambda: expspec("verify", spec, run).code == 1, "the end of the job", 60)
    assert expspec("verify", spec, run).out.startswith("FAIL  The job hung after step 1 of 4")


def test_only_a_step_far_slower_than_the_others_is_told_of(project, tmp_path, monkeypatch, capsys):
    run, now = train(project.spec("sft")), [0.0]
    lines = (run.folder / "record.jsonl").read_text().splitlines(keepends=True)
    first_step = next(number for number, line in enumerate(lines) if '"event":"step"' in line)
    monkeypatch.setattr(stalls, "time", type("Clock", (), {"monotonic": lambda: now[0], "sleep": lambda _: None}))
    (tmp_path / "dumps").mkdir()
    watch, told = stalls.StallWatch(run.folder, tmp_path / "dumps", None), []
    for now[0], written in ((0, 0), (100, 1), (900, 1), (1200, 1), (1300, 1)):
        (run.folder / "record.jsonl").write_text("".join(lines[: first_step + written]))
        watch.look()
        told.append("no progress for 18 min after step 1" in capsys.readouterr().err)
    assert told == [False, False, False, True, False]


def test_what_a_run_saves_can_be_read_by_a_colleague(project):
    run = train(project.spec("sft", {"train.save_every": 4}))
    usual = stat.S_IMODE(project.write("new.txt", "").stat().st_mode)
    assert {stat.S_IMODE(file.stat().st_mode) for file in run.folder.glob("*/*.safetensors")} == {usual}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_merge_leaves_nothing_hidden_and_the_next_clears_up(project, tmp_path, number):
    run, out = train(project.spec("sft", {"lora": {}})), tmp_path / "merges/merged"
    source = (
        "import os, sys; from expspec.cli import main; from expspec.merge import adapter as merging\n"
        f"merging.check_merge = lambda *a, **k: os.kill(os.getpid(), {int(number)}); main(sys.argv[1:])"
    )
    subprocess.run([EXPSPEC[0], "-c", source, "merge", run.folder, "--out", out], check=False)
    left = os.listdir(out.parent)
    assert [name.startswith("merged.") and name.endswith(".partial") for name in left] == [True] * (number == 9)
    assert (expspec("merge", run.folder, "--out", out).code, os.listdir(out.parent)) == (0, ["merged"])
