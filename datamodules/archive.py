"""Reads a ``.tar.gz`` in memory. Nothing is extracted, so no archive can write anywhere."""

from __future__ import annotations

import gzip
import tarfile
import zlib
from collections.abc import Collection
from pathlib import Path, PureWindowsPath

from lightning_qdaq.datamodules.catalog import PublishedSpec
from lightning_qdaq.datamodules.images import StoredImages
from lightning_qdaq.datamodules.readers import File, decode
from lightning_qdaq.errors import DataError

MAX_BYTES = 512 * 2**20  # The official archives unpack to 186 MB at most.
MAX_MEMBERS = 1000
_CHUNK = 2**16


def read_archive(
    path: Path, spec: PublishedSpec, *, verify: bool, title: str, remedy: str
) -> StoredImages:
    """Return the images in an archive of either version, however deep its files lie in it."""
    layouts = (spec.python, spec.binary)
    wanted = {name for layout in layouts for name in (*layout.batches, layout.meta)}
    try:
        members = _members(path, wanted)
    except _Refused as error:
        raise DataError(f"{title} is refused: {error}. {remedy}") from None
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, ValueError) as error:
        raise DataError(f"{title} is truncated or is no .tar.gz: {error}. {remedy}") from error

    layout = min(layouts, key=lambda layout: len(set(layout.batches) - set(members)))
    if missing := [name for name in layout.batches if name not in members]:
        raise DataError(f"{title} lacks {', '.join(missing)} of {spec.name}. {remedy}")
    files = {
        name: File(members[name], f"{name} in {title}", remedy)
        for name in (*layout.batches, layout.meta)
        if name in members
    }
    return decode(spec, layout, files, verify=verify)


class _Refused(Exception):
    pass


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise _Refused(f"it unpacks to more than {MAX_BYTES / 2**20:g} MiB")


class _BoundedGzipFile(gzip.GzipFile):
    """Counts what no member declares as well: headers, and whatever follows the last member."""

    def read(self, size: int | None = -1) -> bytes:
        _check_size(self.tell())
        return super().read(size)


def _members(path: Path, wanted: Collection[str]) -> dict[str, bytes]:
    contents: dict[str, bytes] = {}
    declared = 0
    with (
        _BoundedGzipFile(path) as unpacked,
        tarfile.open(fileobj=unpacked, mode="r|", bufsize=_CHUNK) as archive,
    ):
        for count, member in enumerate(archive, 1):
            declared += max(member.size, 0)
            _check_size(declared)
            if count > MAX_MEMBERS:
                raise _Refused(f"it has more than {MAX_MEMBERS:,} members, and CIFAR has 9 at most")
            # Harmless here, but a downloaded archive stays where other tools will unpack it.
            if _escapes(member.name) or _escapes(member.linkname):
                raise _Refused(f"its member {member.name!r} points outside it")
            name = member.name.rpartition("/")[2]
            if name in wanted and member.isfile() and (file := archive.extractfile(member)):
                contents[name] = file.read()
        while unpacked.read(_CHUNK):  # The checksum comes last.
            pass
    return contents


def _escapes(name: str) -> bool:
    path = PureWindowsPath(name)  # It knows both separators, and drives.
    return bool(path.anchor) or ".." in path.parts
