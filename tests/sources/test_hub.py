import json
import shutil

import pytest
import yaml

from expspec.core.errors import RuleViolation
from expspec.sources import hub as client
from expspec.sources.inputs import resolve
from expspec.spec.loader import load
from support.cli import expspec
from support.hub import serving
from support.project import pairs
from support.runs import train

CARD = """---
configs:
- config_name: easy
  default: true
  data_files:
  - {split: train, path: easy/part-*}
  - {split: test, path: easy/held.jsonl}
- config_name: hard
  data_files:
  - {split: train, path: "hard/*.jsonl"}
---
A dataset.
"""


def lines(count):
    return "".join(json.dumps(row) + "\n" for row in pairs(count))


SET = {
    "README.md": CARD,
    "easy/part-00000-of-00002.jsonl": lines(10),
    "easy/part-00001-of-00002.jsonl": lines(6),
    "easy/held.jsonl": lines(3),
    "hard/all.jsonl": lines(9),
    "hard/old/all.jsonl": lines(50),
}


@pytest.fixture
def hub(tmp_path):
    with serving(tmp_path / "caches") as server:
        yield server


def problem(result):
    (finding,) = result.findings("fail", "source-available")
    return finding["message"]


def forget_listings(hub):
    for folder in (*hub.cache.glob("*/trees"), hub.cache.parent / "expspec"):
        shutil.rmtree(folder)


def test_a_model_is_pinned_without_a_download_and_validated_without_its_weights(project, hub):
    revision = hub.publish("org/tiny", project / "base")
    spec = project.spec("sft", {"model": {"repo": "org/tiny"}})
    assert yaml.safe_load(spec.read_text())["model"] == {"repo": "org/tiny", "revision": revision}
    assert hub.downloads == set()
    assert expspec("validate", spec).code == 0
    configs = {"config.json", "generation_config.json", "tokenizer_config.json"}
    assert hub.downloads == configs | {"tokenizer.json", "chat_template.jinja"}
    hub.requests.clear()
    assert (expspec("validate", spec).code, expspec("pin", spec).code, hub.requests) == (0, 0, [])


@pytest.mark.parametrize("written", ["dev", "short"])
def test_a_branch_or_short_hash_is_refused_until_pinned(project, hub, written):
    revision = hub.publish("org/tiny", project / "base", branch="dev")
    model = {"repo": "org/tiny", "revision": revision[:7] if written == "short" else written}
    spec = project.spec("sft", {"model": model}, pin=False)
    refusals = expspec("validate", spec, "--json").findings("fail", "source-pinned")
    assert "expspec pin" in next(f["fix"] for f in refusals if f["field"] == "model.revision")
    assert expspec("pin", spec).code == 0
    assert load(spec).spec.model.revision == revision


def test_only_update_follows_the_branch(project, hub):
    first = hub.publish("org/set", {"a.jsonl": lines(8)}, kind="dataset")
    spec = project.spec("sft", {"data.train": {"repo": "org/set", "file": "a.jsonl"}})
    second = hub.publish("org/set", {"a.jsonl": lines(12)}, kind="dataset")
    for flags, expected in (([], (first, 8)), (["--update"], (second, 12))):
        assert expspec("pin", spec, *flags).code == 0
        (source,) = load(spec).spec.data.train
        assert (source.revision, source.rows) == expected


def test_the_job_fetches_weights_and_sees_a_cache_that_was_altered(project, hub):
    files = {path.name: path.read_bytes() for path in (project / "base").iterdir()}
    hub.publish("org/tiny", files | {"pytorch_model.bin": b"pickle", "onnx/config.json": "{}"})
    contract = load(project.spec("sft", {"model": {"repo": "org/tiny"}}))
    inputs = resolve(contract, weights=True)
    assert {finding.status for finding in inputs.findings} == {"pass"}
    assert hub.downloads == set(files)
    (inputs.paths["model"] / "README.md").write_text("Fetched by another tool.")
    assert resolve(contract, weights=True, offline=True).hashes == inputs.hashes
    with (inputs.paths["model"] / "model.safetensors").open("r+b") as file:
        file.seek(-2, 2)
        file.write(b"\x01\x02")
    (failure,) = (f for f in resolve(contract, weights=True).findings if f.status == "fail")
    assert "model.safetensors of org/tiny changed in the Hub's cache" in failure.message


@pytest.mark.parametrize(
    ("choice", "rows", "fetched"), [({}, 16, 2), ({"subset": "hard"}, 9, 1), ({"split": "test"}, 3, 1)]
)
def test_a_card_decides_the_split_and_only_that_is_fetched(project, hub, choice, rows, fetched):
    hub.publish("org/set", SET, kind="dataset")
    inputs = resolve(load(project.spec("sft", {"data.train": {"repo": "org/set", **choice}})))
    assert inputs.data["data.train"].rows == rows
    assert len(hub.downloads - {"README.md"}) == fetched


