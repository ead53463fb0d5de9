"""The forms that a copy of a data set can have."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from lightning_qdaq.datamodules.catalog import Layout, PublishedSpec
from lightning_qdaq.datamodules.files import archive, folders, parquet
from lightning_qdaq.datamodules.files.readers import File, decode
from lightning_qdaq.datamodules.images import StoredImages

_REMEDY = "Replace the file, or delete it and pass download=True."


@dataclass(frozen=True)
class Form:
    """One copy of a data set: where it is, every file that it consists of, and how to read it."""

    location: Path
    files: Sequence[str | Path]
    read: Callable[[], StoredImages]
    title: str


def unpacked_places(homes: Sequence[Path], spec: PublishedSpec) -> Iterator[tuple[Path, Layout]]:
    for home in homes:
        for layout in (spec.python, spec.binary):
            yield home, layout
            yield home / layout.folder, layout


def missing(folder: Path, layout: Layout) -> list[str]:
    return [name for name in layout.batches if not (folder / name).is_file()]


def unpacked(folder: Path, spec: PublishedSpec, layout: Layout, verify: bool) -> Form:
    paths = [folder / name for name in (*layout.batches, layout.meta) if (folder / name).is_file()]

    def read() -> StoredImages:
        files = {path.name: File(path.read_bytes(), str(path), _REMEDY) for path in paths}
        return decode(spec, layout, files, verify=verify)

    return Form(folder, paths, read, str(folder))


def archived(path: Path, spec: PublishedSpec, verify: bool) -> Form:
    remedy = "Replace the archive, or delete it and pass download=True."

    def read() -> StoredImages:
        return archive.read_archive(path, spec, verify=verify, title=str(path), remedy=remedy)

    return Form(path, [path], read, str(path))


def image_folders(train: Path, test: Path, spec: PublishedSpec) -> Form:
    splits = folders.list_split(train), folders.list_split(test)
    files = [file for split in splits for files in split.classes.values() for file in files]
    title = f"{train} and {test.name}"
    return Form(train.parent, files, lambda: folders.read_folders(spec, *splits), title)


def parquet_files(
    folder: Path, train: Sequence[Path], test: Sequence[Path], spec: PublishedSpec
) -> Form:
    parquet.check_shards(train)
    parquet.check_shards(test)
    title = f"{train[0]} and {test[0].relative_to(folder)}"
    return Form(folder, [*train, *test], lambda: parquet.read_parquet(spec, train, test), title)
