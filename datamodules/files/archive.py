"""Reads a tar or zip archive in memory. Nothing is extracted, so no archive can write anywhere."""

from __future__ import annotations

import io
import lzma
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import IO, Any

from lightning_qdaq.datamodules.catalog import PublishedSpec, mentioned_in
from lightning_qdaq.datamodules.files.readers import File, decode
from lightning_qdaq.datamodules.images import StoredImages
from lightning_qdaq.errors import DataError

SUFFIXES = (".tar.gz", ".tgz", ".tar", ".zip", ".tar.bz2", ".tar.xz")
MAX_BYTES = 512 * 2**20  # The official archives unpack to 186 MB at most.
MAX_MEMBERS = 1000
_CHUNK = 2**16
_LARGE = 2**20
_BOUNDED_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_DAMAGE = (
    *(tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError),
    *(EOFError, OSError, ValueError, NotImplementedError),
)


class _Refused(Exception):
    pass


@dataclass(frozen=True)
class _Member:
    """``read`` is ``None`` for all but plain files."""

    path: PureWindowsPath  # It knows both separators, and drives.
    link: str
    size: int
    read: Callable[[], bytes] | None


def read_archive(
    path: Path, spec: PublishedSpec, *, verify: bool, title: str, remedy: str
) -> StoredImages:
    """Return the images in an archive of either version, however deep its files lie in it."""
    layouts = (spec.python, spec.binary)
    with path.open("rb") as file:
        try:
            members = _contents(file, spec)
            if members and all(name.endswith(SUFFIXES) for name in members):  # Zipped once more.
                members = _contents(io.BytesIO(members[max(members)]), spec)
        except _Refused as error:
            raise DataError(f"{title} is refused: {error}. {remedy}") from None
        except _DAMAGE as error:
            raise DataError(f"{title} is truncated or is no archive: {error}. {remedy}") from error

    layout = min(layouts, key=lambda layout: len(set(layout.batches) - set(members)))
    missing = [name for name in layout.batches if name not in members]
    if missing:
        raise DataError(f"{title} lacks {', '.join(missing)} of {spec.name}. {remedy}")
    files = {
        name: File(members[name], f"{name} in {title}", remedy)
        for name in (*layout.batches, layout.meta)
        if name in members
    }
    return decode(spec, layout, files, verify=verify)


def seems_to_hold(path: Path, spec: PublishedSpec) -> bool:
    """Tell from the first members' names, in a time that does not grow with the archive."""
    names: set[str] = set()
    is_named = spec == mentioned_in(path.name)
    with suppress(_Refused, *_DAMAGE), path.open("rb") as file, closing(_members(file)) as members:
        is_zip = path.suffix.lower() == ".zip"
        for _, member in zip(range(MAX_MEMBERS), members, strict=False):
            names.add(member.path.name if member.read else "")
            is_named |= spec == mentioned_in(member.path.parent.name)
            if member.size > _LARGE and not is_zip:  # To pass it, we would have to unpack it.
                break
    return any(
        layout.archive in names
        or (names & set(layout.batches) and (is_named or layout.is_told_by(names)))
        for layout in (spec.python, spec.binary)
    )


def _contents(file: IO[bytes], spec: PublishedSpec) -> dict[str, bytes]:
    """Return the data set's files and official archives by name, and enforce the limits."""
    layouts = (spec.python, spec.binary)
    wanted = {name for each in layouts for name in (*each.batches, each.meta, each.archive)}
    found: dict[str, dict[PureWindowsPath, bytes]] = {}
    declared = 0
    _check_size(file.seek(0, io.SEEK_END))
    with closing(_members(file)) as members:
        for count, member in enumerate(members, 1):
            declared += max(member.size, 0)
            _check_size(declared)
            if count > MAX_MEMBERS:
                raise _Refused(
                    f"it has more than {MAX_MEMBERS:,} members, and CIFAR has 9 at most. If it "
                    "holds folders of images, unpack it"
                )
            # Harmless here, but a downloaded archive stays where other tools will unpack it.
            if _escapes(member.path) or _escapes(PureWindowsPath(member.link)):
                raise _Refused(f"its member {member.path.as_posix()!r} points outside it")
            if member.path.name in wanted and member.read:
                found.setdefault(member.path.name, {})[member.path] = member.read()
    for copies in found.values():
        if len(set(copies.values())) > 1:
            listed = ", ".join(path.as_posix() for path in copies)
            raise _Refused(f"it holds several copies that differ ({listed}). Unpack one of them")
    return {name: next(iter(copies.values())) for name, copies in found.items()}


def _escapes(path: PureWindowsPath) -> bool:
    return bool(path.anchor) or ".." in path.parts


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise _Refused(f"it unpacks to more than {MAX_BYTES / 2**20:g} MiB")


def _members(file: IO[bytes]) -> Generator[_Member, None, None]:
    # Tar comes first: a zip is known by its end, which may be that of a tar's last member.
    file.seek(0)
    try:
        archive = _BoundedTarFile.open(fileobj=file)
    except tarfile.ReadError:
        if not zipfile.is_zipfile(file):
            raise tarfile.ReadError("it reads as neither tar nor zip") from None
        _check_size(file.seek(0, io.SEEK_END))
        with zipfile.ZipFile(file) as zipped:
            yield from _zip_members(zipped)
    else:
        with archive:
            yield from _tar_members(archive)


def _tar_members(archive: tarfile.TarFile) -> Iterator[_Member]:
    for member in archive:
        content = archive.extractfile(member) if member.isfile() else None
        read = None if content is None else content.read
        yield _Member(PureWindowsPath(member.name), member.linkname, member.size, read)
    while archive.fileobj.read(_CHUNK):  # The checksum comes last.
        pass


def _zip_members(archive: zipfile.ZipFile) -> Iterator[_Member]:
    def read(member: zipfile.ZipInfo, limit: int) -> bytes:
        # zipfile unpacks the other methods with no bound, whatever size is declared.
        if member.flag_bits & 1 or member.compress_type not in _BOUNDED_METHODS:
            raise _Refused(f"{member.filename} is encrypted or unusually compressed. Unpack it")
        with archive.open(member) as content:
            return content.read(limit)

    for member in archive.infolist():
        is_link = stat.S_ISLNK(member.external_attr >> 16)
        yield _Member(
            PureWindowsPath(member.filename),
            read(member, 4096).decode(errors="replace") if is_link else "",
            member.file_size,
            None if is_link or member.is_dir() else partial(read, member, member.file_size),
        )


class _BoundedTarFile(tarfile.TarFile):
    """Counts what no member declares as well: headers, and whatever follows the last member."""

    @classmethod
    def taropen(cls, name: Any, mode: Any = "r", fileobj: Any = None, **options: Any) -> Any:
        # The opener of each kind of compression ends here, with the unpacked stream.
        bounded: Any = _Bounded(fileobj)
        return super().taropen(name, mode, bounded, **options)


class _Bounded:
    def __init__(self, unpacked: IO[bytes]) -> None:
        self._unpacked = unpacked
        self.tell, self.close, self.seekable = unpacked.tell, unpacked.close, unpacked.seekable

    def read(self, size: int) -> bytes:
        if size < 0:
            raise tarfile.ReadError("a member has a negative size")
        _check_size(self.tell() + size)
        return self._unpacked.read(size)

    def seek(self, position: int) -> int:
        _check_size(position)
        return self._unpacked.seek(position)
