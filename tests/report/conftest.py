import json

import pytest

from support.outputs import Runs
from support.runs import train

HACKED = """
def greedy(completion_ids, **kwargs):
    return [ids.count(9) / 8 for ids in completion_ids]

def correct(completions, **kwargs):
    return [0.0] * len(completions)
"""


@pytest.fixture(scope="session")
def runs(tmp_path_factory, tiny_model):
    return Runs.of(tmp_path_factory.mktemp("outputs"), tiny_model)


@pytest.fixture(scope="session")
def hacked(runs):
    """A run that learns to repeat one word, and whose other reward never fires. It accepts its truncation."""
    runs.project.write("hacked.py", HACKED)
    changes = {
        "train.steps": 24,
        "train.learning_rate": 0.02,
        "grpo.rewards": [{"function": "hacked.py:greedy"}, {"function": "hacked.py:correct"}],
        "data.eval": {"path": "held.jsonl"},
        "expect.accept": {"completions-finish": "Answers are <b>meant</b> to fill the limit."},
    }
    return train(runs.project.spec("grpo", changes, name="hacked.yaml")).folder


@pytest.fixture
def grpo_log(tmp_path):
    """Writes TRL's log of 100 healthy steps, with the changes that a function of the step returns."""

    def write(changes=lambda step: {}):
        def entry(step):
            reward = 0.2 + 0.005 * step
            rewards = {"reward": reward + 1, "reward_std": 0.3, "frac_reward_zero_std": 0.1}
            rewards |= {"rewards/accuracy/mean": reward, "rewards/accuracy/std": 0.3}
            rewards |= {"rewards/format/mean": 1.0, "rewards/format/std": 0.0}
            completions = {"completions/mean_length": 200.0 - step, "completions/clipped_ratio": 0.05}
            rest = {"loss": 0.01, "grad_norm": 0.5, "learning_rate": 1e-6, "entropy": 0.8, "kl": 0.001 * step}
            return {"step": step} | rewards | completions | rest | changes(step)

        path = tmp_path / "outputs/trainer_state.json"
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps({"global_step": 100, "log_history": [entry(step) for step in range(1, 101)]}))
        return path

    return write
