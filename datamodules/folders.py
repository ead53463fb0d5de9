"""Reads ``train/`` and ``test/`` with a folder of images per class."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from lightning_qdaq.datamodules.catalog import SHAPE, SIDE, Spec
from lightning_qdaq.datamodules.images import Pixels, StoredImages
from lightning_qdaq.errors import DataError

SPLITS = ("train", "test")
_EXTENSIONS = (".png", ".jpg", ".jpeg", ".bmp", ".ppm", ".tif", ".tiff", ".webp")
# Pillow goes by content, not by extension, and hands some formats to other programs.
_FORMATS = ("PNG", "JPEG", "BMP", "PPM", "TIFF", "WEBP")

Listing = dict[str, list[str]]


def list_split(folder: Path) -> Listing:
    """Return each class's image files by name. Stray files and folders with no images drop out."""
    found = {entry.name: list(_walk(entry.path)) for entry in _visible(folder) if entry.is_dir()}
    listing = {name: files for name, files in found.items() if files}
    if not listing:
        raise DataError(
            f"{folder} holds no images. It needs a folder per class, with files that end in "
            f"{', '.join(_EXTENSIONS)}."
        )
    return listing


def read_folders(root: Path, spec: Spec, train: Listing, test: Listing) -> StoredImages:
    classes = _classes(root / "train", spec, train)
    if unknown := sorted(set(test) - set(classes)):
        raise DataError(
            f"{root / 'test' / unknown[0]} is no class of {root / 'train'}. Rename or remove it."
        )
    samples = [
        (file, label)
        for listing in (train, test)
        for label, name in enumerate(classes)
        for file in sorted(listing.get(name, ()), key=_natural)
    ]
    pixels = np.empty((len(samples), *SHAPE), np.uint8)
    for row, (file, _) in enumerate(samples):
        pixels[row] = _decode(file)
    labels = np.array([label for _, label in samples], np.int64)
    return StoredImages(pixels, labels, sum(map(len, train.values())), classes)


def _visible(folder: str | Path) -> list[os.DirEntry[str]]:
    # Jupyter, macOS and Synology leave copies and thumbnails under such names.
    with os.scandir(folder) as entries:
        kept = [e for e in entries if not e.name.startswith((".", "__MACOSX", "@eaDir"))]
    return sorted(kept, key=lambda entry: entry.name)


def _walk(folder: str) -> Iterator[str]:
    for entry in _visible(folder):
        if entry.is_dir():
            yield from _walk(entry.path)
        elif entry.name.lower().endswith(_EXTENSIONS):
            yield entry.path


def _natural(name: str) -> list[str | int]:
    """Sort 2 before 10, so that images numbered in the official order give the official split."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]


def _classes(folder: Path, spec: Spec, listing: Listing) -> tuple[str, ...]:
    """Order the folders as the official labels are: by name, whatever its case."""
    if len(listing) != len(spec.classes):
        names = ", ".join(list(listing)[:12]) + (", ..." if len(listing) > 12 else "")
        raise DataError(
            f"{folder} has {len(listing)} class folders with images ({names}), but {spec.name} "
            f"has {len(spec.classes)} classes. Check the folders, and the name of the data set."
        )
    return tuple(sorted(listing, key=lambda name: _natural(name.casefold())))


def _decode(file: str) -> Pixels:
    try:
        with Image.open(file, formats=_FORMATS) as image:
            if image.size != (SIDE, SIDE):
                raise DataError(
                    f"{file} has {image.width}×{image.height} pixels, not {SIDE}×{SIDE}. "
                    "Resize or remove it."
                )
            if image.mode.startswith(("I", "F")):  # Pillow would clip these, not scale them.
                raise DataError(f"{file} has more than 8 bits a channel. Convert or remove it.")
            return np.asarray(image.convert("RGB")).transpose(2, 0, 1)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise DataError(f"{file} is no readable image: {error}. Replace or remove it.") from error
