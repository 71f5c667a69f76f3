"""`expspec preview`, and the job's comparison of its first batch with it."""

import json
from dataclasses import replace

import pytest

from expspec import api
from expspec.bundle import compiler
from expspec.plan.validation import validate
from expspec.runtime import prepare
from support.cli import expspec
from support.project import TEMPLATE, pairs
from support.runs import killed_at, train

CHATS = [{"messages": row["prompt"] + row["completion"]} for row in pairs(8)]
ANSWERS = [{"role": "assistant", "content": "w3 w4", "weight": 0}, {"role": "assistant", "content": "w6"}]
WEIGHTED = [{"messages": [*row["prompt"], ANSWERS[0], *row["prompt"], ANSWERS[1]]} for row in pairs(8)]
COLLATOR = """
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling as Collator
call = Collator.torch_call
Collator.torch_call = lambda self, rows: call(self, [row | {changed} for row in rows])
"""
LOSS = """
import trl
loss = trl.SFTTrainer.compute_loss
trl.SFTTrainer.compute_loss = lambda s, m, batch, **k: loss(s, m, batch | {"labels": batch["input_ids"]}, **k)
"""
TOKENIZER = """
from transformers import PreTrainedTokenizerBase as Base
apply = Base.apply_chat_template
Base.apply_chat_template = lambda self, *a, **k: apply(self, *a, **k | {{"chat_template": {template!r}}})
"""


def first_batch(run):
    (finding,) = run.verify().findings(rule="first-batch-matches")
    return finding["status"], finding["message"]


def test_preview_shows_the_rows_their_mask_and_the_lengths(project):
    project.rows("pairs.jsonl", [pairs(1)[0] | {"prompt": [{"role": "user", "content": "w1 " * 20}]}, *pairs(3)])
    spec = project.spec("sft", {"sft.max_tokens": 8})
    shown = expspec("preview", spec, "--rows", 1, "--json").json
    (row,) = shown["rows"]  # the trainer drops the first row, whose answer is cut away
    assert (row["line"], row["text"]) == (2, "<|user|> w0 w0 <|end|> <|assistant|> w0 <|end|> ")
    assert (row["input_ids"], row["supervised"]) == ([3, 8, 8, 1, 4, 8, 1], [False] * 5 + [True] * 2)
    lengths = {"p50": 8, "p90": 25, "p99": 25, "longest": 25, "truncated": 0.5, "supervised": 8 / 31}
    assert shown["lengths"] == [{"field": "data.train", "rows": 4, "sampled": 4} | lengths]
    text = expspec("preview", spec).out
    assert "<|assistant|>⟦ w0 <|end|> ⟧" in text and "8 tokens (truncated from 9), 3 supervised" in text


def test_preview_prints_rows_as_text(project):
    project.rows("pairs.jsonl", [{"text": "[bold]w1[/bold] \x1b[2J"}])
    assert "[bold]w1[/bold] \\x1b[2J" in expspec("preview", project.spec("sft")).out


def test_preview_of_grpo_shows_the_prompt_and_what_a_reward_gets(project):
    project.rows("prompts.jsonl", [{"prompt": "w1", "answer": 7}] * 4)
    project.write("system.txt", "w50")
    spec = project.spec("grpo", {"prompt.path": "system.txt"})
    row = expspec("preview", spec, "--json").json["rows"][0]
    assert row["text"] == "<|system|> w50 <|end|> <|user|> w1 <|end|> <|assistant|> " and not any(row["supervised"])
    assert row["reward_inputs"] == {"prompts": "w1", "completions": "…", "answer": 7}
    assert "answer       7" in expspec("preview", spec).out
    assert first_batch(train(project.spec("grpo", {"prompt.path": "system.txt", "train.steps": 1}))) == (
        "pass",
        "The prompts of the first rollout are as `preview` shows them.",
    )


def test_preview_says_when_it_cannot_show_the_rows(project):
    (project / "base/tokenizer.json").unlink()
    result = expspec("preview", project.spec("sft"), "--json")
    assert (result.code, result.json["rows"]) == (3, []) and "`tokenizer.json`" in result.out


