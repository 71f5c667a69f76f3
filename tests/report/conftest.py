import pytest

from support.outputs import Runs


@pytest.fixture(scope="session")
def runs(tmp_path_factory, tiny_model):
    return Runs.of(tmp_path_factory.mktemp("outputs"), tiny_model)
