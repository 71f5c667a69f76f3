"""TRL's own tool-style environments. The tiny model cannot call tools, so a script samples in its place."""

import pytest
from trl.chat_template_utils import qwen2_5_chat_template

from support.fields import assert_every_field_is_noticed
from support.project import Project
from support.runs import train
from support.vision import TEXT_MODEL

COUNTER = '''
import os


class Counter:
    def reset(self, target, **task):
        self.total, self.target = 0, target
        return f"Reach {target}."

    def add(self, n: int) -> int:
        """Add to the total.

        Args:
            n: How much.
        """
        if os.environ.get("BREAK"):
            raise ConnectionError("the server is down")
        self.total += n
        return self.total

    def get_reward(self):
        return float(self.total == self.target)
'''
# Each row calls `add` for ever: with 1, with 2, or with an argument that the tool does not have.
SCRIPT = """
import torch, transformers
_tokenizer = transformers.AutoTokenizer.from_pretrained({base!r})
def _generate(self, input_ids, **_):
    arguments = ['"n": 1', '"n": 2', '"m": 1', '"n": 1']
    calls = ['<tool_call>\\n{{"name": "add", "arguments": {{%s}}}}\\n</tool_call><|im_end|>' % a for a in arguments]
    rows = [_tokenizer.encode(calls[index % 4]) for index in range(len(input_ids))]
    return torch.cat([input_ids, torch.tensor(rows)], dim=1)
transformers.LlamaForCausalLM.generate = _generate
"""


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    project = Project.create(tmp_path_factory.mktemp("tools") / "project", TEXT_MODEL)
    for name in ("base/tokenizer.json", "base/tokenizer_config.json"):
        project.write(name, (project / name).read_text().replace("<|end|>", "<|im_end|>"))
    project.write("base/chat_template.jinja", qwen2_5_chat_template)
    project.write("counter.py", COUNTER)
    project.rows("tasks.jsonl", [{"target": 2}, {"target": 4}, {"goal": "none", "target": 2}])
    project.rows("held.jsonl", [{"target": 2, "set": "held"}, {"target": 3, "set": "held"}])
    return project


def run_of(project, name, changes=None, **keywords):
    environment = {"function": "counter.py:Counter", "protocol": "tools", "max_steps": 2, "weight": 0.5}
    grpo = {"group_size": 4, "prompts_per_rollout": 1, "max_completion_tokens": 600, "environment": environment}
    usual = {"grpo": grpo, "data.train": {"path": "tasks.jsonl"}, "train.steps": 1}
    spec = project.spec("grpo", usual | (changes or {}), name=name)
    return train(spec, before=SCRIPT.format(base=str(project / "base")), **keywords)


def test_an_environment_of_trls_trains_unchanged(counting):
    run = run_of(counting, "healthy.yaml", {"data.eval": {"path": "held.jsonl"}})
    result = run.verified()
    # Three of four episodes reach the tool, twice each. The fourth's wrong argument is no fault of the environment.
    assert result.json["environment"] == {"tasks_requested": 3, "tasks_valid": 3, "tool_calls": 6, "errors": 0}
    assert run.record.steps[0].metrics["reward"] in (0.5 * 2 / 4, 0.5 * 1 / 4)
    assert [event["mean"] for event in run.record.events("evaluation")] == [0.5, 0.5]
    assert "grpo.environment.max_steps" in assert_every_field_is_noticed(run)


def test_a_dead_one_is_stopped_where_trl_would_finish(counting):
    run = run_of(counting, "dead.yaml", {"train.steps": 5, "expect.patience": 2}, env={"BREAK": "1"})
    assert len(run.record.steps) == 2
    summary = run.verify().json["summary"]
    assert summary.startswith("The environment gave nothing but errors for 2 steps in a row: ConnectionError")
