"""Jupyter notebooks, and the logs that Kaggle keeps of them."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from expspec.core.errors import RuleViolation
from expspec.verify.audit import audit
from expspec.verify.steps.from_log import read_log
from support.tensors import messages, sft_entries, statuses

PRINTED = "".join(f"{entry}\n" for entry in sft_entries(20))
LOSSES = [(entry["step"], f"{entry['loss']:.6f}") for entry in sft_entries(20)]


def progress(header, rows, planned=20):
    table = "".join(f"<th>{name}</th>" for name in header)
    table += "".join("</tr>\n<tr>" + "".join(f"<td>{value}</td>" for value in row) for row in rows)
    html = f"<div><progress value='3' max='{planned}'></progress></div>\n<table><tr>{table}</tr></table><p>"
    return {"output_type": "display_data", "data": {"text/html": html.splitlines(keepends=True)}}


def stream(text):
    return {"output_type": "stream", "name": "stdout", "text": text}


def cell(*outputs, source="trainer.train()"):
    return {"cell_type": "code", "source": [source], "outputs": list(outputs)}


TABLE = progress(["Step", "Training Loss"], LOSSES)
ERROR = {"output_type": "error", "ename": "OutOfMemoryError", "evalue": "CUDA out of memory.", "traceback": []}


def notebook(folder, *cells):
    (folder / "train.ipynb").write_text(json.dumps({"cells": cells, "nbformat": 4}, indent=1))
    return folder / "train.ipynb"


@pytest.mark.parametrize("outputs", [[TABLE], [stream(PRINTED[:70]), stream(PRINTED[70:])], [stream(PRINTED), TABLE]])
def test_a_notebook_passes_on_its_table_or_its_printed_entries(tmp_path, outputs):
    path = notebook(tmp_path, cell(stream("Loading\n")), cell(*outputs), cell(ERROR, source="model.generate()"))
    report = audit(path, log_only=True)
    assert (report.verdict, statuses(report)) == ("pass", {})
    assert [(step.step, f"{step.loss:.6f}") for step in read_log(path).steps] == LOSSES


def test_the_metrics_of_an_evaluation_are_not_those_of_training(tmp_path):
    header = ["Step", "Training Loss", "Validation Loss", "Entropy"]
    log = read_log(notebook(tmp_path, cell(progress(header, [(5, "No log", 2.5, 1), (10, 2.0, 2.25, 1)], planned=50))))
    assert [(step.step, step.loss, step.entropy) for step in log.steps] == [(10, 2.0, None)]
    assert (log.held_out, log.planned_steps) == (((5, 2.5), (10, 2.25)), 50)


def test_a_table_by_epoch(tmp_path):
    table = progress(["Epoch", "Training Loss", "Validation Loss"], [(1, 2.0, 2.5), (2, 1.0, 1.5)])
    log = read_log(notebook(tmp_path, cell(table)))
    assert (log.numbered, log.held_out) == (False, ((1, 2.5), (2, 1.5)))


def test_rewards_are_read_and_a_grpo_loss_alone_is_not_judged(tmp_path):
    made = cell(source="trainer = GRPOTrainer(model)")
    table = progress(["Step", "Training Loss", "reward", "rewards / exact / mean"], [(1, 0.0, 0.5, 0.25)])
    assert read_log(notebook(tmp_path, made, cell(table))).steps[0].rewards["exact"].mean == 0.25
    with pytest.raises(RuleViolation, match="only the loss of its GRPOTrainer"):
        read_log(notebook(tmp_path, made, cell(progress(["Step", "Training Loss"], [(1, 0.0), (2, 0.0)]))))


def test_two_cells_that_train_and_an_error_in_the_last(tmp_path):
    report = audit(notebook(tmp_path, cell(TABLE), cell(TABLE, ERROR)), log_only=True)
    assert statuses(report) == {"log-holds-one-launch": "warn", "log-shows-no-crash": "warn"}
    assert "after step 20: OutOfMemoryError: CUDA out of memory." in messages(report)


def test_a_notebook_without_outputs_or_cut_short(tmp_path):
    with pytest.raises(RuleViolation, match="contains no training log"):
        read_log(notebook(tmp_path, cell()))
    path = notebook(tmp_path, cell(TABLE))
    path.write_text(path.read_text()[:200])
    with pytest.raises(RuleViolation, match="cut short"):
        read_log(path)


KEYS = st.sampled_from(["cells", "cell_type", "source", "outputs", "name", "text", "data", "text/html", "output_type"])
LEAVES = st.sampled_from([None, 1, "code", "stdout", "error", PRINTED, "<progress><td>Training Loss<tr><![x", TABLE])
SHAPES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner), max_leaves=8)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(SHAPES)
def test_any_shape_of_cell_is_passed_over(tmp_path_factory, shape):
    path = notebook(
        tmp_path_factory.getbasetemp(), shape, cell(shape), cell({"data": {"text/html": shape}}), cell(TABLE)
    )
    assert len(read_log(path).steps) == 20


def kaggle(pieces):
    return "[" + "\n,".join(json.dumps({"stream_name": name, "time": 1.5, "data": data}) for name, data in pieces) + "]"


LINES = [("stdout", line) for line in PRINTED.splitlines(keepends=True)]


@pytest.mark.parametrize(
    "text",
    [
        kaggle(LINES),
        json.dumps(json.loads(kaggle(LINES)), indent=2, sort_keys=True),
        kaggle([line for line in LINES for _ in range(2)]),
        kaggle([("stdout", PRINTED[:30]), ("stderr", "a warning\n"), ("stdout", PRINTED[30:])]),
        kaggle([*LINES, ("stdout", "more")])[:-6],
    ],
    ids=["plain", "indented", "doubled", "interleaved", "cut short"],
)
def test_a_kaggle_log(tmp_path, text):
    (tmp_path / "notebook.log").write_text(text)
    log = read_log(tmp_path / "notebook.log")
    assert ([(step.step, f"{step.loss:.6f}") for step in log.steps], log.warnings) == (LOSSES, ())


def test_a_kaggle_log_whose_kernel_died(tmp_path):
    (tmp_path / "a.log").write_text(kaggle([*LINES, ("stderr", "nbclient.exceptions.DeadKernelError: Kernel died\n")]))
    assert "Kernel died" in messages(audit(tmp_path / "a.log", log_only=True))
