"""The trainer over episodes against plain TRL, and against log-probabilities taken turn by turn."""

import random
import types

import pytest
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from expspec.core.errors import RuleViolation
from expspec.features.agents.runtime import logprobs as passes
from expspec.features.agents.runtime import trainer as episodic
from expspec.features.agents.runtime.encoding import Encoder
from expspec.features.agents.runtime.environments import Environments
from expspec.features.agents.runtime.rollout import RolloutRunner
from expspec.runtime.compat.trainer import compose
from expspec.runtime.hooks import SIGNAL
from expspec.spec.environment import Environment, Shaping
from support.agents import STAIRS
from support.cli import SHARED, needs_shared
from support.vision import VISION_MODEL

QWEN = "runs/base_qwen3vl"
ROWS = [{"prompt": [{"role": "user", "content": "w9"}], "top": top} for top in (2, 3) for _ in range(4)]
exec(STAIRS, STAIRS_MODULE := {})


def made(kind, model, folder, rewards, **arguments):
    usual = {"num_generations": 4, "per_device_train_batch_size": 8, "max_completion_length": 4, "bf16": False}
    usual |= {"use_cpu": True, "report_to": [], "pad_to_multiple_of": None, "activation_checkpointing": False}
    config = GRPOConfig(str(folder), **(usual | arguments))
    trainer = kind(str(model), rewards, config, Dataset.from_list(ROWS))
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    return trainer


def agent(model, folder, *, history=None, shaping=None, pictures=False, scripted=True, **arguments):
    rewards = [episodic.environment, *([episodic.shaping] if shaping else [])]
    trainer = made(compose(GRPOTrainer, [episodic.EpisodeMixin]), model, folder, rewards, **arguments)
    section = Environment(function="stairs.py:Stairs", max_steps=4, history=history)
    environments = Environments(lambda: STAIRS_MODULE["Stairs"](pictures=pictures), section, sees_images=pictures)
    trainer.runner = RolloutRunner(environments, Encoder(trainer.processing_class))
    trainer.shaping, trainer.on_rollout = shaping, lambda outcomes: None
    chance = random.Random(1)

    def words(prompts, *_):
        """Whole turns of plain words, which come back from the chat template as the tokens that they were."""
        end = trainer._tokenizer.eos_token_id
        return [[*chance.choices(range(34, 60), k=chance.randint(1, 3)), end] for _ in prompts], None, None

    if scripted:
        trainer._generate_single_turn = words
    return trainer


def nudge(model):
    """Move the policy away from the one that sampled, so that ratios, clipping and the KL term all count."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.03 * torch.randn(parameter.shape, generator=generator)


def gradient(model, loss):
    loss.backward()
    flat = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
    model.zero_grad()
    assert flat.norm() > 1e-4
    return flat


def as_trl_appends(episodes):
    """Each episode as one growing sequence, with the environment's tokens masked."""
    sequences = {"prompt_ids": [], "completion_ids": [], "env_mask": [], "logprobs": None}
    for episode in episodes:
        first, last = episode.turns[0], episode.turns[-1]
        whole = last.prompt + last.completion
        mask = [0] * len(whole)
        for turn in episode.turns:
            assert whole[: len(turn.prompt + turn.completion)] == turn.prompt + turn.completion
            mask[len(turn.prompt) : len(turn.prompt + turn.completion)] = [1] * len(turn.completion)
        sequences["prompt_ids"].append(first.prompt)
        sequences["completion_ids"].append(whole[len(first.prompt) :])
        sequences["env_mask"].append(mask[len(first.prompt) :])
    return sequences


@pytest.mark.parametrize(
    "arguments",
    [
        {"loss_type": "dapo"},
        {"loss_type": "grpo", "beta": 0.1},
        {"loss_type": "dr_grpo", "scale_rewards": "none"},
        {"loss_type": "bnpo", "entropy_coef": 0.1, "temperature": 0.7},
        {"loss_type": "cispo"},
        {"loss_type": "luspo", "importance_sampling_level": "sequence"},
    ],
    ids=lambda arguments: arguments["loss_type"],
)
def test_with_a_long_window_the_loss_is_plain_trls(tiny_model, tmp_path, arguments):
    ours = agent(tiny_model, tmp_path, history=10, shaping=Shaping(), num_iterations=2, **arguments)
    rollout = ours._generate_and_score_completions(ROWS)
    played = rollout["episodes"]
    assert len({len(episode.turns) for episode in played}) > 1
    returns = [sum(e.rewards) + e.potentials[-1] - e.potentials[0] for e in played]
    plain = made(GRPOTrainer, tiny_model, tmp_path, [lambda **_: returns], num_iterations=2, **arguments)
    plain.rollout_func = lambda *_: as_trl_appends(played)
    theirs = plain._generate_and_score_completions([dict(row) for row in ROWS])
    assert torch.allclose(rollout["advantages"], theirs["advantages"], atol=1e-5)

    nudge(ours.model)
    nudge(plain.model)
    expected = plain.compute_loss(plain.model, theirs)
    wanted = gradient(plain.model, expected)
    for pass_size in (8, 3):
        ours.args.per_device_train_batch_size = pass_size
        loss = ours.compute_loss(ours.model, dict(rollout))
        assert loss.item() == pytest.approx(expected.item(), abs=1e-5)
        assert torch.allclose(gradient(ours.model, loss), wanted, atol=1e-5)


