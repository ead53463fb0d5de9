"""Checks and decodes the files of the Python and the binary version."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_qdaq.datamodules.catalog import (
    IMAGE_BYTES,
    OFFICIAL_TEST,
    OFFICIAL_TRAIN,
    SHAPE,
    BinaryLayout,
    Layout,
    PublishedSpec,
    PythonLayout,
)
from lightning_qdaq.datamodules.files.unpickle import load_record, text
from lightning_qdaq.datamodules.images import Integers, Pixels, StoredImages
from lightning_qdaq.errors import DataError


@dataclass(frozen=True)
class File:
    """A file's bytes, with what an error should call it and advise."""

    content: bytes
    title: str
    remedy: str

    def damaged(self, problem: str) -> DataError:
        return DataError(f"{self.title} {problem}. {self.remedy}")


def decode(
    spec: PublishedSpec, layout: Layout, files: Mapping[str, File], *, verify: bool
) -> StoredImages:
    """Return the images in ``files``, which holds each of the layout's batches by name.

    The file with the class names is optional, since the official names are known.
    """
    meta = files.get(layout.meta)
    if isinstance(layout, PythonLayout):
        if verify:
            for name, file in files.items():
                _check_md5(file, layout.md5[name])
        batches = [_pickled_batch(files[name], spec) for name in layout.batches]
        classes = _pickled_names(meta, spec) if meta else spec.classes
    else:
        batches = [_binary_batch(files[name], spec) for name in layout.batches]
        if verify:
            _check_counts(spec.binary, files, [len(labels) for _, labels in batches])
        classes = _listed_names(meta, spec) if meta else spec.classes
    return StoredImages(
        pixels=np.concatenate([pixels for pixels, _ in batches]).reshape(-1, *SHAPE),
        labels=np.concatenate([labels for _, labels in batches]),
        train_count=sum(len(labels) for _, labels in batches[:-1]),
        classes=classes,
    )


def _check_md5(file: File, official: str) -> None:
    found = hashlib.md5(file.content, usedforsecurity=False).hexdigest()
    if found != official:
        error = file.damaged(f"is truncated or altered: its MD5 is {found}, not {official}")
        raise DataError(f"{error} If it differs on purpose, pass verify=False.")


def _check_counts(layout: BinaryLayout, files: Mapping[str, File], counts: list[int]) -> None:
    """Notice an official file that was cut at the end of a record, where it still parses."""
    official = [OFFICIAL_TRAIN // len(layout.train)] * len(layout.train) + [OFFICIAL_TEST]
    wrong = [row for row in zip(layout.batches, counts, official, strict=True) if row[1] != row[2]]
    if 0 < len(wrong) < len(counts):
        name, count, expected = wrong[0]
        error = files[name].damaged(f"holds {count:,} images, not {expected:,}")
        raise DataError(f"{error} If it differs on purpose, pass verify=False.")


def _record(file: File) -> dict[str, object]:
    try:
        return load_record(file.content)
    except Exception as error:
        reason = str(error) or type(error).__name__
        raise file.damaged(f"is truncated or is no CIFAR file: {reason}") from error


def _pickled_batch(file: File, spec: PublishedSpec) -> tuple[Pixels, Integers]:
    record = _record(file)
    pixels, labels = record.get("data"), record.get(spec.python.labels_key)
    if not (
        isinstance(pixels, np.ndarray)
        and pixels.dtype == np.uint8
        and pixels.shape[1:] == (IMAGE_BYTES,)
    ):
        raise file.damaged(f"has no 'data' array of {IMAGE_BYTES} bytes per image")
    if isinstance(labels, list | tuple) and all(type(label) is int for label in labels):
        labels = np.array(labels)
    if not isinstance(labels, np.ndarray) or labels.shape != (len(pixels),):
        key = spec.python.labels_key
        raise file.damaged(f"has no {key!r} with a number for each of its {len(pixels):,} images")
    return pixels, checked_labels(file, labels, spec)


def _binary_batch(file: File, spec: PublishedSpec) -> tuple[Pixels, Integers]:
    start = spec.binary.label_bytes
    size = start + IMAGE_BYTES
    if len(file.content) % size:
        raise file.damaged(
            f"is truncated or is no {spec.name} file: its {len(file.content):,} bytes are no "
            f"whole number of {size:,}-byte records"
        )
    records = np.frombuffer(file.content, np.uint8).reshape(-1, size)
    return records[:, start:], checked_labels(file, records[:, start - 1], spec)


def checked_labels(file: File, labels: NDArray[Any], spec: PublishedSpec) -> Integers:
    if not len(labels):
        raise file.damaged("holds no images")
    last = len(spec.classes) - 1
    if labels.min() < 0 or labels.max() > last:
        raise file.damaged(f"has labels outside 0 to {last}, the classes of {spec.name}")
    return labels.astype(np.int64)


def _pickled_names(file: File, spec: PublishedSpec) -> tuple[str, ...]:
    names = _record(file).get(spec.python.names_key)
    if not (isinstance(names, list | tuple) and all(isinstance(n, str | bytes) for n in names)):
        raise file.damaged(f"has no list of {spec.python.names_key!r}")
    return _checked_names(file, [text(name) for name in names], spec)


def _listed_names(file: File, spec: PublishedSpec) -> tuple[str, ...]:
    try:
        content = file.content.decode(json.detect_encoding(file.content))
    except UnicodeDecodeError as error:
        raise file.damaged("is not UTF-8 text") from error
    lines = content.removesuffix("\x1a").splitlines()  # DOS marks a file's end so.
    names = [line.strip() for line in lines if line.strip()]
    if not all(name.isprintable() for name in names):
        raise file.damaged("is not plain text with a class name on each line")
    return _checked_names(file, names, spec)


def _checked_names(file: File, names: list[str], spec: PublishedSpec) -> tuple[str, ...]:
    if len(names) != len(spec.classes):
        raise file.damaged(f"names {len(names)} classes, but {spec.name} has {len(spec.classes)}")
    return tuple(names)
