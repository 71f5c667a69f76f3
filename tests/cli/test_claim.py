"""One run folder, one launch."""

import errno
import fcntl

import pytest

from expspec.bundle.claim import FolderTaken, claimed
from expspec.runtime import prepare
from support.cli import expspec
from support.launching import EXPSPEC, Started, compiled, program
from support.record import read_record
from support.runs import train


def test_a_second_spec_of_the_same_name_leaves_the_firsts_folder_alone(project, tmp_path):
    """Both wait in `setup`, after their bundles are written and before their jobs have checked anything."""
    stand_in = program(tmp_path / "python", "exit 0")
    wait = [f"touch {tmp_path}/waiting-$WHO", f"until [[ -e {tmp_path}/go ]]; do sleep 0.1; done"]
    specs = []
    for who in "12":
        project.write(f"{who}.txt", f"w{who}")
        specs.append(project.spec("sft", {"prompt": {"path": f"{who}.txt"}, "target.setup": wait}, name=f"{who}.yaml"))
    variables = {"EXPSPEC_PYTHON": stand_in}
    with Started(*EXPSPEC, "run", specs[0], env=variables | {"WHO": 1}, cwd=tmp_path) as first:
        first.reaches(tmp_path / "waiting-1")
        refused = expspec("run", specs[1], "--run-dir", tmp_path / "runs/tiny-sft")
        assert (refused.code, "Another launch is using" in refused.err) == (2, True)
        assert prepare.main([str(compiled(specs[1])), str(tmp_path / "runs/tiny-sft")]) == 2
        with Started(*EXPSPEC, "run", specs[1], env=variables | {"WHO": 2}, cwd=tmp_path) as second:
            second.reaches(tmp_path / "waiting-2")
            prompts = [
                (tmp_path / "runs" / n / "bundle/inputs/prompt.txt").read_text() for n in ("tiny-sft", "tiny-sft-2")
            ]
    assert prompts == ["w1", "w2"]


@pytest.mark.parametrize(
    "left",
    [
        {".claim": "host 1 token", "bundle.77.partial/new/plan.json": "{"},
        {".bundle.77.new/plan.json": "{"},
        {"record.jsonl": ""},
        {"record.jsonl": '{"event":"start","form'},
    ],
)
def test_what_a_killed_launch_left_does_not_stop_the_next(project, left):
    for name, content in left.items():
        project.write(f"run/{name}", content)
    run = train(project.spec("sft"), project / "run")
    assert (run.verified().findings("warn"), len(read_record(run.folder).segments)) == ([], 1)
    assert not [path.name for path in run.folder.iterdir() if path.name.startswith((".", "bundle."))]


def test_a_claim_holds_where_the_file_system_has_no_locks(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    with claimed(tmp_path / "run") as token, pytest.raises(FolderTaken), claimed(tmp_path / "run"):
        pass
    assert not (tmp_path / "run").exists()
    (tmp_path / "run").mkdir()
    (tmp_path / "run/.claim").write_text(f"{token.split()[0]} {2**22 + 1} of-a-process-that-is-gone")
    with claimed(tmp_path / "run") as second:
        assert second != token
