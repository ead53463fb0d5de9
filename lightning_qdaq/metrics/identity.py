"""Tell whether ranks hold the same accumulator, so that no two quantities are averaged together.

Ranks exchange their means in a collective call, which is matched by its order alone. They run the
same program, so an accumulator is known by the place in the code that created it, and by how many
that place had created before. That fails for accumulators that are created as their keys turn up,
as in a ``defaultdict``. Those are known by their keys.
"""

from __future__ import annotations

import gc
import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType

_counters: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
_places_without_keys: set[str] = set()


@dataclass
class Identity:
    """Which of a program's accumulators this is.

    Attributes:
        name: The name that the user gave it. If there is one, nothing else counts.
        place: The file, line and instruction that created it.
        number: How many that place had created before it, or before the first in its dict.
        keys: The keys under which dicts hold it; ``None`` until they have been looked up.
    """

    name: str | None
    place: str
    number: int
    keys: frozenset[str] | None = None

    @classmethod
    def new(cls, name: str | None, creator: FrameType) -> Identity:
        if name is not None:
            return cls(name, "", 0)
        file = os.path.basename(creator.f_code.co_filename)
        place = f"{file}:{creator.f_lineno}+{creator.f_lasti}"
        return cls(name, place, next(_counters[place]))

    def of_copy(self) -> Identity:
        """Return the identity of a deep copy, which will hold another quantity."""
        place = f"{self.place}, copy of {self.number}"
        return Identity(self.name, place, next(_counters[place]))

    def matches(self, other: Identity) -> bool:
        if self.name is not None or other.name is not None:
            return self.name == other.name
        # A rank may hold it in a further dict, as the one that prints the results does.
        keys, other_keys = self.keys or frozenset(), other.keys or frozenset()
        keys_agree = keys <= other_keys or other_keys <= keys
        return keys_agree and (self.place, self.number) == (other.place, other.number)

    def __str__(self) -> str:
        if self.name is not None:
            return repr(self.name)
        where = self.place.partition("+")[0]
        if self.keys:
            return f"{' / '.join(sorted(self.keys))} (created at {where})"
        return f"number {self.number + 1} of those created at {where}"


def look_up_keys(accumulator: object, identity_of: Callable[[object], Identity | None]) -> None:
    """Fill in the ``keys`` of an accumulator's identity, and of those in the same dict.

    Finding the dict takes a pass over all objects. So that happens once per dict, and once per
    place whose accumulators are in none.
    """
    own = identity_of(accumulator)
    assert own is not None
    if own.keys is not None or own.name is not None or own.place in _places_without_keys:
        return

    families = [
        _family_in(holder, own.place, identity_of)
        for holder in gc.get_referrers(accumulator)
        if isinstance(holder, dict)
    ]
    if not families:
        _places_without_keys.add(own.place)
        return
    largest = max(families, key=len)
    if len(largest) == 1:
        own.keys = frozenset(key for family in families for key in family)
        return
    first = min(member.number for member in largest.values())
    for key, member in largest.items():
        if member.keys is None:
            member.number, member.keys = first, frozenset([key])


def _family_in(
    holder: dict[object, object], place: str, identity_of: Callable[[object], Identity | None]
) -> dict[str, Identity]:
    """Return the accumulators in ``holder`` that ``place`` has created, by their keys."""
    family = {}
    for key, value in list(holder.items()):
        identity = identity_of(value)
        if identity is not None and identity.place == place and _is_same_on_all_ranks(key):
            family[repr(key)] = identity
    return family


def _is_same_on_all_ranks(key: object) -> bool:
    return " at 0x" not in repr(key)
