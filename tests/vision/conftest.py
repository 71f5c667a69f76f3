import pytest

from support.vision import vision_project


@pytest.fixture
def project(tmp_path):
    return vision_project(tmp_path / "project")


@pytest.fixture(scope="module")
def shared_project(tmp_path_factory):
    return vision_project(tmp_path_factory.mktemp("shared") / "project")
