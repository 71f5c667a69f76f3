"""Plain functions as tools. The tiny model cannot call tools, so a script samples in its place."""

import sqlite3

import pytest
from trl.chat_template_utils import qwen2_5_chat_template

from support.fields import assert_every_field_is_noticed, fields_below
from support.project import Project
from support.runs import train
from support.vision import TEXT_MODEL

AGENT = '''
import sqlite3


def lookup(n: int, table: str = "missing") -> int:
    """Look a number up.

    Args:
        n: Its key.
    """
    return sqlite3.connect("file:squares.db?mode=ro", uri=True).execute(f"SELECT v FROM {table}").fetchall()[n][0]


def found(completions, wanted, **_):
    return [float(any(m["role"] == "tool" and m["content"] == w for m in chat)) for chat, w in zip(completions, wanted)]


class Table:
    def reset(self, **task):
        self.seen = None

    def lookup(self, n: int) -> int:
        """Look a number up.

        Args:
            n: Its key.
        """
        self.seen = n * n
        return self.seen


def seen(environments, wanted, **_):
    return [float(str(environment.seen) == w) for environment, w in zip(environments, wanted)]


def undescribed(n: int):
    """Do something."""


def unhinted(n):
    """Do something."""
'''
# The rows of a batch call `lookup` with 2 and with 3 in turn, for ever.
SCRIPT = """
import torch, transformers
_tokenizer = transformers.AutoTokenizer.from_pretrained({base!r})
def _generate(self, input_ids, **_):
    assert '"table"' not in _tokenizer.decode(input_ids[0]) and "Its key" in _tokenizer.decode(input_ids[0])
    call = '<tool_call>\\n{{"name": "lookup", "arguments": {{"n": %d}}}}\\n</tool_call><|im_end|>'
    rows = [_tokenizer.encode(call % (2 + index % 2)) for index in range(len(input_ids))]
    return torch.cat([input_ids, torch.tensor(rows)], dim=1)
transformers.LlamaForCausalLM.generate = _generate
"""
TOOL = {"function": "agent.py:lookup", "files": ["squares.db"], "args": {"table": "squares"}}
GRPO = {"group_size": 2, "prompts_per_rollout": 1, "max_completion_tokens": 400}
USUAL = {
    "grpo": GRPO | {"tools": [TOOL], "max_tool_rounds": 1, "rewards": [{"function": "agent.py:found"}]},
    "data.train.path": "tasks.jsonl",
    "train.steps": 1,
}
HELD_OUT = {"data.eval.path": "held.jsonl", "eval.batch_size": 2}


def asked(*rows):
    return [{"prompt": [{"role": "user", "content": text}], "wanted": wanted} for text, wanted in rows]


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    project = Project.create(tmp_path_factory.mktemp("functions") / "project", TEXT_MODEL)
    for name in ("base/tokenizer.json", "base/tokenizer_config.json"):
        project.write(name, (project / name).read_text().replace("<|end|>", "<|im_end|>"))
    project.write("base/chat_template.jinja", qwen2_5_chat_template)
    project.write("agent.py", AGENT)
    project.rows("tasks.jsonl", asked(("a", "4"), ("b", "9")))
    project.rows("held.jsonl", asked(("c", "4"), ("d", "9"), ("e", "4"), ("f", "16")))
    with sqlite3.connect(project / "squares.db") as database:
        database.execute("CREATE TABLE squares (v)")
        database.executemany("INSERT INTO squares VALUES (?)", [(n * n,) for n in range(4)])
    return project


def run_of(lab, name, changes):
    return train(lab.spec("grpo", USUAL | changes, name=name), before=SCRIPT.format(base=str(lab / "base")))


def test_a_tool_reads_its_pinned_database_and_rewards_score_its_use(lab):
    run = run_of(lab, "healthy.yaml", HELD_OUT)
    result = run.verified()
    assert result.findings("warn", "code-reads-pinned-files") == []
    assert result.json["tools"] == {"calls": 2, "errors": 0}
    assert (run.record.steps[0].metrics["reward"], run.record.steps[0].effective) == (0.5, True)
    assert [event["mean"] for event in run.record.events("evaluation")] == [0.75, 0.75]
    assert fields_below("grpo.tools", "grpo.max_tool_rounds") <= assert_every_field_is_noticed(run)


def test_a_tool_that_returns_rows_does_not_crash_the_logging_of_completions(lab):
    lab.write("rows.py", AGENT.replace(".fetchall()[n][0]", ".fetchall()[:n]").replace('"missing"', '"squares"'))
    tool = {"function": "rows.py:lookup", "files": ["squares.db"], "args": {"table": "squares"}}
    run = run_of(lab, "rows.yaml", {"grpo.tools": [tool], "trl.log_completions": True})
    assert len(run.record.steps) == 1 and not (run.folder / "error.txt").exists(), run.log
    assert list((run.folder / "completions").glob("*.parquet"))


def test_rewards_score_held_out_tasks_of_an_environment(lab):
    environment = {"function": "agent.py:Table", "protocol": "tools", "max_steps": 1}
    grpo = GRPO | {"environment": environment, "rewards": [{"function": "agent.py:seen"}]}
    run = run_of(lab, "environment.yaml", HELD_OUT | {"grpo": grpo, "eval.scorer.builtin": "reward"})
    assert run.verified().json["environment"]["tool_calls"] == 2
    assert [event["mean"] for event in run.record.events("evaluation")] == [0.75, 0.75]


def test_tools_that_always_fail_stop_the_run(lab):
    run = run_of(lab, "dead.yaml", {"grpo.tools": [TOOL | {"args": {"table": "x"}}], "expect.patience": 1})
    assert run.verify().json["summary"].startswith("The tools gave nothing but errors for 1 step in a row: Operational")


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        (
            {"grpo.tools": [{"function": "agent.py:undescribed"}]},
            "The docstring of `undescribed` does not describe `n`.",
        ),
        ({"grpo.tools": [{"function": "agent.py:unhinted"}]}, "The parameter `n` of `unhinted` has no type hint."),
        ({"grpo.tools": [{"function": "agent.py:found"}]}, "`found` has no docstring."),
        ({"grpo.tools": [{"function": "agent.py:Table"}]}, "`Table` is a class."),
        ({"grpo.tools": [TOOL, TOOL]}, "Two tools are named `lookup`"),
        ({"grpo.tools": []}, "`max_tool_rounds` needs `grpo.tools`."),
        ({"grpo.dynamic_sampling": {}}, "`grpo.tools` cannot be used"),
        ({"data.train.template": {"prompt": "text"}}, "Tool calls are messages of a conversation"),
    ],
)
def test_validate_refuses_tools_that_cannot_work(lab, changes, said):
    (failure,) = lab.validate("grpo", USUAL | changes).findings("fail")
    assert failure["message"].startswith(said)
