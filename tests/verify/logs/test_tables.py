"""CSV files, as W&B, TensorBoard and spreadsheets save them."""

import pytest

from expspec.core.errors import RuleViolation
from expspec.verify.steps.from_log import read_log

EXPECTED = [(10, 2.5, 0.5), (20, 1.5, 0.25)]
TABLES = {
    "W&B chart": '"train/global_step","a - b - _step","a - b - train/loss","a - b - train/loss__MIN",'
    '"a - b - train/grad_norm"\n"10","0","2.5","9","0.5"\n"20","1","1.5","9","0.25"\n',
    "W&B chart by its own counter": "Step,a - train/global_step,a - train/loss,a - train/grad_norm\n"
    "0,10,2.5,0.5\n1,20,1.5,0.25\n",
    "W&B history": ",_step,train/loss,eval/loss,train/grad_norm,train/global_step\n"
    "0,0,2.5,,0.5,10.0\n1,1,,3,,10.0\n2,2,1.5,,0.25,20.0\n",
    "a row for each value": "step,tag,value\n10,train/loss,2.5\n20,train/loss,1.5\n"
    "10,train/grad_norm,0.5\n20,train/grad_norm,0.25\n20,train/train_runtime,3\n",
    "full-width": "step，loss，grad_norm\n１０，２．５，０．５\n２０，１．５，０．２５\n",
    "repeated header": "step, loss, grad_norm\n10, 2.5, 0.5\nstep, loss, grad_norm\n20, 1.5, 0.25\n",
    "sorted by loss": "step,loss,grad_norm\n20,1.5,0.25\n10,2.5,0.5\n",
}


def read(folder, text, name="export.csv"):
    (folder / name).write_text(text, encoding="utf-8")
    return read_log(folder / name)


@pytest.mark.parametrize("name", TABLES)
def test_every_table_gives_the_same_steps(tmp_path, name):
    log = read(tmp_path, TABLES[name])
    assert [(step.step, step.loss, step.grad_norm) for step in log.steps] == EXPECTED
    assert (log.damaged_lines, log.warnings) == ((), ())


@pytest.mark.parametrize("steps", ["500 1,000 1,500", "500 1.000 1.500", "500.000 1000.000 1500.000"])
def test_steps_with_grouped_digits(tmp_path, steps):
    log = read(tmp_path, "step;loss\n" + "".join(f"{step};2\n" for step in steps.split()))
    assert [step.step for step in log.steps] == [500, 1000, 1500]


def test_a_cell_that_is_no_number_is_reported(tmp_path):
    log = read(tmp_path, "My run\nstep,loss\n1,3\n2,#VALUE!\n3,No log\n4,1\n")
    assert ([step.step for step in log.steps], log.damaged_lines) == ([1, 4], (4,))


@pytest.mark.parametrize(
    "text", ["Step,a - train/loss,b - train/loss\n1,2,3\n", "run,step,tag,value\na,1,loss,2\nb,1,loss,3\n"]
)
def test_several_runs_are_not_mixed(tmp_path, text):
    with pytest.raises(RuleViolation, match="holds 2 runs: a and b"):
        read(tmp_path, text)


def chart(*values):
    return "Wall time,Step,Value\n" + "".join(f"1.7e9,{10 * n},{value}\n" for n, value in enumerate(values, 1))


def test_the_charts_of_one_tensorboard_run_are_read_together(tmp_path):
    others = {"train_grad_norm (1)": (0.5, 0.25), "eval_loss": (3, 2), "train_rewards_exact_match_mean": (0, 1)}
    for tag, values in (others | {"train_epoch": (1, 2), "train_train_loss": (7,)}).items():
        (tmp_path / f"run-Oct22_[a]-tag-{tag}.csv").write_text(chart(*values))
    (tmp_path / "run-Oct23-tag-train_grad_norm.csv").write_text(chart(9, 9))
    log = read(tmp_path, chart(2.5, 1.5), "run-Oct22_[a]-tag-train_loss.csv")
    assert [(step.step, step.loss, step.grad_norm) for step in log.steps] == EXPECTED
    assert (log.held_out, log.reward_names) == (((10, 3.0), (20, 2.0)), ("exact_match",))


def test_a_chart_needs_its_metric_in_its_name(tmp_path):
    for name in ("loss.csv", "train_loss.csv", "qwen_train_loss.csv"):
        assert [step.loss for step in read(tmp_path, chart(2.5, 1.5), name).steps] == [2.5, 1.5]
    with pytest.raises(RuleViolation, match="does not say which metric"):
        read(tmp_path, chart(2.5), "Oct22_12-05-31_host.csv")
