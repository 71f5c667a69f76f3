import itertools
import re

import pytest

from expspec.report.catalogue import all_rules
from support.cli import ROOT, expspec
from support.project import pairs, prompts

BUILTIN = "get_soft_overlong_punishment"

# (rule, method, changes on which it fires, the nearest changes on which it does not)
FAILURES = [
    ("batch-splits-evenly", "sft", {"train.batch_size": 64, "target.devices_per_node": 6}, {"train.batch_size": 66}),
    ("batch-splits-evenly", "sft", {"target.micro_batch_size": 3}, {"target.micro_batch_size": 4}),
    ("rollout-splits-evenly", "grpo", {"train.batch_size": 12}, {"train.batch_size": 8}),
    ("rollout-splits-evenly", "grpo", {"train.batch_size": 32}, {"grpo.prompts_per_rollout": 4}),
    ("step-count-known", "sft", {"train.steps": 0}, {"train.steps": 1}),
    ("step-count-known", "sft", {"train.steps": None, "train.epochs": 0}, {"train.epochs": 0.1}),
    ("enough-rows", "grpo", {"grpo.prompts_per_rollout": 17}, {"grpo.prompts_per_rollout": 16}),
    ("learning-rate-above-zero", "sft", {"train.learning_rate": 0}, {"train.learning_rate": 2e-7}),
    ("warmup-ends", "sft", {"train.steps": 1, "train.warmup_steps": 1}, {"train.steps": 2}),
    ("warmup-ends", "sft", {"train.steps": 1, "train.warmup_ratio": 0.03}, {"train.steps": 2}),
    ("warmup-ends", "sft", {"train.warmup_steps": 1, "train.warmup_ratio": 0.1}, {"train.warmup_steps": 0}),
    ("group-has-two", "grpo", {"grpo.group_size": 1}, {"grpo.group_size": 2}),
    ("sampling-varies", "grpo", {"grpo.top_k": 1}, {"grpo.top_k": 2}),
    ("sampling-varies", "grpo", {"trl.generation_kwargs": {"do_sample": False}}, {"trl.generation_kwargs": {}}),
    ("adapter-can-learn", "sft", {"lora.alpha": 0}, {"lora.alpha": 1}),
    ("adapter-can-learn", "sft", {"lora.dropout": 1}, {"lora.dropout": 0.5}),
    ("reward-has-weight", "grpo", {"grpo.rewards.0.weight": 0}, {"grpo.rewards.0.weight": -1}),
    ("reward-has-weight", "grpo", {"grpo.rewards": []}, {"grpo.rewards": [{"builtin": "think_format_reward"}]}),
    ("min-updates-reachable", "sft", {"expect.min_updates": 5}, {"expect.min_updates": 4}),
    ("min-updates-reachable", "sft", {"expect.min_updates": 4, "train.warmup_steps": 1}, {"expect.min_updates": 3}),
    ("min-updates-reachable", "sft", {"expect.patience": 1, "train.warmup_steps": 1}, {"expect.patience": 2}),
    (
        "function-exists",
        "grpo",
        {"grpo.rewards": [{"builtin": "think"}]},
        {"grpo.rewards.0.builtin": "think_format_reward"},
    ),
    (
        "reward-callable",
        "grpo",
        {"grpo.rewards": [{"builtin": BUILTIN, "args": {"max_completion_len": 8}}]},
        {"grpo.rewards.0.args": {"max_completion_len": 8, "soft_punish_cache": 2}},
    ),
    (
        "loss-on-applies",
        "sft",
        {"data.train.columns": {"messages": "prompt"}, "sft.loss_on": "completion"},
        {"sft.loss_on": "all"},
    ),
    ("rows-suit-method", "sft", {"data.train.path": "prompts.jsonl"}, {"data.train.path": "pairs.jsonl"}),
    ("settings-agree", "sft", {"sft.packing": True, "sft.max_tokens": None}, {"sft.max_tokens": 64}),
    (
        "settings-agree",
        "sft",
        {"train.schedule": "cosine_with_min_lr"},
        {"trl.lr_scheduler_kwargs": {"min_lr_rate": 0.1}},
    ),
    ("settings-agree", "sft", {"trl.lr_scheduler_kwargs": {"power": 2}}, {"train.schedule": "polynomial"}),
    ("settings-agree", "grpo", {"trl.sync_ref_model": True}, {"grpo.kl_beta": 0.1}),
    ("stack-supported", "sft", {"stack.trl": "0.14.0"}, {"stack.trl": "1.20.0"}),
    ("stack-supported", "sft", {"stack.peft": ">=0.22"}, {"stack.peft": "0.22.0"}),
]
WARNINGS = [
    ("warmup-ends", "sft", {"train.warmup_steps": 10}, {"train.warmup_steps": 3}),
    ("saves-between-rollouts", "grpo", {"train.batch_size": 8, "train.save_every": 3}, {"train.save_every": 2}),
    ("settings-agree", "sft", {"train.keep_checkpoints": 2}, {"train.save_every": 2}),
]


@pytest.mark.parametrize(("rule", "method", "broken", "mended"), FAILURES)
def test_a_doomed_run_is_refused_and_its_healthy_neighbour_is_not(project, rule, method, broken, mended):
    result = project.validate(method, broken)
    assert result.code == 1
    finding = result.findings("fail", rule)[0]
    assert finding["file"] and finding["line"] and finding["fix"]
    healthy = project.validate(method, broken | mended)
    assert (healthy.code, healthy.findings("fail")) == (0, [])


