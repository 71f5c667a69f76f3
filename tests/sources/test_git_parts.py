"""Submodules, Git LFS, and clones that are shallow, converted or another user's."""

import os
import shutil

import pytest

from expspec.sources.inputs import resolve
from expspec.spec.loader import load
from support.cli import expspec
from support.git import commit, git
from support.launching import compiled
from support.project import Project

needs_lfs = pytest.mark.skipif(not shutil.which("git-lfs"), reason="git-lfs is not installed")


def problems(spec):
    return [(f.message, f.fix) for f in resolve(load(spec)).findings if f.status == "fail"]


@pytest.fixture
def repo(project, tmp_path):
    """Its reward imports from a submodule. A second submodule is used by nothing, and its origin is gone."""
    for name in ("graders", "unused"):
        inner = Project(tmp_path / name)
        inner.write("__init__.py", "")
        inner.write("grade.py", "SCALE = 2\n")
        git(inner.folder, "init", "-q")
        commit(inner)
    project.write(".gitignore", "base/\n*.yaml\n")
    project.write("rewards.py", "from lib import grade\ndef odd(completions, **kwargs): ...\n")
    git(project.folder, "init", "-q")
    git(project.folder, "submodule", "add", "-q", "../graders", "lib")
    git(project.folder, "submodule", "add", "-q", "../unused", "unused")
    shutil.rmtree(tmp_path / "unused")
    commit(project)
    return project


@pytest.mark.parametrize("by_url", [False, True])
def test_a_submodules_files_are_carried(repo, by_url):
    bundle = compiled(repo.spec("grpo", {"code": {"git": repo.folder.as_uri() if by_url else "."}}))
    assert (bundle / "code/lib/grade.py").read_text() == "SCALE = 2\n"


def test_a_changed_or_absent_submodule_gets_advice_that_works(repo):
    spec = repo.spec("grpo", {"code": {"git": "."}})
    repo.write("lib/grade.py", "SCALE = 3\n")
    assert problems(spec)[0][0].startswith("lib/grade.py differs from the submodule's commit")
    git(repo.folder, "submodule", "deinit", "-q", "--force", "lib")
    assert problems(spec) == [("The clone lacks the submodule lib.", "Run `git submodule update --init --recursive`.")]
    git(repo.folder, "submodule", "update", "-q", "--init", "lib")
    assert problems(spec) == []


@pytest.fixture
def with_lfs(project):
    project.write(".gitignore", "base/\n*.yaml\n")
    project.write("assets/table.bin", b"real content")
    git(project.folder, "init", "-q")
    git(project.folder, "lfs", "install", "--local")
    git(project.folder, "lfs", "track", "*.bin", "pairs.jsonl")
    commit(project)
    assert git(project.folder, "show", "HEAD:assets/table.bin").startswith("version https://git-lfs")
    return project


@needs_lfs
@pytest.mark.parametrize("by_url", [False, True])
def test_an_lfs_files_content_is_carried_and_read(with_lfs, by_url):
    location = with_lfs.folder.as_uri() if by_url else "."
    spec = with_lfs.spec("grpo", {"code": {"git": location, "paths": ["assets"]}})
    assert (compiled(spec) / "code/assets/table.bin").read_bytes() == b"real content"
    data = with_lfs.spec("sft", {"data.train": {"git": location, "file": "pairs.jsonl"}})
    assert load(data).spec.data.train[0].rows == 32


@needs_lfs
def test_an_lfs_file_that_is_only_a_pointer_or_was_changed(with_lfs):
    spec = with_lfs.spec("grpo", {"code": {"git": ".", "paths": ["assets"]}})
    with_lfs.write("assets/table.bin", git(with_lfs.folder, "show", "HEAD:assets/table.bin") + "\n")
    assert problems(spec) == [("The clone has only a Git LFS pointer for assets/table.bin.", "Run `git lfs pull`.")]
    with_lfs.write("assets/table.bin", b"other content")
    assert problems(spec)[0][0].startswith("assets/table.bin differs from commit")


@needs_lfs
def test_an_lfs_file_that_cannot_be_fetched_is_refused(with_lfs):
    with_lfs.write("assets/other.txt", "so that this commit is in no cache")
    git(with_lfs.folder, "add", "assets/other.txt")
    git(with_lfs.folder, "commit", "-qm", "More")
    shutil.rmtree(with_lfs / ".git/lfs/objects")
    spec = with_lfs.spec("grpo", {"code": {"git": with_lfs.folder.as_uri(), "paths": ["assets"]}})
    assert problems(spec)[0][0].startswith("assets/table.bin is stored in Git LFS, and")


def test_source_that_git_itself_converted_holds(repo):
    spec = repo.spec("grpo", {"code": {"git": "."}})
    git(repo.folder, "config", "core.autocrlf", "true")
    (repo / "rewards.py").unlink()
    git(repo.folder, "checkout", "--", "rewards.py")
    assert (b"\r\n" in (repo / "rewards.py").read_bytes(), problems(spec)) == (True, [])


def test_a_shallow_clone_is_named_as_such(repo, tmp_path):
    spec = repo.spec("sft", {"code": {"git": "."}})
    commit(repo)
    git(tmp_path, "clone", "-q", "--depth=1", repo.folder.as_uri(), "shallow")
    result = expspec("validate", shutil.copy(spec, tmp_path / "shallow"))
    assert "is a shallow clone" in result.out and "git fetch --unshallow" in result.out


@pytest.mark.skipif(os.geteuid() != 0, reason="giving a folder away needs root")
def test_another_users_clone_is_named_as_such(repo, monkeypatch):
    spec = repo.spec("sft", {"code": {"git": "."}})
    for name in ("GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM"):
        monkeypatch.setenv(name, os.devnull)
    os.chown(repo.folder, 12345, 12345)
    ((message, fix),) = problems(spec)
    assert "belongs to another user" in message and f"safe.directory {repo.folder}" in fix
