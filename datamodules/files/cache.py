"""Keeps checked images in a file that processes map, so that all of them share one copy.

An entry is a line of JSON, padded to a page, then the pixels, then the labels. It belongs to one
location of a data set, and lives in the user's cache folder because ``root`` may be read-only.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import mmap
import os
import time
import warnings
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from filelock import FileLock

from lightning_qdaq.datamodules.catalog import IMAGE_BYTES, SHAPE
from lightning_qdaq.datamodules.files.forms import Form
from lightning_qdaq.datamodules.images import StoredImages
from lightning_qdaq.system.files import replacing

_SUFFIX = ".images-v1"  # A new format takes a new suffix, so that releases can share the folder.
_PAGE = 4096
_LABEL = np.dtype("<i8")
_CLOCK_TICK = 0.02


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lightning-qdaq"


def open_cached(form: Form, name: str, *, verify: bool) -> StoredImages:
    """Return the form's images, and read its files only if they have changed since last time."""
    fingerprint = _fingerprint(form)
    location = os.path.realpath(form.location)
    key = hashlib.sha256(os.fsencode(location)).hexdigest()[:16]
    try:
        entry = cache_folder() / f"{name}-{key}{_SUFFIX}"
    except RuntimeError as error:  # A container's user may have no home.
        _warn_uncached(name, error)
        return form.read()
    cached = _load(entry, fingerprint, verify)
    if cached:
        return cached

    with contextlib.ExitStack() as held:
        # The lock only saves work. If it cannot be had, writing will most likely say why.
        with contextlib.suppress(OSError, NotImplementedError):
            entry.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(entry.with_suffix(".lock")))
        cached = _load(entry, fingerprint, verify)
        if cached:
            return cached
        # A change within the same tick as the one before would leave a file's times as they are.
        time.sleep(_CLOCK_TICK)
        images = form.read()
        try:
            _remove_orphans(entry.parent)
            _store(entry, images, location=location, fingerprint=fingerprint, verified=verify)
        except OSError as error:
            _warn_uncached(name, error)
        return _load(entry, fingerprint, verify) or images


def _warn_uncached(name: str, error: Exception) -> None:
    warnings.warn(
        f"{name} cannot be cached ({error}), so each process reads the files and holds its own "
        "copy. Set XDG_CACHE_HOME to a writable folder with 200 MB free.",
        stacklevel=2,
    )


def _fingerprint(form: Form) -> str:
    """Digest each file's name, size and times. The change time cannot be set back by a tool."""
    # Each file, since its folder's times stay as they are when an image is overwritten.
    start = len(str(form.location))
    lines = [
        f"{str(file)[start:]}\0{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}\0"
        for file, stat in zip(form.files, map(os.stat, form.files), strict=True)
    ]
    return hashlib.sha256(os.fsencode("".join(lines))).hexdigest()


def _header(file: BinaryIO) -> Any:
    return json.loads(file.readline(2**20))


def _load(entry: Path, fingerprint: str, verify: bool) -> StoredImages | None:
    """Map the entry, unless it is missing, stale or damaged."""
    try:
        with entry.open("rb") as file:
            header = _header(file)
            start, count, stat = file.tell(), header["count"], os.fstat(file.fileno())
            if (
                header["fingerprint"] != fingerprint
                or (verify and not header["verified"])
                or stat.st_mtime != header["written"]
                or stat.st_size != start + count * (IMAGE_BYTES + _LABEL.itemsize)
            ):
                return None
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        pixels = np.frombuffer(content, np.uint8, count * IMAGE_BYTES, start)
        labels = np.frombuffer(content, _LABEL, count, start + pixels.nbytes)
        return StoredImages(
            pixels.reshape(count, *SHAPE),
            labels.astype(np.int64),
            header["train_count"],
            tuple(header["classes"]),
        )
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _store(entry: Path, images: StoredImages, **origin: object) -> None:
    # The entry is dated just before now, so any later write to it shows without a checksum, which
    # would take longer than all the rest of opening. Some file systems keep even seconds only.
    written = (int(time.time()) - 2) // 2 * 2
    header = json.dumps(
        {
            **origin,
            "written": written,
            "count": len(images.labels),
            "train_count": images.train_count,
            "classes": images.classes,
        }
    )
    with replacing(entry, writer="locked") as draft:
        with draft.open("wb") as file:
            file.write(f"{header}{' ' * (-(len(header) + 1) % _PAGE)}\n".encode())
            file.write(np.ascontiguousarray(images.pixels).data)
            file.write(images.labels.astype(_LABEL).data)
            file.flush()
            os.fsync(file.fileno())
        os.utime(draft, (written, written))


def _remove_orphans(folder: Path) -> None:
    """Delete the entries of data that is gone."""
    for other in folder.glob(f"*{_SUFFIX}"):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            with other.open("rb") as file:
                location = _header(file)["location"]
            if not os.path.exists(location):
                other.unlink()
