"""The copy of the project's files that a call runs, inside the sweep's folder.

Each copy is a whole tree, so that people can browse it. A file that has not changed since the copy
before is a hard link to the same bytes. No file is more readable than its original.
"""

from __future__ import annotations

import math
import os
import re
import secrets
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from lightning_qdaq.code import overlay
from lightning_qdaq.redaction import find_secrets, redact_value
from lightning_qdaq.system.files import replacing

_GROUP, _OTHERS = 0o050, 0o005  # The bits by which each may read a file or pass a folder.
_LEAST_SECRET = 8
# A line without one of these holds no secret, and is spared the slow search for one. Each begins
# with plain text, which is quick to look for.
_HINTS = [
    re.compile(pattern)
    for pattern in (
        rb"token\W{0,2} ?[=: ]",
        rb"key(?<=[a-z_.-]key)\W{0,2} ?[=: ]",
        *(rb"secret", rb"pass[wp]", rb"credential", rb"authoriz", rb"bearer ", rb"://\S*@"),
        *(rb"hf_", rb"sk-", rb"gh[pousr]_", rb"_pat_", rb"glpat", rb"_v1_", rb"xox", rb"eyj"),
        *(rb"kia\w{16}", rb"sia\w{16}", rb"iza[\w-]{35}", rb"dapi"),
    )
]


@dataclass(frozen=True)
class FrozenCopy:
    """The files of the project in ``root``, as they are kept in ``folder``."""

    root: str
    folder: Path

    @property
    def source(self) -> Path:
        """The files below the root. Those from elsewhere lie beside this folder."""
        return self.folder / overlay.PROJECT

    def path(self, name: str) -> str:
        return f"{self.folder}{os.sep}{overlay.place_in_copy(name)}"

    def text(self, name: str) -> bytes | None:
        return overlay.read_small(self.path(name))

    def read(self, path: str) -> bytes | None:
        """Return what a trial gets for ``path``: the frozen file, or else the live one."""
        text = self.text(overlay.file_name(path, self.root))
        return overlay.read_small(path) if text is None else text

    def names(self) -> Iterator[str]:
        tops = {self.source: ""}
        for above in (self.folder / overlay.OUTSIDE).glob("*"):
            tops[above] = (os.pardir + os.sep) * int(above.name)
        for top, prefix in tops.items():
            for folder, _, files in os.walk(top):
                inside = os.path.relpath(folder, top)
                yield from (os.path.normpath(f"{prefix}{inside}/{file}") for file in files)

    def add(self, name: str, text: bytes) -> None:
        """Freeze one more file. Trials that are running may look for it at any time."""
        if not holds_private_key(name, text):
            writer = _Writer(self)
            draft = os.path.join(self.folder, f"draft-{secrets.token_hex(4)}")
            writer.write(draft, name, text)
            os.replace(draft, writer.make_place(name))


def freeze(
    root: str,
    out: Path,
    names: Iterable[str],
    texts: Mapping[str, bytes],
    earlier: FrozenCopy | None,
) -> FrozenCopy:
    """Copy the files ``names`` into the sweep's folder ``out``, or find them all in ``earlier``.

    Args:
        texts: The files that have been read already, and must be frozen as they were then.
    """
    contents = {}
    for name in names:
        text = texts[name] if name in texts else overlay.read_small(os.path.join(root, name))
        if text is not None and not holds_private_key(name, text):
            contents[name] = text
    copy = FrozenCopy(root, out / overlay.COPIES / secrets.token_hex(6))
    (out / overlay.COPIES).mkdir(exist_ok=True)
    (out / overlay.COPIES / "bytecode").mkdir(0o700, exist_ok=True)
    writer = _Writer(copy)
    kept = {name for name, text in contents.items() if writer.can_link(earlier, name, text)}
    if earlier and earlier.source.is_dir() and kept == contents.keys() == set(earlier.names()):
        return FrozenCopy(root, earlier.folder)

    writer.make_place("_")
    for name, text in contents.items():
        place = writer.make_place(name)
        if earlier and name in kept:
            with suppress(OSError):  # Not every file system has hard links.
                os.link(earlier.path(name), place)
                continue
        writer.write(place, name, text)
    return copy


@contextmanager
def serving(copy: FrozenCopy) -> Iterator[None]:
    """Serve this process's imports and ``open()`` from ``copy``, outside any trial."""
    terms = overlay.Terms(copy.root, str(copy.folder), os.devnull, os.devnull, math.inf, "")
    overlay.start(overlay.Overlay(terms, lambda *_: None))
    try:
        yield
    finally:
        overlay.stop()


