import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from expspec.core.errors import RuleViolation
from expspec.verify.audit import audit
from expspec.verify.logs.formats import MAX_LOG_BYTES
from expspec.verify.steps.from_log import read_log
from support.tensors import sft_entries, statuses

ENTRIES = sft_entries(6, 2, loss=lambda step: step / 4, grad_norm=lambda step: math.inf if step == 4 else 0.5)
EXPECTED = [(2, 0.5, 0.5, 1e-4), (4, 1.0, math.inf, 1e-4), (6, 1.5, 0.5, 1e-4)]
HISTORY = [*ENTRIES, {"step": 6, "eval_loss": 9.0}, {"step": 6, "train_runtime": 3.0, "train_loss": 1.0}]


def json_lines(entries):
    return "".join(json.dumps(entry) + "\n" for entry in entries)


def table(entries, delimiter):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in (entries[0], *(e.values() for e in entries)))


def renamed(entry, old, new, value):
    return {key: item for key, item in entry.items() if key != old} | {new: value}


FORMS = {
    "trainer_state.json": json.dumps({"global_step": 6, "log_history": HISTORY}, indent=2),
    "compact.json": json.dumps({"global_step": 6, "log_history": HISTORY}),
    "list.json": json.dumps(HISTORY, indent=1),
    "quoted.json": json.dumps([{key: str(value) for key, value in entry.items()} for entry in ENTRIES]),
    "logging.jsonl": json_lines(
        [*(renamed(e, "step", "global_step/max_steps", f"{e['step']}/438") for e in ENTRIES), {"log_history": HISTORY}]
    ),
    "trainer_log.jsonl": json_lines(
        renamed(renamed(e, "step", "current_steps", e["step"]), "learning_rate", "lr", 1e-4) for e in ENTRIES
    ),
    "resumed.jsonl": json_lines([ENTRIES[0], *sft_entries(6, 2)[1:], *ENTRIES[1:]]),
    "torn.jsonl": json_lines(ENTRIES) + '{"step": 8, "lo',
    "exported.jsonl": json_lines({f"train/{key}": value for key, value in e.items()} for e in ENTRIES),
    "console.log": "[INFO] Training\n" + "".join(f" 33%|███ | 2/6\r{entry}\n" for entry in ENTRIES),
    "history.csv": table(ENTRIES, ","),
    "spreadsheet.csv": "My run\n" + table(ENTRIES, ";").replace(".", ","),
    "newest_first.tsv": table(ENTRIES[::-1], "\t"),
}
SAVED = {
    "plain": str.encode,
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without a BOM": lambda text: text.encode("utf-16-be"),
    "blank lines": lambda text: ("\n \n" + text.replace("\n", "\n\n")).encode(),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_entries(tmp_path, name, saved):
    (tmp_path / name).write_bytes(SAVED[saved](FORMS[name]))
    log = read_log(tmp_path / name)
    assert [(e.step, e.loss, e.grad_norm, e.learning_rate) for e in log.steps] == EXPECTED
    assert (log.steps_taken, log.damaged_lines, {entry.span for entry in log.steps}) == (6, (), {2})


def test_console_output_has_no_step_numbers(tmp_path):
    (tmp_path / "slurm.out").write_text(
        "{'loss': '4.2', 'grad_norm': '6.5', 'learning_rate': '3e-3', 'epoch': '1'}\n" * 3
    )
    report = audit(tmp_path / "slurm.out", log_only=True)
    assert "All 3 logged steps had signal" in report.summary
    assert report.updates is None


def test_a_damaged_line_is_reported_and_the_rest_judged(tmp_path):
    (tmp_path / "log.jsonl").write_text(json_lines(ENTRIES[:1]) + '{"step": 3, \n' + json_lines(ENTRIES[1:]))
    report = audit(tmp_path / "log.jsonl", log_only=True)
    assert statuses(report) == {"log-readable": "warn"}
    assert report.findings[-1].line == 2


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (FORMS["trainer_state.json"][:-40], "cut short"),
        (FORMS["trainer_state.json"].replace('"loss":', '"loss"', 1), "not valid JSON"),
        ("// my run\n" + FORMS["trainer_state.json"], "not valid JSON"),
        ("", "contains no training log"),
        ('{"model_type": "llama"}', "contains no training log"),
        ("PK\3\4\0\0\0", "not a text file"),
        ('{"log_history": ' + "[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_an_unreadable_log_is_named(tmp_path, content, words):
    (tmp_path / "trainer_state.json").write_text(content)
    with pytest.raises(RuleViolation, match=words):
        read_log(tmp_path / "trainer_state.json")


def test_a_log_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(MAX_LOG_BYTES + 1)
    with pytest.raises(RuleViolation, match="larger than the limit"):
        read_log(tmp_path / "huge.json")


keys = [
    "step",
    "loss",
    "grad_norm",
    "learning_rate",
    "reward",
    "reward_std",
    "frac_reward_zero_std",
    "kl",
    "train_runtime",
]
values = st.one_of(
    st.none(), st.floats(), st.integers(-1, 30), st.sampled_from([0.0, 1.0, "1/4", "x", [], {}, 10**400])
)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.lists(st.dictionaries(st.sampled_from(keys), values), max_size=6), values)
def test_any_values_give_a_verdict_in_strict_json(tmp_path_factory, entries, state):
    path = tmp_path_factory.getbasetemp() / "fuzzed.json"
    path.write_text(json.dumps({"log_history": entries, "global_step": state, "logging_steps": state}))
    report = audit(path, log_only=True)
    assert json.loads(json.dumps(report.to_json(), allow_nan=False))["verdict"] in ("pass", "fail", "unverified")
