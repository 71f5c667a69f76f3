"""The HTML report, in real Chromium where there is one."""

import json
import re
import shutil

import pyarrow
import pytest
from pyarrow import parquet

from expspec.features.evaluation.scores import Evaluation, Item, weights_at, write_evaluation
from expspec.record.events import Export
from expspec.record.reader import read_record
from expspec.record.samples import ROLLOUTS, read_samples
from expspec.report import layers
from support.cli import ROOT, expspec
from support.outputs import KINDS, MARKUP

OFF_THE_NETWORK = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
OFF_THE_NETWORK += ["--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def opened():
    """Opens a page, and fails on any request but for the page itself, and on anything in the console."""
    api = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if chromium is None:
        pytest.skip("Chromium is not on PATH")
    with api.sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=OFF_THE_NETWORK).new_page()
        requests, console = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: console.append(message.text))
        page.on("pageerror", lambda error: console.append(str(error)))

        def open_page(path):
            requests.clear()
            page.goto(path.as_uri())
            assert (requests, console) == ([path.as_uri()], [])
            assert page.locator("script, img, iframe, [onerror]").count() == 0
            return page

        yield open_page


def written(folder, *arguments):
    result = expspec("report", *arguments, "--out", folder / "report.html")
    assert result.code == 0, result.text
    return folder / "report.html"


def with_answer(run, completion):
    record = read_record(run)
    step = record.last(Export).step
    item = Item(MARKUP, 1.0, category=MARKUP, completion=completion)
    scored = Evaluation(
        step, MARKUP, [item], {"eval.judge": MARKUP}, source="outside", weights=weights_at(record, step)
    )
    return write_evaluation(run, scored)


def test_markup_in_names_and_completions_stays_text(runs, opened, tmp_path):
    run = runs.copy("improved", tmp_path)
    with_answer(run, MARKUP)
    page = opened(written(tmp_path, run))
    assert (page.title(), page.text_content("h1")) == (f"{MARKUP}: pass", MARKUP)
    assert page.text_content("#description").startswith(MARKUP)
    assert MARKUP in page.locator(".answer").all_text_contents()
    assert page.get_by_role("cell", name=MARKUP).count() >= 1


def test_the_page_shows_the_evidence(runs, opened, tmp_path):
    run = runs["improved"]
    page, steps = opened(written(tmp_path, run)), read_record(run).steps
    captions = page.locator("svg").first.locator("rect.dead title").all_text_contents()
    spans = [[int(n) for n in re.findall(r"\d+", caption.partition(":")[0])] for caption in captions]
    dead = [step.step for step in steps if not step.effective]
    assert dead and [step for span in spans for step in range(span[0], span[-1] + 1)] == dead
    assert page.locator("circle.dot").count() == 3
    assert (
        page.locator(".heat td.changed").count() == expspec("audit", run, "--json").json["weights"]["changed_tensors"]
    )
    row = page.get_by_role("row").filter(has_text="train.learning_rate").first
    assert row.locator("td").all_text_contents() == ["train.learning_rate", "0.02", "0.02", "ok"]
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.locator("main").bounding_box()["width"] <= 400


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_run_gets_a_page_with_its_verdict(runs, opened, tmp_path, kind):
    path = written(tmp_path, runs[kind])
    verdict = expspec("verify", runs[kind], runs[kind], "--json").json["verdict"]
    assert opened(path).text_content(".verdict") == verdict.upper()
    assert (verdict == "pass") == (kind in ("improved", "adapter"))
    assert str(runs.project.folder.parent) not in path.read_text()


def test_a_study_shows_its_comparison_and_the_run_that_was_left_out(runs, opened, tmp_path):
    page = opened(written(tmp_path, runs["improved"], runs["no-op"], runs["adapter"], "--vary", "method"))
    assert page.locator(".charts h3").all_text_contents()[-1] == "no-op-run (left out)"
    assert (page.locator(".charts svg").count(), "confounded" in page.text_content(".lead")) == (3, True)


def test_a_study_file_with_published_scores(opened, tmp_path):
    folder = ROOT / "specs/evogame"
    page = opened(written(tmp_path, folder / "study.yaml", "--scores", next(folder.glob("*.csv"))))
    assert ("unresolved" in page.text_content(".lead"), page.locator(".range").count()) == (True, 4)


def test_another_spec_shows_as_a_difference(runs, tmp_path):
    other = runs.project.spec("sft", KINDS["adapter"][1] | {"train.learning_rate": 1e-6}, name="other.yaml")
    assert "DIFFERS" in written(tmp_path, runs["adapter"], "--spec", other).read_text()


def test_it_replaces_its_own_page_with_the_same_bytes_and_no_other_file(runs, tmp_path):
    first = written(tmp_path, runs["adapter"]).read_bytes()
    assert written(tmp_path, runs["adapter"]).read_bytes() == first
    (tmp_path / "mine.html").write_text("mine")
    for out in (tmp_path / "mine.html", tmp_path):
        assert expspec("report", runs["adapter"], "--out", out).code == 2
    assert (tmp_path / "mine.html").read_text() == "mine"
    assert "holds neither weights nor a log" in expspec("report", tmp_path, "--out", tmp_path / "new.html").err


def test_a_credential_in_an_answer_is_refused_and_not_printed(runs, tmp_path):
    run, token = runs.copy("adapter", tmp_path), "hf_" + "aB3" * 12
    path = with_answer(run, "KEY")
    path.write_text(path.read_text().replace('"KEY"', json.dumps(f"use {token} now")))
    result = expspec("report", run, "--out", tmp_path / "report.html")
    assert (result.code, token in result.text, "use [redacted] now" in result.err) == (2, False, True)
    assert not (tmp_path / "report.html").exists()


