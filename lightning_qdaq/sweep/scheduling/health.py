"""Tell a bad GPU from a bad trial: the GPU is at fault if what fails on it succeeds elsewhere.

A slot that fails several configurations in a row is a suspect. Their trials are excused, which
lets them run elsewhere without using a retry, and the suspect gets new ones ever more slowly. If
they succeed, it is set aside. If it completes a trial itself, or their error turns out to follow
them, it is cleared and they are excused no longer. So it is if others hold all the GPUs that could
settle the matter, unless the error names the hardware.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

SlotKey = tuple[int | str, ...]

# Errors that speak of the device and not of the program. One of them is as good as two others.
_HARDWARE = re.compile(
    r"ECC error|unspecified launch failure|fallen off the bus|GPU is lost|busy or unavailable"
    r"|CUDA (error: )?unknown error|No CUDA GPUs are available|uncorrectable NVLink"
)
_PROOF = 2
_LONGEST_PAUSE = 300.0
_TEST_SECONDS = 10.0  # So long a sweep that runs nothing elsewhere waits for a second opinion.


@dataclass(frozen=True)
class Failure:
    trial: str
    config: str
    cause: str
    weight: int

    @classmethod
    def of(cls, trial: str, config: str, cause: str, error: str) -> Failure:
        return cls(trial, config, cause, _PROOF if _HARDWARE.search(error) else 1)


class Health:
    """The GPU slots of one call.

    Attributes:
        set_aside: The slots that get no more trials.
    """

    def __init__(self, slots: Iterable[SlotKey]) -> None:
        self.set_aside: set[SlotKey] = set()
        self._slots = {slot for slot in slots if "cpu" not in slot}
        self._tried: set[SlotKey] = set()
        self._proven: set[SlotKey] = set()  # Those that have completed a trial.
        self._streaks = defaultdict[SlotKey, list[Failure]](list)  # Since the slot's last success.
        self._proofs = defaultdict[SlotKey, list[Failure]](list)  # Those that succeeded elsewhere.
        self._not_before: dict[SlotKey, float] = {}
        self._bugs: set[str] = set()  # Causes that are known to be the trials' own.
        self._untested_since: float | None = None

    def avoided(self, now: float) -> frozenset[SlotKey]:
        resting = (slot for slot in self._suspects() if now < self._not_before[slot])
        return frozenset({*self.set_aside, *resting})

    def excuses(self) -> dict[str, Counter[SlotKey]]:
        """For each excused trial, how many of its failures on each slot do not count."""
        excused = defaultdict[str, Counter[SlotKey]](Counter)
        for slot in (*self.set_aside, *self._suspects()):
            for failure in self._streaks[slot]:
                excused[failure.trial][slot] += 1
        return {trial: slots for trial, slots in excused.items() if self._usable - slots.keys()}

    def has_choice(self, failed_on: Iterable[SlotKey]) -> bool:
        return bool(self._usable.difference(failed_on))

    def started(self, slot: SlotKey) -> None:
        self._tried.add(slot)

    def failed(self, slot: SlotKey, failure: Failure, now: float) -> None:
        if slot not in self._slots or failure.cause in self._bugs:
            return
        self._streaks[slot].append(failure)
        self._not_before[slot] = now + min(2.0 ** min(len(self._streaks[slot]), 9), _LONGEST_PAUSE)
        if slot not in self.set_aside and self._is_bug(slot, failure):
            self._blame_trials({failure.cause})

    def acquit(self, busy: Collection[SlotKey], now: float) -> bool:
        """Clear the suspects if no other slot has been ``busy`` for long. Return whether it has."""
        suspects = self._suspects()
        causes = {f.cause for slot in suspects for f in self._streaks[slot] if f.weight < _PROOF}
        if not causes or self._usable.intersection(busy).difference(suspects):
            self._untested_since = None
        elif self._untested_since is None:
            self._untested_since = now
        elif now - self._untested_since >= _TEST_SECONDS:
            self._blame_trials(causes)
            return True
        return False

    def succeeded(self, slot: SlotKey, trial: str) -> list[SlotKey]:
        """Take note of a success, and return the slots that it proves bad."""
        if slot not in self._usable:
            return []
        self._proven.add(slot)
        self._streaks[slot], self._proofs[slot] = [], []
        for other in self._usable:
            self._proofs[other] += [f for f in self._streaks[other] if f.trial == trial]
        guilty = [other for other in self._usable if _weight(self._proofs[other]) >= _PROOF]
        self.set_aside.update(guilty)
        return guilty

    @property
    def _usable(self) -> set[SlotKey]:
        return self._slots - self.set_aside

    def _blame_trials(self, causes: set[str]) -> None:
        self._bugs |= causes
        for slot in self._usable:
            self._streaks[slot] = [f for f in self._streaks[slot] if f.cause not in causes]

    def _suspects(self) -> list[SlotKey]:
        usable = self._usable
        return [s for s in usable if len(usable) > 1 and _weight(self._streaks[s]) >= _PROOF]

    def _is_bug(self, slot: SlotKey, failure: Failure) -> bool:
        """Whether the failure has shown on enough slots to be the trials' own."""
        others = [f for other in self._slots - {slot} for f in self._streaks[other]]
        if slot in self._proven and failure in others:  # It has followed the trial to a good GPU.
            return True
        hit = {s for s in self._usable if any(f.cause == failure.cause for f in self._streaks[s])}
        # A GPU that others hold may never be tried. Only a fault of the device is worth the wait.
        has_all_tried = (
            failure.weight < _PROOF and len(hit) > 1 and hit >= self._tried & self._usable
        )
        return has_all_tried or hit == self._usable


def _weight(failures: list[Failure]) -> int:
    """Add up the evidence. The seeds of one configuration fail alike, so they count once."""
    return sum({failure.config: failure.weight for failure in failures}.values())
