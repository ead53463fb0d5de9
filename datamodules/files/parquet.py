"""Reads Parquet files as Hugging Face writes them: an encoded image and a label in each row."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from lightning_qdaq.datamodules.catalog import IMAGE_BYTES, SHAPE, PublishedSpec, mentioned_in
from lightning_qdaq.datamodules.files import archive
from lightning_qdaq.datamodules.files.folders import decode_image, natural
from lightning_qdaq.datamodules.files.order import official_rows
from lightning_qdaq.datamodules.files.readers import File, checked_labels
from lightning_qdaq.datamodules.images import Integers, Pixels, StoredImages
from lightning_qdaq.errors import DataError

SUFFIX = ".parquet"
_SHARD = re.compile(r"[-_]?(?<![a-z\d])(\d+)(?:-of-(\d+)(?:-[\da-f]+)?)?$")
_REMEDY = "Fetch it again; in a Git clone, run `git lfs pull`."


def split_files(entries: Sequence[Path], split: str, spec: PublishedSpec) -> list[Path]:
    """Return the files among ``entries`` that are named after ``split``, or in such a folder."""
    files = []
    for entry in entries:
        if entry.name.lower() == split and entry.is_dir():
            files += [file for file in entry.glob(f"*{SUFFIX}") if not file.name.startswith(".")]
        elif entry.suffix.lower() == SUFFIX and split in re.split(r"[\W_]", entry.stem.lower()):
            files += [entry] if mentioned_in(entry.name) in (spec, None) else []
    return sorted(files, key=lambda file: natural(file.name))


def check_shards(files: Sequence[Path]) -> None:
    """Refuse files that are not the parts of one split, or not all of them."""
    if len({(file.parent, _SHARD.sub("", file.stem.lower())) for file in files}) > 1:
        listed = "".join(f"\n  {file}" for file in files)
        raise DataError(f"There are several files for one split:{listed}\nKeep one of them.")
    for file in files:
        shard = _SHARD.search(file.stem)
        if shard and shard[2] and int(shard[2]) != len(files):
            raise DataError(
                f"{file} is one of {int(shard[2])} parts, but there are {len(files)}: "
                f"{', '.join(file.name for file in files)}. Fetch all parts, and keep no others."
            )


def holds_other_data(file: Path, spec: PublishedSpec) -> bool:
    """Whether its columns or its class names show that. A damaged file shows nothing."""
    try:
        with _opened(file) as opened:
            schema = opened.schema_arrow
    except DataError:
        return False
    image, label = _columns(schema, spec)
    if image is None or label is None:
        return True
    names = _class_names(schema, label)
    return names is not None and _official_labels(names, spec) is None


def read_parquet(spec: PublishedSpec, train: Sequence[Path], test: Sequence[Path]) -> StoredImages:
    _check_size([*train, *test])
    parts = [_read(file, spec) for file in (*train, *test)]
    pixels = np.concatenate([pixels for pixels, _ in parts])
    labels = np.concatenate([labels for _, labels in parts])
    count = sum(len(labels) for _, labels in parts[: len(train)])
    rows = official_rows(labels[:count], spec)
    if rows is not None:
        pixels[:count], labels[:count] = pixels[rows], labels[rows]
    return StoredImages(pixels, labels, count, spec.classes)


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise DataError(f"Reading {file} needs pyarrow: pip install pyarrow.") from error
    with file.open("rb") as stream:
        try:
            yield pyarrow.parquet.ParquetFile(stream)
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            raise DataError(
                f"{file} is truncated or is no Parquet file ({error}). {_REMEDY}"
            ) from error


def _check_size(files: Sequence[Path]) -> None:
    size = 0
    for file in files:
        with _opened(file) as opened:
            for group in map(opened.metadata.row_group, range(opened.metadata.num_row_groups)):
                size += max(group.total_byte_size, group.num_rows * IMAGE_BYTES)
        if size > archive.MAX_BYTES:
            raise DataError(
                f"{file} is refused: the Parquet files unpack to more than "
                f"{archive.MAX_BYTES / 2**20:g} MiB, which is far more than CIFAR."
            )


def _read(file: Path, spec: PublishedSpec) -> tuple[Pixels, Integers]:
    about = File(b"", str(file), "Replace the file, or check the name of the data set.")
    with _opened(file) as opened:
        image, label = _columns(opened.schema_arrow, spec)
        if image is None or label is None:
            raise about.damaged(
                f"has the columns {', '.join(opened.schema_arrow.names)}, but {spec.name} has "
                f"img and {spec.python.labels_key.removesuffix('s')}"
            )
        names = _class_names(opened.schema_arrow, label) or spec.classes
        official = _official_labels(names, spec)
        if official is None:
            listed = ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")
            raise about.damaged(f"has {len(names)} classes ({listed}), not those of {spec.name}")
        labels = opened.read(columns=[label], use_threads=False).column(0).to_numpy()
        if len(labels) and labels.dtype.kind not in "iu":
            raise about.damaged(f"lacks a whole number in some row of its column {label}")
        labels = official[checked_labels(about, labels, spec)]
        pixels = np.empty((len(labels), *SHAPE), np.uint8)
        batches = opened.iter_batches(256, columns=[image], use_threads=False)
        for row, cell in enumerate(cell for part in batches for cell in part.column(0).to_pylist()):
            content = cell.get("bytes") if isinstance(cell, dict) else cell
            if not isinstance(content, bytes):
                raise about.damaged(f"holds no encoded image in row {row}")
            pixels[row] = decode_image(io.BytesIO(content), f"Row {row} of {file}")
    return pixels, labels


def _columns(schema: Any, spec: PublishedSpec) -> tuple[str | None, str | None]:
    def first(*names: str) -> str | None:
        return next((name for name in names if name in schema.names), None)

    return first("img", "image"), first(spec.python.labels_key.removesuffix("s"), "label")


def _class_names(schema: Any, column: str) -> list[str] | None:
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return [str(name) for name in features[column]["names"]]
    except (KeyError, TypeError, ValueError):  # Only the datasets library writes them.
        return None


def _official_labels(names: Sequence[str], spec: PublishedSpec) -> Integers | None:
    """Return the official label for each of a file's, unless these are other classes."""
    official = {name: label for label, name in enumerate(spec.classes)}
    spelled = [name.lower().replace(" ", "_") for name in names]
    # A name that is spelled otherwise, such as "car" for "automobile", keeps its place.
    labels = [official.get(name, place) for place, name in enumerate(spelled)]
    most_are_known = 2 * sum(name in official for name in spelled) > len(official)
    is_ours = most_are_known and sorted(labels) == list(official.values())
    return np.array(labels, np.int64) if is_ours else None
