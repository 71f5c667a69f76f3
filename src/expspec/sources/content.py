"""The hash that pins a source's content."""

import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from expspec.core.findings import Finding
from expspec.core.hashing import files_below, hash_files, sha256_listing, sha256_path
from expspec.core.text import display_path, pluralize
from expspec.sources import hub
from expspec.sources.fetch import broken_pin
from expspec.sources.rules import PIN_HOLDS
from expspec.sources.tally import data_files, tally
from expspec.spec.data import DataSource
from expspec.spec.pins import ModelSource, Source


def content_hash(source: Source, path: Path, held_out: bool, images: Collection[Path] | None = None) -> str:
    """Compute a source's `sha256`. Passing the `images` that its rows name saves reading the rows again.

    A Hub model is hashed over the files needed to load it and a remote dataset over the files of its split, since a
    cache may or may not have the others. Data is hashed together with its image files.
    """
    if isinstance(source, ModelSource) and source.repo is not None:
        return sha256_listing(hash_files(path, hub.model_files(files_below(path))))
    if not isinstance(source, DataSource):
        return sha256_path(path)
    files = data_files(path, source, held_out)
    images = tally(files, source).images if images is None else images
    if not path.is_dir():
        return _with_images(sha256_path(path), path.parent, images, ())
    names = files_below(path) if source.path is not None else [file.relative_to(path).as_posix() for file in files]
    return _with_images(sha256_listing(hash_files(path, names)), path, images, names)


def _with_images(own: str, folder: Path, images: Collection[Path], covered: Collection[str]) -> str:
    names = {os.path.relpath(image, folder) for image in images}.difference(covered)
    return sha256_listing({".": own, **hash_files(folder, sorted(names))}) if names else own


def broken_data_pin(name: str, path: Path, expected: str, observed: str, images: Collection[Path]) -> Finding:
    """The finding for a hash mismatch in a source whose hash may also cover image files."""
    finding = broken_pin(f"{name}.sha256", path, expected, observed)
    if not images:
        return finding
    named = f"the {pluralize(len(images), 'image')} that its rows name"
    if sha256_path(path) == expected:
        message = f"The pin covers {display_path(path)} alone, and must also cover {named}."
        return replace(finding, message=message, fix="Run `expspec pin --update` on the spec.")
    return replace(finding, message=f"{display_path(path)} or one of {named} differs from the pin.", fix=PIN_HOLDS.fix)
