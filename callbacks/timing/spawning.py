"""Bring figures from a rank that ``ddp_spawn`` has started back to the process that started it.

That process runs no hook of a callback. So the figures travel among the rank's results, in a parcel
that delivers itself as it is unpickled.
"""

from __future__ import annotations

import uuid
import weakref
from collections.abc import Callable
from typing import Any

from lightning_qdaq.private.trainer import send_to_parent, start_method

_mailboxes: weakref.WeakValueDictionary[str, Mailbox] = weakref.WeakValueDictionary()


class Mailbox:
    """Where an object's copies in other processes send things to it."""

    def __init__(self, receive: Callable[[Any], None]) -> None:
        self.receive = receive
        self._address = uuid.uuid4().hex
        self._original: str | None = None
        _mailboxes[self._address] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy has an address of its own, and remembers the original's."""
        Mailbox.__init__(self, state["receive"])
        self._original = state["_address"]

    def send(self, trainer: Any, contents: object) -> None:
        """Do nothing unless this process was spawned or forked by the Trainer."""
        is_copy = start_method(trainer) != "fork" and self._original is not None
        send_to_parent(trainer, _Parcel(self._original if is_copy else self._address, contents))


class _Parcel:
    def __init__(self, address: str | None, contents: object) -> None:
        self._arguments = (address, contents)

    def __reduce__(self) -> tuple[Any, ...]:
        return _deliver, self._arguments


def _deliver(address: str, contents: object) -> None:
    mailbox = _mailboxes.get(address)
    if mailbox is not None:
        mailbox.receive(contents)
