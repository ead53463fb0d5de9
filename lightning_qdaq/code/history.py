"""Which code made each of a folder's results, as it follows from the journal."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from lightning_qdaq.code import units
from lightning_qdaq.code.units import Fingerprint, StoredFingerprint, Unit

_OLDER_ROOT = "root"  # Format 2 kept the call's working folder as the label of this unit.


@dataclass(frozen=True, slots=True)
class AttemptCode:
    """What one attempt ran: a version of the code, and the sets of units that it has used."""

    version: int
    used: tuple[str, ...] = ()


class Result(Protocol):
    @property
    def code(self) -> Sequence[AttemptCode]:
        """What the attempts ran whose work is part of the result."""


@dataclass(frozen=True, slots=True)
class Change:
    """A unit that is no longer what it was for an attempt of the call ``call``."""

    key: str
    before: Unit
    now: Unit
    call: int


@dataclass(frozen=True, slots=True)
class _Version:
    """The code of a call, or of its rest after an edit.

    It has the units that hold for all trials, and what each of the others was at that time.
    """

    call: int
    code: Fingerprint
    is_older: bool


class CodeHistory:
    """The versions of the code that a folder has seen, and what each attempt has used of them.

    Thousands of trials use the same few sets of files, so each set is kept and compared once.

    Attributes:
        written: The files that trials have written.
        older_roots: The working folders of the calls of format 2.
    """

    def __init__(self) -> None:
        self.written: set[str] = set()
        self.older_roots: list[str] = []
        self._versions: list[_Version] = []
        self._sets: dict[str, Fingerprint] = {}
        self._merged_sets: set[tuple[int, str]] = set()
        # Digests that stand for one version form a tree. This leads from each towards its root.
        self._parents: dict[tuple[str, str], str] = {}
        self._is_older = False
        self._older_digests: dict[str, set[str]] = {}
        self._newer_digests: dict[str, set[str]] = {}
        self._cache: dict[AttemptCode, list[Change]] = {}
        self._cached_for: Fingerprint | None = None

    @property
    def current(self) -> Fingerprint:
        """The latest version."""
        return self._versions[-1].code if self._versions else {}

    # Following the journal

    def begin_call(self, call: int, code: StoredFingerprint, *, is_older: bool) -> None:
        """Start a version. A call ``is_older`` if it took digests as an earlier release did."""
        self._is_older = is_older
        self._versions.append(_Version(call, self._learn(code), is_older))

    def edit(self, code: StoredFingerprint) -> None:
        """Start a version within the latest call."""
        self._versions.append(replace(self._versions[-1], code=self.current | self._learn(code)))

    def begin_attempt(self) -> AttemptCode:
        return AttemptCode(len(self._versions) - 1)

    def add_used(self, attempt: AttemptCode, used: StoredFingerprint) -> AttemptCode:
        """Return ``attempt`` with these units too."""
        if units.AGAIN in used:
            name = used[units.AGAIN][0]
        else:
            name = units.stored_id(used)
            if name not in self._sets:
                self._sets[name] = self._learn(used)
        if name in self._sets and (attempt.version, name) not in self._merged_sets:
            self._merged_sets.add((attempt.version, name))
            call = self._versions[attempt.version].call
            for version in self._versions[attempt.version :]:
                if version.call == call:
                    version.code.update(self._sets[name] | version.code)
            self._cache.clear()
        return AttemptCode(attempt.version, (*attempt.used, name))

    def _learn(self, stored: StoredFingerprint) -> Fingerprint:
        self._cache.clear()
        code = {}
        for told_key, unit in units.from_stored(stored).items():
            # What a trial told after its launcher had died is recorded as the trial told it.
            key = told_key.replace(units.USED_LIVE, units.USED, 1)
            if key == _OLDER_ROOT and not unit.digest:
                self.older_roots.append(unit.label)
            elif unit.digest == units.WRITTEN:
                self.written.add(unit.label)
            elif unit.digest:
                code[key] = unit
                by_format = self._older_digests if self._is_older else self._newer_digests
                by_format.setdefault(key, set()).update(unit.digests)
                for alias in unit.aliases:
                    self._join(key, alias, unit.digest)
        return code

    def _join(self, key: str, one: str, other: str) -> None:
        one, other = self._root(key, one), self._root(key, other)
        if one != other:
            self._parents[key, one] = other

    def _root(self, key: str, digest: str) -> str:
        while (key, digest) in self._parents:
            digest = self._parents[key, digest]
        return digest

    # Questions

    def known(self) -> Fingerprint:
        """Return the last known version of each unit that only some trials use."""
        codes = (*self._sets.values(), *(version.code for version in self._versions))
        return {
            key: unit for code in codes for key, unit in code.items() if units.is_per_trial(key)
        }

    def unmatched_older_digests(self) -> dict[str, set[str]]:
        """Return the digests of earlier releases that are not known to equal one of today's."""
        unmatched = {}
        for key, digests in self._older_digests.items():
            matched = {self._root(key, digest) for digest in self._newer_digests.get(key, ())}
            unmatched[key] = {d for d in digests if self._root(key, d) not in matched}
        return {key: digests for key, digests in unmatched.items() if digests}

    def code_of(self, attempt: AttemptCode) -> Fingerprint:
        """Return the units that hold for an attempt."""
        version = self._versions[attempt.version].code
        if self._versions[attempt.version].is_older:
            # Its release knew fewer kinds of unit. The first call to know them has them as it did.
            later = (each.code for each in self._versions[attempt.version :] if not each.is_older)
            version = next(later, {}) | version
        code = {key: unit for key, unit in version.items() if not units.is_per_trial(key)}
        for name in reversed(attempt.used):  # What it saw first counts.
            code |= self._sets.get(name, {})
        return code

    def call_of(self, attempt: AttemptCode) -> int:
        return self._versions[attempt.version].call

    def is_same(self, key: str, before: Unit, now: Unit) -> bool:
        if os.path.normpath(now.label) in self.written:
            return True
        roots = {self._root(key, digest) for digest in before.digests}
        return any(self._root(key, digest) in roots for digest in now.digests)

    def differences(self, before: Fingerprint, now: Fingerprint) -> list[str]:
        """Return the labels of the units that differ between two fingerprints."""
        return sorted({now[key].label for key in self._changed_keys(before, now)})

    def changed_units(self, result: Result, code: Fingerprint | None = None) -> list[Change]:
        """Return where ``code``, or the latest version, differs from what made ``result``."""
        now = self.current if code is None else code
        if self._cached_for is not now:
            self._cached_for = now
            self._cache.clear()
        changes = []
        for attempt in result.code:
            if attempt not in self._cache:
                before, call = self.code_of(attempt), self.call_of(attempt)
                keys = self._changed_keys(before, now)
                self._cache[attempt] = [Change(key, before[key], now[key], call) for key in keys]
            changes += self._cache[attempt]
        return changes

    def changes(self, result: Result, code: Fingerprint | None = None) -> list[str]:
        """Return the labels of ``changed_units``."""
        return sorted({change.now.label for change in self.changed_units(result, code)})

    def _changed_keys(self, before: Fingerprint, now: Fingerprint) -> list[str]:
        # A unit that only one side has changes nothing itself: whatever uses it has changed too.
        shared = (key for key in before if key in now)
        return [key for key in shared if not self.is_same(key, before[key], now[key])]