@pytest.mark.parametrize(
    ("choice", "said"),
    [
        ({"subset": "medium"}, "The dataset has the subsets easy and hard."),
        ({"split": "dev"}, "org/set has no dev files. Its splits: train and test."),
        ({"file": "nothing.jsonl"}, "org/set has no file nothing.jsonl at "),
    ],
)
def test_what_a_dataset_lacks_is_named(project, hub, choice, said):
    revision = hub.publish("org/set", SET, kind="dataset")
    assert said in problem(project.validate("sft", {"data.train": {"repo": "org/set", "revision": revision, **choice}}))


@pytest.mark.parametrize("listed", [True, False])
def test_a_split_that_is_partly_cached_is_not_taken_for_the_whole(project, hub, listed):
    hub.publish("org/set", SET, kind="dataset")
    contract = load(project.spec("sft", {"data.train": {"repo": "org/set"}}))
    files = resolve(contract).data["data.train"].files
    if not listed:
        forget_listings(hub)
    hub.requests.clear()
    assert resolve(contract, offline=True).data["data.train"].rows == 16
    files[1].unlink()
    for weights, status in ((False, "deferred"), (True, "fail")):
        inputs = resolve(contract, offline=True, weights=weights)
        assert [f.status for f in inputs.findings if f.field == "data.train"] == [status]
        assert inputs.data == {}
    assert hub.requests == []
    assert resolve(contract).data["data.train"].rows == 16


def test_files_without_numbers_need_a_listing_or_a_hash_to_count_as_whole(project, hub):
    hub.publish("org/set", {"train-a.jsonl": lines(8), "train-b.jsonl": lines(4)}, kind="dataset")
    bare = load(project.spec("sft", {"data.train": {"repo": "org/set"}}))
    hashed = load(project.spec("sft", {"data.train": {"repo": "org/set", "sha256": "to do"}}))
    forget_listings(hub)
    assert resolve(bare, offline=True).data == {}
    facts = resolve(hashed, offline=True).data["data.train"]
    assert facts.rows == 12
    facts.files[0].unlink()
    assert resolve(hashed, offline=True).data == {}


@pytest.mark.parametrize(("choice", "most_patterns"), [({}, 256), ({"file": "rows/train.jsonl"}, 1)])
def test_the_images_that_rows_name_are_fetched_and_pinned(project, hub, monkeypatch, choice, most_patterns):
    monkeypatch.setattr(client, "_MOST_PATTERNS", most_patterns)
    rows = [{"prompt": "w1", "shot": "a.png"}, {"prompt": "w2", "shot": "../shots/b [1].JPG"}]
    files = {
        "rows/train.jsonl": "".join(json.dumps(row) + "\n" for row in rows),
        "rows/a.png": "a",
        "shots/b [1].JPG": "b",
    }
    hub.publish("org/set", files | {"logo.png": "c"}, kind="dataset")
    source = {"repo": "org/set", "sha256": "to do", "columns": {"image": "shot"}, **choice}
    contract = load(project.spec("grpo", {"data.train": source}))
    image, _ = sorted(resolve(contract, offline=True).data["data.train"].images)
    assert hub.downloads == set(files)

    def statuses(**options):
        return {f.status for f in resolve(contract, **options).findings if f.field.startswith("data.train")}

    image.unlink()
    assert (statuses(offline=True), statuses()) == ({"deferred"}, {"pass"})
    image.write_text("other")
    assert statuses() == {"fail"}


def test_other_files_in_the_cache_do_not_sway_the_split(project, hub):
    files = {"train-a.jsonl": lines(8), "train-b.jsonl": lines(4), "train-a.csv": "text\na\n"}
    revision = hub.publish(
        "org/set", files | {"test/held.jsonl": lines(3), "train/rows.jsonl": lines(16)}, kind="dataset"
    )
    client.download("org/set", revision, "dataset", list(files))
    contract = load(project.spec("sft", {"data.train": {"repo": "org/set"}}))
    assert resolve(contract).data["data.train"].rows == 16


def test_a_model_that_lacks_a_shard_or_its_template_is_not_here(project, hub):
    index = json.dumps({"weight_map": {"a": "model-1-of-2.safetensors", "b": "model-2-of-2.safetensors"}})
    shards = {"model-1-of-2.safetensors": "1", "model-2-of-2.safetensors": "2", "model.safetensors.index.json": index}
    revision = hub.publish("org/sharded", shards)
    folder = client.snapshot("org/sharded", revision)
    assert client.snapshot("org/sharded", revision, offline=True) == folder
    (folder / "model-2-of-2.safetensors").unlink()
    with pytest.raises(RuleViolation, match="only partly"):
        client.snapshot("org/sharded", revision, offline=True)

    hub.publish("org/tiny", project / "base")
    spec = project.spec("sft", {"model": {"repo": "org/tiny"}})
    (resolve(load(spec), weights=True).paths["model"] / "chat_template.jinja").unlink()
    result = expspec("validate", spec, "--offline", "--json")
    assert (result.code, "source-available" in result.rules("deferred")) == (0, True)


