"""Console output: verl's lines, crashes, and several launches in one file."""

import json

import pytest

from expspec.core.errors import RuleViolation
from expspec.verify.audit import audit
from expspec.verify.steps.from_log import read_log
from support.tensors import messages, sft_entries, statuses

CRASH, LAUNCHES = "log-shows-no-crash", "log-holds-one-launch"
FINISHED = "{'train_runtime': 3.0, 'train_loss': 1.0, 'epoch': 1.0}\n"
NEW_BAR = "  0%|          | 0/40 [00:00<?, ?it/s]\r"


def printed(first=1, last=40, numbered=False, epochs=True, **values):
    entries = sft_entries(last, **({"epoch": lambda step: step / 40} if epochs else {}), **values)[first - 1 :]
    return "".join(f"{ {k: v for k, v in entry.items() if numbered or k != 'step'} }\n" for entry in entries)


def traceback(error="ValueError: bad row", frame='"train.py", line 9, in <module>', prefix=""):
    lines = ("Traceback (most recent call last):", f"  File {frame}", "    trainer.train()", error)
    return "".join(f"{prefix}{line}\n" for line in lines)


HANDLED = traceback("KeyError: 'answer'", '"rewards.py", line 4, in judge')
RAY = (
    "Error executing job with overrides: []\n"
    + traceback("ray.exceptions.RayTaskError(OSError): \x1b[36mray::run()\x1b[39m", '"main_ppo.py", line 2, in main')
    + '  File "worker.py", line 7, in save\nOSError: No space left on device\n'
)


