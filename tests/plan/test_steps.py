"""The plan's arithmetic against the real trainer's."""

import json
import random

import pytest
import torch
from transformers import get_scheduler

from expspec import api
from expspec.plan.arguments import trainer_arguments
from expspec.plan.batch import splits
from expspec.plan.steps import learning_rate, warmup_steps
from expspec.plan.validation import validate
from support.project import pairs, prompts
from support.runs import in_ranks

# Each case goes through the trainer's real loop; only the forward and backward passes are left out.
COUNT = """
import json, datasets, torch, trl
from support.project import pairs, prompts
counts = []
for method, rows, arguments in json.loads(Path(CASES).read_text()):
    config, trainer, data = (trl.GRPOConfig, trl.GRPOTrainer, prompts) if method == "grpo" else (trl.SFTConfig, trl.SFTTrainer, pairs)
    rewards = {"reward_funcs": lambda **_: []} if method == "grpo" else {}
    args = config(output_dir=CASES + ".out", **arguments)
    trainer = trainer(MODEL, args=args, train_dataset=datasets.Dataset.from_list(data(rows)), **rewards)
    trainer.training_step = lambda *_: torch.zeros(())
    counts.append(trainer.train().global_step)
Path(CASES + ".counts").write_text(json.dumps(counts))
"""  # noqa: E501


def random_case(draw, ranks):
    method, micro = draw.choice(["sft", "grpo"]), draw.choice([1, 2, 4])
    batch = micro * ranks * draw.randint(1, 3)
    changes = {"train.steps": ..., "train.epochs": draw.choice([0.3, 1, 1.5, 2, 2.7]), "train.batch_size": batch}
    changes |= {"target.devices_per_node": ranks, "target.micro_batch_size": micro}
    if method == "sft":
        rows = draw.randint(micro * ranks, 40)
        return method, rows, changes | {"trl.dataloader_drop_last": draw.random() < 0.3}
    group = draw.choice([2, 3, 4])
    per_rollout = draw.choice([n for n in range(1, 2 * batch + 1) if n * group % batch == 0][:3])
    changes |= {
        "grpo.group_size": group,
        "grpo.prompts_per_rollout": per_rollout,
        "grpo.iterations": draw.randint(1, 2),
    }
    return method, draw.randint(per_rollout, 3 * per_rollout + 2), changes


@pytest.mark.parametrize(("ranks", "count"), [(1, 40), (2, 20)])
def test_the_planned_step_count_is_the_real_trainers(project, ranks, count):
    draw, cases, planned = random.Random(ranks), [], []
    for _ in range(count):
        method, rows, changes = random_case(draw, ranks)
        project.rows("rows.jsonl", (prompts if method == "grpo" else pairs)(rows))
        draft, report = validate(api.load(project.spec(method, changes | {"data.train.path": "rows.jsonl"})))
        assert report.verdict == "pass", report.findings
        cases.append((method, rows, trainer_arguments(draft.spec, draft.batch)))
        planned.append(draft.steps)
    path, log = project.write("cases.json", json.dumps(cases)), project / "log"
    source = f"CASES, MODEL = {str(path)!r}, {str(project / 'base')!r}\n{COUNT}"
    assert in_ranks(source, log, ranks) == [0] * ranks, log.read_text()[-3000:]
    assert json.loads((project / "cases.json.counts").read_text()) == planned
    assert len(set(planned)) > 5


@pytest.mark.parametrize("warmup", [{}, {"train.warmup_steps": 3}, {"train.warmup_ratio": 0.21}])
@pytest.mark.parametrize(
    ("schedule", "options"),
    [
        ("linear", {}),
        ("constant", {}),
        ("constant_with_warmup", {}),
        ("cosine", {}),
        ("cosine_with_min_lr", {"min_lr_rate": 0.1}),
        ("cosine_with_min_lr", {"min_lr": 1e-4}),
        ("cosine_with_restarts", {"num_cycles": 2}),
        ("polynomial", {"power": 2}),
        ("inverse_sqrt", {}),
    ],
)
def test_the_planned_rates_are_the_real_schedulers(shared_project, schedule, options, warmup):
    changes = {"train.steps": 17, "train.schedule": schedule, "trl.lr_scheduler_kwargs": options} | warmup
    spec = api.load(shared_project.spec("sft", changes, pin=False)).spec
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=spec.train.learning_rate)
    name = trainer_arguments(spec, splits(spec)[0])["lr_scheduler_type"]
    scheduler = get_scheduler(name, optimizer, warmup_steps(spec, 17), 17, scheduler_specific_kwargs=options)
    for step in range(1, 18):
        assert learning_rate(spec, step, 17) == pytest.approx(optimizer.param_groups[0]["lr"], rel=1e-9)
        optimizer.step()
        scheduler.step()
