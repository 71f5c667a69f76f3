"""`verify` and `audit` on records that were damaged, and what a verdict is stored for."""

import json
import math
import random
import shutil
from pathlib import Path

import pytest

from support.cli import expspec
from support.heldout import held_out_rows
from support.project import pairs
from support.record import rewrite
from support.runs import train

STORED = Path(__file__).parents[1] / "fixtures/format-1"
WRONG = ["many", None, -1, 0, 1.5, 10**30, [], ["x"], {}, {"x": None}, True, "", "nan", "a\0b"]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agreement") / "stored"
    return shutil.copytree(STORED, folder, ignore=shutil.ignore_patterns("SHA256SUMS"))


def places(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in children:
        yield (*path, key)
        yield from places(child, (*path, key)) if len(path) < 2 else ()


def damaged(events, rng):
    """The events with one lost, or with one value removed or replaced."""
    events, index = json.loads(json.dumps(events)), rng.randrange(len(events))
    if rng.random() < 0.15:
        return events[:index] + events[index + 1 :], f"line {index} lost"
    every = list(places(events[index]))
    depth = rng.choice(sorted({len(place) for place in every}))
    *parents, key = rng.choice([place for place in every if len(place) == depth])
    holder, value = events[index], rng.choice([*WRONG, ...])
    for parent in parents:
        holder = holder[parent]
    if value is ...:
        del holder[key]
    else:
        holder[key] = value
    return events, f"line {index}: {parents} {key} = {value!r}"


def both(run, spec, base):
    return [expspec(*command, "--base", base, "--json") for command in (("verify", spec, run), ("audit", run))]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["run", *(f"features/{n}" for n in ("agent", "teachers", "sampling", "mixture", "paused"))]
)
@pytest.mark.parametrize("rounds", [40, pytest.param(600, marks=pytest.mark.slow)])
def test_no_damage_ends_in_a_traceback_or_in_two_verdicts(stored, name, rounds):
    run, rng = stored / name, random.Random(f"{name} {rounds}")
    events = [json.loads(line) for line in (STORED / name / "record.jsonl").read_text().splitlines()]
    for _ in range(rounds):
        changed, how = damaged(events, rng)
        (run / "record.jsonl").write_text("".join(json.dumps(event) + "\n" for event in changed))
        verified, audited = both(run, run / "bundle", stored / "base")
        assert verified.code == audited.code, (how, verified.json["summary"], audited.json["summary"])


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda e: None if (e["event"], e.get("step")) == ("step", 2) else e, 3),
        (lambda e: None if e["event"] == "step" and e["step"] > 1 else e, 1),
        (lambda e: e | {"steps": "many"} if e["event"] == "begin" else e, 3),
        (lambda e: e | {"sha256": None} if e["event"] == "evaluation" else e, 3),
        (
            lambda e: (
                e | {"loss": math.nan, "grad_norm": math.nan} if (e["event"], e.get("step")) == ("step", 3) else e
            ),
            1,
        ),
    ],
)
def test_both_give_one_verdict(stored, change, code):
    shutil.copy(STORED / "run/record.jsonl", stored / "run")
    rewrite(stored / "run", change)
    assert [result.code for result in both(stored / "run", stored / "spec.yaml", stored / "base")] == [code, code]


def test_an_attested_record_that_was_edited_fails_both(tmp_path):
    stored = shutil.copytree(STORED, tmp_path / "stored")
    rewrite(stored / "run", lambda event: event | {"loss": 0.5} if event["event"] == "step" else event)
    for result in both(stored / "run", stored / "spec.yaml", stored / "base"):
        assert [finding["rule"] for finding in result.findings("fail")] == ["files-unchanged"]


def test_audit_finds_the_base_of_a_project_that_has_moved(project, tmp_path):
    train(project.spec("sft"), project / "run")
    moved = project.folder.rename(tmp_path / "moved")
    assert expspec("audit", moved / "run", "--json").json["evidence"]["base"] == str(moved / "base")


@pytest.mark.parametrize(
    ("name", "status"),
    [("tokenizer.model", "fail"), ("modeling.py", "fail"), ("notes.md", "warn"), ("README.md", "pass")],
)
def test_a_file_that_is_added_to_the_model(project, name, status):
    run = train(project.spec("sft"))
    (run.folder / "model" / name).write_text("added")
    for result in (run.verify(), expspec("audit", run.folder, "--json")):
        assert [finding["status"] for finding in result.findings(rule="files-unchanged")] == [status]


def test_only_the_launched_contracts_verdict_is_stored(project):
    project.rows("held.jsonl", held_out_rows(4))
    run = train(project.spec("sft", {"data.eval.path": "held.jsonl", "expect.max_score": 0.01}))
    kept, lax = run.folder / "model/.verdict.json", project.write("lax.yaml", "extends: spec.yaml\nexpect: null\n")
    assert (run.verify(lax).code, kept.exists()) == (0, False)
    assert (run.verify(None, "--base", project / "base").code, run.verify(lax).code) == (1, 0)
    assert json.loads(kept.read_text())["verdict"] == "fail"