@pytest.fixture
def audited(tmp_path):
    def run(text, name="slurm-1.out"):
        (tmp_path / name).write_text(text)
        return audit(tmp_path / name, log_only=True)

    return run


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        (traceback("torch.OutOfMemoryError: CUDA out of memory."), "CUDA out of memory"),
        (traceback("KeyboardInterrupt"), "KeyboardInterrupt"),
        (traceback(prefix="[rank1]: ") + traceback("torch.distributed.ChildFailedError: "), "ValueError: bad row"),
        (traceback() + "wandb: Synced\n" * 50, "bad row"),
        (" 50%|██| 20/40 [00:09<00:09]" + traceback(), "bad row"),
        (
            HANDLED + "\nDuring handling of the above exception, another exception occurred:\n\n" + traceback(),
            "bad row",
        ),
        (HANDLED, "KeyError"),
        (traceback("")[:-1], "Traceback"),
        (RAY, "No space left"),
        ("slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***\n", "TIME LIMIT"),
        ("slurmstepd: error: Detected 1 oom_kill event in StepId=7.batch.\n", "oom_kill"),
        ("job.sh: line 4: 812 Killed                  python train.py\n", "Killed"),
        ("Segmentation fault (core dumped)\n", "Segmentation fault"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_crash_at_the_end_warns_and_names_the_error(audited, ending, words):
    report = audited(printed(last=20) + ending)
    assert (report.verdict, statuses(report)) == ("pass", {CRASH: "warn"})
    assert "after 20 logged steps" in messages(report)
    assert words in messages(report)


def test_a_crash_is_found_before_the_rows_that_stdout_had_buffered(audited):
    report = audited(printed(last=30) + traceback() + printed(first=31) + FINISHED)
    assert statuses(report) == {CRASH: "warn"}
    assert "after training had finished" in messages(report)
    assert [finding.line for finding in report.findings if finding.rule == CRASH] == [34]


def test_a_crash_before_any_step_is_the_error(audited):
    with pytest.raises(RuleViolation, match="crash before the first logged step: ValueError: bad row"):
        audited("Loading\n" + traceback())


def test_an_error_is_quoted_without_secrets_or_control_characters(audited):
    token = "hf_" + "aB3dE6gH9j" * 4
    report = audited(printed() + traceback(f"OSError: \x07401 for {token} " + "x" * 900))
    assert "OSError: 401 for" in messages(report)
    assert token not in json.dumps(report.to_json())
    assert len(messages(report)) < 400


@pytest.mark.parametrize(
    "between",
    [
        HANDLED,
        traceback(frame='"/tmp/tmpab12.py", line 1, in <module>'),
        'Completion: Killed by the dragon.\n{"answer": oops}\n{"answer": \n',
        '{\'reward\': 1.0}\n{"step": 2, "reward": 0}\n',
        "{'eval_loss': 1.0, 'epoch': 0.5}\n" + NEW_BAR,
        "\0" * 30 + "\n",
    ],
    ids=lambda value: repr(value[:24]),
)
def test_other_output_of_a_healthy_run_changes_nothing(audited, between):
    at_exit = "Exception ignored in: <function Pool.__del__>\n" + traceback()
    report = audited(printed(last=20) + between + printed(first=21) + FINISHED + at_exit)
    assert statuses(report) == {}
    assert "All 40 logged steps" in report.summary


@pytest.mark.parametrize(
    ("earlier", "options"),
    [
        (printed(grad_norm=0.0), {}),
        (printed(numbered=True, grad_norm=0.0), {"numbered": True}),
        (printed(last=5, grad_norm=0.0) + traceback(), {}),
        (printed(epochs=False, grad_norm=0.0) + FINISHED, {"epochs": False}),
        (printed(epochs=False, grad_norm=0.0) + "***** Running training *****\n", {"epochs": False}),
        (printed(epochs=False, grad_norm=0.0) + traceback() + NEW_BAR, {"epochs": False}),
    ],
    ids=["epoch", "step", "crash", "summary", "banner", "progress bar"],
)
def test_of_several_launches_the_last_is_checked(audited, earlier, options):
    report = audited(earlier + printed(**options))
    assert statuses(report) == {LAUNCHES: "warn"}
    assert messages(report) == "The log holds 2 launches. Only the last one was checked (40 logged steps)."


def test_an_earlier_healthy_launch_does_not_hide_a_dead_one(audited):
    assert audited(printed() + FINISHED + printed(last=10, loss=2.0, grad_norm=0.0)).verdict == "fail"


@pytest.mark.parametrize("numbered", [False, True])
@pytest.mark.parametrize("resumed_at", [21, 26])
def test_a_resume_continues_the_launch_before_it(audited, tmp_path, numbered, resumed_at):
    options = {"numbered": numbered, "padding": "x" * 600}
    report = audited(printed(last=25, **options) + traceback() + printed(first=resumed_at, **options))
    assert statuses(report) == {LAUNCHES: "warn"}
    assert "2 launches. They continue one another" in messages(report)
    assert [step.loss for step in read_log(tmp_path / "slurm-1.out").steps] == [e["loss"] for e in sft_entries(40)]


def test_held_out_loss_follows_the_steps_through_a_resume(tmp_path):
    def evaluated(loss):
        return f"{{'eval_loss': {loss}, 'epoch': 0.5}}\n"

    first = printed(last=10) + evaluated(3) + printed(11, 20) + evaluated(9)
    (tmp_path / "a.log").write_text(first + printed(11, 20) + evaluated(2))
    assert read_log(tmp_path / "a.log").held_out == ((10, 3.0), (20, 2.0))


def verl(norm, wrap="{:.3f}"):
    lines = ["\x1b[36m(TaskRunner pid=1)\x1b[0m step:0 - val-core/gsm8k/reward/mean@1:0.300\n"]
    for step in range(1, 31):
        values = {"actor/pg_loss": 0.02 * norm, "actor/grad_norm": norm, "actor/lr": 1e-6}
        values |= {"critic/score/mean": 0.3 + step / 100, "critic/advantages/max": norm}
        items = " - ".join(f"{key}:{wrap.format(value)}" for key, value in values.items())
        lines.append(f"\x1b[36m(TaskRunner pid=1)\x1b[0m step:{step} - {items} [repeated 3x across cluster]\n")
    return "".join(lines)


@pytest.mark.parametrize(("wrap", "rate"), [("{:.3f}", None), ("np.float64({})", 1e-6)])
def test_verl(audited, tmp_path, wrap, rate):
    assert audited(verl(0.0, wrap)).verdict == "fail"
    report = audited(verl(1.5, wrap))
    assert (report.verdict, statuses(report)) == ("pass", {})
    last = read_log(tmp_path / "slurm-1.out").steps[-1]
    assert (last.step, last.grad_norm, last.reward, last.learning_rate) == (30, 1.5, 0.6, rate)


def test_the_file_logger_of_verl(tmp_path):
    lines = (json.dumps({"step": step, "data": {"actor/grad_norm": 0.5, "critic/score/mean": 0.25}}) for step in (1, 2))
    (tmp_path / "run.jsonl").write_text("\n".join(lines))
    assert [(s.step, s.reward) for s in read_log(tmp_path / "run.jsonl").steps] == [(1, 0.25), (2, 0.25)]


def test_ppo_is_read_and_has_no_gradient_norm_to_pass_on(audited, tmp_path):
    entry = {"eps": 3, "objective/kl": 4.5, "objective/scores": 0.5, "loss/policy_avg": -0.01, "lr": 3e-6}
    report = audited("".join(f"{entry | {'epoch': step / 40}}\n" for step in range(1, 41)))
    assert statuses(report) == {"log-shows-signal": "unverified"}
    steps = read_log(tmp_path / "slurm-1.out").steps
    assert (len(steps), steps[0].reward, steps[0].sequence_kl) == (40, 0.5, 4.5)
