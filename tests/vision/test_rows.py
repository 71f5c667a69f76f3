"""The ways in which rows hold images, and the rules on them before launch."""

import base64

import pytest

from expspec.core.errors import RuleViolation
from expspec.plan.vision import part_of
from expspec.sources.images import placed
from expspec.sources.parts import lifted
from support.cli import expspec
from support.project import pairs
from support.vision import TEXT_MODEL, image_rows, png

RED, BLUE, PLACE = "images/red.png", "images/blue.png", {"type": "image"}
DATA_URL = "data:image/png;base64," + base64.b64encode(png("red")).decode()


def text(words):
    return {"type": "text", "text": words}


def user(content):
    return [{"role": "user", "content": content}]


@pytest.mark.parametrize(
    ("row", "images", "parts"),
    [
        ({"image": RED, "prompt": "a"}, [RED], [PLACE, text("a")]),
        ({"images": [RED, BLUE], "prompt": user("a")}, [RED, BLUE], [PLACE, PLACE, text("a")]),
        (
            {"images": [RED, BLUE], "prompt": user("a<image>b<image>")},
            [RED, BLUE],
            [text("a"), PLACE, text("b"), PLACE],
        ),
        ({"images": [RED], "prompt": user([text("a"), PLACE])}, [RED], [text("a"), PLACE]),
        ({"images": [RED], "prompt": user([text("a")])}, [RED], [PLACE, text("a")]),
        ({"image": {"bytes": png("red"), "path": "x.png"}, "prompt": "a"}, [png("red")], [PLACE, text("a")]),
        ({"image": DATA_URL, "prompt": "a"}, [png("red")], [PLACE, text("a")]),
        ({"prompt": user([text("a"), {"type": "image", "image": RED}])}, [RED], [text("a"), PLACE]),
        ({"prompt": user([{"type": "image_url", "image_url": {"url": DATA_URL}}])}, [png("red")], [PLACE]),
        (
            {"image": RED, "prompt": user([PLACE | {"text": None}, text("a") | {"image": None}])},
            [RED],
            [PLACE, text("a")],
        ),
        ({"images": None, "prompt": "the <image> element"}, [], [text("the <image> element")]),
    ],
)
def test_each_form_becomes_a_list_of_images_and_their_places(shared_project, row, images, parts):
    result = placed(lifted(row), shared_project / "rows.jsonl", 1)
    assert result["images"] == [shared_project / image if isinstance(image, str) else image for image in images]
    assert result["prompt"] == user(parts)
    assert "image" not in result


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"images": [RED, BLUE], "prompt": user("<image>")}, "2 images, and `prompt` has 1 place"),
        ({"images": [], "prompt": user([PLACE])}, "0 images, and `prompt` has 1 place"),
        ({"image": "python:3.11", "prompt": "a"}, "no such file"),
        ({"images": [7], "prompt": "a"}, "neither a path nor"),
        ({"image": "data:image/png;base64,%%", "prompt": "a"}, "is not valid base64"),
        ({"image": RED, "prompt": user([{"type": "image", "image": BLUE}])}, "both in a column and in its messages"),
        ({"image": RED, "prompt": "a", "completion": [{"role": "assistant", "content": [PLACE]}]}, "outside a user's"),
    ],
)
def test_a_row_whose_images_cannot_be_placed_is_refused_with_its_line(shared_project, row, said):
    with pytest.raises(RuleViolation, match=said) as refusal:
        placed(lifted(row), shared_project / "rows.jsonl", 7)
    assert refusal.value.findings[0].line == 7


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1\n"], ids=["empty", "LFS"])
def test_a_file_that_holds_no_image_is_refused_before_launch(project, content):
    project.write("images/green.png", content)
    (finding,) = project.validate("sft").findings("fail")
    assert (finding["rule"], finding["line"]) == ("images-usable", 2)


def test_the_pin_covers_an_image_that_a_message_names(project):
    project.rows("prompts.jsonl", [{"prompt": user([{"type": "image", "image": RED}])}] * 4)
    spec = project.spec("grpo")
    assert expspec("validate", spec).code == 0
    project.write(RED, png("blue"))
    assert expspec("validate", spec, "--json").rules("fail") == {"pin-holds"}


@pytest.mark.parametrize(
    ("changes", "rule", "field"),
    [
        ({"model.path": str(TEXT_MODEL)}, "model-sees-images", "data.train"),
        ({"model.path": str(TEXT_MODEL), "data.train.path": "text.jsonl", "vision": {}}, "model-sees-images", "vision"),
        ({"sft.packing": True}, "settings-agree", "sft.packing"),
        ({"trl.truncation_mode": "keep_end"}, "settings-agree", "trl.truncation_mode"),
        ({"vision": {"min_pixels": 9, "max_pixels": 8}}, "pixel-limits-apply", "vision.min_pixels"),
        ({"vision.min_pixels": 1024}, "pixel-limits-apply", "vision.min_pixels"),
        ({"vision.tower": "trained", "data.train.path": "text.jsonl"}, "vision-parts-as-asked", "vision.tower"),
        ({"vision.tower": "trained", "lora.targets": ["gate_proj"]}, "vision-parts-as-asked", "vision.tower"),
        ({"vision.tower": "frozen", "lora.train_fully": ["connector"]}, "vision-parts-as-asked", "vision.tower"),
        ({"vision.tower": "frozen", "lora.targets": ["fc1"]}, "lora-targets-match", "lora.targets"),
    ],
)
def test_settings_that_could_not_take_effect_are_refused(project, changes, rule, field):
    project.rows("text.jsonl", pairs(8))
    assert (rule, field) in {(f["rule"], f["field"]) for f in project.validate("sft", changes).findings("fail")}


def test_healthy_settings_pass(project):
    project.rows("pairs.jsonl", [*image_rows(4), *pairs(4)])
    vision = {"max_pixels": 1024, "tower": "frozen", "projector": "trained"}
    result = project.validate("sft", {"vision": vision, "lora": {}})
    assert (result.code, result.findings("warn")) == (0, [])
    assert "images-usable" in result.rules("pass")
    (targets,) = result.findings("pass", "lora-targets-match")
    assert (targets["observed"]["language_model"], targets["observed"]["vision"]) == (14, 1)


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("model.visual.blocks.0.attn.qkv", "tower"),
        ("visual.patch_embed.proj.weight", "tower"),
        ("model.visual.merger.linear_fc1", "projector"),
        ("base_model.model.model.visual.deepstack_merger_list.0.norm.bias", "projector"),
        ("model.vision_tower.vision_model.encoder.layers.0.mlp.fc1", "tower"),
        ("model.multi_modal_projector.mm_input_projection_weight", "projector"),
        ("model.connector.modality_projection.proj", "projector"),
        ("model.language_model.layers.0.mlp.up_proj", None),
        ("model.visualiser.weight", None),
    ],
)
def test_modules_are_told_apart_by_name(name, part):
    assert part_of(name) == part
