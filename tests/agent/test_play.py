"""The protocol, the window and the coordinates, without training."""

import asyncio
import math

import numpy as np
import pytest
from PIL import Image
from transformers import AutoModelForCausalLM, AutoProcessor, AutoTokenizer, GenerationConfig

from expspec.features.agents.runtime.encoding import Encoder, synced
from expspec.features.agents.runtime.environments import Environments, to_pixels
from expspec.features.agents.runtime.episode import Episode, Observation, Turn, conversation_of, images_of
from expspec.features.agents.runtime.heldout import run_held_out_rows
from expspec.features.agents.runtime.rollout import RolloutRunner
from expspec.spec.environment import Environment
from support.vision import TEXT_MODEL, VISION_MODEL


def section(**settings):
    return Environment(function="any.py:Any", **settings)


class Echo:
    """Returns what its task says."""

    closed = 0

    def reset(self, seed, options):
        self.task = options
        return options.get("reset", ("start", {"goal": "go"}))

    def step(self, action):
        return self.task.get("step", ("next", 0, False, False, {}))

    def potential(self):
        return self.task.get("potential", 0)

    def close(self):
        Echo.closed += 1


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(TEXT_MODEL)


def run(tokenizer, kind, tasks, *, max_prompt_tokens=None, sees_images=False, **settings):
    episodes = [Episode(task, 0) for task in tasks]
    runner = RolloutRunner(
        Environments(kind, section(**settings), sees_images=sees_images), Encoder(tokenizer), max_prompt_tokens
    )
    runner.run(episodes, lambda prompts: ([[*tokenizer.encode("ok"), 1]] * len(prompts.ids), None))
    return episodes


def at_turn_3(images=()):
    task = {"prompt": [{"role": "system", "content": "rules"}, {"role": "user", "content": "task"}]}
    seen = [Observation(f"screen {index}", images) for index in range(4)]
    return Episode(task, 0, "goal", seen, [Turn([], [], [], f"act {index}") for index in range(3)])


@pytest.mark.parametrize(
    ("history", "contents"),
    [
        (0, ["task\ngoal\nscreen 3"]),
        (1, ["task\ngoal\nscreen 2", "act 2", "screen 3"]),
        (None, ["task\ngoal\nscreen 0", "act 0", "screen 1", "act 1", "screen 2", "act 2", "screen 3"]),
    ],
)
def test_the_window_slides_and_the_goal_stays(history, contents):
    messages = conversation_of(at_turn_3(), history, "text-first")
    assert [message["content"] for message in messages] == ["rules", *contents]
    assert [message["role"] for message in messages[1:]] == (["user", "assistant"] * 4)[: len(contents)]


@pytest.mark.parametrize(("order", "kinds"), [("text-first", ["text", "image"]), ("image-first", ["image", "text"])])
def test_text_or_image_comes_first(order, kinds):
    messages = conversation_of(at_turn_3((Image.new("RGB", (4, 4)),)), 1, order)
    assert [[part["type"] for part in m["content"]] for m in messages if m["role"] == "user"] == [kinds, kinds]


def test_coordinates_run_from_the_first_pixel_to_the_last():
    phone = (1080, 2400)
    assert [to_pixels(n, n, phone, 999) for n in (0, 333, 999)] == [(0, 0), (360, 800), (1079, 2399)]
    assert to_pixels(1100, 0, phone, 999)[0] > 1079
    assert to_pixels(12.4, 700, phone, None) == (12, 700)


def test_an_episode_ends_by_the_environment_or_at_max_steps(tokenizer):
    tasks = [{"step": ("", 1, True, False, {})}, {"step": (None, 1, False, True, {})}, {}]
    ends = [(e.ending, len(e.turns), e.success) for e in run(tokenizer, Echo, tasks, max_steps=3)]
    assert ends == [("terminated", 1, True), ("truncated", 1, False), ("max_steps", 3, False)]


def test_an_episode_ends_before_it_outgrows_the_model(tokenizer):
    short, long = run(tokenizer, Echo, [{}, {"prompt": "x" * 40}], max_prompt_tokens=30)
    assert (short.ending, [len(turn.prompt) for turn in short.turns]) == ("context", [11, 21])
    assert "only 30 fit" in long.error


