import json
import shutil

import pytest

from support.cli import expspec
from support.project import prompts
from support.teachers import TEACHERS, perturbed, with_teachers
from support.vision import TEXT_MODEL, image_rows, vision_project

ROUTED, COMPOSES = "rows-meet-their-teacher", "grpo-options-compose"
ENVIRONMENT = {"grpo.environment.function": "game.py:Game"}


@pytest.fixture(scope="module")
def school(shared_project):
    shared_project.write(
        "game.py", "class Game:\n    def reset(self, seed, options): ...\n    def step(self, action): ...\n"
    )
    return with_teachers(shared_project)


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    "changes",
    [
        TEACHERS,
        TEACHERS | {"grpo.rewards": []},
        TEACHERS | {"grpo.overlong.buffer_tokens": 8, "grpo.dynamic_sampling": {}},
        {"grpo.teachers.lone.path": "desktop"},
    ],
)
def test_healthy_specs_pass(school, changes):
    result = school.validate("grpo", changes)
    assert (result.code, result.findings("warn")) == (0, [])


@pytest.mark.parametrize(
    ("changes", "rule", "said"),
    [
        (TEACHERS | {"grpo.routing": ...}, ROUTED, "does not say which"),
        ({"grpo.routing.column": "platform"}, ROUTED, "no teacher to route to"),
        (TEACHERS | {"grpo.routing.column": "os"}, ROUTED, "16 rows have no `os`"),
        (TEACHERS | {"grpo.teachers.mobile.serves": []}, ROUTED, "8 rows have `platform` 'phone', which no teacher"),
        (TEACHERS | {"grpo.teachers.mobile.serves": ["phone", "desktop"]}, ROUTED, "Both `desktop` and `mobile`"),
        (TEACHERS | {"grpo.teachers.web.path": "mobile"}, ROUTED, "No row has a `platform` that `web` serves"),
        (TEACHERS | {"grpo.teachers.mobile.path": str(TEXT_MODEL)}, "teacher-reads-student", "of the student's"),
        ({"grpo.teachers.same.path": "base", "grpo.rewards": []}, "teacher-differs", "teaches nothing"),
        (TEACHERS | {"grpo.loss_type": "vespo"}, COMPOSES, "works per sequence"),
        (TEACHERS | {"trl.importance_sampling_level": "sequence"}, COMPOSES, "works per sequence"),
        (TEACHERS | {"trl.off_policy_mask_threshold": 0.5}, COMPOSES, "works per sequence"),
        (TEACHERS | ENVIRONMENT, COMPOSES, "episodes"),
        (ENVIRONMENT | {"grpo.overlong.buffer_tokens": 2}, COMPOSES, "episodes"),
        (ENVIRONMENT | {"grpo.dynamic_sampling": {}}, COMPOSES, "episodes"),
        ({"data.sampling": {}, "grpo.dynamic_sampling": {}}, COMPOSES, "prior"),
        ({"grpo.overlong.buffer_tokens": 9}, "overlong-penalty-applies", "longer than the longest"),
        (TEACHERS | {"grpo.rewards": [], "grpo.dynamic_sampling": {}}, "rollouts-filled", "no reward has"),
    ],
)
def test_doomed_specs_are_refused(school, changes, rule, said):
    (finding,) = school.validate("grpo", changes).findings("fail", rule)
    assert said in finding["message"] and finding["line"]


def test_a_stray_value_is_shown_at_its_row_and_numbers_route_as_text(school):
    school.rows("numbered.jsonl", [row | {"platform": 1 + i % 2 + (i == 5)} for i, row in enumerate(prompts(16))])
    changes = {"data.train.path": "numbered.jsonl", "grpo.teachers.desktop.serves": 1, "grpo.teachers.mobile.serves": 2}
    (finding,) = school.validate("grpo", TEACHERS | changes).findings("fail")
    assert (finding["file"].endswith("numbered.jsonl"), finding["line"], finding["observed"]) == (True, 6, "3")


def test_a_copy_of_the_student_is_known_by_value_and_may_stand_beside_a_reward(school):
    perturbed(school / "base", school / "widened", 0, scale=0)
    result = school.validate("grpo", {"grpo.teachers.same.path": "widened"})
    assert (result.code, result.rules("warn")) == (0, {"teacher-differs"})


def test_two_swapped_tokens_are_another_tokenizer(school):
    shutil.copytree(school / "desktop", school / "swapped")
    edit(school / "swapped/tokenizer.json", lambda content: content["model"]["vocab"].update(w0=9, w1=8))
    (finding,) = school.validate("grpo", {"grpo.teachers.lone.path": "swapped"}).findings("fail")
    assert "2 tokens" in finding["message"] and "'w0' and 'w1'" in finding["message"]


def test_a_teacher_must_see_images_as_the_student_does(tmp_path):
    rows = [{"images": row["images"], "prompt": row["prompt"]} for row in image_rows(8)]
    school = with_teachers(vision_project(tmp_path / "project"), rows)
    assert school.validate("grpo", TEACHERS).code == 0
    edit(school / "mobile/processor_config.json", lambda content: content["image_processor"].update(image_std=[1] * 3))
    result = school.validate("grpo", TEACHERS | {"grpo.teachers.desktop.path": str(TEXT_MODEL)})
    blind, other = (finding["message"] for finding in result.findings("fail", "teacher-reads-student"))
    assert "no vision tower" in blind and "image_std" in other


def test_what_cannot_be_read_offline_is_deferred(school):
    hub = {"repo": "org/model", "revision": "a" * 40}
    spec = school.spec("grpo", TEACHERS | {"grpo.teachers.desktop": hub, "data.train": hub | {"repo": "org/rows"}})
    result = expspec("validate", spec, "--offline", "--json")
    assert result.code == 0 and {ROUTED, "teacher-reads-student"} <= result.rules("deferred")