def titles(page):
    return [title.strip() for title in page.locator("#curves h3").all_text_contents()]


def marks_on(page, title):
    return page.locator("#curves .card").filter(has_text=title).locator(".warning text").all_text_contents()


def test_a_sick_run_shows_each_reward_its_warnings_and_its_completions(hacked, opened, tmp_path):
    page = opened(written(tmp_path, hacked))
    wanted = ["Total reward", "Reward: greedy", "Reward: correct", "Completion length, in tokens"]
    assert titles(page)[:5] == [*wanted, "Truncated completions"] and "Entropy" in titles(page)
    assert marks_on(page, "Reward: correct") == ["warning: reward-fires, steps 1-24"]
    (accepted,) = marks_on(page, "Truncated completions")
    assert accepted.startswith("accepted: completions-finish, steps")
    assert "Answers are <b>meant</b> to fill the limit." in page.text_content("#health")
    assert "warning" in page.text_content(".badge") and "and improved" not in page.text_content(".lead")
    first, *_, last = read_samples(hacked)
    shown = [sample.completions[end].completion for sample in (first, last) for end in (0, -1)]
    assert page.locator("#completions .reply").all_text_contents() == shown
    assert "correct 0" in page.text_content("#completions") and "Late: step 24" in page.text_content("#completions")


def test_markup_and_credentials_in_rollouts_stay_out_of_the_page(runs, opened, tmp_path):
    run, token = runs.copy("improved", tmp_path), "hf_" + "aB3" * 12
    kept = {
        "end": "best",
        "prompt": MARKUP,
        "completion": f"{MARKUP} {token}",
        "reward": "inf",
        "rewards": {MARKUP: None},
    }
    lines = [json.dumps({"step": step, "size": 2, "completions": [kept]}) for step in (1, 999)]
    (run / ROLLOUTS).write_text("\n".join(lines))
    page = opened(written(tmp_path, run))
    assert page.locator("#completions .answer").all_text_contents() == [MARKUP, f"{MARKUP} [redacted]"]
    assert f"{MARKUP} no score" in page.text_content("#completions")


def test_a_bare_log_gets_the_verdict_and_the_warnings_of_audit(grpo_log, opened, tmp_path):
    name = "<img src=x onerror=console.error(1)>"
    log = grpo_log(lambda step: {f"rewards/{name}/mean": 0.0, f"rewards/{name}/std": 0.0})
    path = written(tmp_path, log)
    page, audited = opened(path), expspec("audit", log, "--log-only", "--json").json
    assert (page.text_content(".verdict"), page.text_content(".lead strong")) == (
        "PASS",
        audited["summary"].replace("`", ""),
    )
    assert marks_on(page, f"Reward: {name}") == ["warning: reward-fires, steps 1-100"]
    assert "KL to the reference" in titles(page) and str(tmp_path) not in path.read_text()
    healthy = opened(written(tmp_path, grpo_log()))
    assert healthy.locator(".warning, .badge, #health").count() == 0


def test_another_trainers_folder_shows_its_weights_and_trls_completions(runs, grpo_log, opened, tmp_path):
    folder = grpo_log().parent
    shutil.copytree(runs["improved"] / "model", folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("trainer_*"))
    (folder / "completions").mkdir()
    for step in (1, 50, 100):
        table = {"prompt": ["p"] * 3, "completion": [f"{step} {n}" for n in range(3)], "accuracy": [0.5, 1.0, 0.0]}
        parquet.write_table(pyarrow.table(table), folder / f"completions/completions_{step:05}.parquet")
    page = opened(written(tmp_path, folder, "--base", runs.project / "base"))
    assert page.text_content(".verdict") == "PASS" and page.locator(".heat td.changed").count() > 0
    assert page.locator("#completions .reply").all_text_contents() == ["1 1", "1 2", "100 1", "100 2"]
    (folder / "completions/completions_00001.parquet").write_text("damaged")
    page = opened(written(tmp_path, folder, "--spec", runs.project / "improved.yaml"))
    assert page.text_content(".verdict") != "PASS" and page.locator("#completions .card").count() == 1


def test_a_file_that_is_no_log_is_an_error(tmp_path):
    (tmp_path / "notes.txt").write_text("nothing")
    result = expspec("report", tmp_path / "notes.txt", "--out", tmp_path / "report.html")
    assert (result.code, "notes.txt" in result.err, (tmp_path / "report.html").exists()) == (2, True, False)


def test_layers_are_grouped_by_stack_and_experts_share_a_cell():
    def tensor(l2, nonfinite=0):
        return {"elements": 4, "changed_elements": 4 if l2 else 0, "l2": l2, "nonfinite": nonfinite}

    tensors = {f"model.language_model.layers.10.mlp.experts.{n}.up.weight": tensor(2.0) for n in range(3)}
    tensors |= {"model.language_model.layers.2.norm.weight": tensor("nan", 1), "lm_head.weight": tensor(1.0)}
    tensors |= {"model.visual.blocks.0.attn.weight": tensor(0.0)}
    (text, vision, rest), largest = layers.grids(tensors)
    assert (text.columns, largest) == (["2", "10"], pytest.approx(1))
    states = {name: [cell.state for cell in cells] for name, cells in {**text.rows, **vision.rows}.items()}
    assert states == {"mlp.experts.*.up": ["absent", "changed"], "norm": ["broken", "absent"], "attn": ["equal"]}
    assert rest.rows["lm_head"][0].shade == 0.56
