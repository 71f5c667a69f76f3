import json
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.cli import expspec
from support.project import Project
from support.runs import train

TRAINED = {"prompt.path": "system.txt", "train.steps": 2}


@dataclass
class Site:
    """A copy of a finished run and its project, with the stand-in server in it."""

    project: Project
    changes: dict

    @property
    def run(self):
        return self.project / "spec-run"

    def command(self, mode="sound", last="{model}"):
        return [sys.executable, "-S", "stand_in.py", mode, "{host}", "{port}", last]

    def spec(self, mode="sound", **serve):
        section = {"command": self.command(mode)} | serve
        return self.project.spec("sft", self.changes | {"serve": section}, name="served.yaml")

    def serve(self, mode="sound", *flags, **serve):
        return expspec("serve", self.spec(mode, **serve), self.run, "--json", *flags)

    def verify(self, spec=None):
        return expspec("verify", spec or self.project / "served.yaml", self.run, "--json")

    def seen(self, key):
        path = self.project / "seen.jsonl"
        lines = path.read_text().splitlines() if path.exists() else []
        return [facts for facts in map(json.loads, lines) if key in facts]


@pytest.fixture(scope="session")
def site_of(tmp_path_factory, tiny_model):
    trained = {}

    def make(**more):
        changes, key = TRAINED | more, json.dumps(more)
        if key not in trained:
            trained[key] = project = Project.create(tmp_path_factory.mktemp("trained") / "project", tiny_model)
            project.write("system.txt", "w50 w51")
            shutil.copy(Path(__file__).with_name("stand_in.py"), project.folder)
            train(project.spec("sft", changes)).verified()
        copy = shutil.copytree(trained[key].folder, tmp_path_factory.mktemp("site") / "a project")
        return Site(Project(copy), changes)

    return make


@pytest.fixture
def site(site_of):
    return site_of()
