"""The files of a Hub model other than its weights."""

import contextlib

from expspec.sources import hub
from expspec.sources.fetch import hub_is_off
from expspec.sources.rules import SourceUnavailable
from expspec.spec.pins import ModelSource


def download_side_files(source: ModelSource) -> None:
    """Add the processor, the vocabulary files and any code to what planning has cached, if the Hub can be reached."""
    if source.repo is None or hub_is_off():
        return
    revision = source.revision or ""
    with contextlib.suppress(SourceUnavailable):
        names = hub.model_files(hub.list_files(source.repo, revision), source.file)
        hub.download(source.repo, revision, "model", [name for name in names if ".safetensors" not in name])