def store_private(out: Path, content: bytes, suffix: str) -> str:
    """Keep ``content`` beside the copies, for its owner alone. Return its file's name there."""
    path = out / overlay.COPIES / (overlay.raw_digest(content) + suffix)
    if not path.exists():
        with replacing(path, private=True) as draft:
            draft.write_bytes(content)
    return path.name


def holds_private_key(name: str, text: bytes) -> bool:
    return name.endswith(overlay.SETTINGS) and b"PRIVATE KEY-----" in text


def holds_token(text: bytes, known: Iterable[bytes] = ()) -> bool:
    """Return whether ``text`` has a secret, by its name or its shape, or one that is ``known``."""
    if any(secret in text for secret in (b"PRIVATE KEY-----", *known)):
        return True
    lowered, lines = text.lower(), set()
    for hint in _HINTS:
        match = hint.search(lowered)
        while match:
            start = lowered.rfind(b"\n", 0, match.start()) + 1
            end = lowered.find(b"\n", match.end())
            end = len(text) if end < 0 else end
            lines.add(text[start:end])
            match = hint.search(lowered, end)
    suspect = b"\n".join(lines).decode(errors="replace")
    return bool(lines) and redact_value("", suspect) != suspect


class _Writer:
    """Writes a copy's files and folders for those who can read the originals."""

    def __init__(self, copy: FrozenCopy) -> None:
        self._copy = copy
        copies = os.stat(copy.folder.parent)
        self._group = copies.st_gid if copies.st_mode & stat.S_ISGID else os.getegid()
        self._readers: dict[str, int] = {}
        known = map(os.fsencode, find_secrets(variables=os.environ))
        self._secrets = [secret for secret in known if len(secret) >= _LEAST_SECRET]
        self._made: set[str] = set()

    def can_link(self, earlier: FrozenCopy | None, name: str, text: bytes) -> bool:
        if earlier is None or earlier.text(name) != text:
            return False
        return not stat.S_IMODE(os.stat(earlier.path(name)).st_mode) & ~self._mode(name)

    def make_place(self, name: str) -> str:
        """Create the folder of a file, and return the file's path."""
        place = self._copy.path(name)
        self._make_folder(os.path.dirname(place), os.path.dirname(self._original(name)))
        return place

    def write(self, path: str, name: str, text: bytes) -> None:
        mode = self._mode(name)
        if mode & (_GROUP | _OTHERS) and holds_token(text, self._secrets):
            mode &= 0o700
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb", 0) as file:
            written = 0
            while written < len(text):
                written += file.write(text[written:])

    def _original(self, name: str) -> str:
        return os.path.normpath(os.path.join(self._copy.root, name))

    def _make_folder(self, folder: str, original: str) -> None:
        if folder in self._made or not overlay.is_in(folder, str(self._copy.folder)):
            return
        self._make_folder(os.path.dirname(folder), os.path.dirname(original))
        with suppress(FileExistsError):
            os.mkdir(folder, 0o700 | self._readers_of_folder(original))
        self._made.add(folder)

    def _mode(self, name: str) -> int:
        """Return a file's mode in the copy. It cannot be written, since copies share files."""
        path = self._original(name)
        try:
            status = os.stat(path)
        except OSError:
            return 0o400
        folder = os.path.dirname(os.path.realpath(path) if os.path.islink(path) else path)
        readers = self._readers_of(status, 0o044) & self._readers_of_folder(folder)
        return (0o500 | readers) & (0o555 if status.st_mode & 0o100 else 0o444)

    def _readers_of_folder(self, folder: str) -> int:
        """Return the bits of those who can get to a folder from the top of the file system."""
        if folder not in self._readers:
            parent = os.path.dirname(os.path.realpath(folder))
            above = _GROUP | _OTHERS if folder == os.sep else self._readers_of_folder(parent)
            try:
                self._readers[folder] = above & self._readers_of(os.stat(folder), 0o011)
            except OSError:
                self._readers[folder] = 0
        return self._readers[folder]

    def _readers_of(self, status: os.stat_result, needed: int) -> int:
        allowed = status.st_mode & needed
        if allowed == needed:
            return _GROUP | _OTHERS
        return _GROUP if allowed & _GROUP and status.st_gid == self._group else 0
