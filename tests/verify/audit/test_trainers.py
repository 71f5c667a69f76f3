"""Real TRL runs that expspec did not launch, with several constants, logging intervals and loss settings."""

import random

import pytest

from expspec.verify.audit import audit
from support.tensors import messages, statuses

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
peft = pytest.importorskip("peft")


def odd(completion_ids, **kwargs):
    return [sum(token % 2 for token in ids) / 8 for ids in completion_ids]


def rare(completion_ids, **kwargs):
    return [float(ids[0] % 8 == 1) for ids in completion_ids]


def constant(value):
    def reward(completions, **kwargs):
        return [value] * len(completions)

    return reward


def by_prompt(factor):
    def reward(number, **kwargs):
        return [factor * (1 + n % 7) for n in number]

    return reward


def first_step_only(completion_ids, trainer_state, **kwargs):
    return odd(completion_ids) if trainer_state.global_step == 0 else [0.0] * len(completion_ids)


def rows(count=64):
    words = random.Random(0)
    for number in range(count):
        prompt = " ".join(f"w{words.randrange(56)}" for _ in range(5))
        yield {"prompt": prompt, "completion": " w1 w2 w3", "number": number}


def train(model, out, reward=None, lora=False, every=1, **settings):
    common = {"output_dir": str(out), "use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    common |= {
        "max_steps": 12,
        "learning_rate": 3e-3,
        "logging_steps": every,
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    parts = {"train_dataset": datasets.Dataset.from_list(list(rows()))}
    if lora:
        parts["peft_config"] = peft.LoraConfig(r=4, target_modules="all-linear")
    if reward:
        common |= {"per_device_train_batch_size": 16, "num_generations": 8, "max_completion_length": 8}
        trainer = trl.GRPOTrainer(str(model), reward, trl.GRPOConfig(**common | settings), **parts)
    else:
        trainer = trl.SFTTrainer(str(model), trl.SFTConfig(**common | settings), **parts)
    trainer.train()
    trainer.save_model()
    trainer.save_state()
    return audit(out, model)


@pytest.mark.parametrize("every", [1, 5])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"lora": True, "warmup_steps": 3},
        {"reward": odd, "beta": 0.04, "num_iterations": 2},
        {"reward": odd, "lora": True, "loss_type": "dr_grpo", "scale_rewards": "none", "learning_rate": 1e-5},
        {"reward": odd, "lora": True, "loss_type": "grpo", "beta": 0.04, "steps_per_generation": 2},
        {"reward": [rare, constant(0.35)], "seed": 3},
    ],
)
def test_healthy(tiny_model, tmp_path, settings, every):
    report = train(tiny_model, tmp_path, every=every, **settings)
    assert statuses(report) == {}, messages(report)


@pytest.mark.parametrize("every", [1, 5])
@pytest.mark.parametrize(
    "settings",
    [
        {"learning_rate": 0.0},
        {"reward": constant(0.7)},
        {"reward": constant(-12.3), "per_device_train_batch_size": 12, "num_generations": 6},
        {"reward": constant(0.35), "beta": 0.04, "num_iterations": 2},
        {"reward": constant(0.35), "scale_rewards": "none"},
        {"reward": constant(None), "beta": 0.04},
        {"reward": by_prompt(1), "beta": 0.04},
        {"reward": by_prompt(1), "scale_rewards": "batch", "weight_decay": 0.1},
        {"reward": by_prompt(0.35)},
        {"reward": by_prompt(0.11), "lora": True},
        {"reward": by_prompt(0.35), "scale_rewards": "batch"},
        {"reward": by_prompt(3.3), "scale_rewards": "none"},
        {"reward": by_prompt(3.3)},
    ],
)
def test_dead(tiny_model, tmp_path, settings, every):
    report = train(tiny_model, tmp_path, every=every, **settings)
    assert statuses(report).get("log-shows-signal") == "fail", report.summary


@pytest.mark.parametrize("every", [1, 5])
def test_rounding_error_under_a_kl_term_does_not_pass(tiny_model, tmp_path, every):
    assert train(tiny_model, tmp_path, by_prompt(0.35), every=every, beta=0.04).verdict == "unverified"


@pytest.mark.parametrize("every", [1, 4])
@pytest.mark.parametrize("beta", [0.0, 0.04])
def test_one_step_with_signal(tiny_model, tmp_path, every, beta):
    report = train(tiny_model, tmp_path, first_step_only, every=every, beta=beta)
    health = {"groups-have-signal": "warn", "reward-fires": "warn"} if every == 1 else {}
    assert statuses(report) == {"log-shows-steady-signal": "warn", **health}
