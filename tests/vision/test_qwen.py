"""Real runs of a tiny Qwen3-VL, whose processor needs torchvision."""

import json
import shutil

import pytest

from support.cli import SHARED, needs_shared
from support.project import pairs
from support.runs import train
from support.vision import image_rows, png

pytestmark = [pytest.mark.slow, needs_shared("runs/base_qwen3vl")]


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        ("sft", {"vision.tower": "frozen", "vision.projector": "trained"}),
        ("sft", {"vision.tower": "trained", "vision.projector": "frozen", "lora": {}}),
        ("grpo", {"vision.tower": "frozen", "lora": {}, "grpo.group_size": 4, "target.micro_batch_size": 1}),
    ],
)
def test_limits_and_parts_hold_for_qwen(project, method, changes):
    pytest.importorskip("torchvision")
    shutil.copytree(SHARED / "runs/base_qwen3vl", project / "qwen")
    project.write("images/red.png", png("red", (640, 640)))
    rows = [{k: v for k, v in row.items() if method == "sft" or k != "completion"} for row in image_rows(3) + pairs(1)]
    project.rows("rows.jsonl", rows)
    changes |= {"model.path": "qwen", "data.train.path": "rows.jsonl", "vision.max_pixels": 96 * 96}
    run = train(project.spec(method, changes))
    assert len(run.verified().findings("pass", "vision-parts-as-asked")) == 2
    saved = json.loads((run.folder / "model" / "processor_config.json").read_text())
    assert saved["image_processor"]["size"]["longest_edge"] == 96 * 96
