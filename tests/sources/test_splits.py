"""A split is the files that `datasets.load_dataset` reads, in its order."""

import gzip
import json
import random
from pathlib import Path

import datasets
import pytest
import yaml

from expspec.core.errors import RuleViolation
from expspec.core.hashing import files_below
from expspec.sources import splits
from expspec.sources.rows import read_rows
from expspec.spec.data import DataSource
from support.cli import expspec
from support.project import pairs

FOLDERS = ["", "", "", "data/", "data/", "train/", "test/", "en/", "en/training-2/", "my_dev/", "__old/", ".cache/"]
STEMS = ["train", "train-1", "train-10", "train2", "a_train", "training", "test", "from_train", "train_test", "dev"]
STEMS += ["val.0", "eval", "restrain", "Train", "part", "part 2", "config", "metadata", "x.train", "train_train"]
STEMS += ["train-00000-of-00002", "train-00001-of-00002", "test-00000-of-00001-9f", "train_sft-00000-of-00001"]
SUFFIXES = [".jsonl", ".json", ".jsonl.gz", ".parquet", ".csv", ".tsv", ".txt", ".arrow", ".json.zst", ".log", ".png"]
GLOBS = ["*", "**", "**/*", "data/*", "**/train*", "*/*[0-9].*", "en/**", "[!t]*", "**/?ev*", "./*", "__old/*"]


def choose(names, held_out=False, card=None, **options):
    return splits.choose(sorted(names), DataSource(path="set", **options), held_out, card)


def random_layout(pick):
    """Some file names, and for one layout in three a card's configs."""
    folders, suffixes = pick.sample(FOLDERS, pick.randint(1, 3)), pick.sample(SUFFIXES, pick.choice([1, 1, 2, 3]))
    has_card = pick.random() < 1 / 3
    if has_card:  # with a card, `datasets` gives files of every format to one reader, which fails
        suffixes = [pick.choice(SUFFIXES[:-2]), ".log"]
    names = {pick.choice(folders) + pick.choice(STEMS) + pick.choice(suffixes) for _ in range(pick.randint(1, 8))}
    configs = []
    for name in pick.sample(["default", "a", "b"], pick.randint(1, 2)) if has_card else ():
        paths = [pick.sample(GLOBS + sorted(names), pick.randint(1, 2)) for _ in range(2)]
        by_split = [{"split": split, "path": path} for split, path in zip(["train", "test"], paths, strict=True)]
        forms = [{"data_files": files} for files in (paths[0][0], paths[0], by_split)]
        folder = {"data_dir": pick.choice(folders).rstrip("/") or "data"}
        configs.append({"config_name": name, **pick.choice([*forms, {}, folder, folder | {"data_files": "*"}])})
    if configs and "default" not in (config["config_name"] for config in configs):
        configs[-1]["default"] = pick.random() < 0.7
    return names, configs


