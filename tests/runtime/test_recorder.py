"""Real runs that would exit 0 and learn nothing, and healthy ones that look like them."""

import pytest

from support.cli import expspec
from support.project import REWARDS
from support.runs import train

LONG = {"train.steps": 12, "expect.patience": 3}
MORE_REWARDS = """
def abstains(completions, **kwargs):
    return [None] * len(completions)

def by_prompt(prompts, **kwargs):
    return [float(prompt[0]["content"].split()[0][1:]) for prompt in prompts]

def raises(completions, **kwargs):
    raise ValueError("bad row")

def text_length(completions, **kwargs):
    return [float(len(text.strip())) for text in completions]

async def later(completion_ids, **kwargs):
    return odd(completion_ids)

def make(scale):
    return lambda completion_ids, **kwargs: odd(completion_ids, scale)

class Scaled:
    def __init__(self, scale):
        self.scale = scale

    def __call__(self, completion_ids, **kwargs):
        return odd(completion_ids, self.scale)
"""


@pytest.fixture
def project(project):
    project.write("rewards.py", REWARDS + MORE_REWARDS)
    return project


def reward(name, **args):
    return {"grpo.rewards": [{"function": f"rewards.py:{name}", "args": args}]}


def tampering(statement):
    """Source that changes the trainer once it is built."""
    return f"""
import copy, torch
import expspec.runtime.training as training
_build = training.build_trainer
def build(*arguments):
    trainer = _build(*arguments)
    model = trainer.model
    {statement}
    return trainer
training.build_trainer = build
"""


@pytest.mark.parametrize("value", [1.0, 0.35])
@pytest.mark.parametrize("decay", [0, 0.1])
@pytest.mark.parametrize("beta", [0, 0.04])
def test_a_constant_reward_stops_at_patience(project, value, decay, beta):
    changes = LONG | reward("constant", value=value) | {"train.weight_decay": decay, "grpo.kl_beta": beta}
    run = train(project.spec("grpo", changes))
    result = run.verify()
    assert (result.code, result.json["updates"]) == (1, {"steps": 3, "applied": 3, "effective": 0})
    assert result.json["summary"] == (
        f"No update happened in the first 3 steps: every completion got the same reward, {value:g}."
    )
    assert not (run.folder / "model").exists()
    if decay or value == 0.35:  # the weights alone would have passed
        assert result.json["weights"]["changed_elements"] > 0


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (reward("abstains"), "every reward was None"),
        (reward("by_prompt") | {"grpo.scale_rewards": "batch"}, "equal within every group"),
        ({"grpo.mask_truncated": True, "trl.generation_kwargs": {"suppress_tokens": [0, 1]}}, "were masked"),
        (reward("constant", value=0.35) | {"trl.entropy_coef": 0.1}, "the same reward"),
        (
            {"grpo.rewards": [{"function": "rewards.py:odd"}, {"function": "rewards.py:odd", "weight": -1}]},
            "same reward",
        ),
        (
            {"grpo.rewards": [{"function": "rewards.py:odd", "weight": 0}, {"function": "rewards.py:constant"}]},
            "same reward",
        ),
        ({"train.learning_rate": 1e-60}, "no trainable weight moved"),
    ],
)
def test_each_way_of_learning_nothing_is_named(project, changes, cause):
    result = train(project.spec("grpo", LONG | changes)).verify()
    assert (result.code, result.json["updates"]["steps"], result.json["updates"]["effective"]) == (1, 3, 0)
    assert cause in result.json["summary"]


def test_a_dead_run_shorter_than_patience_finishes_and_fails(project):
    result = train(project.spec("grpo", reward("constant", value=0.35))).verify()
    assert result.code == 1
    assert result.json["summary"].startswith("No update happened in 4 steps")


@pytest.mark.parametrize(
    "changes",
    [
        reward("sparse") | {"train.steps": 12},
        reward("odd", scale=1e-3),
        {"train.learning_rate": 2e-7},
        {"train.learning_rate": 2e-7, "train.precision": "bf16-mixed", "train.steps": 2},
        {"grpo.loss_type": "grpo", "train.warmup_steps": 2, "train.max_grad_norm": 0},
        {"grpo.rewards": [{"function": "rewards.py:odd"}, {"function": "rewards.py:abstains"}]},
        {
            "grpo.rewards": [
                {"builtin": "get_soft_overlong_punishment", "args": {"max_completion_len": 8, "soft_punish_cache": 6}}
            ]
        },
        reward("later"),
        reward("make", scale=2),
        reward("Scaled", scale=2) | {"trl.multi_objective_aggregation": "normalize_then_sum"},
    ],
)
def test_a_healthy_run_passes(project, changes):
    result = train(project.spec("grpo", changes)).verified()
    assert result.json["updates"]["effective"] > 0
    assert result.json["weights"]["changed_elements"] > 0


def test_rows_of_text_stay_text_for_the_reward_under_a_system_prompt(project):
    project.rows("prompts.jsonl", [{"prompt": f"w{index}"} for index in range(4)])
    project.write("system.txt", "w9 w9")
    run = train(project.spec("grpo", reward("text_length") | {"prompt.path": "system.txt"}))
    assert run.verified().json["updates"]["effective"] == 4


def test_signal_is_counted_for_each_update_of_a_rollout(project):
    run = train(
        project.spec("grpo", reward("sparse") | {"train.steps": 48, "train.batch_size": 2, "expect.patience": 48})
    )
    steps = run.record.steps
    assert all((step.signal > 0) == (step.grad_norm > 0) for step in steps)
    assert 0 < sum(step.effective for step in steps) < 48


