"""What is refused before launch."""

import pytest

from support.agents import STAIRS, agent_spec
from support.cli import expspec
from support.project import TEMPLATE

ENV = "grpo.environment"
TOOLS = """
class Counter:
    def reset(self, **task): ...
    def add(self, n: int): ...
    def get_reward(self): ...
"""
WITH_TOOL_CALLS = {"chat_template.path": "tools.jinja"}
AS_TOOLS = {ENV: {"function": "tools.py:Counter", "protocol": "tools"}} | WITH_TOOL_CALLS
ON_GPUS = {"target": {"device": "H100", "devices_per_node": 2, "vllm": {}}}


def validated(project, changes=None, source=None):
    project.write("stairs.py", source or STAIRS)
    project.write("tools.py", TOOLS)
    project.write("tools.jinja", TEMPLATE.replace("{{ m.content }}", "{{ m.content }} {{ m.tool_calls }}"))
    return expspec("validate", agent_spec(project, changes), "--json")


def problems(result, status="fail"):
    return {(finding["rule"], finding["field"]) for finding in result.findings(status)}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        AS_TOOLS,
        {"grpo.shaping": {"credit": "step"}, f"{ENV}.weight": 0, f"{ENV}.coordinates": 999},
        {"grpo.shaping": {"emit": "end"}, f"{ENV}.pool": {"requested": 6, "min_valid": 6}},
        {"grpo.shaping": {"credit": "step", "last_potential": "zero"}},
    ],
)
def test_tasks_need_no_prompt_and_an_environment_is_a_reward(project, changes):
    result = validated(project, changes)
    assert (result.code, problems(result, "warn")) == (0, set())


@pytest.mark.parametrize(
    ("old", "new", "changes", "field", "words"),
    [
        ("def reset(", "def start(", {}, ENV, "no method `reset`"),
        ("def step(", "def act(", {}, ENV, "no method `step`"),
        ("seed=None, options=None", "options", {}, ENV, "`seed` and `options`"),
        (", to_pixels=None", "", {f"{ENV}.coordinates": 999}, f"{ENV}.coordinates", "`to_pixels`"),
        ("def potential(", "def value(", {"grpo.shaping": {"emit": "end"}}, "grpo.shaping", "`potential`"),
        ("prompt_profile=", "style=", {f"{ENV}.prompt_profile": "w1"}, f"{ENV}.prompt_profile", "no argument"),
        ("", "", {f"{ENV}.args": {"size": 3}}, f"{ENV}.args", "no argument `size`"),
        ("", "", {f"{ENV}.data": {"maps": {"path": "pairs.jsonl"}}}, f"{ENV}.data", "no argument `maps`"),
        (
            "",
            "",
            {ENV: {"function": "stairs.py:Stairs", "protocol": "tools"}} | WITH_TOOL_CALLS,
            ENV,
            "no `get_reward`",
        ),
    ],
)
def test_a_class_must_offer_what_the_contract_needs(project, old, new, changes, field, words):
    (finding,) = validated(project, changes, STAIRS.replace(old, new)).findings("fail")
    assert (finding["rule"], finding["field"]) == ("environment-follows-protocol", field)
    assert words in finding["message"]


def test_a_subclass_is_left_to_the_job(project):
    result = validated(project, source=STAIRS.replace("class Stairs", "class Base") + "\nclass Stairs(Base): ...\n")
    assert result.code == 0
    assert ("environment-follows-protocol", ENV) in problems(result, "deferred")


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        (AS_TOOLS | {f"{ENV}.history": 2}, f"{ENV}.history"),
        (AS_TOOLS | {f"{ENV}.order": "image-first"}, f"{ENV}.order"),
        (AS_TOOLS | {f"{ENV}.coordinates": 999}, f"{ENV}.coordinates"),
        (AS_TOOLS | {"grpo.shaping": {"emit": "end"}}, "grpo.shaping"),
        (AS_TOOLS | {"target": {"device": "H100", "devices_per_node": 2, "strategy": "fsdp2"}}, "target.strategy"),
        ({f"{ENV}.args": {"prompt_profile": "w1"}, f"{ENV}.prompt_profile": "w2"}, f"{ENV}.args"),
        ({"grpo.shaping": {"credit": "step"}, "grpo.loss_type": "vespo"}, "grpo.loss_type"),
        ({"trl.eval_strategy": "steps"}, "trl.eval_strategy"),
        ({"data.train.weight": 2}, "data.train.weight"),
        (ON_GPUS | {"grpo.top_p": 0.9}, "grpo.top_p"),
    ],
)
def test_what_cannot_be_carried_out_is_refused(project, changes, field):
    assert ("settings-agree", field) in problems(validated(project, changes))


def test_shaping_needs_an_environment(project):
    assert problems(project.validate("grpo", {"grpo.shaping": {}})) == {("settings-agree", "grpo.shaping")}


def test_an_environment_of_weight_0_is_no_reward(project):
    assert problems(validated(project, {f"{ENV}.weight": 0})) == {("reward-has-weight", f"{ENV}.weight")}


@pytest.mark.parametrize("pool", [{"requested": 7}, {"min_valid": 7}])
def test_a_pool_that_cannot_hold_is_refused(project, pool):
    assert problems(validated(project, {f"{ENV}.pool": pool})) == {("enough-valid-tasks", f"{ENV}.pool.{min(pool)}")}


def test_the_compiler_explains_that_summed_deltas_give_no_credit_per_step(project):
    result = validated(project, {"grpo.shaping": {}})
    (warning,) = result.findings("warn")
    assert (result.code, warning["rule"]) == (0, "shaping-gives-credit")
    assert "Φ(end) − Φ(start). They give no credit per step" in warning["message"]


@pytest.mark.parametrize(("weight", "status"), [(1, "warn"), (0, "fail")])
def test_a_last_potential_of_zero_cancels_the_shaping(project, weight, status):
    result = validated(project, {"grpo.shaping": {"last_potential": "zero"}, f"{ENV}.weight": weight})
    assert problems(result, status) == {("shaping-gives-credit", "grpo.shaping.last_potential")}