@pytest.mark.parametrize(
    ("trouble", "said"),
    [
        (503, "The Hub is down or out of reach, so org/tiny could not be read (HTTP 503)."),
        (200, "it may come from a proxy"),
        (429, "The Hub is rate-limiting this address"),
        ("closed", "The Hub is down or out of reach"),
        ("gated", "org/tiny is gated."),
        ("revision", f"org/tiny has no revision {'a' * 40}."),
        ("repository", "The Hub has no repository org/tiny that this account may read."),
        ("pickles", "org/tiny has no safetensors weights"),
    ],
)
def test_each_way_in_which_the_hub_says_no_has_its_own_message(project, hub, trouble, said):
    revision = hub.publish("org/tiny", {"pytorch_model.bin": "x"} if trouble == "pickles" else project / "base")
    spec = project.spec(
        "sft", {"model": {"repo": "org/tiny", "revision": "a" * 40 if trouble == "revision" else revision}}
    )
    if trouble == "gated":
        hub.gated.add("org/tiny")
    elif trouble == "repository":
        hub.repos.clear()
    elif trouble == "closed":
        hub.shutdown()
        hub.server_close()
    elif isinstance(trouble, int):
        hub.status = trouble
    assert said in problem(expspec("validate", spec, "--json"))
    assert expspec("validate", spec, "--offline").code == 0


def test_a_whole_cache_carries_the_job_through_an_outage(project, hub):
    hub.publish("org/tiny", project / "base")
    contract = load(project.spec("sft", {"model": {"repo": "org/tiny"}}))
    before = resolve(contract, weights=True).hashes
    forget_listings(hub)
    hub.status = 429
    assert resolve(contract, weights=True).hashes == before


def test_pin_sets_what_it_can_while_the_hub_is_down(project, hub):
    hub.status = 500
    spec = project.spec("sft", {"model": {"repo": "org/tiny"}}, pin=False)
    assert "down" in problem(expspec("pin", spec, "--json"))
    assert (load(spec).spec.model.revision, load(spec).spec.data.train[0].rows) == (None, 32)


def test_a_name_that_no_repository_can_have(project, hub):
    spec = project.spec("sft", {"model": {"repo": "./models/my model"}}, pin=False)
    assert "is not the name of a Hub repository" in problem(expspec("pin", spec, "--json"))


def test_a_model_trains_from_a_cache_that_the_client_wrote_through_xet(project, hub, tmp_path):
    revision = hub.publish("org/tiny", project / "base")
    run = train(project.spec("sft", {"model": {"repo": "org/tiny"}, "lora": {}, "train.save_every": 2}))
    assert run.verified().findings("warn") == []
    (weights,) = hub.cache.glob("*/snapshots/*/model.safetensors")
    assert (hub.through_xet, weights.resolve().parents[1]) == ({"model.safetensors"}, hub.cache / "blobs")
    for folder in ("model", "checkpoint-2"):
        config = json.loads((run.folder / folder / "adapter_config.json").read_text())
        assert (config["base_model_name_or_path"], config["revision"]) == ("org/tiny", revision)
    copy = shutil.copytree(run.folder / "model", tmp_path / "copied adapter")
    assert expspec("merge", copy, "--out", tmp_path / "merged").code == 0


def test_the_fix_for_an_altered_cache_works(project, hub):
    hub.publish("org/tiny", project / "base")
    contract = load(project.spec("sft", {"model": {"repo": "org/tiny"}}))
    blob = (resolve(contract, weights=True).paths["model"] / "model.safetensors").resolve()
    blob.chmod(0o644)
    blob.write_bytes(blob.read_bytes()[:-2] + b"\x01\x02")
    (failure,) = (f for f in resolve(contract, weights=True).findings if f.status == "fail")
    assert failure.fix == f"Delete {blob}, and launch again."
    blob.unlink()
    assert {finding.status for finding in resolve(contract, weights=True).findings} == {"pass"}


def test_a_passing_429_or_5xx_is_waited_out(project, hub):
    revision = hub.publish("org/tiny", project / "base")
    hub.troubles = [503, 429, 500]
    assert (client.resolve_revision("org/tiny", None), hub.pauses) == (revision, [1, 7, 4])
    hub.troubles = [502, 0, 429, 0, 0, 503]
    inputs = resolve(load(project.spec("sft", {"model": {"repo": "org/tiny", "revision": revision}})), weights=True)
    assert ({finding.status for finding in inputs.findings}, hub.troubles) == ({"pass"}, [])


def test_a_listing_is_read_to_its_last_page_even_after_a_short_one_was_cached(project, hub):
    revision = hub.publish("org/set", {f"train-{n}.jsonl": lines(2) for n in range(11)}, kind="dataset")
    short = hub.cache.parent / f"expspec/listings/datasets--org--set/{revision}.json"
    short.parent.mkdir(parents=True)
    short.write_text('{"files": ["train-0.jsonl"]}')
    assert resolve(load(project.spec("sft", {"data.train": {"repo": "org/set"}}))).data["data.train"].rows == 22