@pytest.fixture(scope="module")
def left_to_outside(shared_project):
    shared_project.rows("held.jsonl", held_out_rows(20))
    changes = {"data.eval.path": "held.jsonl", "eval.scorer": {"builtin": "outside"}, "expect.min_score": 0.3}
    return train(shared_project.spec("sft", changes))


@pytest.mark.parametrize(
    ("scores", "taken_in", "verdict"),
    [
        ([(n + 1, int(n < 8)) for n in range(20)], 0, 0),
        ([(n, int(n < 8)) for n in range(20)], 0, 0),
        ([(f"q{n}", int(n < 4)) for n in range(20)], 1, 1),
        ([(n + 1, 1) for n in range(4)], 1, 3),
        ([*((n + 1, int(n < 4)) for n in range(20)), ("Total", 4)], 1, 3),
        ([*((f"q{n}", int(n < 4)) for n in range(19)), ("Total", 4)], 1, 3),
        ([(n + 1, 1 if n < 4 else "") for n in range(20)], 3, 3),
        ([(n + 1, 1 if n else "") for n in range(20)], 0, 0),
    ],
)
def test_outside_scores_count_only_if_they_cover_the_held_out_rows(
    left_to_outside, tmp_path, scores, taken_in, verdict
):
    run, file = left_to_outside, tmp_path / "scores.csv"
    shutil.rmtree(run.folder / "evaluations", ignore_errors=True)
    file.write_text("id,score\n" + "".join(f"{name},{score}\n" for name, score in scores))
    assert (expspec("eval", run.folder, "--scores", file).code, run.verify().code) == (taken_in, verdict)


def test_stored_scores_for_only_some_rows_do_not_count(left_to_outside, tmp_path):
    run, file = left_to_outside, tmp_path / "scores.csv"
    shutil.rmtree(run.folder / "evaluations", ignore_errors=True)
    file.write_text("score\n" + "1\n" * 20)
    (stored,) = map(Path, expspec("eval", run.folder, "--scores", file, "--json").json["files"])
    content = json.loads(stored.read_text())
    stored.write_text(json.dumps(content | {"items": content["items"][:4]}))
    result = run.verify()
    assert (result.code, "scores 4 items, where 20 are held out" in result.out) == (3, True)


def test_a_held_out_question_that_is_trained_on_with_other_answers_warns(project):
    def row(number, answer):
        return {"prompt": pairs(9)[number]["prompt"], "completion": [{"role": "assistant", "content": answer}]}

    project.rows("pairs.jsonl", [row(number, answer) for number in range(8) for answer in ("w1 w3", "w2 w3")])
    for number, statuses in ((0, ["warn"]), (8, ["pass"])):
        project.rows("held.jsonl", [row(number, "w3")])
        findings = project.validate("sft", {"data.eval.path": "held.jsonl"}).findings(rule="held-out-disjoint")
        assert [finding["status"] for finding in findings] == statuses


@pytest.mark.parametrize("strategy", ["wrapped", "bfd_split", "bfd"])
def test_packing_raises_no_alarm_of_dropped_or_cut_rows(project, strategy):
    changes = {"sft": {"packing": True, "max_tokens": 32}, "train.batch_size": 2, "trl.packing_strategy": strategy}
    assert train(project.spec("sft", changes)).verified().findings("warn", "rows-fit") == []


@pytest.mark.parametrize(
    ("options", "rules"),
    [({"min_lr_rate": 10}, {"settings-agree"}), ({"min_lr": 1}, {"settings-agree"}), ({"min_lr_rate": 0.1}, set())],
)
def test_a_schedules_floor_lies_below_its_peak(project, options, rules):
    changes = {"train.schedule": "cosine_with_min_lr", "trl.lr_scheduler_kwargs": options}
    assert project.validate("sft", changes).rules("fail") == rules


@pytest.mark.parametrize(("pattern", "rules"), [(r"(.*)*\.x_proj", {"settings-agree"}), (r".*\.(q|v)_proj.*", set())])
def test_a_backtracking_target_is_refused_and_does_not_hang(project, pattern, rules):
    assert project.validate("sft", {"lora.targets": pattern}).rules("fail") == rules


def test_full_width_digits_in_a_csv_log_are_read(tmp_path):
    rows = "step,loss,grad_norm,learning_rate\n" + "".join(f"{n},{3 - n / 10:.1f},0.5,1e-4\n" for n in range(1, 11))
    results = []
    for text in (rows, rows.translate({ord(c): ord(c) + 0xFEE0 for c in "0123456789.-"})):
        (tmp_path / "log.csv").write_text(text)
        results.append(expspec("audit", tmp_path / "log.csv", "--log-only", "--json").json)
    assert results[0] == results[1] and results[0]["updates"]["effective"] == 10
