"""What the launcher gives the overlay of one attempt."""

from __future__ import annotations

import os
import time
from contextlib import suppress

from .files import place_in_copy, real_stat

TERMS_VARIABLE = "QDAQ_CODE"  # Holds them as text, for the processes that a trial starts.
_SEPARATOR = "\x1f"


class Terms:
    """The places and the time of one attempt. It is no dataclass, whose module is slow to import.

    Args:
        root: The project's folder, from which files are named.
        copy: The frozen copy.
        trials: The folder that holds the trial's own.
        notes: A file to which the processes that the trial starts append what they use.
        since: When the attempt began.
        shell: What a shell runs before Python, and so may write files unheard.
    """

    def __init__(
        self, root: str, copy: str, trials: str, notes: str, since: float, shell: str
    ) -> None:
        self.root, self.copy, self.trials, self.notes = root, copy, trials, notes
        self.since, self.shell = since, shell

    def __str__(self) -> str:
        fields = [self.root, self.copy, self.trials, self.notes, self.since, self.shell]
        return _SEPARATOR.join(map(str, fields))

    @classmethod
    def parse(cls, text: str) -> Terms:
        root, copy, trials, notes, since, shell = text.split(_SEPARATOR, 5)
        return cls(root, copy, trials, notes, float(since), shell)

    @property
    def copies(self) -> str:
        """The folder that holds the sweep's copies."""
        return os.path.dirname(self.copy)

    def frozen_path(self, name: str) -> str:
        """Return where the copy keeps the file of that name, if it has it."""
        return os.path.join(self.copy, place_in_copy(name))

    def is_new(self, path: str) -> bool:
        """Return whether a file has been made or changed during the attempt."""
        try:
            return self.since <= real_stat(path).st_ctime <= time.time() + 1
        except OSError:
            return False

    def write_note(self, how: str, name: str, digest: str) -> None:
        """Tell of a use from a process that has no line to the launcher."""
        # Opened each time, since a program may close descriptors that it does not know.
        with suppress(OSError):  # The trial has ended.
            descriptor = os.open(self.notes, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            try:
                os.write(descriptor, os.fsencode(f"{how} {digest} {name}\0"))
            finally:
                os.close(descriptor)