def test_a_split_has_the_files_of_load_dataset(tmp_path):
    pick, compared = random.Random(0), 0
    for index in range(100):
        (names, configs), folder = random_layout(pick), tmp_path / f"set{index}"
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).touch()
        if configs:
            (folder / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': configs})}---\n")
        subset = pick.choice([None, *(config["config_name"] for config in configs or [{"config_name": "default"}])])
        try:
            builder = datasets.load_dataset_builder(str(folder), subset, cache_dir=str(tmp_path / "cache"))
        except (ValueError, FileNotFoundError):
            continue
        for split, files in builder.config.data_files.items():
            expected = [Path(file).relative_to(folder).as_posix() for file in files]
            # Images alone are no rows, and a folder's pin leaves out hidden files.
            if expected and not any(name.endswith(".png") or name.startswith(".") for name in expected):
                ours = choose(files_below(folder), card=folder / "README.md", split=str(split), subset=subset)
                assert ours == expected, (sorted(names), configs, subset, split)
                compared += 1
    assert compared > 60


NAMES = ["data/train-0.parquet", "data/train-1.parquet", "data/dev.csv", "test/a.json", "restrain.csv", "README.md"]


@pytest.mark.parametrize(
    ("names", "options", "held_out", "chosen"),
    [
        (NAMES, {}, False, NAMES[:2]),
        (NAMES, {}, True, ["data/dev.csv"]),
        (NAMES, {"split": "test"}, True, ["test/a.json"]),
        (["a.csv", "b.csv", "dataset_info.json", "notes.txt"], {}, True, ["a.csv", "b.csv"]),
        (["en/train.csv", "de/train.csv"], {"subset": "de"}, False, ["de/train.csv"]),
        (["v1/en/train.csv", "v1/de/train.csv"], {"subset": "de"}, False, ["v1/de/train.csv"]),
        (["train_sft-0.csv", "test_sft-0.csv"], {"split": "test_sft"}, False, ["test_sft-0.csv"]),
        (["data/train_sft-00000-of-00001.csv"], {}, False, ["data/train_sft-00000-of-00001.csv"]),
        (["rows.jsonl", "train.py", "train.txt.md/a"], {}, False, ["rows.jsonl"]),
        (["rows.jsonl", "a.png", "b.png", "images.zip"], {}, False, ["rows.jsonl"]),
        (["train/metadata.jsonl", "train/a.png"], {}, False, ["train/metadata.jsonl"]),
        (["train.csv", "train.xlsx"], {}, False, ["train.csv"]),
        (["train/dev_notes.csv", "test/a.csv"], {}, True, ["test/a.csv"]),
    ],
)
def test_layouts_in_which_load_dataset_finds_no_rows(names, options, held_out, chosen):
    assert choose(names, held_out, **options) == chosen


@pytest.mark.parametrize(
    ("names", "held_out", "said"),
    [
        (["train.csv"], True, "no validation or test files. Its splits: train."),
        (["test/from_train.csv"], False, "no train files. Its splits: test."),
        (["data/train_a-00000-of-00001.csv", "data/train_b-00000-of-00001.csv"], False, "train_a and train_b"),
        (["train.jsonl", "train.jsonl.bak"], False, "includes train.jsonl.bak, which cannot be read"),
        (["train.jsonl", "train_more.zip"], False, "includes train_more.zip, which"),
        (["train-0.csv", "train-1.xlsx"], False, "includes train-1.xlsx, which"),
        (["train.tar"], False, "includes train.tar, which"),
        (["state.json", "data-00001-of-00002.arrow"], False, "has 1 of its shards"),
        (["state.json", "data-00000-of-00001.arrow", "data-00000-of-00002.arrow"], False, "more than one"),
    ],
)
def test_a_split_that_is_absent_or_not_whole_is_refused(names, held_out, said):
    with pytest.raises(RuleViolation, match=said):
        choose(names, held_out)


@pytest.mark.parametrize(
    ("front", "chosen"),
    [
        ("configs: [{config_name: a, data_files: './**/x[01].csv'}]", ["a/x1.csv", "x0.csv"]),
        (
            "configs: [{config_name: a, default: false, data_files: x0.csv},"
            " {config_name: b, default: True, data_files: train.csv}]",
            ["train.csv"],
        ),
        ("configs: [{config_name: a, data_files: 'x0.*'}]", ["x0.csv"]),
        ("license: [broken", ["train.csv"]),
    ],
)
def test_splits_by_a_card(tmp_path, front, chosen):
    (tmp_path / "README.md").write_text(f"---\r\n{front}\r\n---\r\n")
    assert choose(["x0.csv", "x0.tsv.txt", "a/x1.csv", "train.csv"], card=tmp_path / "README.md") == chosen


def test_a_file_that_the_card_lists_must_exist(tmp_path):
    (tmp_path / "README.md").write_text("---\nconfigs: [{config_name: a, data_files: [a.csv, b.csv]}]\n---\n")
    with pytest.raises(RuleViolation, match=r"lists b\.csv in the train split"):
        choose(["a.csv"], card=tmp_path / "README.md")


def test_saved_datasets_read_as_load_from_disk(tmp_path):
    whole = datasets.Dataset.from_list(pairs(12))
    whole.save_to_disk(tmp_path / "one", num_shards=3)
    both = datasets.DatasetDict(train=whole.select(range(11, 2, -1)), held=whole.select(range(3)))
    both.save_to_disk(tmp_path / "both")
    for name, split, held_out in [
        ("one", None, False),
        ("one", None, True),
        ("both", None, False),
        ("both", "held", True),
    ]:
        folder = tmp_path / name
        saved = datasets.load_from_disk(folder)
        saved.map(lambda row: {"cached": 1})
        files = choose(files_below(folder), held_out, split=split)
        expected = saved[split or "train"] if name == "both" else saved
        assert [row for file in files for _, row in read_rows(folder / file)] == list(expected)
    assert list(tmp_path.glob("one/cache-*.arrow"))


def findings_of(project, files, rows=None):
    """The warnings and failures on a folder of files with eight rows each. `rows` is the count in an older spec."""
    lines = "".join(json.dumps(row) + "\n" for row in pairs(8)).encode()
    for name in files:
        project.write(f"set/{name}", gzip.compress(lines) if name.endswith(".gz") else lines)
    spec = project.spec("sft", {"data.train": {"path": "set"}})
    if rows is not None:
        content = yaml.safe_load(spec.read_text())
        content["data"]["train"]["rows"] = rows or None
        spec.write_text(yaml.safe_dump(content))
    result = expspec("validate", spec, "--json")
    return {f["rule"]: f["message"] for f in result.findings("warn") + result.findings("fail")}


@pytest.mark.parametrize(
    ("files", "said"),
    [
        (["train-0.jsonl", "train-1.jsonl.gz", "train-0.csv", "train.txt", "test.jsonl"], None),
        (["training_train.jsonl"], "reads training_train.jsonl more than once"),
        (["train-a.jsonl", "train-b.csv"], "leaves out train-b.csv"),
        (["Train.jsonl", "Test.jsonl"], "includes Test.jsonl"),
    ],
)
def test_what_load_dataset_does_in_silence_is_said(project, files, said):
    findings = findings_of(project, files)
    assert said in findings.pop("split-files-as-meant") if said else True
    assert findings == {}


@pytest.mark.parametrize(
    ("files", "rows", "said"),
    [
        (["train-0.jsonl", "train-1.jsonl.gz"], 8, "left out train-1.jsonl.gz"),
        (["train/a.jsonl", "test/from_train.jsonl"], 16, "also read test/from_train.jsonl"),
        (["train/a.jsonl", "test/from_train.jsonl"], 0, "also read test/from_train.jsonl"),
        (["a_train.jsonl", "train.jsonl"], 16, "read a_train.jsonl and train.jsonl in that order"),
    ],
)
def test_an_older_spec_is_told_why_its_rows_changed(project, files, rows, said):
    assert said in findings_of(project, files, rows)["split-files-unchanged"]


def test_an_older_spec_is_told_of_a_header_that_was_a_row(project):
    project.write("rows.csv", ("prompt,completion\n" + "w1,w2\n" * 8) * 2)
    spec = project.spec("sft", {"data.train": {"path": "rows.csv"}})
    assert expspec("validate", spec, "--json").findings("warn", "split-files-unchanged") == []
    spec.write_text(spec.read_text().replace("rows: 16", "rows: 17"))
    (warning,) = expspec("validate", spec, "--json").findings("warn", "split-files-unchanged")
    assert "repeats its header on 1 line" in warning["message"]


def test_a_spec_names_the_encoding_of_its_rows(project):
    project.write("rows.csv", ("prompt,completion\n" + "w1 café,w2\n" * 8).encode("cp1252"))
    spec = project.spec("sft", {"data.train": {"path": "rows.csv", "encoding": "cp1252"}})
    assert expspec("validate", spec).code == 0
    spec.write_text(spec.read_text().replace("cp1252", "null"))
    (failure,) = expspec("validate", spec, "--json").findings("fail")
    assert (failure["line"], "`encoding`" in failure["fix"]) == (2, True)
