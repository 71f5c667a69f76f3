"""Runs of each kind that a report, a card or an attestation must describe. Each is trained once."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from support.heldout import held_out_rows
from support.project import Project
from support.runs import killed_at, train

MARKUP = (
    '</title></style><img src="x.png" onerror="console.error(1)"><script>console.error(2)</script> `a` **b** | &lt;'
)
LEARNABLE = """
def low(completion_ids, trainer_state, **kwargs):
    dead = trainer_state.global_step in (3, 4, 11)
    return [float(dead or 8 <= ids[0] < 20) for ids in completion_ids]
"""
_LEARNS = {
    "train.steps": 16,
    "train.learning_rate": 0.02,
    "grpo.max_completion_tokens": 2,
    "grpo.rewards": [{"function": "learnable.py:low"}],
    "data.eval": {"path": "held.jsonl"},
    "eval": {"every": 8, "category": "kind", "id": "name", "temperature": 1},
}
_CONSTANT = {"grpo.rewards": [{"function": "rewards.py:constant"}], "train.steps": 3}
KINDS = {
    "improved": ("grpo", _LEARNS | {"name": MARKUP, "description": f"{MARKUP}\n---\n# two"}, ""),
    "adapter": ("sft", {"lora.rank": 2, "data.train.licence": "MIT", "data.train.labeller": "a model"}, ""),
    "no-op": ("grpo", _CONSTANT | {"data.eval": {"path": "held.jsonl"}}, ""),
    "decayed": ("grpo", _CONSTANT | {"train.weight_decay": 0.1}, ""),
    "stopped": ("grpo", _CONSTANT | {"expect.patience": 2}, ""),
    "killed": ("sft", {}, killed_at(2)),
    "crashed": ("sft", {}, "import trl\ntrl.SFTTrainer.__init__ = lambda *a, **k: open('/no/such/folder/x.txt')"),
}


@dataclass(frozen=True)
class Runs:
    project: Project

    @classmethod
    def of(cls, top, model):
        project = Project.create(top / "my project", model)
        project.write("learnable.py", LEARNABLE)
        project.rows("held.jsonl", held_out_rows(24))
        return cls(project)

    def __getitem__(self, kind) -> Path:
        folder = self.project / f"{kind}-run"
        if not folder.exists():
            method, changes, before = KINDS[kind]
            train(self.project.spec(method, changes, name=f"{kind}.yaml"), before=before)
        return folder

    def copy(self, kind, top):
        return Path(shutil.copytree(self[kind], top / "run"))
