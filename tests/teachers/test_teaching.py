import json
import math
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor
from trl.trainer.utils import add_fused_lm_head

from expspec.features.distillation.runtime.logprobs import as_sampled, some_rows, token_gaps
from support.engines import SHARDED, assert_same_training, spec_under
from support.fields import assert_every_field_is_noticed
from support.runs import at_step, killed_at, same_weights, train
from support.teachers import CAPTURE, TEACHERS, batches, perturbed, with_teachers
from support.vision import VISION_MODEL, image_rows, vision_project

FIRST_WORD = 8  # the id of w0
WEIGHTS = {"desktop": 1.0, "mobile": 0.5}


@pytest.fixture(scope="module")
def school(shared_project):
    return with_teachers(shared_project)


@pytest.fixture(scope="module")
def run(school):
    changes = {"grpo.temperature": 0.7, "train.save_every": 2, "target.micro_batch_size": 2, "train.steps": 3}
    return train(school.spec("grpo", TEACHERS | changes), before=CAPTURE)


def scores(model, prompt, completion, temperature=1.0, **images):
    """Each completion token's log-probability, from a plain forward pass over the one row."""
    with torch.no_grad():
        logits = model(torch.cat([prompt, completion])[None], **images).logits[0, len(prompt) - 1 : -1]
    if (never_sampled := getattr(model.config, "image_token_id", None)) is not None:
        logits[:, never_sampled] = -math.inf
    return (logits / temperature).log_softmax(-1).gather(1, completion[:, None])[:, 0]


def rows_of(passes):
    for batch in passes:
        for row, advantages in enumerate(batch["advantages"]):
            mask = batch["completion_mask"][row].bool()
            prompt = batch["prompt_ids"][row][batch["prompt_mask"][row].bool()]
            yield prompt, batch["completion_ids"][row][mask], advantages[mask]


def reward_parts(school, passes, temperature=1.0):
    """Each row's advantages less the term of the teacher that its prompt's number picks, by prompt."""
    names = ("base", *WEIGHTS)
    models = {name: AutoModelForCausalLM.from_pretrained(school / name, dtype=torch.float32) for name in names}
    groups = {}
    for prompt, completion, advantages in rows_of(passes):
        number = int(prompt[1]) - FIRST_WORD
        teacher = ("desktop", "mobile")[number % 2]
        gap = scores(models[teacher], prompt, completion, temperature)
        gap -= scores(models["base"], prompt, completion, temperature)
        assert gap.abs().max() > 0.01
        groups.setdefault(number, []).append((completion, advantages - WEIGHTS[teacher] * gap))
    assert {number % 2 for number in groups} == {0, 1}
    return groups


def test_the_term_worked_by_hand():
    teacher = torch.tensor([[0.5, 0.1, 0.9], [0.25, 0.5, 0.5]]).log()
    student = torch.tensor([[0.25, 0.4, 0.1], [0.25, 0.5, 0.5]]).log() + torch.tensor([[0.0], [1e-6]])
    gaps = token_gaps(teacher, student, torch.tensor([[1, 1, 0], [1, 1, 1]]), torch.float32)
    assert gaps[0].tolist() == pytest.approx([math.log(2), -math.log(4), 0])
    assert gaps[1].tolist() == [0, 0, 0]


def test_its_expected_gradient_is_that_of_the_reverse_kl():
    logits, teacher = torch.tensor([0.3, -1.0, 0.8], requires_grad=True), torch.tensor([0.7, 0.2, 0.1]).log()
    student = logits.log_softmax(0)
    gaps = token_gaps(teacher[:, None], student.detach()[:, None], torch.ones(3, 1), torch.float32)[:, 0]
    surrogate = -(student.exp().detach() * gaps * student).sum()
    kl = (student.exp() * (student - teacher)).sum()
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits, retain_graph=True) for loss in (surrogate, kl)))


def test_one_real_disagreement_in_a_long_row_is_not_rounding():
    gaps = torch.full((2, 1000), 0.02)
    gaps[1, 7] = 3.0
    kept = token_gaps(gaps, torch.zeros_like(gaps), torch.ones_like(gaps), torch.bfloat16)
    assert kept.any(dim=1).tolist() == [False, True]


