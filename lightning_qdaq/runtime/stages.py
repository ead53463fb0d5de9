"""The parts of a trial that each resume from a checkpoint of their own."""

from __future__ import annotations

import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lightning_qdaq.callbacks.resuming.state import FitDigests


@dataclass
class Stage:
    """A block of ``trial.stage``, or with no name all that lies outside them.

    Attributes:
        checkpoint: The last one of an earlier attempt.
        is_spent: Whether a fit has resumed from it, or has replaced it.
        fits: The number of the latest fit, counting those that the program has skipped.
        fit_digests: For each fit by its number, digests of its model and of its data.
        is_unsure: Whether ``checkpoint`` may have gone to another fit than its own.
        runs: How many loggers of experiment trackers it has had.
    """

    name: str
    folder: Path
    checkpoint: Path | None
    is_spent: bool = False
    fits: int = 0
    fit_digests: dict[int, FitDigests] = field(default_factory=dict)
    is_unsure: bool = False
    runs: int = 0


class StartAfresh(BaseException):
    """Ends an attempt that would mix two runs. ``except Exception`` lets it pass."""


def is_damaged(path: Path) -> bool:
    """Whether a file of ``torch.save`` is cut short or altered, which loading may not notice."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        if file.read(4).strip(b"\0") not in (b"", b"PK\3\4"):
            return False  # A format of the user's own.
        try:
            with zipfile.ZipFile(file) as archive:
                has_checksums = any(member.CRC for member in archive.infolist())
                return has_checksums and archive.testzip() is not None
        except (zipfile.BadZipFile, EOFError, ValueError, NotImplementedError):
            return True


def damage_note(name: str) -> str:
    return (
        f"The checkpoint {name} was damaged, so its training started afresh. Check the disk, and "
        "any copying of the folder."
    )
