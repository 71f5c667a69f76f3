import pytest

from expspec.sources.inputs import resolve
from expspec.spec.loader import load
from support.cli import expspec
from support.git import commit, git
from support.project import pairs


def failures(spec, **options):
    return [finding.message for finding in resolve(load(spec), **options).findings if finding.status == "fail"]


@pytest.fixture
def repo(project):
    project.write(".gitignore", "base/\n")
    project.write("rewards.py", "import json\nfrom lib.score import scale\n\ndef odd(completions, **kwargs): ...\n")
    project.write("lib/__init__.py", "")
    project.write("lib/score.py", "from . import deep\nscale = 1\n")
    project.write("lib/deep.py", "A = 1\n")
    project.write("assets/words.txt", "a\n")
    git(project.folder, "init", "-q", "-b", "main")
    project.first = commit(project)
    return project


@pytest.fixture
def spec(repo):
    return repo.spec("grpo", {"code": {"git": ".", "paths": ["assets"]}})


def test_the_pin_holds_whatever_head_is(repo, spec):
    contract = load(spec)
    assert (contract.spec.code.revision, contract.spec.grpo.rewards[0].sha256) == (repo.first, None)
    repo.write("notes.md", "unrelated")
    commit(repo)
    repo.write("lib/unused.py", "uncommitted = True\n")
    assert failures(spec) == []
    files = resolve(contract).functions["grpo.rewards.0"].files
    assert [file.name for file in files] == ["rewards.py", "__init__.py", "deep.py", "score.py"]


@pytest.mark.parametrize("committed", [False, True])
@pytest.mark.parametrize("name", ["rewards.py", "lib/deep.py", "assets/words.txt"])
def test_a_changed_file_of_the_code_breaks_it(repo, spec, name, committed):
    repo.write(name, (repo / name).read_text() + "# changed\n")
    if committed:
        commit(repo)
    assert failures(spec) == [f"{name} differs from commit {repo.first[:12]}."]
    assert expspec("pin", spec, "--update").code == (0 if committed else 1)
    assert (failures(spec) == []) == committed


def test_deleted_new_and_reencoded_files_are_named(repo, spec):
    short = repo.first[:12]
    repo.write("lib/deep.py", "A = 1\r\n")
    assert failures(spec) == [f"lib/deep.py differs from commit {short} only in line ends."]
    (repo / "lib/deep.py").unlink()
    repo.write("json.py", "")
    assert failures(spec) == [f"lib/deep.py differs from commit {short}.", f"Commit {short} does not have json.py."]


def test_a_function_with_its_own_hash_is_not_held_to_the_commit(repo):
    repo.write("mine.py", "def odd(**kwargs): ...\n")
    spec = repo.spec("grpo", {"code": {"git": "."}, "grpo.rewards": [{"function": "mine.py:odd", "sha256": "?"}]})
    assert failures(spec) == []


def test_moving_the_spec_inside_the_repository_keeps_the_digest(repo, spec):
    text = spec.read_text().replace("path: ", "path: ../").replace("rewards.py", "../rewards.py")
    moved = repo.write("specs/moved.yaml", text)
    assert (failures(moved), load(moved).digest) == ([], load(spec).digest)


@pytest.mark.parametrize("name", ["main", "v1", "short"])
def test_a_branch_tag_or_short_hash_is_refused_and_then_pinned(repo, name):
    git(repo.folder, "tag", "-a", "v1", "-m", "Tag")
    spec = repo.spec("grpo", {"code": {"git": ".", "revision": name.replace("short", repo.first[:8])}}, pin=False)
    assert any("is a branch, a tag or a short hash" in message for message in failures(spec))
    assert (expspec("pin", spec).code, load(spec).spec.code.revision) == (0, repo.first)


def test_an_unknown_commit_and_no_repository(project):
    spec = project.spec("sft", {"code": {"git": ".", "revision": "a" * 40}}, pin=False)
    assert failures(spec)[-1].endswith("is not inside a git repository.")
    git(project.folder, "init", "-q")
    assert failures(spec)[-1].endswith(f"has no commit {'a' * 40}.")


def test_code_by_url_comes_from_the_commit_not_the_working_tree(repo):
    spec = repo.spec("grpo", {"code": {"git": repo.folder.as_uri()}})
    repo.write("rewards.py", "broken(")
    facts = resolve(load(spec)).functions["grpo.rewards.0"]
    assert (len(facts.files), facts.file.is_relative_to(repo.folder)) == (4, False)
    child = repo.write("runs/child.yaml", "extends: ../spec.yaml\n")
    assert (failures(child), load(child).digest) == ([], load(spec).digest)
    facts.file.write_text("altered in the cache")
    assert failures(spec) == []


@pytest.mark.parametrize("by_url", [False, True])
def test_data_is_read_as_the_commit_has_it(repo, by_url):
    location = repo.folder.as_uri() if by_url else "."
    spec = repo.spec("sft", {"data.train": {"git": location, "file": "pairs.jsonl"}})
    repo.rows("pairs.jsonl", pairs(5))
    second = commit(repo)
    assert (failures(spec), resolve(load(spec)).data["data.train"].rows) == ([], 32)
    assert expspec("pin", spec, "--update").code == 0
    (source,) = load(spec).spec.data.train
    assert (source.revision, source.rows, failures(spec)) == (second, 5, [])


def test_sizes_are_filled_for_a_commit_of_a_local_clone(repo):
    spec = repo.spec("sft", {"prompt": {"git": ".", "revision": repo.first, "file": "assets/words.txt"}})
    assert load(spec).spec.prompt.bytes == 2


def test_a_mirror_outlives_its_origin(repo, tmp_path):
    git(tmp_path, "clone", "-q", "--bare", str(repo.folder), "origin.git")
    source = {"git": (tmp_path / "origin.git").as_uri(), "file": "pairs.jsonl"}
    spec = repo.spec("sft", {"data.train": source})
    (tmp_path / "origin.git").rename(tmp_path / "gone.git")
    assert failures(spec) == []
    result = expspec("pin", spec, "--update")
    assert (result.code, "does not appear to be a git repository" in result.out) == (1, True)


def test_a_file_that_the_commit_lacks(repo):
    spec = repo.spec("sft", {"data.train": {"git": ".", "revision": repo.first, "file": "no.jsonl"}}, pin=False)
    assert f"Commit {repo.first[:12]} has no file no.jsonl." in failures(spec)