def test_rows_keep_their_own_patches():
    grid = torch.tensor([[1, 1, 2], [1, 1, 1], [1, 1, 3]])
    rollout = {"prompt_ids": torch.arange(3)[:, None], "num_images": [2, 0, 1], "image_grid_thw": grid}
    rollout["pixel_values"] = torch.arange(6.0)[:, None]
    last = some_rows(rollout, [1, 2])
    assert (last["pixel_values"][:, 0].tolist(), last["image_grid_thw"].tolist()) == ([3, 4, 5], [[1, 1, 3]])
    assert list(some_rows(rollout, [1])) == ["prompt_ids"]


def test_each_advantage_is_the_rewards_plus_its_own_teachers_term(school, run):
    first_step = batches(run)[:4]
    for pair in reward_parts(school, first_step, 0.7).values():
        rewards = torch.tensor([float((completion % 2).sum()) / 8 for completion, _ in pair])
        expected = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
        for (_, rest), advantage in zip(pair, expected, strict=True):
            torch.testing.assert_close(rest, advantage.expand_as(rest), atol=1e-4, rtol=0)
    advantages = torch.cat([advantages for *_, advantages in rows_of(first_step)])
    assert run.record.steps[0].loss == pytest.approx(-float(advantages.mean()), abs=1e-5)


def test_verify_shows_who_met_whom(run):
    result = run.verified()
    teachers = result.json["teachers"]
    desktop = sum(int(prompt[1]) % 2 == 0 for prompt, *_ in rows_of(batches(run)))
    assert (teachers["desktop"]["rows"], teachers["mobile"]["rows"]) == (desktop, 24 - desktop)
    assert sum(total["taught_tokens"] for total in teachers.values()) == sum(s.signal for s in run.record.steps)
    assert "Each of 24 rows" in result.findings("pass", "rows-meet-their-teacher")[0]["message"]
    assert {"grpo.teachers.serves", "grpo.routing.column"} <= assert_every_field_is_noticed(run)


def test_a_record_without_the_meetings_does_not_pass(run, tmp_path):
    folder = shutil.copytree(run.folder, tmp_path / "run")
    lines = (folder / "record.jsonl").read_text().splitlines(keepends=True)
    kept = [line for line in lines if (json.loads(line)["event"], json.loads(line).get("step")) != ("teachers", 2)]
    (folder / "record.jsonl").write_text("".join(kept))
    assert type(run)(run.spec, folder, [], "").verify().rules("unverified") == {"rows-meet-their-teacher"}


def test_teachers_that_change_places_fail_verify(school):
    swap = "a, b = self.trainer.teachers.values(); a.model, b.model = b.model, a.model"
    run = train(school.spec("grpo", TEACHERS | {"train.steps": 2}, name="swap.yaml"), before=at_step(1, swap))
    result = run.verify()
    assert result.rules("fail") == {"rows-meet-their-teacher"}
    assert "At step 2, `" in result.json["summary"]