def turn_logps(trainer, turn):
    """From a forward pass over this turn alone."""
    inputs = {"input_ids": torch.tensor([turn.prompt + turn.completion])}
    if images := passes.images_of(turn.conversation):
        inputs |= trainer.processing_class.image_processor([images], return_tensors="pt")
        if "image_grid_thw" in inputs:
            inputs["mm_token_type_ids"] = (inputs["input_ids"] == trainer.model.config.image_token_id).long()
    logits = trainer.model(**inputs).logits[0, len(turn.prompt) - 1 : -1]
    return logits.log_softmax(dim=-1)[range(len(turn.completion)), turn.completion]


@pytest.mark.parametrize("kind", ["text", "images", pytest.param("qwen", marks=needs_shared(QWEN))])
def test_each_turn_is_trained_under_its_own_window_with_its_own_advantage(tiny_model, tmp_path, kind):
    if kind == "qwen":
        pytest.importorskip("torchvision")
    model = {"text": tiny_model, "images": VISION_MODEL, "qwen": SHARED / QWEN}[kind]
    pictures, settings = kind != "text", Shaping(gamma=0.5, credit="step")
    trainer = agent(model, tmp_path, history=1, shaping=settings, pictures=pictures, scale_rewards="none")
    rollout = trainer._generate_and_score_completions(ROWS)
    played = rollout["episodes"]
    assert max(len(turn.conversation) for episode in played for turn in episode.turns) == 3
    assert len(passes.split_into_segments(played)) == sum(max(1, len(episode.turns) - 1) for episode in played) > 8

    def to_go(episode, step):
        """Rewards from this step on, and the potentials' telescoped sum."""
        left = len(episode.turns) - step
        own = sum(0.5**k * reward for k, reward in enumerate(episode.rewards[step:]))
        return own + 0.5**left * episode.potentials[-1] - episode.potentials[step] if left > 0 else 0.0

    terms, taught = [], 0
    for row, episode in enumerate(played):
        for step, turn in enumerate(episode.turns):
            advantage = to_go(episode, step) - sum(to_go(other, step) for other in played[row // 4 * 4 :][:4]) / 4
            terms.append(-advantage * turn_logps(trainer, turn))
            taught += len(turn.completion) * (abs(advantage) > 1e-9)
    wanted = gradient(trainer.model, torch.cat(terms).mean())
    assert torch.allclose(gradient(trainer.model, trainer.compute_loss(trainer.model, rollout)), wanted, atol=1e-5)
    assert rollout[SIGNAL].sum() == taught


def test_sampled_tokens_are_kept_where_the_history_spells_them_otherwise(tiny_model, tmp_path):
    """An untrained model samples special tokens, and stops without ending its turn."""
    trainer = agent(tiny_model, tmp_path, scripted=False, num_iterations=2, mask_truncated_completions=True)
    rollout = trainer._generate_and_score_completions(ROWS)
    assert len(passes.split_into_segments(rollout["episodes"])) > 8
    for row, episode in enumerate(rollout["episodes"]):
        expected = torch.cat([turn_logps(trainer, turn) for turn in episode.turns])
        assert torch.allclose(rollout["old_per_token_logps"][row, : len(expected)], expected, atol=1e-5)
        ended = [turn.completion[-1] == 1 for turn in episode.turns for _ in turn.completion]
        assert rollout["tool_mask"][row, : len(ended)].bool().tolist() == ended


def test_a_template_that_changes_between_sampling_and_training_is_refused(tiny_model, tmp_path):
    trainer = agent(tiny_model, tmp_path)
    rollout = trainer._generate_and_score_completions(ROWS)
    trainer.processing_class.chat_template = "w3 " + trainer.processing_class.chat_template
    with pytest.raises(RuleViolation) as refusal:
        trainer.compute_loss(trainer.model, rollout)
    assert refusal.value.findings[0].rule == "turns-trained-as-seen"


def test_vllms_log_probabilities_reach_trls_correction(tiny_model, tmp_path):
    """A stand-in for vLLM that reports each token as twice as likely as the policy has it, which halves the loss."""
    trainer = agent(tiny_model, tmp_path, history=1, scripted=False, shaping=Shaping())

    def generate(prompts, **_):
        answers = [[8 + (index + len(prompt)) % 7, 1] for index, prompt in enumerate(prompts)]
        turns = [
            types.SimpleNamespace(prompt=p, completion=a, conversation=[])
            for p, a in zip(prompts, answers, strict=True)
        ]
        logprobs = [(turn_logps(trainer, turn) + torch.tensor(2.0).log()).unsqueeze(1).tolist() for turn in turns]
        return prompts, answers, logprobs, None, None

    trainer.use_vllm, trainer._last_loaded_step, trainer.vllm_importance_sampling_mode = True, -1, "token_truncate"
    trainer.vllm_generation = types.SimpleNamespace(generate=generate, sync_weights=lambda: None)
    rollout = trainer._generate_and_score_completions(ROWS)
    corrected = gradient(trainer.model, trainer.compute_loss(trainer.model, rollout))
    trainer.use_vllm = False
    assert torch.allclose(
        2 * corrected, gradient(trainer.model, trainer.compute_loss(trainer.model, rollout)), atol=1e-5
    )
