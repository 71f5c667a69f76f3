"""A base model that is named by its repository on the Hub."""

import pytest
from huggingface_hub import constants, snapshot_download

from expspec.core.errors import ExpspecError
from expspec.verify.audit import audit, hub_base
from support.hub import serving
from support.tensors import language_model, sft_entries, write_adapter, write_log, write_model


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serving(tmp_path / "caches") as server:
        server.old = server.publish("org/tiny", write_model(tmp_path / "v1", language_model(), v=1), branch="v1")
        server.main = server.publish("org/tiny", write_model(tmp_path / "v2", language_model(), v=2))
        yield server


@pytest.fixture
def base_of(tmp_path):
    """Audit an adapter with that config, and give the name of the base's folder."""

    def run(name="gone", base=None, **config):
        folder = write_adapter(tmp_path / "run", base_model_name_or_path=name, **config)
        write_log(folder, sft_entries())
        report = audit(folder, base)
        found = report.details["evidence"]["base"]
        assert report.verdict == ("pass" if found else "unverified")
        return found and found.name

    return run


def test_a_base_is_downloaded_once_and_then_found_in_the_cache(hub, base_of, capsys):
    assert base_of("org/tiny") == hub.main
    assert "Downloading the adapter's base, org/tiny" in capsys.readouterr().err
    hub.requests.clear()
    assert (base_of("org/tiny"), base_of(base="org/tiny"), base_of(base=f"org/tiny@{hub.main[:8]}")) == (hub.main,) * 3
    assert base_of(f"/another/machine/hub/models--org--tiny/snapshots/{hub.main}") == hub.main
    assert hub.requests == []


def test_revisions_in_a_cache_that_the_client_filled(hub, base_of):
    snapshot_download("org/tiny", revision="v1")
    snapshot_download("org/tiny")
    hub.requests.clear()
    assert (base_of("org/tiny"), base_of("org/tiny", revision="v1")) == (hub.main, hub.old)
    assert (base_of(base="org/tiny@v1"), hub.requests) == (hub.old, [])


def test_another_revision_in_the_cache_does_not_stand_in(hub, base_of):
    assert base_of(base="org/tiny") == hub.main
    assert base_of("org/tiny", revision="v1") == hub.old


def test_offline_the_adapter_is_audited_alone(hub, base_of, monkeypatch, capsys):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert (base_of("org/tiny"), hub.requests) == (None, [])
    assert "not in the Hub cache. HF_HUB_OFFLINE is set" in capsys.readouterr().err
    with pytest.raises(ExpspecError, match="HF_HUB_OFFLINE"):
        base_of(base="org/tiny")


def test_a_large_base_is_downloaded_only_if_it_is_asked_for(hub, base_of, monkeypatch, capsys):
    monkeypatch.setattr(hub_base, "MAX_UNASKED_DOWNLOAD_BYTES", 100)
    assert (base_of("org/tiny"), hub.downloads) == (None, set())
    assert "Pass `--base org/tiny`" in capsys.readouterr().err
    assert base_of("org/tiny", base="org/tiny") == hub.main


def test_a_repository_that_does_not_exist(hub, base_of):
    assert base_of("org/other") is None
    with pytest.raises(ExpspecError, match=r"no folder org/other\. The Hub has no repository org/other"):
        base_of(base="org/other")


@pytest.mark.parametrize("name", ["base", "v1/base", "./org/tiny", "/org/tiny", "a/b/c", "org/tiny@../../x"])
def test_a_missing_folder_is_not_looked_for_on_the_hub(hub, base_of, name):
    assert base_of(name) is None
    with pytest.raises(ExpspecError, match="There is no folder"):
        base_of(base=name)
    assert hub.requests == []
