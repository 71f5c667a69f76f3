"""Every architecture that the docs list trains with the defaults."""

import runpy
import shutil

import pytest

from expspec.models.support import needs_torchvision
from support import architectures
from support.cli import ROOT
from support.engines import slow
from support.models import SMALL, planned
from support.runs import train
from support.vision import vision_project

IN_CI = ("llama", "gemma2", "gpt_oss", "qwen3_moe", "qwen3_5_text", "idefics3")
DEFAULTS = {"model.path": "own", "train": {"learning_rate": 3e-3, "steps": 1, "batch_size": 2}}


def test_the_table_has_what_the_docs_list():
    assert architectures.ARCHITECTURES.keys() == architectures.listed_in_the_docs()


@pytest.mark.parametrize("lora", [slow(False), True], ids=["full", "lora"])
@pytest.mark.parametrize("model_type", [name if name in IN_CI else slow(name) for name in architectures.ARCHITECTURES])
def test_a_step_trains_and_verifies(project, tmp_path, model_type, lora):
    if needs_torchvision({"model_type": model_type}):
        pytest.importorskip("torchvision")
    if architectures.ARCHITECTURES[model_type][1]:
        project = vision_project(tmp_path / "vision")
    architectures.make(model_type, project / "own")
    run = train(project.spec("sft", DEFAULTS | ({"lora": {}} if lora else {})))
    result = run.verified()
    assert (result.json["updates"]["effective"], result.findings("warn")) == (1, [])
    kernel = "eager" if model_type in ("gpt_oss", "gemma2") else "sdpa"
    assert run.record.last("begin")["observed"]["target.attention"] == kernel


def test_a_teacher_without_sdpa_scores_too(project):
    architectures.make("gemma2", project / "own")
    shutil.copytree(project / "own", project / "teacher")
    changes = {"model.path": "own", "grpo.teachers": {"only": {"path": "teacher"}}, "train.steps": 1}
    assert train(project.spec("grpo", changes)).verified().json["teachers"]["only"]["rows"] == 16


@pytest.mark.parametrize(
    ("name", "kernel", "refused"),
    [
        ("gpt_oss", "sdpa", True),
        ("gpt_oss", "flash_attention_2", True),
        ("gemma2", "flash_attention_2", False),
        ("llama", "sdpa", False),
    ],
)
def test_a_kernel_that_the_model_lacks_is_refused(project, name, kernel, refused):
    assert (
        "attention-supported" in planned(project, SMALL[name], {"target.attention": kernel}).rules("fail")
    ) == refused


@pytest.mark.parametrize(
    ("classes", "trusted", "statuses"),
    [("own.Config", False, ["fail"]), ("own.Config", True, []), ("org/other--own.Config", True, ["warn"])],
)
def test_a_models_own_code_must_be_trusted_and_its_own(project, classes, trusted, statuses):
    result = planned(
        project, {"model_type": "own", "auto_map": {"AutoConfig": classes}}, {"trl.trust_remote_code": trusted}
    )
    assert [finding["status"] for finding in result.findings(rule="model-code-loads")] == statuses


@pytest.mark.slow
def test_the_table_of_model_types_is_that_of_the_installed_transformers():
    pytest.importorskip("torchvision")
    tool = runpy.run_path(str(ROOT / "tools/model_table.py"))
    assert tool["as_text"](tool["table"]()) == tool["TABLE"].read_text(), "run tools/model_table.py"
