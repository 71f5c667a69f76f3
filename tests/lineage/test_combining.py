import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from peft.utils import merge_utils
from safetensors.torch import load_file, save_file

from expspec.record.lineage import VERDICT, read_lineage
from expspec.runtime.combine import add_changes
from expspec.weights.combination import Combination, same_values
from support.cli import expspec

WEIGHT = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def in_process(monkeypatch):
    """The same arithmetic, without the seconds that a new process takes to import PEFT."""

    def run(command, input, **_):
        request = json.loads(input)
        parts = [Path(part) for part in request["parts"]]
        add_changes(Path(request["out"]), Path(request["base"]), parts, Combination(**request["how"]))
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(subprocess, "run", run)


def model(folder, values, dtype=torch.float32):
    folder.mkdir()
    (folder / "config.json").write_text("{}")
    save_file({WEIGHT: torch.tensor(values, dtype=dtype).reshape(1, -1)}, folder / "model.safetensors")
    return folder


def merge(out, *arguments):
    result = expspec("merge", *arguments, "--out", out, "--json")
    assert result.code == 0, result.text
    return load_file(out / "model.safetensors")


def test_ties_worked_by_hand(tmp_path, in_process):
    base = model(tmp_path / "base", [1, 1, 1, 1, 1, 1])
    a = model(tmp_path / "a", [5, 4, 1.5, 3, 1, 1.25])  # changes 4, 3, 0.5, 2, 0, 0.25: keeps 4, 3 and 2
    b = model(tmp_path / "b", [3, -4, 4, 1.5, 1, 1.5])  # changes 2, -5, 3, 0.5, 0, 0.5: keeps 2, -5 and 3
    merged = merge(tmp_path / "out", a, b, "--base", base, "--method", "ties")[WEIGHT]
    # Agreeing changes are averaged, the larger wins a conflict, and a lone one stands.
    assert merged.tolist() == [[1 + 3, 1 - 5, 1 + 3, 1 + 2, 1, 1]]


def test_dare_drops_rescales_and_is_seeded(tmp_path, in_process):
    base, a = model(tmp_path / "base", [1] * 4000), model(tmp_path / "a", [2] * 4000)
    flags = (a, "--base", base, "--method", "dare-linear", "--density", 0.25, "--weight", 0.5)
    first = merge(tmp_path / "first", *flags)[WEIGHT]
    assert first.unique().tolist() == [1, 1 + 0.5 / 0.25]
    assert float((first > 1).float().mean()) == pytest.approx(0.25, abs=0.03)
    assert torch.equal(first, merge(tmp_path / "again", *flags)[WEIGHT])
    assert not torch.equal(first, merge(tmp_path / "other", *flags, "--seed", 1)[WEIGHT])
    assert read_lineage(tmp_path / "other").settings == {"density": 0.25, "weights": [0.5], "seed": 1}


def test_dare_ties_elects_a_sign(tmp_path, in_process):
    base, a, b = (model(tmp_path / name, [value] * 400) for name, value in {"base": 8, "a": 10, "b": 7}.items())
    merged = merge(tmp_path / "out", a, b, "--base", base, "--method", "dare-ties")[WEIGHT]
    assert merged.unique().tolist() == [8 - 2, 8, 8 + 4]


def test_runs_merge_as_peft_does_and_hand_on_their_lineage(family, tmp_path):
    merged = merge(tmp_path / "both", family / "auxiliary", family / "clean", "--method", "ties", "--dtype", "fp32")
    base, *tuned = (load_file(family / f / "model.safetensors") for f in ("base", "auxiliary/model", "clean/model"))
    assert merged.keys() == base.keys()
    for name, start in base.items():
        changes = [weights[name] - start.float() for weights in tuned]
        assert torch.equal(merged[name], start.float() + merge_utils.ties(changes, torch.ones(2), 0.5)), name
    lineage = read_lineage(tmp_path / "both")
    assert (lineage.method, [p.model.name for p in lineage.parents]) == ("ties", ["auxiliary", "clean", "base"])
    student = {"model": {"path": str(tmp_path / "both"), "lineage": {}}}
    assert family.validate("grpo", student).code == 0
    assert family.validate("grpo", student | {"policy.roles.forbid": "auxiliary"}).rules("fail") == {"policy-holds"}


@pytest.mark.filterwarnings("ignore:The density")
def test_a_whole_adapter_gives_its_plain_merge(family, tmp_path, in_process):
    plain = merge(tmp_path / "plain", family / "child")
    whole = merge(tmp_path / "whole", family / "child", "--method", "dare-linear", "--density", 1)
    torch.testing.assert_close(whole, plain)


def test_a_merge_verifies_a_run_or_says_that_it_could_not(family, tmp_path):
    (family / "child/model" / VERDICT).unlink()
    bare = shutil.copytree(family / "child/model", tmp_path / "adapter")
    merge(tmp_path / "of-the-run", family / "child")
    assert read_lineage(tmp_path / "of-the-run").parents[0].model.verdict == "pass"

    result = expspec("merge", bare, "--out", tmp_path / "of-the-copy", "--json")
    assert result.findings("warn", "ancestors-verified")
    assert family.validate("grpo", {"model.path": str(tmp_path / "of-the-copy")}).rules("fail") == {
        "ancestors-verified"
    }


@pytest.mark.parametrize(
    ("values", "flags", "code", "said"),
    [
        ([1, 2, 3], ["--method", "ties"], 1, "does not match the base"),
        ([1, 2], ["--method", "ties"], 1, "Nothing was written"),
        ([2, float("nan")], ["--method", "dare-linear", "--density", 0.9], 1, "NaN"),
        ([2, 3], ["--method", "slerp"], 2, "not a merge method"),
        ([2, 3], ["--method", "ties", "--density", 0], 2, "--density"),
        ([2, 3], ["--method", "ties", "--weight", 1], 2, "one finite --weight for each"),
        ([2, 3], [], 2, "--method"),
    ],
)
def test_bad_merges_write_nothing(tmp_path, in_process, values, flags, code, said):
    base, a = model(tmp_path / "base", [1, 2]), model(tmp_path / "a", values)
    result = expspec("merge", a, a, "--base", base, "--out", tmp_path / "out", *flags)
    assert result.code == code and said in " ".join(result.text.split()), result.text
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "base"]


def test_runs_of_different_bases_need_one_named(family, tmp_path):
    result = expspec("merge", family / "clean", family / "child", "--method", "ties", "--out", tmp_path / "out")
    assert result.code == 2 and "--base" in result.text


def test_models_are_the_same_by_value(tmp_path):
    half, near = model(tmp_path / "half", [1, 2], torch.bfloat16), model(tmp_path / "near", [1, 2.0001])
    assert same_values(half, model(tmp_path / "wide", [1, 2]), "F32")
    assert same_values(half, near, "BF16") and not same_values(half, near, "F32")
    assert not same_values(half, model(tmp_path / "longer", [1, 2, 3]), "BF16")
