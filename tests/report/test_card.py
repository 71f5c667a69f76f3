import html
import json
import re
import shutil

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from expspec.features.evaluation.scores import Evaluation, Item, weights_at, write_evaluation
from expspec.record.reader import read_record
from support.cli import expspec
from support.outputs import KINDS, MARKUP
from support.runs import train


def card_of(*arguments):
    result = expspec("card", *arguments)
    assert result.code == 0, result.err
    return ModelCard(result.out)


def first_paragraph(card):
    return card.text.strip().split("\n\n")[1]


@pytest.mark.parametrize(
    ("kind", "headline", "grounds"),
    [
        ("improved", "was updated, and its training reward rose on held-out prompts", "95% interval"),
        ("adapter", "was updated, but is not shown to improve", "No held-out scores"),
        ("no-op", "was not updated", "equal the base"),
        ("decayed", "was not updated", "no training signal moved them"),
        ("stopped", "was not updated", "saved no final model"),
        ("killed", "failed verification, and is not shown to improve", "ended at step 2 of 4"),
        ("crashed", "was not updated", "FileNotFoundError"),
    ],
)
def test_the_first_paragraph_claims_what_the_evidence_shows(runs, kind, headline, grounds):
    card = card_of(runs[kind])
    assert headline in first_paragraph(card) and grounds in first_paragraph(card)
    assert bool(card.data.eval_results) == (kind == "improved")
    assert not re.search(r"my project|pytest-|/no/such|/tmp", str(card))


def with_scores(run, before, after):
    """Add another program's scores of the starting and the final model."""
    record = read_record(run)
    for step, scores in ((0, before), (record.steps[-1].step, after)):
        items = [Item(str(n), score) for n, score in enumerate(scores)]
        write_evaluation(run, Evaluation(step, "judge", items, source="outside", weights=weights_at(record, step)))
    return run


@pytest.mark.parametrize(
    ("before", "after", "headline"),
    [([0, 1] * 10, [1, 1] + [0, 1] * 9, "is not shown to improve"), ([1] * 20, [0] * 20, "got worse")],
)
def test_a_gain_inside_the_noise_or_a_loss_is_no_improvement(runs, tmp_path, before, after, headline):
    run = with_scores(runs.copy("adapter", tmp_path), before, after)
    assert headline in first_paragraph(card_of(run))


@pytest.mark.parametrize(
    ("after", "headline"),
    [([1] * 24, "and improved on held-out data"), ([0, 1] * 12, "is not shown to improve"), ([0] * 24, "got worse")],
)
def test_where_the_training_reward_rose_another_score_decides(runs, tmp_path, after, headline):
    run = with_scores(runs.copy("improved", tmp_path), [0, 1] * 12, after)
    assert headline in first_paragraph(card_of(run))


def test_a_hacked_reward_is_no_improvement_and_every_warning_is_shown(hacked, tmp_path):
    card, verdict = card_of(hacked), expspec("verify", hacked, hacked, "--json")
    assert "its training reward rose" in first_paragraph(card) and "health warnings" in first_paragraph(card)
    assert "and improved" not in card.text and card.data.eval_results[0].metric_name == "training reward"
    health, _, held_out = card.text.partition("## Health warnings")[2].partition("## Held-out results")
    assert "reward-fires" in verdict.rules("warn") and all(f"`{rule}`" in card.text for rule in verdict.rules("warn"))
    assert "- warn, `reward-fires`" in health and "- accepted, `completions-finish`" in health
    assert "Answers are &lt;b&gt;meant&lt;/b&gt; to fill the limit." in health
    assert all(name in held_out.partition("## Training")[0] for name in ("greedy", "correct"))
    run = shutil.copytree(hacked, tmp_path / "run")
    assert expspec("attest", run).code == 0
    predicate = json.loads((run / "attestation.intoto.json").read_text())["predicate"]
    assert not predicate["claim"]["improved"] and predicate["evaluations"][0]["training_reward"]
    assert "completions-finish" in {finding["rule"] for finding in predicate["findings"]}


def test_an_extended_run_says_so(project):
    settings = {"train.schedule": "constant", "train.save_every": 2}
    run = train(project.spec("sft", settings | {"train.steps": 2}))
    assert "extended" not in card_of(run.folder).text
    train(project.spec("sft", settings), resume=True)
    assert "planned with 2 steps, and extended afterwards" in first_paragraph(card_of(run.folder))


def test_front_matter(runs):
    flags = ["--license", "apache-2.0", "--language", "en", "--language", "no", "--tag", "gui", "--base-model", "a/b"]
    card = card_of(runs["adapter"], *flags)
    assert card.data.to_dict() == {
        "license": "apache-2.0",
        "language": ["en", "no"],
        "base_model": "a/b",
        "base_model_relation": "adapter",
        "tags": ["expspec", "trl", "sft", "lora", "gui"],
        "library_name": "peft",
        "pipeline_tag": "text-generation",
        "model_name": "tiny-sft",
    }
    assert "| MIT | a model |" in card.text
    unstated = card_of(runs["improved"]).data
    assert (unstated.license, unstated.base_model, unstated.library_name) == (None, None, "transformers")
    assert expspec("card", runs["adapter"], "--base-model", "/models/base").code == 2


def test_markup_stays_text(runs):
    card = card_of(runs["improved"])
    page = MarkdownIt("commonmark").enable("table").render(card.text)
    assert [html.unescape(title) for title in re.findall("<h1>(.*)</h1>", page)] == [MARKUP] == [card.data.model_name]
    assert KINDS["improved"][1]["description"] in html.unescape(page) and not re.search("<(img|script|hr)", page)


def test_a_card_in_the_models_folder_does_not_fail_the_run(runs, tmp_path):
    run = runs.copy("adapter", tmp_path)
    (run / "model/README.md").write_text(expspec("card", run).out)
    assert (expspec("verify", run, run).code, expspec("audit", run).code) == (0, 0)


def test_a_credential_is_refused(runs, monkeypatch):
    token = "hf_" + "aB3" * 12
    result = expspec("card", runs["adapter"], "--tag", token)
    assert (result.code, result.out, token in result.err) == (2, "", False)
    monkeypatch.setenv("HF_TOKEN", "<script>console.error(2)")
    assert (expspec("card", runs["improved"]).code, expspec("card", runs["adapter"]).code) == (2, 0)
