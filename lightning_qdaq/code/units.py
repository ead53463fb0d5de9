"""The units that code is compared by: files, definitions, values and environment variables."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass

# How the keys of units begin. A module's key is its name, and a definition's `module:qualname`.
FUNCTION = "fn"  # The whole key of the trials' function, or of a command's template.
NAMED = "file:"  # A file that a command's template, or a module as it is imported, names.
SCRAPED = "scrape:"  # One of a command's patterns.
VALUE = "value:"  # A variable of the script that a function reads, or a path in one.
VARIABLE = "env:"  # An environment variable that is named in the source.
# These hold only for the trials that have used them.
USED = "used:"  # A file that was imported or opened.
READ = "read:"  # An environment variable that was read.
GIVEN = "given:"  # The settings that the launcher gave one trial.
# A trial tells these, and the launcher turns them into the above.
USED_LIVE = "live:"  # A file that was not read from the frozen copy.
LOADED = "loaded:"  # A module that was loaded before the trial began.

WRITTEN = "written"  # The digest of a file that trials write, which is no code.
DELETED = "deleted"  # The digest of a file that is gone.
AGAIN = "again"  # The only key of a stored fingerprint that repeats an earlier one, by its id.


@dataclass(frozen=True, slots=True)
class Unit:
    """One version of one part of the code.

    Attributes:
        label: What people know it by. For a file, that is its path from the project's root.
        digest: Changes when the part does.
        aliases: Other digests of the same version: of its raw bytes, as an earlier release took
            it, or of what it was before an edit that has been accepted.
    """

    label: str
    digest: str
    aliases: tuple[str, ...] = ()

    @property
    def digests(self) -> tuple[str, ...]:
        return self.digest, *self.aliases

    def with_aliases(self, digests: set[str]) -> Unit:
        return Unit(self.label, self.digest, (*self.aliases, *sorted(digests - set(self.digests))))


Fingerprint = dict[str, Unit]
StoredFingerprint = dict[str, list[str]]  # In the journal, a unit is [label, digest, *aliases].


def is_per_trial(key: str) -> bool:
    return key.startswith((USED, READ, GIVEN))


def to_stored(code: Fingerprint) -> StoredFingerprint:
    return {key: [unit.label, *unit.digests] for key, unit in code.items()}


def from_stored(code: StoredFingerprint) -> Fingerprint:
    return {key: Unit(label, first, tuple(rest)) for key, (label, first, *rest) in code.items()}


def stored_id(code: StoredFingerprint) -> str:
    return hashlib.sha256(json.dumps(code, sort_keys=True).encode()).hexdigest()[:16]
