"""Finds a data set under ``root``, in whichever form it has there."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from lightning_qdaq.datamodules.archive import read_archive
from lightning_qdaq.datamodules.catalog import Layout, PublishedSpec, match
from lightning_qdaq.datamodules.folders import SPLITS, list_split, read_folders
from lightning_qdaq.datamodules.images import StoredImages
from lightning_qdaq.datamodules.readers import File, decode

_REMEDY = "Replace the file, or delete it and pass download=True."


@dataclass(frozen=True)
class Form:
    """One copy of a data set: where it is, every file that it consists of, and how to read it."""

    location: Path
    files: Sequence[str | Path]
    read: Callable[[], StoredImages]


def find(root: Path, spec: PublishedSpec, *, verify: bool) -> Form | None:
    """Return the first complete copy: unpacked files, else an archive, else folders of images."""
    if root.is_file():
        return _archive(root, spec, verify)
    for folder, layout in _unpacked_places(root, spec):
        if not _missing(folder, layout):
            return _unpacked(folder, spec, layout, verify)
    for folder in _homes(root, spec):
        for layout in (spec.python, spec.binary):
            if (folder / layout.archive).is_file():
                return _archive(folder / layout.archive, spec, verify)
    for folder in _homes(root, spec):
        if all((folder / split).is_dir() for split in SPLITS):
            return _image_folders(folder, spec)
    return None


def explain_absence(root: Path, spec: PublishedSpec) -> str:
    """Say why ``find`` found nothing."""
    if not root.exists():
        return f"{root} does not exist."
    for folder, layout in _unpacked_places(root, spec):
        missing = _missing(folder, layout)
        if len(missing) < len(layout.batches):
            return f"{folder} lacks {', '.join(missing)}."
    return (
        f"{root} holds no {spec.name}: neither {spec.python.folder}/ nor {spec.binary.folder}/, "
        f"their .tar.gz, or both train/ and test/."
    )


def _homes(root: Path, spec: PublishedSpec) -> list[Path]:
    """Return ``root``, and its folders that are named after the data set."""
    children = sorted(root.iterdir()) if root.is_dir() else []
    return [root, *(child for child in children if match(child.name) == spec and child.is_dir())]


def _unpacked_places(root: Path, spec: PublishedSpec) -> Iterator[tuple[Path, Layout]]:
    for home in _homes(root, spec):
        for layout in (spec.python, spec.binary):
            yield home, layout
            yield home / layout.folder, layout


def _missing(folder: Path, layout: Layout) -> list[str]:
    return [name for name in layout.batches if not (folder / name).is_file()]


def _unpacked(folder: Path, spec: PublishedSpec, layout: Layout, verify: bool) -> Form:
    paths = [folder / name for name in (*layout.batches, layout.meta) if (folder / name).is_file()]

    def read() -> StoredImages:
        files = {path.name: File(path.read_bytes(), str(path), _REMEDY) for path in paths}
        return decode(spec, layout, files, verify=verify)

    return Form(folder, paths, read)


def _archive(path: Path, spec: PublishedSpec, verify: bool) -> Form:
    remedy = "Replace the archive, or delete it and pass download=True."
    return Form(
        path,
        [path],
        lambda: read_archive(path, spec, verify=verify, title=str(path), remedy=remedy),
    )


def _image_folders(folder: Path, spec: PublishedSpec) -> Form:
    train, test = (list_split(folder / split) for split in SPLITS)
    files = [file for listing in (train, test) for files in listing.values() for file in files]
    return Form(folder, files, lambda: read_folders(folder, spec, train, test))