@pytest.mark.parametrize(
    ("rows", "changes"),
    [
        (WEIGHTED, {"sft.loss_on": "assistant", "trl.shuffle_dataset": True}),
        (WEIGHTED, {"sft.loss_on": "all", "sft.max_tokens": 12}),
        (pairs(8), {"sft.packing": True, "sft.max_tokens": 20}),
        ([{"text": "w1 <new> w2"}, {"text": "w3 <|end|>"}] * 4, {"tokens.add": ["<new>"]}),
        ([{"input_ids": [8, 9, 10, 1], "labels": [-100, -100, 10, 1]}] * 8, {}),
    ],
    ids=["weights", "weights-truncated", "packed", "text", "tokenized"],
)
def test_a_healthy_first_batch_is_as_preview_shows_it(project, rows, changes):
    project.rows("pairs.jsonl", rows)
    status, message = first_batch(train(project.spec("sft", changes | {"train.steps": 1})))
    assert status == "pass" and "is as `preview` shows it" in message


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (COLLATOR.format(changed='{"labels": row["input_ids"]}'), "other labels than its rows"),
        (COLLATOR.format(changed='{"input_ids": row["input_ids"][::-1]}'), "has no row with the tokens"),
        (LOSS, "The loss covers"),
        (TOKENIZER.format(template=TEMPLATE.replace("<|{{ m.role }}|>", "w9")), "a row of the first batch has 'w9"),
        (
            TOKENIZER.format(template=TEMPLATE.replace(" <|end|>{% endgeneration %}", "{% endgeneration %} <|end|>")),
            "another mask",
        ),
    ],
    ids=["collator-mask", "collator-ids", "loss", "text", "mask"],
)
def test_a_batch_that_differs_stops_the_job_before_its_first_update(project, fault, words):
    project.rows("pairs.jsonl", CHATS)
    run = train(
        project.spec("sft", {"sft.loss_on": "assistant"}), before=fault, env={"EXPSPEC_CACHE": project / "cache"}
    )
    status, message = first_batch(run)
    assert status == "fail" and words in message and run.record.steps == []


def test_other_prompts_stop_grpo(project):
    run = train(project.spec("grpo"), before=TOKENIZER.format(template="w9 " + TEMPLATE))
    assert first_batch(run)[0] == "fail" and run.record.steps == []


def test_the_batch_of_a_users_trainer_is_not_held_to_preview(project):
    source = """
import trl
class Own(trl.SFTTrainer):
    def get_train_dataloader(self):
        collate = self.data_collator
        self.data_collator = lambda rows: collate([row | {"labels": row["input_ids"]} for row in rows])
        return super().get_train_dataloader()
"""
    project.write("own.py", source)
    run = train(project.spec("sft", {"train.steps": 1, "trainer.function": "own.py:Own"}))
    assert run.codes == [0] and "was not compared" in first_batch(run)[1]


def test_a_bundle_and_a_run_from_before_these_rules_still_launch_and_resume(project, monkeypatch):
    project.write("system.txt", "w50")
    project.write("base/chat_template.jinja", TEMPLATE.replace("in messages", "in messages if m.role != 'system'"))
    spec = project.spec("sft", {"prompt.path": "system.txt", "train.steps": 2, "train.save_every": 1})
    assert api.validate(spec).verdict == "fail"
    monkeypatch.setattr(compiler, "validate", lambda contract, offline: validate(contract, resume=True))
    assert api.compile(spec, project / "new").verdict == "pass"
    assert prepare.main([str(project / "new"), str(project / "refused")]) == 1

    make_plan = compiler.make_plan
    with monkeypatch.context() as earlier:
        earlier.setattr(compiler, "make_plan", lambda *parts: replace(make_plan(*parts), renders_rows=False))
        run = train(spec, before=killed_at(2))
    assert "renders_rows" not in json.loads((run.folder / "bundle/plan.json").read_text())
    assert train(spec, resume=True).verified().rules("warn") == {"template-keeps-messages"}
