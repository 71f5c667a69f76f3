import hashlib
import shutil
from pathlib import Path

import git
import pytest

from expspec.sources.inputs import resolve
from expspec.sources.tally import image_paths
from expspec.spec.loader import load
from support.cli import expspec

ROWS = [{"prompt": "w1", "image": "shots/a.png"}, {"prompt": "w2", "images": ["shots/a.png", "../b.JPG"]}]


@pytest.fixture
def spec(project):
    project.write("set/shots/a.png", b"a")
    project.write("b.JPG", b"b")
    project.rows("set/train.jsonl", ROWS)
    return project.spec("grpo", {"data.train.path": "set/train.jsonl"})


def failures(spec):
    return [finding for finding in resolve(load(spec)).findings if finding.status == "fail"]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"image": "a.png"}, ["/d/a.png"]),
        ({"images": ["b.png", "..\\up\\a.png", "b.png"], "image": None}, ["/d/b.png", "/up/a.png", "/d/b.png"]),
        ({"image": {"path": "a.png", "bytes": None}}, ["/d/a.png"]),
        ({"image": {"path": "a.png", "bytes": b"\x89PNG"}}, []),
        ({"image": "data:image/png;base64,AAAA"}, []),
        ({"image": "python:3.11-slim"}, []),
        ({"prompt": "a.png"}, []),
    ],
)
def test_which_values_name_files(row, expected):
    assert image_paths(Path("/d/rows.jsonl"), row) == [Path(name) for name in expected]


@pytest.mark.parametrize("source", ["set/train.jsonl", "set"])
@pytest.mark.parametrize("image", ["set/shots/a.png", "b.JPG"])
def test_a_changed_image_breaks_the_pin_and_moves_the_digest(project, spec, source, image):
    spec = project.spec("grpo", {"data.train.path": source})
    assert failures(spec) == []
    before = load(spec).digest
    project.write(image, b"other")
    (failure,) = failures(spec)
    assert (failure.rule, "the 2 images that its rows name" in failure.message) == ("pin-holds", True)
    assert expspec("pin", spec, "--update").code == 0
    assert (failures(spec), load(spec).digest != before) == ([], True)


def test_the_pin_survives_a_move_and_ignores_images_that_no_row_names(project, spec, tmp_path):
    project.write("set/shots/unused.png", b"c")
    assert failures(shutil.copytree(project.folder, tmp_path / "elsewhere") / spec.name) == []


def test_a_missing_image_is_named_with_its_row(project, spec):
    (project / "b.JPG").unlink()
    (failure,) = failures(spec)
    assert (failure.line, Path(failure.file).name) == (2, "train.jsonl")
    assert failure.message.endswith("b.JPG, which does not exist.")
    assert expspec("pin", spec, "--update").code == 1


def test_the_hash_of_the_file_alone_is_explained(project, spec):
    alone = hashlib.sha256((project / "set/train.jsonl").read_bytes()).hexdigest()
    spec.write_text(spec.read_text().replace(load(spec).spec.data.train[0].sha256, alone))
    assert "must also cover the 2 images" in failures(spec)[0].message


def test_a_renamed_column_is_covered_and_a_url_is_refused(project):
    project.write("a.png", b"a")
    project.rows("rows.jsonl", [{"prompt": "w1", "shot": "a.png"}])
    spec = project.spec("grpo", {"data.train": {"path": "rows.jsonl", "columns": {"image": "shot"}}})
    project.write("a.png", b"b")
    assert [failure.rule for failure in failures(spec)] == ["pin-holds"]
    project.rows("rows.jsonl", [{"prompt": "w1", "shot": "https://example.invalid/a.png"}])
    assert "by its URL" in failures(spec)[0].message


def test_the_images_beside_a_file_in_git_are_checked_out(project, spec):
    repository = git.Repo.init(project.folder)
    repository.index.add(["set", "b.JPG"])
    repository.index.commit("Add the data")
    inputs = resolve(load(project.spec("grpo", {"data.train": {"git": ".", "file": "set/train.jsonl"}})))
    assert sorted(image.read_bytes() for image in inputs.data["data.train"].images) == [b"a", b"b"]
