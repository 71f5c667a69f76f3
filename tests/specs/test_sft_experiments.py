"""The published SFT experiments, and their twins."""

import json
import runpy
import shutil

import pytest

from expspec import api
from expspec.spec.study import load_study
from expspec.weights import read_headers
from support.cli import expspec
from support.engines import require
from support.twins import SPECS, twin_run, validated

ARMS = {"s1-split": 3125, "s1-baseline": 1294, "s2-gen-plan": 1602, "s3-gen-plan-repair": 2111}
EVOGAME_FAILURES = {("source-pinned", "model"), ("source-pinned", "data.train")}


def test_screenshot_diff_lacks_only_the_pins_of_its_data():
    result, failures = validated("screenshot-diff-sft.yaml")
    assert failures == {("source-pinned", "data.train"), ("source-pinned", "data.eval")}
    assert result.json["steps"] == 279


@pytest.mark.parametrize(("arm", "steps"), ARMS.items())
def test_an_evogame_arm_lacks_only_its_pins(arm, steps):
    result, failures = validated(f"evogame/{arm}.yaml")
    assert (failures, result.json["steps"]) == (EVOGAME_FAILURES, steps)
    assert "In 48 linear-attention layers" in result.findings("pass", "sequence-parallel-supported")[0]["message"]
    assert {"memory-fits", "heads-split-evenly", "linear-attention-kernels"} <= set(result.rules("pass"))
    assert result.findings("warn") == []


@pytest.mark.parametrize(("study", "arms"), [("study", 4), ("first-round", 6)])
def test_evogames_studies_fail_for_nothing_else(study, arms):
    assert validated(f"evogame/{study}.yaml")[1] == EVOGAME_FAILURES
    assert len(load_study(SPECS / "evogame" / f"{study}.yaml").cells) == arms


def test_the_memory_benchmark_estimates_each_evogame_arm_at_its_published_length():
    arms = list(runpy.run_path(str(SPECS.parent / "benchmarks" / "memory_evogame.py"))["arms"]())
    assert [(arm.name, arm.tokens) for arm in arms] == list(zip(ARMS, [33_792, *[57_344] * 3], strict=True))
    assert all(arm.certain < min(arm.published, arm.fused_head) and arm.fused_head < arm.full_logits for arm in arms)


def test_evogames_adapter_has_the_published_size():
    """What the tensors leave of the file's 467,062,560 bytes is a header of about 150 bytes for each."""
    result, _ = validated("evogame/base.yaml")
    adapted = result.findings("pass", "lora-targets-match")[0]["observed"]
    assert (adapted["language_model"], adapted["vision"]) == (496, 0)
    assert 100 < (467_062_560 - 4 * adapted["elements"]) / (2 * 496) < 200


@pytest.mark.parametrize("arm", ARMS)
def test_evogames_arms_differ_only_in_their_corpus_but_for_one_known_confound(arm):
    """Unpinned files have no identity yet, so a corpus does not show as a change."""
    changes = api.diff(*(api.load(SPECS / "evogame" / f"{name}.yaml") for name in ("base", arm))).changes
    fields = {change.field for change in changes if change.kind != "label"} - {"data.train"}
    assert fields == ({"sft.max_tokens"} if arm == "s1-split" else set())


@pytest.mark.parametrize("twin", ["screenshot-diff", "evogame"])
def test_a_twin_is_pinned_to_the_rows_that_its_script_writes(twin, tmp_path):
    result, failures = validated(f"mini/{twin}.yaml")
    assert (result.code, failures) == (0, set())
    runpy.run_path(shutil.copy(SPECS / "mini" / twin / "make.py", tmp_path), run_name="__main__")
    kept, written = ({f.name: f.read_text() for f in top.glob("*.jsonl")} for top in (SPECS / "mini" / twin, tmp_path))
    assert kept == written != {}


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_screenshot_twin_verifies_and_merges_to_bf16(ranks, tmp_path):
    run, report = twin_run("screenshot-diff", tmp_path, devices_per_node=ranks)
    assert report["updates"] == {"steps": 12, "applied": 12, "effective": 12}
    merged = expspec(
        "merge", run.folder / "model", "--base", SPECS / "mini/models/vision", "--out", tmp_path / "merged"
    )
    assert merged.code == 0, merged.text
    tensors = read_headers(tmp_path / "merged")
    assert ({tensor.dtype for tensor in tensors.values()}, [name for name in tensors if "lora" in name]) == (
        {"BF16"},
        [],
    )
    assert json.loads((tmp_path / "merged/processor_config.json").read_text())["image_processor"]["size"] == {
        "longest_edge": 32
    }


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_evogame_twin_verifies(ranks, tmp_path):
    pytest.importorskip("bitsandbytes")
    _, report = twin_run("evogame", tmp_path, devices_per_node=ranks)
    assert report["updates"] == {"steps": 19, "applied": 19, "effective": 19}
    assert [part["sequences"] for part in report["mixture"]] == [24, 6, 8]


def test_the_evogame_twin_with_ulysses_validates():
    result, failures = validated("mini/evogame-ulysses.yaml")
    assert (result.code, failures) == (0, set())
    assert "In 1 linear-attention layer," in result.findings("pass", "sequence-parallel-supported")[0]["message"]


@pytest.mark.slow
def test_the_evogame_twin_verifies_at_batch_1_under_ulysses(tmp_path):
    pytest.importorskip("bitsandbytes")
    require("deepspeed")
    run, report = twin_run("evogame-ulysses", tmp_path, devices_per_node=2)
    assert report["updates"] == {"steps": 38, "applied": 38, "effective": 38}
    losses = [step.loss for step in run.record.steps]
    assert sum(losses[-5:]) < 0.8 * sum(losses[:5])
