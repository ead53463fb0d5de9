"""Reads ``train/`` and ``test/`` with a folder of images per class."""

from __future__ import annotations

import itertools
import operator
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image

from lightning_qdaq.datamodules.catalog import SHAPE, SIDE, Spec
from lightning_qdaq.datamodules.images import Pixels, StoredImages
from lightning_qdaq.errors import DataError

_EXTENSIONS = (".png", ".jpg", ".jpeg", ".bmp", ".ppm", ".tif", ".tiff", ".webp")
# Pillow goes by content, not by extension, and hands some formats to other programs.
_FORMATS = ("PNG", "JPEG", "BMP", "PPM", "TIFF", "WEBP")


@dataclass(frozen=True)
class Split:
    """A folder's image files, by the name of their class."""

    folder: Path
    classes: dict[str, list[str]]


def split_pairs(entries: Sequence[Path]) -> Iterator[tuple[Path, Path]]:
    """Yield each pair of folders among ``entries`` that may be a training and a test set."""

    def named(*names: str) -> list[Path]:
        return [entry for entry in entries if entry.name.lower() in names and entry.is_dir()]

    return itertools.product(named("train"), named("test") or named("val", "valid", "validation"))


def class_names(folder: Path) -> set[str]:
    """Return the names of the folders with images, in lower case."""
    return {e.name.lower() for e in visible(folder) if e.is_dir() and any(_walk(e.path))}


def list_split(folder: Path) -> Split:
    """Stray files and folders with no images drop out."""
    found = {entry.name: list(_walk(entry.path)) for entry in visible(folder) if entry.is_dir()}
    classes = {name: files for name, files in found.items() if files}
    if not classes:
        raise DataError(
            f"{folder} holds no images. It needs a folder per class, with files that end in "
            f"{', '.join(_EXTENSIONS)}."
        )
    return Split(folder, classes)


def read_folders(spec: Spec, train: Split, test: Split) -> StoredImages:
    classes = _classes(train.folder, spec, list(train.classes))
    unknown = sorted(set(test.classes) - set(classes))
    if unknown:
        raise DataError(
            f"{test.folder / unknown[0]} is no class of {train.folder}. Rename or remove it."
        )
    samples = [
        (file, label)
        for split in (train, test)
        for label, name in enumerate(classes)
        for file in sorted(split.classes.get(name, ()), key=natural)
    ]
    pixels = np.empty((len(samples), *SHAPE), np.uint8)
    for row, (file, _) in enumerate(samples):
        pixels[row] = decode_image(file, file)
    labels = np.array([label for _, label in samples], np.int64)
    return StoredImages(pixels, labels, sum(map(len, train.classes.values())), classes)


def visible(folder: str | Path) -> list[os.DirEntry[str]]:
    # Jupyter, macOS and Synology leave copies and thumbnails under such names.
    with os.scandir(folder) as entries:
        kept = [e for e in entries if not e.name.startswith((".", "__MACOSX", "@eaDir"))]
    return sorted(kept, key=operator.attrgetter("name"))


def _walk(folder: str) -> Iterator[str]:
    for entry in visible(folder):
        if entry.is_dir():
            yield from _walk(entry.path)
        elif entry.name.lower().endswith(_EXTENSIONS):
            yield entry.path


def natural(name: str) -> list[str | int]:
    """Sort 2 before 10, so that images numbered in the official order give the official split."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]


def _classes(folder: Path, spec: Spec, listing: list[str]) -> tuple[str, ...]:
    """Order the folders as the official labels are: by name, whatever its case."""
    if len(listing) != len(spec.classes):
        names = ", ".join(listing[:12]) + (", ..." if len(listing) > 12 else "")
        raise DataError(
            f"{folder} has {len(listing)} class folders with images ({names}), but {spec.name} "
            f"has {len(spec.classes)} classes. Check the folders, and the name of the data set."
        )
    return tuple(sorted(listing, key=lambda name: natural(name.casefold())))


def decode_image(file: str | IO[bytes], title: str) -> Pixels:
    try:
        with Image.open(file, formats=_FORMATS) as image:
            if image.size != (SIDE, SIDE):
                raise DataError(
                    f"{title} has {image.width}×{image.height} pixels, not {SIDE}×{SIDE}. "
                    "Resize or remove it."
                )
            if image.mode.startswith(("I", "F")):  # Pillow would clip these, not scale them.
                raise DataError(f"{title} has more than 8 bits a channel. Convert or remove it.")
            return np.asarray(image.convert("RGB")).transpose(2, 0, 1)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise DataError(f"{title} is no readable image: {error}. Replace or remove it.") from error
