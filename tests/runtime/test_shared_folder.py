"""A run folder that several machines share: the record has one writer, and a node may see it late."""

import os
import shutil
import socket

import pytest

from expspec.core import hashing
from expspec.core.errors import RuleViolation
from expspec.runtime import node_files
from support.launching import Started, compiled, stand_ins
from support.record import read_record
from support.runs import at_step, train

ONLY_RANK_0_OPENS = """
from expspec.record.writer import RecordWriter
if os.environ["RANK"] != "0": RecordWriter.__init__ = lambda *_: os._exit(77)
"""


def test_rank_0_records_the_failure_of_another_rank(project):
    fails = at_step(2, "assert os.environ['RANK'] == '0', 'a fault on one rank'")
    run = train(project.spec("sft", {"target.devices_per_node": 2}), before=ONLY_RANK_0_OPENS + fails)
    (stop,) = run.record.events("stop")
    assert (run.codes, stop["rank"]) == ([1, 1], 1) and "a fault on one rank" in stop["message"]
    assert not list(run.folder.glob("failure-*"))


def test_node_0_records_the_failure_of_another_node(project, tmp_path):
    target = {"device": "H100", "vllm": {"mode": "server", "own_node": True}}
    bundle, run = compiled(project.spec("grpo", {"target": target})), project / "run"
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        nodes = {"EXPSPEC_MAIN_HOST": "127.0.0.1", "EXPSPEC_MAIN_PORT": probe.getsockname()[1] - 1}
    variables = stand_ins(tmp_path / "stand-ins") | nodes | {"STAND_IN_SERVER": "crashes", "EXPSPEC_VERIFY": 0}
    with (
        Started("bash", bundle / "launch.sh", run, env=variables | {"EXPSPEC_NODE_RANK": 0}) as first,
        Started("bash", bundle / "launch.sh", run, env=variables | {"EXPSPEC_NODE_RANK": 1}) as second,
    ):
        assert second.result().code == 1
        (stop,) = read_record(run).events("stop")  # srun would now kill node 0
        first.result()
    assert "CUDA out of memory" in stop["message"] and not list(run.glob("failure-*"))


def test_a_node_waits_until_it_sees_what_node_0_wrote(tmp_path, monkeypatch):
    """A second folder stands for an NFS client's view: first nothing, then the previous launch, then this one."""
    real, view = tmp_path / "real", tmp_path / "view"
    (real / "bundle").mkdir(parents=True)
    (real / "bundle/plan.json").write_text("plan")
    (real / "record.jsonl").write_text("first\nsecond\n")
    changes = [
        lambda: (shutil.copytree(real, view) / "record.jsonl").write_text("first\n"),
        lambda: (view / "record.jsonl").write_text("first\nsecond\nand more\n"),
    ]
    node_files.await_same(view, 1, node_files.fingerprint(real), lambda: changes.pop(0)())
    assert not changes
    monkeypatch.setattr(node_files, "VISIBLE_WITHIN_SECONDS", 0)
    with pytest.raises(RuleViolation, match="Node 1 does not see the files that node 0 wrote"):
        node_files.await_same(tmp_path / "local disk", 1, node_files.fingerprint(real), lambda: None)


def test_a_cached_hash_holds_on_a_node_that_numbers_the_device_differently(tmp_path, monkeypatch):
    (file := tmp_path / "weights").write_bytes(b"weights")
    monkeypatch.setattr(hashing, "CACHED_FROM_BYTES", 0)
    monkeypatch.setattr(hashing, "SETTLED_AFTER_NS", -(10**12))
    digest, facts = hashing.sha256_file(file), file.stat()
    times = {name: getattr(facts, name) for name in ("st_mtime_ns", "st_ctime_ns")}
    elsewhere, stat = os.stat_result((*facts[:2], facts.st_dev + 1, *facts[3:]), times), type(file).stat
    monkeypatch.setattr(type(file), "stat", lambda path, **more: elsewhere if path == file else stat(path, **more))
    monkeypatch.setattr(hashing, "_read_and_hash", lambda _: "read again")
    assert hashing.sha256_file(file) == digest