@pytest.mark.parametrize(("rule", "method", "doubtful", "mended"), WARNINGS)
def test_a_doubtful_run_only_warns(project, rule, method, doubtful, mended):
    result = project.validate(method, doubtful)
    assert (result.code, result.rules("warn")) == (0, {rule})
    assert project.validate(method, doubtful | mended).rules("warn") == set()


def test_the_message_shows_the_line_and_the_nearest_values_that_work(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    project.spec("sft", {"train.batch_size": 64, "target.devices_per_node": 6})
    text = expspec("validate", "spec.yaml").out
    line = (project / "spec.yaml").read_text().splitlines().index("  batch_size: 64") + 1
    assert (
        f"spec.yaml:{line}:15  error  batch-splits-evenly\n"
        f"{line:>5} |   batch_size: 64\n"
        "      |               ^^\n"
        "64 sequences per update do not divide over 6 CPU ranks.\n"
        "Use 60 or 66, or train on 4 or 8 CPU ranks.\n"
    ) in text


def test_a_long_line_is_cut_down_to_the_part_around_its_mark(project):
    spec = project.write("long.yaml", f"{{description: {'x' * 300}, seed: soon, name: {'y' * 300}}}")
    lines = expspec("validate", spec).out.splitlines()
    source, marks = next(pair for pair in itertools.pairwise(lines) if "seed: soon" in pair[0])
    assert (len(source) < 120, marks.index("^^^^"), marks.count("^")) == (True, source.index("soon"), 4)


def test_a_spec_with_only_the_required_fields_is_valid(project):
    least = {"train": {"learning_rate": 1e-5, "steps": 2}, "grpo": {"group_size": 8}}
    result = project.validate("grpo", least | {"grpo.rewards": [{"function": "rewards.py:odd"}]})
    assert (result.code, result.findings("warn")) == (0, [])


def test_for_grpo_the_suggested_batches_are_whole_groups(project):
    project.rows("prompts.jsonl", prompts(32))
    result = project.validate("grpo", {"grpo.prompts_per_rollout": 8, "target.devices_per_node": 6})
    assert result.findings("fail")[0]["fix"].startswith("Use 48 or 72 (`prompts_per_rollout` 6 or 9")
    assert project.validate("grpo", {"grpo.prompts_per_rollout": 9, "target.devices_per_node": 6}).code == 0


@pytest.mark.parametrize(
    ("changes", "status", "steps"),
    [({"sft.loss_on": "all"}, "pass", 6), ({}, "deferred", 6), ({"sft.packing": True}, "deferred", None)],
)
def test_the_step_count_is_deferred_where_it_depends_on_tokenizing(project, changes, status, steps):
    result = project.validate("sft", {"train.steps": ..., "train.epochs": 1.5} | changes)
    assert (result.code, result.json["steps"]) == (0, steps)
    assert [finding["status"] for finding in result.findings(rule="step-count-known")] == [status]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def odd(completions): ...", "takes no `**kwargs`"),
        ("def odd(completions, answer, **kwargs): ...", "needs answer"),
    ],
)
def test_a_reward_that_trl_could_not_call_is_refused_without_importing_it(project, source, message):
    project.write("rewards.py", f"raise SystemExit('imported')\n{source}\n")
    assert message in project.validate().findings("fail", "reward-callable")[0]["message"]


def test_rows_of_two_forms_are_refused_at_the_second(project):
    project.rows("pairs.jsonl", [*pairs(3), {"text": "w1 w2"}])
    (finding,) = project.validate("sft").findings("fail", "rows-suit-method")
    assert (finding["file"].endswith("pairs.jsonl"), finding["line"]) == (True, 4)


def test_a_prompt_is_refused_where_rows_have_their_own(project):
    project.write("system.txt", "w1")
    assert project.validate("grpo", {"prompt.path": "system.txt"}).code == 0
    project.rows("prompts.jsonl", [{"prompt": [{"role": "system", "content": "w2"}, *r["prompt"]]} for r in prompts(4)])
    assert project.validate("grpo", {"prompt.path": "system.txt"}).rules("fail") == {"prompt-applies"}


def test_conversations_need_a_chat_template(project):
    (project / "base/chat_template.jinja").rename(project / "chat.jinja")
    assert project.validate().rules("fail") == {"chat-template-present"}
    assert project.validate("grpo", {"chat_template.path": "chat.jinja"}).code == 0


def test_explain_gives_the_reason_and_the_fix_of_every_rule():
    rules = all_rules()
    fixed = "batch-splits-evenly memory-fits precision-supported update-survives-rounding heads-split-evenly"
    assert {*fixed.split(), "lora-targets-match"} <= set(rules)
    assert expspec("explain").out.split() == list(rules)
    sources = "".join(file.read_text() for file in (ROOT / "src").rglob("*.py"))
    assert set(re.findall(r'\bRule\(\s*"([^"]+)"', sources)) == rules.keys()
    assert all(rule.reason.endswith(".") and rule.fix.endswith(".") for rule in rules.values())
    assert expspec("explain", "group-has-two", "--json").json["fix"] == rules["group-has-two"].fix
    misspelt = expspec("explain", "batch-split-evenly")
    assert (misspelt.code, "Did you mean `batch-splits-evenly`?" in misspelt.err) == (2, True)
