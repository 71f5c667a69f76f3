"""Teachers for the tiny models, and listening to what a trainer's loss is given."""

import shutil

from support.project import prompts

TEACHERS = {
    "data.train.path": "routed.jsonl",
    "grpo.teachers": {"desktop": {"path": "desktop"}, "mobile": {"path": "mobile", "serves": ["phone"], "weight": 0.5}},
    "grpo.routing.column": "platform",
    "grpo.group_size": 2,
    "grpo.prompts_per_rollout": 4,
}
CAPTURE = """
import torch, trl
_loss = trl.GRPOTrainer._compute_loss
def _compute_loss(self, model, inputs):
    loss = _loss(self, model, inputs)
    name = f"batch-{self._step:03}-{self.accelerator.process_index}.pt"
    torch.save({**inputs, "loss": loss.detach()}, Path(self.args.output_dir) / name)
    return loss
trl.GRPOTrainer._compute_loss = _compute_loss
"""


def perturbed(base, folder, seed, scale=0.05):
    """A copy of a model with seeded noise on its weights, saved in fp32."""
    import torch
    from safetensors.torch import load_file, save_file

    shutil.copytree(base, folder)
    generator = torch.Generator().manual_seed(seed)
    weights = load_file(base / "model.safetensors")
    noisy = {name: w.float() + scale * torch.randn(w.shape, generator=generator) for name, w in weights.items()}
    save_file(noisy, folder / "model.safetensors", {"format": "pt"})


def with_teachers(project, rows=None):
    """Adds what TEACHERS names. Even rows are the desktop's."""
    for seed, name in enumerate(("desktop", "mobile")):
        perturbed(project / "base", project / name, seed)
    rows = rows or prompts(16)
    project.rows("routed.jsonl", [row | {"platform": ("desktop", "phone")[i % 2]} for i, row in enumerate(rows)])
    return project


def batches(run, rank="*"):
    """What CAPTURE kept, in order of the passes."""
    import torch

    return [torch.load(file) for file in sorted(run.folder.glob(f"batch-*-{rank}.pt"))]