def test_teachers_alone_on_two_ranks_with_a_group_across_them(school):
    changes = {"grpo.rewards": ..., "grpo.prompts_per_rollout": 3, "target.devices_per_node": 2, "train.steps": 2}
    run = train(school.spec("grpo", TEACHERS | changes | {"seed": 1}, name="two.yaml"), before=CAPTURE)
    assert run.verified().json["updates"]["effective"] == 2
    passes = batches(run)
    rests = [rest for pair in reward_parts(school, passes[: len(passes) // 2]).values() for _, rest in pair]
    assert len(rests) == 6 and max(float(rest.abs().max()) for rest in rests) < 1e-4


@pytest.mark.parametrize(
    ("noise", "changes"),
    [
        (
            0,
            {
                "train.precision": "bf16-mixed",
                "train.weight_decay": 90,
                "grpo.rewards.0.function": "rewards.py:constant",
            },
        ),
        (1e-8, {"grpo.rewards": ..., "lora": {"dropout": 0.5}}),
    ],
    ids=["the starting model, from which the student drifts", "a model within rounding of it"],
)
def test_a_teacher_that_equals_the_student_gives_no_signal(project, noise, changes):
    perturbed(project / "base", project / "same", 0, noise)
    changes = {"grpo.teachers.same.path": "same", "grpo.group_size": 2, "expect.patience": 3, **changes}
    run = train(project.spec("grpo", changes))
    result = run.verify()
    assert (result.code, result.json["updates"]["effective"], len(run.record.steps)) == (1, 0, 3)
    assert "each teacher was the starting model or within rounding" in result.json["summary"]
    assert run.record.steps[0].grad_norm == 0


def test_a_token_that_is_never_sampled_gets_no_gradient():
    """Else a term that is negative on average sends the student's probability there, where no teacher sees it."""
    model = AutoModelForImageTextToText.from_pretrained(VISION_MODEL, dtype=torch.float32)
    add_fused_lm_head(model)
    ids, token = torch.tensor([[20, 21, 22, 23]]), model.config.image_token_id
    inputs = {"input_ids": ids, "labels": torch.tensor([[-100, -100, 22, 23]]), "fused_lm_head": True}

    def pull(forward):
        (gradient,) = torch.autograd.grad(forward(**inputs).log_probs.sum(), model.lm_head.weight)
        return gradient[token].abs().max()

    assert pull(as_sampled(model, [token])) < 1e-4 * pull(model)
    expected = [0.0, *scores(model, ids[0, :2], ids[0, 2:]).tolist()]
    assert as_sampled(model, [token])(**inputs).log_probs[0].tolist() == pytest.approx(expected, abs=1e-5)


def test_a_vision_teacher_sees_each_rows_own_images(tmp_path):
    rows = [
        {"images": row["images"][: i % 3], "prompt": [{"role": "user", "content": chr(ord("A") + i)}]}
        for i, row in enumerate(image_rows(6))
    ]
    school = with_teachers(vision_project(tmp_path / "project"), rows)
    changes = {"grpo.rewards": ..., "grpo.prompts_per_rollout": 6, "train.steps": 1, "target.micro_batch_size": 2}
    run = train(school.spec("grpo", TEACHERS | changes | {"grpo.max_completion_tokens": 3}), before=CAPTURE)
    run.verified()
    processor = AutoProcessor.from_pretrained(school / "base")
    load = AutoModelForImageTextToText.from_pretrained
    models = {name: load(school / name, dtype=torch.float32) for name in ("base", *WEIGHTS)}
    seen = set()
    for prompt, completion, advantages in rows_of(batches(run)):
        number = ord(processor.decode(prompt[-3])) - ord("A")
        files = [str(school / name) for name in rows[number]["images"]]
        images = (
            processor.image_processor([processor.image_processor.fetch_images(files)], return_tensors="pt")
            if files
            else {}
        )
        teacher = ("desktop", "mobile")[number % 2]
        gap = scores(models[teacher], prompt, completion, **images) - scores(
            models["base"], prompt, completion, **images
        )
        torch.testing.assert_close(advantages, WEIGHTS[teacher] * gap, atol=1e-4, rtol=0)
        seen.add(number)
    assert len(seen) == 6


@pytest.mark.slow
def test_a_resume_ends_on_the_same_weights(run, school):
    train(run.spec, school / "resumed", before=killed_at(3))
    resumed = train(run.spec, school / "resumed", resume=True)
    assert resumed.verified().json["teachers"] == run.verified().json["teachers"]
    assert same_weights(resumed.folder / "model", run.folder / "model")


@pytest.mark.slow
@pytest.mark.parametrize("strategy", SHARDED)
def test_sharded_students_learn_the_same(school, strategy):
    changes = TEACHERS | {"train.steps": 2, "grpo.dynamic_sampling": {}, "grpo.overlong.buffer_tokens": 2}
    run = train(spec_under(school, strategy, "grpo", changes))
    run.verified()
    assert_same_training(
        run, train(spec_under(school, "ddp", "grpo", changes, name=f"ddp-{strategy}")), rel=1e-3, weights=1e-3
    )


@pytest.mark.slow
def test_teachers_follow_the_task_sampler_and_several_updates_a_rollout(school):
    changes = {"data.sampling": {"by": "platform", "prior": {"desktop": 3, "phone": 1}}, "train.batch_size": 4}
    changes |= {
        "grpo.iterations": 2,
        "train.steps": 8,
        "grpo.kl_beta": 0.01,
        "lora": {},
        "train.precision": "bf16-mixed",
    }
    run = train(school.spec("grpo", TEACHERS | changes, name="sampled.yaml"))
    drawn = [category for event in run.record.events("draws") for category in event["categories"]]
    assert run.verified().json["teachers"]["desktop"]["rows"] == 2 * drawn.count("desktop")
