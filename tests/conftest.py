import os
import signal

import pytest
from hypothesis import settings

from support.project import Project, make_model

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.pop("GITHUB_ACTIONS", None)
# A shell starts a background job with Ctrl-C ignored, and the jobs that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["EXPSPEC_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny-model")
    make_model(folder)
    return folder


@pytest.fixture
def project(tmp_path, tiny_model):
    return Project.create(tmp_path / "project", tiny_model)


@pytest.fixture(scope="module")
def shared_project(tmp_path_factory, tiny_model):
    """One project for a whole module, for runs that several tests look at."""
    return Project.create(tmp_path_factory.mktemp("shared") / "project", tiny_model)


def pytest_collection_modifyitems(items):
    if wanting := [item for item in items if item.get_closest_marker("gpu")]:
        from support.gpu import Machine

        for item in () if Machine.here() else wanting:
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))