def test_a_reward_that_saturates_only_warns_unless_the_contract_asks_for_more(project):
    changes = LONG | reward("saturating", after=2) | {"train.steps": 8}
    run = train(project.spec("grpo", changes))
    result = run.verified()
    assert result.json["updates"] == {"steps": 8, "applied": 8, "effective": 2}
    assert result.rules("warn") == {"enough-steps-effective", "updates-continue"}
    for field, value, rule in [
        ("expect.min_effective_share", 0.5, "enough-steps-effective"),
        ("expect.min_updates", 3, "updates-effective"),
        ("expect.max_stall", 4, "updates-continue"),
    ]:
        assert run.verify(project.spec("grpo", changes | {field: value}, name="stricter.yaml")).rules("fail") == {rule}
    stalled = train(project.spec("grpo", changes | {"expect.max_stall": 4}, name="stall.yaml")).verify()
    assert (stalled.rules("fail"), stalled.json["updates"]["steps"]) == ({"updates-continue"}, 6)


@pytest.mark.parametrize(
    ("statement", "rule", "steps"),
    [
        ("model.requires_grad_(False)", "optimizer-holds-parameters", 0),
        (
            "trainer.optimizer = torch.optim.SGD(copy.deepcopy(model).parameters(), 3e-3)",
            "optimizer-holds-parameters",
            0,
        ),
        ("model.model.norm.weight.register_hook(lambda grad: grad * float('nan'))", "training-finite", 1),
        ("trainer.args.learning_rate = 1e-6", "setting-took-effect", 0),
        ("trainer.accelerator.state._mixed_precision = 'bf16'", "setting-took-effect", 0),
    ],
)
def test_a_trainer_that_is_not_the_contracts_is_stopped(project, statement, rule, steps):
    run = train(project.spec("sft", LONG), before=tampering(statement))
    result = run.verify()
    assert (result.code, result.rules("fail"), result.json["updates"]["steps"]) == (1, {rule}, steps)
    assert "Traceback" not in run.log


def test_an_adapter_whose_b_is_frozen_has_no_gradient(project):
    freeze = "[p.requires_grad_(False) for name, p in model.named_parameters() if 'lora_B' in name]"
    result = train(project.spec("sft", LONG | {"lora.rank": 2}), before=tampering(freeze)).verify()
    assert "the gradient was zero" in result.json["summary"]


OVERFLOWS = (
    "trainer.accelerator.scaler = torch.amp.GradScaler('cpu'); trainer.accelerator.native_amp = True; "
    "trainer.accelerator.unscale_gradients = lambda: trainer.accelerator.scaler.unscale_(trainer.optimizer.optimizer); "
    "model.model.norm.weight.register_hook(lambda g: g * float('inf') if trainer.state.global_step in {} else g)"
)


def test_steps_that_a_loss_scaler_skips_are_not_applied(project):
    run = train(project.spec("sft", {"train.steps": 6}), before=tampering(OVERFLOWS.format((0, 2, 3))))
    assert run.verified().json["updates"] == {"steps": 6, "applied": 3, "effective": 3}


def test_gradients_that_stay_not_finite_stop_the_run(project):
    result = train(project.spec("sft", LONG), before=tampering(OVERFLOWS.format("range(2, 99)"))).verify()
    assert (result.rules("fail"), result.json["updates"]["steps"]) == ({"training-finite"}, 5)


def test_one_rank_where_two_were_asked_is_stopped(project):
    alone = "[os.environ.pop(name) for name in ('WORLD_SIZE', 'LOCAL_RANK', 'LOCAL_WORLD_SIZE')]\n"
    run = train(
        project.spec("sft", {"target.devices_per_node": 2}), before=alone + "int(os.environ['RANK']) and os._exit(0)"
    )
    assert "target.devices_per_node" in {finding["field"] for finding in run.verify().findings("fail")}
    assert run.record.steps == []


def test_a_reward_that_raises_is_named_with_its_line(project):
    run = train(project.spec("grpo", reward("raises")))
    (finding,) = run.verify().findings("fail")
    line = (project / "rewards.py").read_text().splitlines().index('    raise ValueError("bad row")') + 1
    assert (finding["message"], finding["line"]) == ("`raises` raised ValueError: bad row", line)
    assert "Traceback" not in run.log
    assert "Traceback" in (run.folder / "error.txt").read_text()


def test_no_secret_reaches_the_run_folder(project):
    secrets = {"HF_TOKEN": "hf_" + "x1" * 17, "WANDB_API_KEY": "0123456789abcdef" * 2 + "01234567"}
    project.write("rewards.py", "import os\ndef odd(**kwargs):\n    raise KeyError(os.environ['WANDB_API_KEY'])\n")
    runs = [train(project.spec(m, {"train.save_every": 4}, name=f"{m}.yaml"), env=secrets) for m in ("sft", "grpo")]
    assert "[redacted]" in runs[1].verify().json["summary"]
    content = b"".join(path.read_bytes() for run in runs for path in run.folder.rglob("*") if path.is_file())
    assert not any(secret.encode() in content for secret in secrets.values())


def test_a_base_whose_generation_config_cannot_be_saved_still_trains(project):
    project.write("base/generation_config.json", '{"temperature": 0.6, "eos_token_id": 1}')
    assert train(project.spec("sft")).verified().json["updates"]["effective"] == 4


def test_the_log_shows_effective_updates_and_audit_agrees(project):
    run = train(project.spec("sft", {"train.warmup_steps": 1}))
    assert "(the learning rate was 0)" in run.log
    assert "step 4/4  effective 3" in run.log
    assert expspec("audit", run.folder, "--json").json["updates"] == {"steps": 4, "applied": 4, "effective": 3}
