"""Small environments for the tiny models, and specs that train in them."""

STAIRS = '''
import os
import random

from PIL import Image


class Stairs:
    """An action that starts with an odd word climbs one stair, and any other goes one down."""

    def __init__(self, hints=(), prompt_profile="w0", pictures=False, score_only=False):
        self.profile, self.hints, self.pictures, self.score_only = prompt_profile, hints, pictures, score_only

    def reset(self, seed=None, options=None):
        if options["top"] < 1:
            raise ValueError("no stairs")
        self.top, self.at, self.shade = options["top"], 0, random.Random(seed).randrange(100)
        goal = " ".join([self.profile, *(row["hint"] for row in self.hints)])
        return self.view(), {"goal": goal, "score_only": self.score_only}

    def step(self, action, to_pixels=None):
        if os.environ.get("BREAK") == "always" or (os.environ.get("BREAK") == "tall" and self.top == 3):
            raise OSError("the emulator is gone")
        if self.pictures:
            to_pixels(1, 1)
        self.at = self.at + 1 if sum(action.encode()) % 2 else max(0, self.at - 1)
        done = self.at == self.top
        return self.view(), float(done), done, False, {"height": self.at}

    def potential(self):
        return 0.25 + self.at / self.top

    def view(self):
        if self.pictures and self.top != 1:
            return {"text": f"w{self.at}", "image": Image.new("RGB", (32, 32), (self.shade, 60 * self.at, 200))}
        return f"w{self.at}"
'''
CHANGES = {
    "data.train": {"path": "tasks.jsonl"},
    "grpo.rewards": ...,
    "grpo.group_size": 4,
    "grpo.max_completion_tokens": 3,
    "grpo.environment": {"function": "stairs.py:Stairs", "max_steps": 4, "history": 1},
    "train.steps": 2,
    "trl.pad_to_multiple_of": None,
}


def tasks(count=6):
    return [{"top": 1 + index % 3, "kind": "ab"[index % 2], "number": index} for index in range(count)]


def agent_spec(project, changes=None, *, name="agent.yaml"):
    """A pinned GRPO spec that trains in `Stairs`. Files that the test has written already are kept."""
    if not (project / "stairs.py").exists():
        project.write("stairs.py", STAIRS)
    if not (project / "tasks.jsonl").exists():
        project.rows("tasks.jsonl", tasks())
    return project.spec("grpo", CHANGES | (changes or {}), name=name)


def episodes(run):
    return [episode for event in run.record.events("episodes") for episode in event["episodes"]]