@pytest.mark.parametrize(
    ("task", "words"),
    [
        ({"reset": "start"}, "must return (observation, info)"),
        ({"step": ("next", 0, False, {})}, "must return (observation, reward, terminated, truncated, info)"),
        ({"step": ("next", math.nan, False, False, {})}, "the reward is nan"),
        ({"step": ("next", None, False, False, {})}, "the reward is None"),
        ({"potential": math.inf}, "the potential is inf"),
        ({"reset": ({"screenshot": 1}, {})}, "no `screenshot`"),
        ({"reset": (3, {})}, "not int"),
        ({"reset": (np.zeros((2, 2, 3), np.uint8), {})}, "reads only text"),
    ],
)
def test_a_breach_of_the_protocol_fails_its_own_episode_and_the_instance_is_closed(tokenizer, task, words):
    before = Echo.closed
    broken, healthy = run(tokenizer, Echo, [task, {}], max_steps=2)
    assert words in broken.error
    assert (broken.trained, len(healthy.trained), Echo.closed - before) == ([], 2, 1)


def test_a_screen_that_is_drawn_over_stays_as_it_was_seen():
    class Canvas:
        def reset(self, seed, options):
            self.screen = Image.new("RGB", (8, 8), "red")
            return self.screen, {}

        def step(self, action):
            self.screen.paste("blue", (0, 0, 8, 8))
            return {"text": "the page says <image>", "image": self.screen}, 0, False, False, {}

    episode, processor = Episode({}, 0), AutoProcessor.from_pretrained(VISION_MODEL)
    runner = RolloutRunner(Environments(Canvas, section(max_steps=2), sees_images=True), Encoder(processor))
    runner.run([episode], lambda prompts: ([[40, 1]], None))
    colours = [image.getpixel((0, 0)) for image in images_of(episode.turns[1].conversation)]
    assert colours == [(255, 0, 0), (0, 0, 255)]


def test_coroutines_of_different_episodes_run_at_the_same_time(tokenizer):
    class Remote(Echo):
        waiting = 0

        async def step(self, action):
            Remote.waiting += 1
            await asyncio.sleep(0)
            return "", Remote.waiting, True, False, {}

    assert [episode.rewards for episode in run(tokenizer, Remote, [{}] * 3)] == [[3.0]] * 3


def test_a_synchronous_environment_may_run_a_loop_of_its_own(tokenizer):
    class Driver(Echo):
        def step(self, action):
            return "", asyncio.run(asyncio.sleep(0, 2)), True, False, {}

    assert run(tokenizer, Driver, [{}])[0].rewards == [2.0]


@pytest.mark.parametrize(
    ("own", "other", "rows", "images"),
    [(0, (False, False), 0, 0), (0, (True, False), 1, 0), (1, (True, False), 1, 0), (1, (True, True), 2, 1)],
)
def test_a_rank_runs_the_layers_that_any_other_runs(own, other, rows, images):
    batch = synced([[{"role": "user", "content": "hi"}]] * own, lambda mine: [*mine, other])
    assert (len(batch), sum(len(images_of(messages)) for messages in batch)) == (rows, images)


def test_held_out_rows_score_by_success_and_a_broken_one_not_at_all(tokenizer):
    rows = [{"step": ("", 0.5, True, False, {"success": False, "partial": 0.5})}, {"reset": None}]
    rows.append({"step": ("", 1, True, False, {})})
    model, config = AutoModelForCausalLM.from_pretrained(TEXT_MODEL), GenerationConfig(max_new_tokens=3, eos_token_id=1)
    runner = RolloutRunner(Environments(Echo, section(), sees_images=False), Encoder(tokenizer))
    failed, broken, solved = run_held_out_rows(runner, model, config, rows, batch_size=2)
    assert (failed["score"], broken["score"], solved["score"]) == (0, None, 1)
    assert failed["extra"] == {"partial": 0.5, "turns": 1, "return": 0.5, "environment_errors": 0}
    assert broken["completion"].startswith("[environment error] `reset` must return")
